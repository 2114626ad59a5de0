"""The metrics that `LLM.get_metrics` returns, in vLLM's types."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from stoker.engine import stats
from stoker.engine.metrics import EngineMetrics, Family

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]

_POSITION_LABEL = "position"


@dataclass
class Metric:
    """One series of a metric. A counter's name has no `_total`."""

    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    """A total since the engine started. It is an int, unless it has a fraction, as seconds do."""

    value: int | float


@dataclass
class Vector(Metric):
    """A counter for each position in a draft."""

    values: list[int]


@dataclass
class Gauge(Metric):
    """A current value."""

    value: float


@dataclass
class Histogram(Metric):
    """A distribution. `buckets` counts the values up to each bound, of which the last is "+Inf"."""

    count: int
    sum: float
    buckets: dict[str, int]


async def read_metrics(metrics: EngineMetrics) -> list[Metric]:
    """Copy the current values. Run it on the engine's event loop, which is what changes them."""
    return [metric for family in metrics.families() for metric in _convert(family)]


def _convert(family: Family) -> Iterator[Metric]:
    by_position = []
    for labels, value in family.series:
        if isinstance(value, stats.Histogram):
            bounds = [*map(str, value.bounds), "+Inf"]
            buckets = dict(zip(bounds, accumulate(value.counts), strict=True))
            yield Histogram(family.name, dict(labels), sum(value.counts), value.sum, buckets)
        elif family.type == "gauge":
            yield Gauge(family.name, dict(labels), float(value))
        elif _POSITION_LABEL in labels:
            by_position.append(int(value))
        else:
            yield Counter(family.name, dict(labels), value)
    if by_position:
        shared = {key: text for key, text in labels.items() if key != _POSITION_LABEL}
        yield Vector(family.name, shared, by_position)
