"""Calculates a benchmark's metrics, under the keys of vLLM's result file."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.bench.config import ReportConfig
from stoker.bench.load import LoadResult
from stoker.bench.request import RequestResult

# What each successful request adds to a metric, in seconds.
_SAMPLES: dict[str, Callable[[RequestResult], list[float]]] = {
    "ttft": lambda result: [result.ttft],
    "tpot": lambda result: [result.tpot] if result.output_len > 1 else [],
    "itl": lambda result: result.itls,
    "e2el": lambda result: [result.latency],
    "client_queue_time": lambda result: [result.queue_time],
    "e2el_including_client_queue": lambda result: [result.queue_time + result.latency],
}


def calculate_metrics(
    run: LoadResult, report: ReportConfig, is_pooling: bool = False
) -> dict[str, Any]:
    """Return throughput and latency statistics, over the requests that succeeded."""
    succeeded = [result for result in run.results if not result.error]
    total_input = sum(result.input_tokens for result in succeeded)
    total_output = sum(result.output_len for result in succeeded)
    num_within_slo = sum(_meets_slo(result, report.goodput_ms) for result in succeeded)
    metrics: dict[str, Any] = {
        "duration": run.duration_seconds,
        "completed": len(succeeded),
        "failed": len(run.results) - len(succeeded),
        "total_input_tokens": total_input,
        "request_throughput": len(succeeded) / run.duration_seconds,
        "request_goodput": num_within_slo / run.duration_seconds if report.goodput_ms else None,
        "total_token_throughput": (total_input + total_output) / run.duration_seconds,
        "latencies": [result.latency for result in run.results],
        "queue_times": [result.queue_time for result in run.results],
    }
    if is_pooling:
        num_inputs = sum(result.request.num_inputs for result in succeeded)
        metrics["total_input_sequences"] = num_inputs
        metrics["input_sequence_throughput"] = num_inputs / run.duration_seconds
    else:
        peak_chunks, peak_requests = _peaks_per_second(succeeded)
        metrics["total_output_tokens"] = total_output
        metrics["output_throughput"] = total_output / run.duration_seconds
        metrics["max_output_tokens_per_s"] = float(peak_chunks)
        metrics["max_concurrent_requests"] = peak_requests
        metrics["rtfx"] = 0.0  # An audio metric, which readers of the file expect to find.
    for metric in report.metrics:
        samples = [sample for result in succeeded for sample in _SAMPLES[metric](result)]
        ms = 1000 * np.array(samples or [0.0])
        metrics[f"mean_{metric}_ms"] = float(ms.mean())
        metrics[f"median_{metric}_ms"] = float(np.median(ms))
        metrics[f"std_{metric}_ms"] = float(ms.std())
        for rank in report.percentiles:
            metrics[f"p{rank:g}_{metric}_ms"] = float(np.percentile(ms, rank))
    return metrics


def _meets_slo(result: RequestResult, limits_ms: Mapping[str, float]) -> bool:
    """Whether a request counts towards goodput."""
    return all(
        1000 * seconds <= limit
        for metric, limit in limits_ms.items()
        for seconds in _SAMPLES[metric](result)
    )


def _peaks_per_second(results: Sequence[RequestResult]) -> tuple[int, int]:
    """Return the most chunks that arrived, and the most requests open, in any one second."""
    if not results:
        return 0, 0
    start = min(result.start_time for result in results)
    chunks = Counter(int(time - start) for result in results for time in result.chunk_times)
    open_requests = Counter(
        second
        for result in results
        for second in range(int(result.start_time - start), int(result.chunk_times[-1] - start) + 1)
    )
    return max(chunks.values()), max(open_requests.values())
