"""The flags of the `stoker bench` commands, each with the check of its own value."""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.bench.config import POOLING_ROUTES
from stoker.cli.command_parser import CommandParser

BACKENDS = ("openai", "vllm", "openai-chat", *POOLING_ROUTES)
DATASETS = ("random", "random-rerank", "prefix_repetition", "sharegpt", "custom")
OFFLINE_DATASETS = ("random", "prefix_repetition", "sharegpt", "custom")
METRICS = ("ttft", "tpot", "itl", "e2el", "client_queue_time", "e2el_including_client_queue")
GENERATION_METRICS = ("ttft", "tpot", "itl")
GOODPUT_METRICS = ("ttft", "tpot", "e2el")
SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = CommandParser(
        prog="stoker bench serve",
        usage="%(prog)s [flags]",
        description="Measure the throughput and latency of any OpenAI-compatible server. "
        "An API key is read from OPENAI_API_KEY.",
    )
    for add_group in (
        _add_target_flags,
        _add_load_flags,
        _add_serve_dataset_flags,
        _add_sampling_flags,
        _add_report_flags,
    ):
        add_group(parser)
    stray = "Name the model with --model, and quote values that hold spaces."
    return parser.parse(argv, stray, {"--api-key": "Put the key in OPENAI_API_KEY."})


def build_latency_parser() -> CommandParser:
    parser = _build_offline_parser("latency", "Measure how long one batch of requests takes.")
    add = _add_group(parser, "load")
    add("--input-len", "N", "prompt tokens", type=_positive, default=32)
    add("--output-len", "N", "output tokens", type=_positive, default=128)
    add("--batch-size", "N", "prompts in the batch", type=_positive, default=8)
    add("--num-iters-warmup", "N", "unmeasured runs of the batch", type=_count, default=10)
    add("--num-iters", "N", "measured runs of the batch", type=_positive, default=30)
    return parser


def build_throughput_parser() -> CommandParser:
    parser = _build_offline_parser("throughput", "Measure the throughput on a dataset's prompts.")
    add = _add_group(parser, "load")
    add("--num-prompts", "N", "requests to run; 0 for all of a file", type=int, default=1000)
    add("--num-warmups", "N", "unmeasured requests, from the next seed", type=_count, default=0)
    add("--lora-path", "PATH", "an adapter, which gets --max-loras names; needs --enable-lora")
    _add_lora_assignment_flag(add)
    add("--prefix-len", "N", "the same as --random-prefix-len", type=_count, default=0)
    add("--backend", "NAME", "", type=_one_of(("vllm",)))
    add("--async-engine", None, "")
    add("--prequeue-requests", None, "")  # Every prompt is always tokenized before any runs.
    names = f"{', '.join(OFFLINE_DATASETS)} (default: random, or sharegpt with --dataset-path)"
    _add_dataset_flags(parser, names, type=_one_of(OFFLINE_DATASETS))
    parser.set_defaults(random_batch_size=1)
    return parser


def _build_offline_parser(command: str, purpose: str) -> CommandParser:
    """A parser with the flags that the benchmarks with an engine of their own have in common."""
    parser = CommandParser(
        prog=f"stoker bench {command}",
        usage="%(prog)s --model MODEL [flags] [flags of stoker serve]",
        description=f"{purpose} It starts an engine of its own, and uses no HTTP.",
        allow_abbrev=False,  # A prefix may be one of the engine's flags.
    )
    add = _add_group(parser, "outputs")
    add("--n", "N", "outputs for each prompt", type=_positive, default=1)
    add("--disable-detokenize", None, "leave the outputs as token ids")
    add("--output-json", "FILE", "also write the result to this file", type=_path)
    return parser


def _add_group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """Add a help group, and return a function that adds a flag to it."""
    group = parser.add_argument_group(title)

    def add(flag: str, metavar: str | None, text: str, **options: Any) -> None:
        """Add a flag. One without a metavar is a switch, and one without text is hidden."""
        if text and "default" in options:
            text += " (default: %(default)s)"
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        group.add_argument(flag, help=text or argparse.SUPPRESS, **kind, **options)

    return add


def _add_target_flags(parser: argparse.ArgumentParser) -> None:
    add = _add_group(parser, "target")
    add("--backend", "NAME", ", ".join(BACKENDS), type=_one_of(BACKENDS), default="openai")
    add("--base-url", "URL", "the server, in place of --host and --port")
    add("--host", "HOST", "the server's host", default="127.0.0.1")
    add("--port", "PORT", "the server's port", type=_port, default=8000)
    add("--endpoint", "PATH", "the route (default: the backend's)")
    add("--model", "NAME", "the model (default: the first that the server lists)")
    add("--served-model-name", "NAME", "the name to send, if it differs from --model")
    add("--tokenizer", "NAME", "a directory or model id (default: the model's)")
    modes = _one_of(("auto", "hf", "slow", "mistral"))
    add("--tokenizer-mode", "MODE", "hf counts tokens exactly as transformers does", type=modes)
    add("--skip-tokenizer-init", None, "use no tokenizer; for the custom dataset")
    add("--header", "K=V", "extra request headers", nargs="*", action="extend")
    add("--insecure", None, "do not verify the server's TLS certificate")
    add(
        "--ready-check-timeout-sec", "S", "wait for the server to answer", type=_duration, default=0
    )
    add("--request-timeout-sec", "S", "fail a request after this long", type=_rate, default=21600)
    # Accepted because scripts pass it. No code is run from a tokenizer's directory.
    add("--trust-remote-code", None, "")


def _add_load_flags(parser: argparse.ArgumentParser) -> None:
    add = _add_group(parser, "load")
    add("--num-prompts", "N", "requests to send; 0 for all of a file", type=int, default=1000)
    add("--request-rate", "RPS", "mean requests per second", type=_rate, default=math.inf)
    add("--burstiness", "X", "1 is Poisson, less is burstier, inf is even", type=_rate, default=1.0)
    add("--max-concurrency", "N", "maximum requests in flight", type=_positive)
    add("--num-warmups", "N", "unmeasured repeats of the first prompt", type=_count, default=0)
    add("--seed", "N", "seeds prompts and arrivals", type=_seed, default=0)
    strategy = _one_of(("linear", "exponential"))
    add("--ramp-up-strategy", "NAME", "linear or exponential", type=strategy)
    add("--ramp-up-start-rps", "RPS", "the rate at the first request", type=_finite_rate)
    add("--ramp-up-end-rps", "RPS", "the rate at the last request", type=_finite_rate)


def _add_serve_dataset_flags(parser: argparse.ArgumentParser) -> None:
    _add_dataset_flags(parser, ", ".join(DATASETS), type=_one_of(DATASETS), default="random")
    add = _add_group(parser, "data: pooling")
    add("--random-batch-size", "N", "inputs in a pooling request", type=_positive, default=1)
    add("--no-reranker", None, "for random-rerank: the model embeds the query on its own")


def _add_dataset_flags(parser: argparse.ArgumentParser, names: str, **name_options: Any) -> None:
    """Add the flags of every dataset. The other arguments describe --dataset-name."""
    add = _add_group(parser, "data")
    add("--dataset-name", "NAME", names, **name_options)
    add("--input-len", "N", "overrides --random-input-len", type=_count)
    add("--output-len", "N", "overrides any dataset's output length", type=_length)
    add("--disable-shuffle", None, "keep prompts in their order")
    add("--no-stream", None, "")  # Concerns only how vLLM downloads a dataset.

    add = _add_group(parser, "data: random")
    add("--random-input-len", "N", "prompt tokens", type=_count, default=1024)
    add("--random-output-len", "N", "output tokens", type=_positive, default=128)
    add(
        "--random-range-ratio",
        "R",
        "lengths vary by this fraction",
        type=_range_ratios,
        default="0",
    )
    add("--random-prefix-len", "N", "shared tokens before each prompt", type=_count, default=0)

    add = _add_group(parser, "data: prefix_repetition")
    add("--prefix-repetition-prefix-len", "N", "shared tokens", type=_count, default=256)
    add("--prefix-repetition-suffix-len", "N", "unshared tokens", type=_count, default=256)
    add("--prefix-repetition-num-prefixes", "N", "distinct prefixes", type=_positive, default=10)
    add("--prefix-repetition-output-len", "N", "output tokens", type=_positive, default=128)

    add = _add_group(parser, "data: sharegpt and custom")
    add("--dataset-path", "FILE", "a JSON array or JSON Lines", type=_path)
    add("--sharegpt-output-len", "N", "output tokens (default: the answer's)", type=_length)
    add("--custom-output-len", "N", "output tokens; -1 for each line's", type=_length, default=256)
    add("--skip-chat-template", None, "send custom prompts as they are")
    add("--chat-template-kwargs", "JSON", "variables for the chat template", type=_json_object)
    add("--no-oversample", None, "do not repeat prompts to reach --num-prompts")


def _add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    add = _add_group(parser, "sampling (sent only when given)")
    for name in SAMPLING:
        metavar, kind = ("N", int) if name == "top_k" else ("X", _finite)
        add(f"--{name.replace('_', '-')}", metavar, f"the request's {name}", type=kind)
    add("--logprobs", "N", "top logprobs to return for each token", type=_count)
    add("--ignore-eos", None, "generate the full length; always on for random")
    add("--extra-body", "JSON", "more request fields, which override the others", type=_json_object)
    add("--lora-modules", "NAME", "adapters to spread the requests over", nargs="+")
    _add_lora_assignment_flag(add)
    add("--request-id-prefix", "TEXT", "prefix of each X-Request-Id")


def _add_lora_assignment_flag(add: Callable[..., None]) -> None:
    assignment = _one_of(("random", "round-robin"))
    add("--lora-assignment", "NAME", "random or round-robin", type=assignment, default="random")


def _add_report_flags(parser: argparse.ArgumentParser) -> None:
    add = _add_group(parser, "report")
    metrics = _list_of(_one_of(METRICS))
    ranks = _list_of(_percentile)
    defaults = "(default: ttft,tpot,itl), or for a pooling backend e2el"
    add("--percentile-metrics", "LIST", f"{', '.join(METRICS)} {defaults}", type=metrics)
    add("--metric-percentiles", "LIST", "percentiles to report", type=ranks, default="99")
    add("--goodput", "METRIC:MS", "limits on ttft, tpot and e2el", type=_goodput_limit, nargs="+")
    add("--save-result", None, "write the result as JSON")
    add("--append-result", None, "add the result to the file as one more line")
    add("--save-detailed", None, "include each request's times, text and error")
    add("--result-dir", "DIR", "directory for the result file", type=_path)
    add("--result-filename", "NAME", "name of the file (default: made from the settings)")
    add("--label", "TEXT", "prefix of the default file name")
    add("--metadata", "K=V", "extra keys for the file", type=_key_value, nargs="*", action="extend")
    add("--disable-tqdm", None, "show no progress")


def _number(
    kind: type[int] | type[float], wanted: str, is_valid: Callable[[float], bool]
) -> Callable[[str], float]:
    """Make an argparse type for numbers that pass `is_valid`. `wanted` describes them."""

    def convert(text: str) -> float:
        try:
            if is_valid(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"expected {wanted}, not {text!r}")

    return convert


_count = _number(int, "a whole number, 0 or more", lambda n: n >= 0)
_positive = _number(int, "a whole number, 1 or more", lambda n: n >= 1)
_length = _number(int, "a whole number, 1 or more, or -1", lambda n: n >= 1 or n == -1)
_port = _number(int, "a port from 1 to 65535", lambda n: 1 <= n <= 65535)
_seed = _number(int, "a whole number from 0 to 4294967295", lambda n: 0 <= n < 2**32)
_finite = _number(float, "a number", math.isfinite)
_duration = _number(float, "a number, 0 or more", lambda x: 0 <= x < math.inf)
_rate = _number(float, "a number above 0, or inf", lambda x: x > 0)
_finite_rate = _number(float, "a number above 0", lambda x: 0 < x < math.inf)
_ratio = _number(float, "a ratio of at least 0 and below 1", lambda x: 0 <= x < 1)
_percentile = _number(float, "a percentile from 0 to 100", lambda x: 0 <= x <= 100)


def _one_of(names: tuple[str, ...]) -> Callable[[str], str]:
    def convert(text: str) -> str:
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is not supported; use {', '.join(names)}")
        return text

    return convert


def _list_of(convert: Callable[[str], Any]) -> Callable[[str], tuple[Any, ...]]:
    return lambda text: tuple(convert(part.strip()) for part in text.split(",") if part.strip())


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("expected a JSON object")
    return value


def _range_ratios(text: str) -> tuple[float, float]:
    """Parse one range ratio for both prompts and outputs, or one for each as JSON."""
    if not text.lstrip().startswith("{"):
        return _ratio(text), _ratio(text)
    both = _json_object(text)
    if both.keys() != {"input", "output"}:
        raise argparse.ArgumentTypeError('expected the keys "input" and "output"')
    return _ratio(str(both["input"])), _ratio(str(both["output"]))


def _goodput_limit(text: str) -> tuple[str, float]:
    metric, colon, milliseconds = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError(f"expected METRIC:MS, such as ttft:500, not {text!r}")
    return _one_of(GOODPUT_METRICS)(metric), _duration(milliseconds)


def _key_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key.strip(), value.strip()
