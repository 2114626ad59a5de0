"""`stoker bench serve`: the flags become one frozen Benchmark, which is then run."""

import math
import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stoker.bench.options import (
    Benchmark,
    FileData,
    Load,
    PrefixData,
    Ramp,
    RandomData,
    Report,
    Saving,
    Target,
)
from stoker.cli import bench_flags as flags
from stoker.cli.command_parser import check_server_url, read_api_key
from stoker.config import Secret
from stoker.errors import UsageError

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")


def main(argv: list[str]) -> int:
    benchmark = read_benchmark(argv)
    # Imported late, so that --help and mistakes in the flags wait for neither NumPy nor aiohttp.
    from stoker.bench.run import run_benchmark

    run_benchmark(benchmark)
    return 0


def read_benchmark(argv: list[str]) -> Benchmark:
    args = flags.parse(argv)
    if args.skip_tokenizer_init and args.dataset_name != "custom":
        raise UsageError(
            f"The {args.dataset_name} data set needs a tokenizer.", "Drop --skip-tokenizer-init."
        )
    id_prefix = args.request_id_prefix or f"bench-{os.urandom(4).hex()}-"
    if not id_prefix.isprintable():
        raise UsageError("--request-id-prefix holds a control character.")
    target = _target(args)
    return Benchmark(
        backend=args.backend,
        target=target,
        model=args.model,
        served_name=args.served_model_name,
        tokenizer=args.tokenizer,
        tokenizer_mode="hf" if args.tokenizer_mode in ("hf", "slow") else "auto",
        skip_tokenizer=args.skip_tokenizer_init,
        ready_seconds=args.ready_check_timeout_sec,
        data=_file(args, target) if args.dataset_name in ("sharegpt", "custom") else _made(args),
        count=max(0, args.num_prompts),
        warmups=args.num_warmups,
        load=_load(args),
        fields=_fields(args, target),
        adapters=tuple(args.lora_modules or ()),
        adapters_in_turn=args.lora_assignment == "round-robin",
        id_prefix=id_prefix,
        report=Report(
            metrics=args.percentile_metrics,
            percentiles=args.metric_percentiles,
            goodput_ms=dict(args.goodput or ()),
        ),
        saving=_saving(args),
        progress=not args.disable_tqdm,
    )


def _target(args: Namespace) -> Target:
    chat = args.backend == "openai-chat"
    return Target(
        url=_url(args, chat),
        chat=chat,
        headers=_headers(args.header or []),
        insecure=args.insecure,
        timeout_seconds=args.request_timeout_sec,
    )


def _url(args: Namespace, chat: bool) -> str:
    host = f"[{args.host.strip('[]')}]" if ":" in args.host else args.host
    base: str = (args.base_url or f"{host}:{args.port}").strip().rstrip("/")
    if "://" not in base:
        base = f"http://{base}"
    route = args.endpoint or ("/v1/chat/completions" if chat else "/v1/completions")
    route = "/" + route.lstrip("/")
    if route.startswith("/v1/"):
        base = base.removesuffix("/v1")  # The form that OpenAI's clients take.
    usage = "Write --base-url http://HOST:PORT, or --host HOST --port PORT."
    check_server_url(base + route, "--base-url", usage, "Use OPENAI_API_KEY or --header.")
    path = urlsplit(base + route).path.rstrip("/")
    if path.endswith("/completions") and path.endswith("/chat/completions") != chat:
        raise UsageError(
            f"--backend {args.backend} does not speak to {path}.",
            f"Use --backend {'openai' if chat else 'openai-chat'}, or drop --endpoint.",
        )
    return base + route


def _headers(pairs: list[str]) -> dict[str, Secret]:
    headers = {}
    if key := read_api_key():
        headers["Authorization"] = Secret(f"Bearer {key}")
    for number, pair in enumerate(pairs, 1):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (equals and _HEADER_NAME.fullmatch(name) and value.isprintable()):
            raise UsageError(f"Header {number} of --header is not NAME=VALUE on one line.")
        headers[name.title()] = Secret(value)
    return headers


def _made(args: Namespace) -> RandomData | PrefixData:
    name = args.dataset_name
    if args.dataset_path:
        raise UsageError(
            f"The {name} data set reads no --dataset-path.",
            "Pass --dataset-name sharegpt or custom.",
        )
    if args.num_prompts < 1:
        raise UsageError(f"--num-prompts must be 1 or more for the {name} data set.")
    if args.output_len == -1:
        raise UsageError(f"--output-len must be 1 or more for the {name} data set.")
    if name == "random":
        return RandomData(
            input_len=args.random_input_len if args.input_len is None else args.input_len,
            output_len=args.output_len or args.random_output_len,
            input_ratio=args.random_range_ratio[0],
            output_ratio=args.random_range_ratio[1],
            prefix_len=args.random_prefix_len,
        )
    data = PrefixData(
        prefix_len=args.prefix_repetition_prefix_len,
        suffix_len=args.prefix_repetition_suffix_len,
        prefixes=args.prefix_repetition_num_prefixes,
        output_len=args.output_len or args.prefix_repetition_output_len,
        shuffle=not args.disable_shuffle,
    )
    if args.num_prompts < data.prefixes:
        raise UsageError(
            f"{args.num_prompts} prompts cannot cover {data.prefixes} prefixes.",
            "Raise --num-prompts or lower --prefix-repetition-num-prefixes.",
        )
    if data.prefix_len + data.suffix_len == 0:
        raise UsageError("The prefix and suffix lengths cannot both be 0.")
    return data


def _file(args: Namespace, target: Target) -> FileData:
    if not args.dataset_path:
        raise UsageError(f"The {args.dataset_name} data set needs --dataset-path.")
    custom = args.dataset_name == "custom"
    output_len = args.output_len or (args.custom_output_len if custom else args.sharegpt_output_len)
    # On the chat route the server applies the template.
    as_it_is = args.skip_chat_template or args.skip_tokenizer_init or target.chat
    return FileData(
        format=args.dataset_name,
        path=args.dataset_path,
        output_len=None if output_len == -1 else output_len,
        shuffle=not args.disable_shuffle,
        oversample=not args.no_oversample,
        apply_template=custom and not as_it_is,
        template_variables=args.chat_template_kwargs or {},
    )


def _load(args: Namespace) -> Load:
    strategy, start, end = args.ramp_up_strategy, args.ramp_up_start_rps, args.ramp_up_end_rps
    ramp = None
    if strategy or start or end:
        if not (strategy and start and end):
            raise UsageError(
                "A ramp needs all of --ramp-up-strategy, --ramp-up-start-rps and --ramp-up-end-rps."
            )
        if math.isfinite(args.request_rate):
            raise UsageError("A ramp sets the rate itself.", "Drop --request-rate.")
        if start > end:
            raise UsageError(f"--ramp-up-start-rps {start:g} is above --ramp-up-end-rps {end:g}.")
        ramp = Ramp(strategy=strategy, start=start, end=end)
    return Load(
        rate=args.request_rate,
        burstiness=args.burstiness,
        ramp=ramp,
        concurrency=args.max_concurrency,
        seed=args.seed,
    )


def _fields(args: Namespace, target: Target) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if not target.chat:
        fields.update(repetition_penalty=1.0, logprobs=args.logprobs)
    elif args.logprobs is not None:
        fields.update(logprobs=True, top_logprobs=args.logprobs)
    if target.chat and args.chat_template_kwargs:
        fields["chat_template_kwargs"] = args.chat_template_kwargs
    if args.ignore_eos or args.dataset_name == "random":
        fields["ignore_eos"] = True
    given = {name: getattr(args, name) for name in flags.SAMPLING}
    fields.update({name: value for name, value in given.items() if value is not None})
    fields.update(args.extra_body or {})
    return fields


def _saving(args: Namespace) -> Saving | None:
    if not (args.save_result or args.append_result):
        if args.save_detailed or args.result_dir or args.result_filename:
            print("No file will be written without --save-result.", file=sys.stderr)
        return None
    return Saving(
        folder=args.result_dir or Path(),
        filename=args.result_filename,
        append=args.append_result,
        detailed=args.save_detailed,
        label=args.label,
        metadata=dict(args.metadata or ()),
    )
