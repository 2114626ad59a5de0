"""The store's report, for Prometheus."""

from collections.abc import Iterator
from itertools import accumulate
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from stoker.messages import STORE_SECONDS, StoreReport, TierState, Timings

_BY_TIER = (
    (GaugeMetricFamily, "used", "used_bytes", "Bytes held, where they are counted."),
    (GaugeMetricFamily, "capacity", "capacity_bytes", "The most that it may hold."),
    (CounterMetricFamily, "read_bytes", "read_bytes", "Bytes read."),
    (CounterMetricFamily, "written_bytes", "written_bytes", "Bytes written."),
    (CounterMetricFamily, "dropped", "dropped_writes", "Entries that it could not take."),
    (CounterMetricFamily, "corrupt", "corrupt_entries", "Entries that failed their checks."),
    (CounterMetricFamily, "errors", "errors", "Calls that the file system failed."),
)


def store_families(report: StoreReport) -> Iterator[Metric]:
    yield GaugeMetricFamily("stoker_store_up", "1 while the store's process runs.", report.up)
    states = GaugeMetricFamily("stoker_store_state", "1 for its state.", labels=["tier", "state"])
    for tier in report.tiers:
        for state in get_args(TierState):
            states.add_metric([tier.name, state.replace(" ", "_")], tier.state == state)
    yield states
    for kind, field, name, text in _BY_TIER:
        family = kind(f"stoker_store_{name}", text, labels=["tier"])
        for tier in report.tiers:
            if (value := getattr(tier, field)) is not None:
                family.add_metric([tier.name], value)
        yield family
    for name, text, count in (
        ("late_loads", "Loads that were given up, and computed.", report.late),
        ("unsent_writes", "Entries that a worker had no room to send.", report.unsent),
        ("restarts", "Times that the store's process was replaced.", report.restarts),
    ):
        yield CounterMetricFamily(f"stoker_store_{name}", text, count)
    yield _histogram("lookup", "Finding the longest stored prefix.", report.lookups)
    yield _histogram("load", "From asking for a prefix to the last of it.", report.loads)


def _histogram(name: str, text: str, timings: Timings) -> Metric:
    bounds = [*(str(float(bound)) for bound in STORE_SECONDS), "+Inf"]
    buckets = list(zip(bounds, accumulate(timings.counts), strict=True))
    return HistogramMetricFamily(f"stoker_store_{name}_seconds", text, buckets, timings.seconds)
