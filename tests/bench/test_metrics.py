"""The benchmark's metrics, table and arrival times."""

import math
from itertools import pairwise

import pytest

from stoker.bench.config import LoadConfig, RampUp, ReportConfig
from stoker.bench.load import LoadResult, arrival_times
from stoker.bench.metrics import calculate_metrics
from stoker.bench.report import format_failures, format_table
from stoker.bench.request import RequestResult, SampleRequest

PROMPT = SampleRequest("", prompt_len=10, max_tokens=5)
RUN = LoadResult(
    [
        # Five tokens in three chunks: TPOT follows the tokens, and ITL the chunks.
        RequestResult(PROMPT, 100.0, chunk_times=[100.25, 100.5, 101.25], output_tokens=5),
        RequestResult(
            PROMPT, 100.5, chunk_times=[101.25, 101.75], output_tokens=2, reported_input_tokens=12
        ),
        RequestResult(PROMPT, 101.0, chunk_times=[101.5], output_tokens=1, queue_time=0.75),
        RequestResult(PROMPT, 100.0, chunk_times=[101.5, 109.0], output_tokens=2, error="Cut."),
    ],
    duration_seconds=4.0,
)
TABLE = """\
============ Serving Benchmark Result ============
Successful requests:                     3
Failed requests:                         1
Maximum request concurrency:             3
Request rate configured (RPS):           2.00
Benchmark duration (s):                  4.00
Total input tokens:                      32
Total generated tokens:                  8
Request throughput (req/s):              0.75
Request goodput (req/s):                 0.50
Output token throughput (tok/s):         2.00
Peak output token throughput (tok/s):    4.00
Peak concurrent requests:                3.00
Total token throughput (tok/s):          10.00
---------------Time to First Token----------------
Mean TTFT (ms):                          500.00
Median TTFT (ms):                        500.00
P99.9 TTFT (ms):                         749.50
-----Time per Output Token (excl. 1st token)------
Mean TPOT (ms):                          375.00
Median TPOT (ms):                        375.00
P99.9 TPOT (ms):                         499.75
---------------Inter-token Latency----------------
Mean ITL (ms):                           500.00
Median ITL (ms):                         500.00
P99.9 ITL (ms):                          749.50
----------------End-to-end Latency----------------
Mean E2EL (ms):                          1000.00
Median E2EL (ms):                        1250.00
P99.9 E2EL (ms):                         1250.00
=================================================="""


def test_the_table_holds_the_metrics_of_successful_requests() -> None:
    names = ("e2el", "itl", "tpot", "ttft")
    report = ReportConfig(metrics=names, percentiles=(99.9,), goodput_ms={"ttft": 500})

    text = format_table(
        calculate_metrics(RUN, report), LoadConfig(request_rate=2, max_concurrency=3), report
    )

    assert [line.rstrip() for line in text.split("\n")] == TABLE.split("\n")


def test_metrics_that_only_the_file_shows() -> None:
    metrics = calculate_metrics(
        RUN, ReportConfig(metrics=("tpot", "client_queue_time"), percentiles=(75.0,))
    )

    assert metrics["std_tpot_ms"] == 125
    assert metrics["p75_tpot_ms"] == 437.5
    assert metrics["mean_client_queue_time_ms"] == 250
    assert metrics["latencies"] == [1.25, 1.25, 0.5, 9.0]
    assert metrics["request_goodput"] is None
    assert "mean_ttft_ms" not in metrics


@pytest.mark.parametrize(
    ("limits", "good"),
    [({"tpot": 250}, 2), ({"tpot": 0}, 1), ({"e2el": 1250}, 3), ({"ttft": 250, "e2el": 500}, 0)],
)
def test_goodput_counts_requests_that_meet_every_limit(limits: dict[str, float], good: int) -> None:
    metrics = calculate_metrics(RUN, ReportConfig(metrics=(), percentiles=(), goodput_ms=limits))

    assert metrics["request_goodput"] == good / 4


def test_failures_that_differ_only_in_numbers_share_a_line() -> None:
    errors = ["HTTP 503: busy", "HTTP 400: 17 tokens", "HTTP 400: 2048 tokens", "HTTP 500: busy"]

    lines = format_failures(
        [RequestResult(PROMPT, 0, error=error) for error in [*errors, ""]]
    ).split("\n")

    assert [line.strip() for line in lines] == [
        "4 of 5 requests failed:",
        "2 x HTTP 400: 17 tokens",
        "1 x HTTP 503: busy",
        "1 x HTTP 500: busy",
    ]


@pytest.mark.parametrize("burstiness", [0.25, 1.0, 16.0])
def test_arrivals_keep_the_rate_and_spread_as_a_gamma(burstiness: float) -> None:
    load = LoadConfig(request_rate=50, burstiness=burstiness, seed=3)

    times = arrival_times(load, 5000)

    assert times == arrival_times(load, 5000)
    assert times[-1] == pytest.approx(100)
    variance = sum((50 * (b - a) - 1) ** 2 for a, b in pairwise(times)) / len(times)
    assert variance == pytest.approx(1 / burstiness, rel=0.15)


@pytest.mark.parametrize(
    ("load", "times"),
    [
        (LoadConfig(), [0, 0, 0]),
        (LoadConfig(request_rate=2, burstiness=math.inf), [0.5, 1, 1.5]),
        (
            LoadConfig(
                ramp_up=RampUp(strategy="linear", start_rps=1, end_rps=4), burstiness=math.inf
            ),
            [1, 1.4, 1.65],
        ),
        (
            LoadConfig(
                ramp_up=RampUp(strategy="exponential", start_rps=1, end_rps=4), burstiness=math.inf
            ),
            [1, 1.5, 1.75],
        ),
    ],
)
def test_even_arrivals(load: LoadConfig, times: list[float]) -> None:
    assert arrival_times(load, 3) == pytest.approx(times)
