"""Formats the end of a run: vLLM's table, which scripts parse, and the causes of failures."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.bench.config import LoadConfig, ReportConfig
from stoker.bench.request import RequestResult

WIDTH = 50
MAX_CAUSES = 8
SECTIONS = {
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-token Latency"),
    "e2el": ("E2EL", "End-to-end Latency"),
    "client_queue_time": ("Client Queue Time", "Client-side Queueing"),
    "e2el_including_client_queue": (
        "E2EL incl. Client Queue",
        "Queue-inclusive End-to-end Latency",
    ),
}


def format_table(metrics: Mapping[str, Any], load: LoadConfig, report: ReportConfig) -> str:
    """Format the metrics exactly as `vllm bench serve` does. A row without a value is left out."""
    peak_requests = metrics.get("max_concurrent_requests")
    totals = {
        "Successful requests": metrics["completed"],
        "Failed requests": metrics["failed"],
        "Maximum request concurrency": load.max_concurrency,
        "Request rate configured (RPS)": float(load.request_rate)
        if math.isfinite(load.request_rate)
        else None,
        "Benchmark duration (s)": metrics["duration"],
        "Total input tokens": metrics["total_input_tokens"],
        "Total generated tokens": metrics.get("total_output_tokens"),
        "Request throughput (req/s)": metrics["request_throughput"],
        "Input throughput (inputs/s)": metrics.get("input_sequence_throughput"),
        "Request goodput (req/s)": metrics["request_goodput"],
        "Output token throughput (tok/s)": metrics.get("output_throughput"),
        "Peak output token throughput (tok/s)": metrics.get("max_output_tokens_per_s"),
        "Peak concurrent requests": None if peak_requests is None else float(peak_requests),
        "Total token throughput (tok/s)": metrics["total_token_throughput"],
    }
    lines = [f"{' Serving Benchmark Result ':=^{WIDTH}}"]
    lines += [_format_row(label, value) for label, value in totals.items() if value is not None]
    statistics = ["Mean", "Median", *(f"P{rank:g}" for rank in report.percentiles)]
    for metric, (name, title) in SECTIONS.items():
        if metric in report.metrics:
            lines.append(f"{title:-^{WIDTH}}")
            lines += [
                _format_row(f"{statistic} {name} (ms)", metrics[f"{statistic.lower()}_{metric}_ms"])
                for statistic in statistics
            ]
    return "\n".join([*lines, "=" * WIDTH])


def _format_row(label: str, value: float) -> str:
    shown = f"{value:.2f}" if isinstance(value, float) else str(value)
    return f"{label + ':':<40} {shown:<10}"


def format_failures(results: Sequence[RequestResult]) -> str:
    """Format one line for each cause of failure, the commonest first, or "" if nothing failed."""
    errors = [result.error for result in results if result.error]
    if not errors:
        return ""
    counts = Counter(map(_error_cause, errors))
    examples = {_error_cause(error): error for error in reversed(errors)}
    lines = [f"{len(errors)} of {len(results)} requests failed:"]
    lines += [f"{count:>6} x {examples[cause]}" for cause, count in counts.most_common(MAX_CAUSES)]
    if len(counts) > MAX_CAUSES:
        lines.append(f"{len(counts) - MAX_CAUSES} other causes; --save-detailed keeps them all.")
    return "\n".join(lines)


def _error_cause(error: str) -> str:
    """Reduce an error to its cause, so that those differing in lengths or request ids match."""
    kind, _, message = error.partition(":")
    return kind + re.sub(r"\b[a-f]*\d\w*", "#", message)
