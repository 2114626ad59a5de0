"""The Prometheus metrics of HTTP, the processes and the KV store. The engine has its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import get_args

from stoker import system
from stoker.api.metrics.processes import ProcessSampler
from stoker.engine.metrics import Family, Merge, Series, counter, gauge, histogram
from stoker.engine.stats import Histogram
from stoker.ipc.store_messages import (
    LATENCY_BUCKETS_SECONDS,
    LatencyHistogram,
    StoreReport,
    TierState,
)

_HTTP_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_HTTP_BUCKETS = (0.1, 0.5, 1)
_FINE_HTTP_BUCKETS = (
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75),
    *(1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5, 10, 30, 60),
)


def _unlabeled(value: float | Histogram) -> Series:
    return [({}, value)]


class HttpStats:
    """Counts HTTP requests. No label holds a client's text, so no client can add series."""

    def __init__(self) -> None:
        self.overflow_connections = 0
        self._requests: Counter[tuple[str, str, str]] = Counter()
        self._durations: dict[tuple[str, str], Histogram] = defaultdict(
            lambda: Histogram(_HTTP_BUCKETS)
        )
        self._all_durations = Histogram(_FINE_HTTP_BUCKETS)

    def record(self, route: str | None, method: str, status: int, seconds: float) -> None:
        """Count a finished request. `route` is a path template, or None if no route matched."""
        handler = route or "none"
        if method not in _HTTP_METHODS:
            method = "other"
        self._requests[handler, method, f"{status // 100}xx"] += 1
        self._durations[handler, method].observe(seconds)
        self._all_durations.observe(seconds)

    def families(self) -> Iterator[Family]:
        requests: Series = [
            ({"handler": handler, "method": method, "status": status}, count)
            for (handler, method, status), count in self._requests.items()
        ]
        durations: Series = [
            ({"handler": handler, "method": method}, values)
            for (handler, method), values in self._durations.items()
        ]
        yield counter("http_requests", "HTTP requests, by route, method and status.", requests)
        yield histogram(
            "http_request_duration_seconds", "HTTP request latency, by route and method.", durations
        )
        yield histogram(
            "http_request_duration_highr_seconds",
            "HTTP request latency over all routes, in finer buckets.",
            _unlabeled(self._all_durations),
        )
        yield counter(
            "stoker_overflow_connections",
            "Connections accepted past the limit of open files.",
            _unlabeled(self.overflow_connections),
        )


def server_counters(
    processes: ProcessSampler, dropped_log_lines: int, dropped_incident_files: int
) -> Iterator[Family]:
    """The counters that any API server reads for the whole server."""
    # The sum may dip while a process is being reaped, which Merge.PEAK hides.
    cpu_seconds = sum(each.cpu_seconds + each.reaped_cpu_seconds for each in processes.samples)
    yield counter(
        "process_cpu_seconds",
        "CPU time of all processes, including those that have exited.",
        _unlabeled(cpu_seconds),
        Merge.PEAK,
    )
    yield counter(
        "stoker_log_lines_dropped",
        "Log lines dropped because writing stalled or failed.",
        _unlabeled(dropped_log_lines),
        Merge.PEAK,
    )
    yield counter(
        "stoker_incident_files_dropped",
        "Incident files dropped because writing stalled or failed.",
        _unlabeled(dropped_incident_files),
        Merge.PEAK,
    )


def process_metrics(processes: ProcessSampler) -> Iterator[Family]:
    """The metrics of the live processes. They are not merged across API servers."""
    samples = processes.samples
    resident = sum(each.memory_bytes for each in samples)
    virtual = sum(each.virtual_memory_bytes for each in samples)
    labeled = [({"role": each.role, "pid": str(each.pid)}, each) for each in samples]
    yield gauge(
        "process_resident_memory_bytes",
        "Resident memory of all processes. Shared pages count once.",
        _unlabeled(resident),
    )
    yield gauge(
        "process_virtual_memory_bytes", "Virtual memory of all processes.", _unlabeled(virtual)
    )
    yield gauge(
        "process_start_time_seconds",
        "When the server started, in seconds since the epoch.",
        _unlabeled(processes.start_time),
    )
    yield gauge(
        "process_open_fds",
        "Open file descriptors of the API server that answered.",
        _unlabeled(processes.open_files),
    )
    yield gauge(
        "process_max_fds",
        "The API server's limit of open file descriptors.",
        _unlabeled(system.open_file_limit()),
    )
    yield counter(
        "stoker_process_cpu_seconds",
        "CPU time of each process.",
        [(labels, each.cpu_seconds) for labels, each in labeled],
    )
    yield gauge(
        "stoker_process_memory_bytes",
        "Proportional set size of each process.",
        [(labels, each.memory_bytes) for labels, each in labeled],
    )


def kv_store_metrics(report: StoreReport) -> Iterator[Family]:
    """The KV store's metrics. Every API server gets the whole report, so they are not merged."""

    tiers = report.tiers

    def by_tier(values: list[int | None]) -> Series:
        pairs = zip(tiers, values, strict=True)
        return [({"tier": tier.name}, value) for tier, value in pairs if value is not None]

    states: Series = [
        ({"tier": tier.name, "state": state.replace(" ", "_")}, tier.state == state)
        for tier in tiers
        for state in get_args(TierState)
    ]
    yield gauge(
        "stoker_store_up", "1 while the KV store's process is running.", _unlabeled(report.is_up)
    )
    yield gauge("stoker_store_state", "1 for the state that a tier is in.", states)
    yield gauge(
        "stoker_store_used_bytes",
        "Bytes in a tier, if it counts them.",
        by_tier([tier.used_bytes for tier in tiers]),
    )
    yield gauge(
        "stoker_store_capacity_bytes",
        "The capacity of a tier.",
        by_tier([tier.capacity_bytes for tier in tiers]),
    )
    yield counter(
        "stoker_store_read_bytes",
        "Bytes read from a tier.",
        by_tier([tier.read_bytes for tier in tiers]),
    )
    yield counter(
        "stoker_store_written_bytes",
        "Bytes written to a tier.",
        by_tier([tier.written_bytes for tier in tiers]),
    )
    yield counter(
        "stoker_store_dropped_writes",
        "Entries that a tier could not store.",
        by_tier([tier.dropped_writes for tier in tiers]),
    )
    yield counter(
        "stoker_store_corrupt_entries",
        "Entries that failed their integrity checks.",
        by_tier([tier.corrupt_entries for tier in tiers]),
    )
    yield counter(
        "stoker_store_errors",
        "File system calls that failed.",
        by_tier([tier.errors for tier in tiers]),
    )
    yield counter(
        "stoker_store_late_loads",
        "Loads that missed their deadline, and whose tokens were recomputed.",
        _unlabeled(report.late_loads),
    )
    yield counter(
        "stoker_store_unsent_writes",
        "Entries that a worker dropped because its send queue was full.",
        _unlabeled(report.unsent_writes),
    )
    yield counter(
        "stoker_store_restarts", "Restarts of the KV store's process.", _unlabeled(report.restarts)
    )
    yield histogram(
        "stoker_store_lookup_seconds",
        "Time to find the longest stored prefix.",
        timings_series(report.lookups),
    )
    yield histogram(
        "stoker_store_load_seconds",
        "Time from the request for a prefix to its last block.",
        timings_series(report.loads),
    )


def timings_series(timings: LatencyHistogram) -> Series:
    values = Histogram(LATENCY_BUCKETS_SECONDS)
    values.counts = timings.counts
    values.sum = timings.total_seconds
    return _unlabeled(values)
