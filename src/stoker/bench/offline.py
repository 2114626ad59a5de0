"""`bench latency` and `bench throughput`, which time `LLM.generate` on an engine of their own."""

import random
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from stoker.bench import result_file
from stoker.bench.config import FileDataset, LatencyConfig, OfflineConfig, ThroughputConfig
from stoker.bench.datasets.reader import Entry, read_entries
from stoker.bench.datasets.sampling import LoadedTokenizer, load_tokenizer, sample_requests
from stoker.config import Config
from stoker.entrypoints.llm import LLM
from stoker.errors import StokerError, UsageError
from stoker.lora.request import LoRARequest
from stoker.outputs import RequestOutput
from stoker.progress import count_progress, print_status
from stoker.sampling_params import SamplingParams

PERCENTILES = (10, 25, 50, 75, 90, 99)
MAX_RANDOM_TOKEN_ID = 10_000  # As in vLLM, whose figures these are compared with.


def run_latency(benchmark: LatencyConfig, config: Config) -> None:
    """Time one batch of random tokens again and again, and print and save the latencies."""
    with LLM(config) as llm:
        _check_output_path(benchmark.output_json, None, llm)
        _check_fits(benchmark.input_len, benchmark.output_len, llm)
        rng = np.random.default_rng(config.sampling.seed)
        num_ids = min(MAX_RANDOM_TOKEN_ID, llm.model_config.vocab_size)
        prompts = rng.integers(num_ids, size=(benchmark.batch_size, benchmark.input_len)).tolist()
        params = _build_params(benchmark, benchmark.output_len)

        def time_batches(label: str, count: int) -> list[float]:
            latencies = []
            with count_progress(label, count, 0) as advance:
                for _ in range(count):
                    seconds, _outputs = _time_generate(llm, prompts, params, use_tqdm=False)
                    latencies.append(seconds)
                    advance(1)
            return latencies

        print_status("Warming up...")
        time_batches("Warmup iterations", benchmark.num_iters_warmup)
        latencies = time_batches("Bench iterations", benchmark.num_iters)

    mean = float(np.mean(latencies))
    percentiles = dict(
        zip(PERCENTILES, np.percentile(latencies, PERCENTILES).tolist(), strict=True)
    )
    print(f"Avg latency: {mean} seconds")
    for rank, seconds in percentiles.items():
        print(f"{rank}% percentile latency: {seconds} seconds", flush=True)
    if benchmark.output_json:
        result = {"avg_latency": mean, "latencies": latencies, "percentiles": percentiles}
        result_file.write_offline_result(benchmark.output_json, config.model.name, result)


def run_throughput(benchmark: ThroughputConfig, config: Config) -> None:
    """Time one call with all the prompts of a dataset, and print and save the rates."""
    dataset = benchmark.dataset
    entries = read_entries(dataset) if isinstance(dataset, FileDataset) else []
    seed = config.sampling.seed or 0
    with LLM(config) as llm:
        dataset_path = dataset.path if isinstance(dataset, FileDataset) else None
        _check_output_path(benchmark.output_json, dataset_path, llm)
        tokenizer_dir = llm.llm_engine._engine_thread.startup_info.tokenizer_dir
        assert tokenizer_dir, "the command refuses --skip-tokenizer-init"
        tokenizer = load_tokenizer(tokenizer_dir, config.model.tokenizer_mode)

        def prepare(count: int, seed: int) -> dict[str, Any]:
            return _build_arguments(benchmark, config, llm, tokenizer, entries, count, seed)

        measured = prepare(benchmark.num_prompts, seed)
        if benchmark.num_warmups:
            print_status(f"Warming up with {benchmark.num_warmups} requests...")
            _time_generate(llm, **prepare(benchmark.num_warmups, seed + 1))
        seconds, outputs = _time_generate(llm, **measured)

    num_prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    num_output_tokens = sum(len(each.token_ids) for output in outputs for each in output.outputs)
    num_tokens = num_prompt_tokens + num_output_tokens
    print(
        f"Throughput: {len(outputs) / seconds:.2f} requests/s, "
        f"{num_tokens / seconds:.2f} total tokens/s, "
        f"{num_output_tokens / seconds:.2f} output tokens/s"
    )
    print(f"Total num prompt tokens:  {num_prompt_tokens}")
    print(f"Total num output tokens:  {num_output_tokens}", flush=True)
    if benchmark.output_json:
        result = {
            "elapsed_time": seconds,
            "num_requests": len(outputs),
            "total_num_tokens": num_tokens,
            "requests_per_second": len(outputs) / seconds,
            "tokens_per_second": num_tokens / seconds,
        }
        result_file.write_offline_result(benchmark.output_json, config.model.name, result)


def _build_arguments(
    benchmark: ThroughputConfig,
    config: Config,
    llm: LLM,
    tokenizer: LoadedTokenizer,
    entries: Sequence[Entry],
    count: int,
    seed: int,
) -> dict[str, Any]:
    """The arguments of `LLM.generate` for `count` requests of the dataset."""
    requests = sample_requests(benchmark.dataset, entries, tokenizer, count, seed)
    for request in requests:
        _check_fits(request.prompt_len, request.max_tokens, llm)
    return {
        "prompts": [request.prompt for request in requests],
        "sampling_params": [_build_params(benchmark, request.max_tokens) for request in requests],
        "lora_request": _assign_adapters(benchmark, config, len(requests), seed),
    }


def _assign_adapters(
    benchmark: ThroughputConfig, config: Config, count: int, seed: int
) -> list[LoRARequest] | None:
    """An adapter for each request: as in vLLM, --lora-path under one of --max-loras names."""
    if not (config.lora and benchmark.lora_path):
        return None
    numbers = range(1, config.lora.max_loras + 1)
    adapters = [LoRARequest(str(number), number, benchmark.lora_path) for number in numbers]
    if benchmark.is_lora_round_robin:
        return list(islice(cycle(adapters), count))
    return random.Random(seed).choices(adapters, k=count)


def _build_params(benchmark: OfflineConfig, max_tokens: int) -> SamplingParams:
    return SamplingParams(
        n=benchmark.n, ignore_eos=True, max_tokens=max_tokens, detokenize=benchmark.detokenize
    )


def _time_generate(llm: LLM, *args: Any, **kwargs: Any) -> tuple[float, list[RequestOutput]]:
    """Call `generate`, and return its seconds and outputs. A failure would flatter the figures."""
    start = time.perf_counter()
    outputs = llm.generate(*args, **kwargs)
    seconds = time.perf_counter() - start
    reasons = [each.finish_reason for output in outputs for each in output.outputs]
    if num_failed := len(reasons) - reasons.count("length"):
        raise StokerError(
            f"{num_failed:,} of {len(reasons):,} outputs ended early, so there is no result.",
            "The log says why.",
        )
    return seconds, outputs


def _check_fits(input_len: int, output_len: int, llm: LLM) -> None:
    """Refuse a request whose output the engine would shorten."""
    max_model_len = llm.model_config.max_model_len
    if input_len + output_len > max_model_len:
        raise UsageError(
            f"A request has {input_len:,} prompt and {output_len:,} output tokens, "
            f"but the context is {max_model_len:,} tokens.",
            "Shorten the requests, or raise --max-model-len.",
        )


def _check_output_path(path: Path | None, dataset_path: Path | None, llm: LLM) -> None:
    if path:
        startup = llm.llm_engine._engine_thread.startup_info
        names = filter(None, (*startup.model_dirs, startup.tokenizer_dir))
        remedy = result_file.CHOOSE_ANOTHER_JSON
        result_file.check_destination(path, dataset_path, list(map(Path, names)), remedy)
