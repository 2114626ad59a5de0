"""`stoker bench latency` and `stoker bench throughput`: their flags, beside the engine's own."""

from argparse import Namespace

from msgspec.structs import replace

from stoker.bench.config import LatencyConfig, ThroughputConfig
from stoker.cli import bench_flags
from stoker.cli.bench_datasets import build_dataset
from stoker.cli.command_parser import CommandParser
from stoker.cli.serve import configure
from stoker.config import Config
from stoker.errors import UsageError, describe_lack
from stoker.progress import print_status

_REFUSED_FLAGS = (
    *("--profile", "--use-beam-search", "--enable-multimodal-chat"),
    *("--hf-max-batch-size", "--hf-enable-torch-compile", "--hf-subset", "--hf-split", "--hf-name"),
)


def latency_main(argv: list[str]) -> int:
    # Every iteration has the same prompts, so by default no prefix cache supplies them.
    args, config = _parse(bench_flags.build_latency_parser(), argv, caches_prefixes=False)
    benchmark = LatencyConfig(
        input_len=args.input_len,
        output_len=args.output_len,
        batch_size=args.batch_size,
        num_iters_warmup=args.num_iters_warmup,
        num_iters=args.num_iters,
        n=args.n,
        detokenize=not args.disable_detokenize,
        output_json=args.output_json,
    )
    from stoker.bench.offline import run_latency

    run_latency(benchmark, config)
    return 0


def throughput_main(argv: list[str]) -> int:
    args, config = _parse(bench_flags.build_throughput_parser(), argv, caches_prefixes=True)
    if config.model.skip_tokenizer_init:
        raise UsageError("The datasets need a tokenizer.", "Drop --skip-tokenizer-init.")
    if bool(config.lora) != bool(args.lora_path):
        raise UsageError("--enable-lora and --lora-path need each other.", "Pass both.")
    if args.async_engine:
        print_status("--async-engine is ignored: LLM and AsyncLLM run the same engine.")
    args.dataset_name = args.dataset_name or ("sharegpt" if args.dataset_path else "random")
    args.random_prefix_len = args.random_prefix_len or args.prefix_len
    benchmark = ThroughputConfig(
        dataset=build_dataset(args, may_apply_template=True),
        num_prompts=max(0, args.num_prompts),
        num_warmups=args.num_warmups,
        lora_path=args.lora_path,
        is_lora_round_robin=args.lora_assignment == "round-robin",
        n=args.n,
        detokenize=not args.disable_detokenize,
        output_json=args.output_json,
    )
    from stoker.bench.offline import run_throughput

    run_throughput(benchmark, config)
    return 0


def _parse(
    parser: CommandParser, argv: list[str], *, caches_prefixes: bool
) -> tuple[Namespace, Config]:
    """Take the benchmark's own flags, and read the rest as `stoker serve` does.

    `caches_prefixes` is the default of --enable-prefix-caching.
    """
    args, engine_words = parser.parse_own_flags(argv)
    for word in engine_words:
        if (name := word.partition("=")[0]) in _REFUSED_FLAGS:
            raise UsageError(describe_lack(name), "Drop it.")
    resolved = configure(engine_words, expect_model_flag=True)
    config = resolved.config
    if not any(flag.name == "--enable-prefix-caching" for flag in resolved.values):
        config = replace(config, cache=replace(config.cache, enable_prefix_caching=caches_prefixes))
    return args, replace(config, sampling=replace(config.sampling, seed=config.sampling.seed or 0))
