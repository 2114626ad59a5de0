"""Messages between the supervisor and the KV store's process.

The supervisor forwards each StoreReport to the API servers, for /metrics and the status page,
which reads the encoded names.
"""

from bisect import bisect_left
from typing import Final, Literal, get_args

from msgspec import Struct, field

from stoker.config import KVStoreConfig

# These are the values of the `state` label of stoker_store_state, with "_" for a space.
TierState = Literal["starting", "ok", "read-only", "set aside"]
OFFLINE: Final = "set aside"
# How a transfer from a prefill server ended. These are metric label values too.
TransferOutcome = Literal["complete", "incomplete", "late", "unreachable", "refused", "corrupt"]

LATENCY_BUCKETS_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


class TierReport(Struct):
    """The state and the counters of one tier: host memory, or one directory."""

    name: str  # "memory", or the directory's path.
    state: TierState = "ok"
    used_bytes: int | None = field(default=None, name="used")  # None if the tier does not count it.
    capacity_bytes: int | None = field(default=None, name="capacity")
    read_bytes: int = 0
    written_bytes: int = 0
    dropped_writes: int = field(default=0, name="dropped")
    corrupt_entries: int = field(default=0, name="corrupt")
    errors: int = 0


class LatencyHistogram(Struct):
    """A histogram of durations over LATENCY_BUCKETS_SECONDS. Its counts are not cumulative."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKETS_SECONDS) + 1))
    total_seconds: float = field(default=0, name="seconds")

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(LATENCY_BUCKETS_SECONDS, seconds)] += 1
        self.total_seconds += seconds


class TransferReport(Struct):
    """The counters of KV transfer, as a prefill server and as a decode server."""

    outcomes: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(get_args(TransferOutcome), 0)
    )
    durations: LatencyHistogram = field(default_factory=LatencyHistogram)
    received_bytes: int = 0
    sent_bytes: int = 0
    refused_connections: int = 0


class StoreReport(Struct, tag=True):
    """The KV store's statistics since the server started, over all restarts of its process."""

    tiers: list[TierReport] = []
    lookups: LatencyHistogram = field(default_factory=LatencyHistogram)
    loads: LatencyHistogram = field(default_factory=LatencyHistogram)
    late_loads: int = field(default=0, name="late")  # Loads that a worker stopped waiting for.
    unsent_writes: int = field(default=0, name="unsent")  # Writes that a worker dropped.
    transfers: TransferReport = field(default_factory=TransferReport)
    restarts: int = 0
    is_up: bool = field(default=True, name="up")


class OpenStore(Struct, tag=True):
    """Tells the KV store's process to open its tiers. Carries any transfer port's fd."""

    config: KVStoreConfig
    available_bytes: int  # The host memory that the memory plan leaves for it.
    previous_report: StoreReport  # The counters of the processes that it replaces.
    driver_ranks: list[int]


class StoreConfigured(Struct, tag=True):
    """The KV store's config, once a UCM file that timed out at start-up has been read."""

    config: KVStoreConfig


class LogMessage(Struct, tag=True):
    """A line for the supervisor to log, as the KV store's process has no standard error."""

    level: int
    text: str
