"""The text that ends a run: vLLM's table, which scripts parse, and the causes of failures."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.bench.options import Load, Report
from stoker.bench.reply import Reply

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


def table(figures: Mapping[str, Any], load: Load, report: Report) -> str:
    totals = {
        "Successful requests": figures["completed"],
        "Failed requests": figures["failed"],
        "Maximum request concurrency": load.concurrency,
        "Request rate configured (RPS)": float(load.rate) if math.isfinite(load.rate) else None,
        "Benchmark duration (s)": figures["duration"],
        "Total input tokens": figures["total_input_tokens"],
        "Total generated tokens": figures["total_output_tokens"],
        "Request throughput (req/s)": figures["request_throughput"],
        "Request goodput (req/s)": figures["request_goodput"],
        "Output token throughput (tok/s)": figures["output_throughput"],
        "Peak output token throughput (tok/s)": figures["max_output_tokens_per_s"],
        "Peak concurrent requests": float(figures["max_concurrent_requests"]),
        "Total token throughput (tok/s)": figures["total_token_throughput"],
    }
    lines = [f"{' Serving Benchmark Result ':=^{WIDTH}}"]
    lines += [_row(label, value) for label, value in totals.items() if value is not None]
    statistics = ["Mean", "Median", *(f"P{rank:g}" for rank in report.percentiles)]
    for metric, (name, title) in SECTIONS.items():
        if metric in report.metrics:
            lines.append(f"{title:-^{WIDTH}}")
            lines += [
                _row(f"{statistic} {name} (ms)", figures[f"{statistic.lower()}_{metric}_ms"])
                for statistic in statistics
            ]
    return "\n".join([*lines, "=" * WIDTH])


def _row(label: str, value: float) -> str:
    shown = f"{value:.2f}" if isinstance(value, float) else str(value)
    return f"{label + ':':<40} {shown:<10}"


def failures(replies: Sequence[Reply]) -> str:
    """One line for each cause, the commonest first. Empty if nothing failed."""
    errors = [reply.error for reply in replies if reply.error]
    if not errors:
        return ""
    counts = Counter(map(_cause, errors))
    examples = {_cause(error): error for error in reversed(errors)}
    lines = [f"{len(errors)} of {len(replies)} requests failed:"]
    lines += [f"{count:>6} x {examples[cause]}" for cause, count in counts.most_common(MAX_CAUSES)]
    if len(counts) > MAX_CAUSES:
        lines.append(f"{len(counts) - MAX_CAUSES} other causes; --save-detailed keeps them all.")
    return "\n".join(lines)


def _cause(error: str) -> str:
    """Messages that differ only in lengths or request ids have one cause."""
    kind, _, message = error.partition(":")
    return kind + re.sub(r"\b[a-f]*\d\w*", "#", message)
