"""One set of metrics from all fronts, past and present.

Each publishes its own in shared memory, and any can add them up.
"""

from collections.abc import Callable, Iterable, Iterator
from operator import add

import msgspec
from prometheus_client import Metric

from stoker.api.process_metrics import CPU_SECONDS
from stoker.engine.commons import Commons

Key = tuple[str, tuple[tuple[str, str], ...]]  # A sample's name and labels.
Table = dict[str, dict[Key, float]]  # By family.

_ADDED_GAUGES = ("vllm:num_requests_",)
_SEEN_BY_ALL = ("stoker_worker_restarts", "stoker_worker_stalls", "stoker_recovery_seconds")
DROPPED = ("stoker_log_lines_dropped", "stoker_incident_files_dropped")
# Counters that any front reads whole, from the start of the server.
_WHOLE_SERVER = (CPU_SECONDS, *DROPPED)


class Totals:
    def __init__(self, commons: Commons) -> None:
        self._logs, self._seat = commons.reports, commons.seat
        self._tables: list[Table] = [{} for _ in self._logs]
        # Counting on from a dead predecessor's numbers keeps the totals from falling.
        self._inherited = dict(self._read(self._seat))

    def publish(self, families: Iterable[Metric]) -> None:
        table = dict(self._inherited)
        for family in families:
            own = {(s.name, tuple(s.labels.items())): float(s.value) for s in family.samples}
            if family.name in _WHOLE_SERVER:
                highest = _combine([own, table.get(family.name, {})], max)
                table[family.name] = self._inherited[family.name] = highest
            elif family.type == "gauge":
                table[family.name] = own
            else:
                table[family.name] = _combine([own, table.get(family.name, {})], add)
        self._logs[self._seat].append(msgspec.msgpack.encode(table))

    def of(self, families: list[Metric]) -> Iterator[Metric]:
        """Only published numbers count, or the next scrape, at another front, could show less."""
        self.publish(families)
        tables = [self._read(seat) for seat in range(len(self._logs))]
        for family in families:
            name, total = family.name, Metric(family.name, family.documentation, family.type)
            if family.type == "gauge":
                added = name.startswith(_ADDED_GAUGES)
            else:
                added = name not in _SEEN_BY_ALL + _WHOLE_SERVER
            samples = _combine([table.get(name, {}) for table in tables], add if added else max)
            for (sample, labels), value in samples.items():
                total.add_sample(sample, dict(labels), value)
            yield total

    def _read(self, seat: int) -> Table:
        if data := self._logs[seat].newest:
            self._tables[seat] = msgspec.msgpack.decode(data, type=Table)
        return self._tables[seat]


def _combine(
    tables: list[dict[Key, float]], how: Callable[[float, float], float]
) -> dict[Key, float]:
    result: dict[Key, float] = {}
    for table in tables:
        for key, value in table.items():
            result[key] = how(result.get(key, 0), value)
    return result
