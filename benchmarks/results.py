"""The results of a comparison with peers, as results.json stores them."""

import statistics
from pathlib import Path

import msgspec
from limits import Machine
from msgspec import Struct
from workloads import Workload

from stoker.errors import StokerError

FORMAT_VERSION = 1
STOKER = "Stoker"


class Measurement(Struct, kw_only=True, omit_defaults=True):
    """One server on one workload. What could not be measured is None."""

    rates: list[float] = []  # Tokens a second in each repeat. Empty unless all finished.
    first_token_seconds: float | None = None
    token_seconds: float | None = None
    start_seconds: float | None = None
    memory_bytes: int | None = None
    rate_bound: float | None = None  # After a time-out: no repeat was faster than this.
    error: str = ""

    @property
    def rate(self) -> float | None:
        return statistics.median(self.rates) if self.rates else None


class WorkloadResults(Struct):
    """Every server's measurement on one workload."""

    workload: Workload
    limit: float  # Tokens a second.
    by_server: dict[str, Measurement] = msgspec.field(name="scores")


class Results(Struct, kw_only=True):
    """One comparison: a model in one precision, on one machine."""

    format_version: int = FORMAT_VERSION
    model: str
    precision: str
    stoker_flags: str = ""
    machine: Machine
    workloads: dict[str, WorkloadResults] = msgspec.field(name="contests")

    @property
    def title(self) -> str:
        flags = f", Stoker with {self.stoker_flags}" if self.stoker_flags else ""
        return f"{Path(self.model).name} in {self.precision}{flags}"


def save(results: Results, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(results)) + b"\n")


def load(path: Path) -> Results:
    try:
        fields = msgspec.json.decode(path.read_bytes(), type=dict)
        if (version := fields.get("format_version")) != FORMAT_VERSION:
            raise StokerError(f"{path} has format_version {version}, not {FORMAT_VERSION}.")
        return msgspec.convert(fields, Results)
    except (OSError, msgspec.DecodeError) as error:
        raise StokerError(f"Cannot read results from {path}: {error}.") from None
