"""The arithmetic: replies in, figures out, under the keys of vLLM's result file."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.bench.load import Run
from stoker.bench.options import Report
from stoker.bench.reply import Reply

# What each successful reply adds to a metric, in seconds.
_SAMPLES: dict[str, Callable[[Reply], list[float]]] = {
    "ttft": lambda reply: [reply.ttft],
    "tpot": lambda reply: [reply.tpot] if reply.generated > 1 else [],
    "itl": lambda reply: reply.gaps,
    "e2el": lambda reply: [reply.latency],
    "client_queue_time": lambda reply: [reply.queue_time],
    "e2el_including_client_queue": lambda reply: [reply.queue_time + reply.latency],
}


def measure(run: Run, report: Report) -> dict[str, Any]:
    good = [reply for reply in run.replies if not reply.error]
    read = sum(reply.input_tokens for reply in good)
    written = sum(reply.generated for reply in good)
    in_time = sum(_meets(reply, report.goodput_ms) for reply in good)
    peak_chunks, peak_requests = _peaks(good)
    figures: dict[str, Any] = {
        "duration": run.seconds,
        "completed": len(good),
        "failed": len(run.replies) - len(good),
        "total_input_tokens": read,
        "total_output_tokens": written,
        "request_throughput": len(good) / run.seconds,
        "request_goodput": in_time / run.seconds if report.goodput_ms else None,
        "output_throughput": written / run.seconds,
        "total_token_throughput": (read + written) / run.seconds,
        "max_output_tokens_per_s": float(peak_chunks),
        "max_concurrent_requests": peak_requests,
        "rtfx": 0.0,  # A figure for audio, which readers of the file expect to find.
        "latencies": [reply.latency for reply in run.replies],
        "queue_times": [reply.queue_time for reply in run.replies],
    }
    for metric in report.metrics:
        ms = 1000 * np.array([s for reply in good for s in _SAMPLES[metric](reply)] or [0.0])
        figures[f"mean_{metric}_ms"] = float(ms.mean())
        figures[f"median_{metric}_ms"] = float(np.median(ms))
        figures[f"std_{metric}_ms"] = float(ms.std())
        for rank in report.percentiles:
            figures[f"p{rank:g}_{metric}_ms"] = float(np.percentile(ms, rank))
    return figures


def _meets(reply: Reply, limits_ms: Mapping[str, float]) -> bool:
    return all(
        1000 * seconds <= limit
        for metric, limit in limits_ms.items()
        for seconds in _SAMPLES[metric](reply)
    )


def _peaks(replies: Sequence[Reply]) -> tuple[int, int]:
    """The most chunks that arrived, and the most requests that were open, in any one second."""
    if not replies:
        return 0, 0
    start = min(reply.sent for reply in replies)
    chunks = Counter(int(time - start) for reply in replies for time in reply.chunk_times)
    requests = Counter(
        second
        for reply in replies
        for second in range(int(reply.sent - start), int(reply.chunk_times[-1] - start) + 1)
    )
    return max(chunks.values()), max(requests.values())
