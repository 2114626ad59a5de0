"""Merges the metrics of all API servers, live and dead, into one set.

Each API server publishes its own values in shared memory, so any of them can answer a scrape.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from operator import add

import msgspec
from prometheus_client.utils import floatToGoString

from stoker.engine.metrics import Family, Merge
from stoker.engine.shared_state import SharedState
from stoker.engine.stats import Histogram

SampleKey = tuple[str, tuple[tuple[str, str], ...]]  # A sample's name and labels.
Samples = dict[SampleKey, float]
Snapshot = dict[str, Samples]  # By the name of the family.


class MetricsAggregator:
    """Publishes this API server's metrics, and merges them with those of the others."""

    def __init__(self, shared_state: SharedState) -> None:
        self._buffers = shared_state.metrics_buffers
        self._server_index = shared_state.api_server_index
        self._snapshots: list[Snapshot] = [{} for _ in self._buffers]
        # Counting on from a dead predecessor's values keeps the counters from falling.
        self._inherited = dict(self._read(self._server_index))

    def publish(self, families: Iterable[Family]) -> None:
        snapshot = dict(self._inherited)
        for family in families:
            samples = flatten(family)
            inherited = self._inherited.get(family.name, {})
            if family.merge is Merge.PEAK:
                samples = self._inherited[family.name] = _combine([samples, inherited], max)
            elif family.type != "gauge":
                samples = _combine([samples, inherited], add)
            snapshot[family.name] = samples
        self._buffers[self._server_index].append(msgspec.msgpack.encode(snapshot))

    def merge(self, families: list[Family]) -> Iterator[tuple[Family, Samples]]:
        """Publish these families, and yield each with its samples merged over all API servers.

        Only published values are used, or the next scrape, at another API server, could show less.
        """
        self.publish(families)
        snapshots = [self._read(index) for index in range(len(self._buffers))]
        for family in families:
            parts = [snapshot.get(family.name, {}) for snapshot in snapshots]
            yield family, _combine(parts, add if family.merge is Merge.SUM else max)

    def read_others(self, names: list[str]) -> list[list[float]]:
        """The values of these gauges that each other API server last published."""
        indexes = [index for index in range(len(self._buffers)) if index != self._server_index]
        return [
            [sum(snapshot.get(name, {}).values()) for name in names]
            for snapshot in map(self._read, indexes)
        ]

    def _read(self, server_index: int) -> Snapshot:
        """Read an API server's newest snapshot. If it is being overwritten, use the last one."""
        if data := self._buffers[server_index].newest:
            self._snapshots[server_index] = msgspec.msgpack.decode(data, type=Snapshot)
        return self._snapshots[server_index]


def flatten(family: Family) -> Samples:
    """Expand a family's series into Prometheus samples, of which a histogram has several."""
    name = family.name
    samples: Samples = {}
    for labels, value in family.series:
        pairs = tuple(labels.items())
        if isinstance(value, Histogram):
            bounds = (*value.bounds, math.inf)
            for bound, count in zip(bounds, accumulate(value.counts), strict=True):
                limit = floatToGoString(bound)  # type: ignore[no-untyped-call]
                samples[f"{name}_bucket", (*pairs, ("le", limit))] = float(count)
            samples[f"{name}_count", pairs] = float(sum(value.counts))
            samples[f"{name}_sum", pairs] = float(value.sum)
        elif family.type == "counter":
            samples[f"{name}_total", pairs] = float(value)
        else:
            samples[name, pairs] = float(value)
    return samples


def _combine(parts: list[Samples], operation: Callable[[float, float], float]) -> Samples:
    result: Samples = {}
    for part in parts:
        for key, value in part.items():
            result[key] = operation(result.get(key, 0), value)
    return result
