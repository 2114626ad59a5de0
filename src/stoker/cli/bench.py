"""`stoker bench serve`: turns the flags into a BenchmarkConfig, and runs it."""

import math
import os
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stoker.bench.config import (
    POOLING_ROUTES,
    BenchmarkConfig,
    Endpoint,
    LoadConfig,
    RampUp,
    ReportConfig,
    SaveConfig,
)
from stoker.cli import bench_flags as flags
from stoker.cli.bench_datasets import build_dataset
from stoker.cli.command_parser import check_server_url, read_api_key
from stoker.config import Secret
from stoker.errors import UsageError

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_ROUTES = {
    "openai-chat": "/v1/chat/completions",
    "openai": "/v1/completions",
    "vllm": "/v1/completions",
    **POOLING_ROUTES,
}


def main(argv: list[str]) -> int:
    benchmark = parse_benchmark_config(argv)
    # Imported late, so that --help and mistakes in the flags wait for neither NumPy nor aiohttp.
    from stoker.bench.serve import run_benchmark

    run_benchmark(benchmark)
    return 0


def parse_benchmark_config(argv: list[str]) -> BenchmarkConfig:
    """Parse the command line, and check the flags against each other."""
    args = flags.parse(argv)
    if args.skip_tokenizer_init and args.dataset_name != "custom":
        raise UsageError(
            f"The {args.dataset_name} dataset needs a tokenizer.", "Drop --skip-tokenizer-init."
        )
    id_prefix = args.request_id_prefix or f"bench-{os.urandom(4).hex()}-"
    if not id_prefix.isprintable():
        raise UsageError("--request-id-prefix holds a control character.")
    endpoint = _build_endpoint(args)
    _check_dataset_fits_backend(args, endpoint)
    # On the chat route the server applies the template.
    skips_template = args.skip_tokenizer_init or endpoint.is_chat or endpoint.is_pooling
    return BenchmarkConfig(
        backend=args.backend,
        endpoint=endpoint,
        model=args.model,
        served_model_name=args.served_model_name,
        tokenizer=args.tokenizer,
        tokenizer_mode="hf" if args.tokenizer_mode in ("hf", "slow") else "auto",
        skip_tokenizer_init=args.skip_tokenizer_init,
        ready_timeout_seconds=args.ready_check_timeout_sec,
        dataset=build_dataset(args, may_apply_template=not skips_template),
        num_prompts=max(0, args.num_prompts),
        num_warmups=args.num_warmups,
        load=_build_load_config(args),
        extra_body=_build_pooling_extra_body(args)
        if endpoint.is_pooling
        else _build_extra_body(args, endpoint),
        lora_modules=tuple(args.lora_modules or ()),
        is_lora_round_robin=args.lora_assignment == "round-robin",
        id_prefix=id_prefix,
        report=_build_report_config(args, endpoint),
        save=_build_save_config(args),
        show_progress=not args.disable_tqdm,
    )


def _build_endpoint(args: Namespace) -> Endpoint:
    return Endpoint(
        url=_build_url(args),
        is_chat=args.backend.endswith("-chat"),
        is_pooling=args.backend in POOLING_ROUTES,
        headers=_build_headers(args.header or []),
        insecure=args.insecure,
        timeout_seconds=args.request_timeout_sec,
    )


def _build_url(args: Namespace) -> str:
    host = f"[{args.host.strip('[]')}]" if ":" in args.host else args.host
    base: str = (args.base_url or f"{host}:{args.port}").strip().rstrip("/")
    if "://" not in base:
        base = f"http://{base}"
    route = "/" + (args.endpoint or _ROUTES[args.backend]).lstrip("/")
    if route.startswith(("/v1/", "/v2/")) or route == "/pooling":
        base = base.removesuffix("/v1")  # OpenAI's clients take a base URL with /v1.
    usage = "Write --base-url http://HOST:PORT, or --host HOST --port PORT."
    check_server_url(base + route, "--base-url", usage, "Use OPENAI_API_KEY or --header.")
    path = urlsplit(base + route).path.rstrip("/")
    expected = _find_backend(path)
    if expected and expected != _find_backend(_ROUTES[args.backend]):
        raise UsageError(
            f"--backend {args.backend} does not match the route {path}.",
            f"Use --backend {expected}, or drop --endpoint.",
        )
    return base + route


def _find_backend(path: str) -> str | None:
    """Return the first backend that speaks the protocol of a route, if its name is a known one."""
    for backend, route in _ROUTES.items():
        if path.endswith(route.removeprefix("/v1")):
            return backend
    return None


def _check_dataset_fits_backend(args: Namespace, endpoint: Endpoint) -> None:
    if (args.backend == "vllm-rerank") != (args.dataset_name == "random-rerank"):
        raise UsageError(
            "--backend vllm-rerank and --dataset-name random-rerank need each other.", "Pass both."
        )
    takes_batches = endpoint.is_pooling and not endpoint.is_chat
    if args.random_batch_size > 1 and not takes_batches:
        raise UsageError(
            f"--backend {args.backend} sends one prompt in a request.", "Drop --random-batch-size."
        )
    if args.random_batch_size > 1 and args.dataset_name not in ("random", "random-rerank"):
        raise UsageError(
            f"The {args.dataset_name} dataset has one prompt in a request.",
            "Drop --random-batch-size.",
        )


def _build_headers(pairs: list[str]) -> dict[str, Secret]:
    headers = {}
    if key := read_api_key():
        headers["Authorization"] = Secret(f"Bearer {key}")
    for number, pair in enumerate(pairs, 1):
        name, equals, value = (part.strip() for part in pair.partition("="))
        if not (equals and _HEADER_NAME.fullmatch(name) and value.isprintable()):
            raise UsageError(f"Header {number} of --header is not NAME=VALUE on one line.")
        headers[name.title()] = Secret(value)
    return headers


def _build_load_config(args: Namespace) -> LoadConfig:
    strategy = args.ramp_up_strategy
    start, end = args.ramp_up_start_rps, args.ramp_up_end_rps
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
        ramp = RampUp(strategy=strategy, start_rps=start, end_rps=end)
    return LoadConfig(
        request_rate=args.request_rate,
        burstiness=args.burstiness,
        ramp_up=ramp,
        max_concurrency=args.max_concurrency,
        seed=args.seed,
    )


def _build_extra_body(args: Namespace, endpoint: Endpoint) -> dict[str, Any]:
    """Return the fields to add to every request's body."""
    extra_body: dict[str, Any] = {}
    if not endpoint.is_chat:
        extra_body.update(repetition_penalty=1.0, logprobs=args.logprobs)
    elif args.logprobs is not None:
        extra_body.update(logprobs=True, top_logprobs=args.logprobs)
    if endpoint.is_chat and args.chat_template_kwargs:
        extra_body["chat_template_kwargs"] = args.chat_template_kwargs
    if args.ignore_eos or args.dataset_name == "random":
        extra_body["ignore_eos"] = True
    given = {name: getattr(args, name) for name in flags.SAMPLING}
    extra_body.update({name: value for name, value in given.items() if value is not None})
    extra_body.update(args.extra_body or {})
    return extra_body


def _build_pooling_extra_body(args: Namespace) -> dict[str, Any]:
    """Like `_build_extra_body`, for a backend that generates nothing."""
    extra_body: dict[str, Any] = {}
    if args.backend != "infinity-embeddings":
        # The default input length is more than most of these models take.
        extra_body["truncate_prompt_tokens"] = -1
    if args.backend == "openai-embeddings-chat" and args.chat_template_kwargs:
        extra_body["chat_template_kwargs"] = args.chat_template_kwargs
    extra_body.update(args.extra_body or {})
    return extra_body


def _build_report_config(args: Namespace, endpoint: Endpoint) -> ReportConfig:
    metrics = args.percentile_metrics
    if metrics is None:
        metrics = ("e2el",) if endpoint.is_pooling else flags.GENERATION_METRICS
    goodput_ms = dict(args.goodput or ())
    for metric in (*metrics, *goodput_ms):
        if endpoint.is_pooling and metric in flags.GENERATION_METRICS:
            raise UsageError(
                f"--backend {args.backend} generates no tokens, so it has no {metric}.", "Use e2el."
            )
    return ReportConfig(metrics=metrics, percentiles=args.metric_percentiles, goodput_ms=goodput_ms)


def _build_save_config(args: Namespace) -> SaveConfig | None:
    if not (args.save_result or args.append_result):
        if args.save_detailed or args.result_dir or args.result_filename:
            print("No file will be written without --save-result.", file=sys.stderr)
        return None
    return SaveConfig(
        directory=args.result_dir or Path(),
        filename=args.result_filename,
        append=args.append_result,
        detailed=args.save_detailed,
        label=args.label,
        metadata=dict(args.metadata or ()),
    )
