"""Renders the metrics in Prometheus's text format, for GET /metrics."""

import time
from collections.abc import Iterator
from itertools import chain

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from stoker.api.metrics import definitions
from stoker.api.metrics.aggregator import MetricsAggregator, Samples, flatten
from stoker.api.metrics.definitions import Family
from stoker.api.metrics.processes import ProcessSampler
from stoker.config import Config
from stoker.engine.engine import Engine

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# With one API server, its death loses at most this much of the counting that was not scraped.
PUBLISH_INTERVAL_SECONDS = 2


class Exporter(Collector):
    """Collects the metrics of one API server, and serves those of the whole server."""

    def __init__(self, config: Config, engine: Engine) -> None:
        self.http_stats = definitions.HttpStats()
        self.dropped = (0, 0)  # Log lines and incident files, as the supervisor counts them.
        self._engine = engine
        self._engine_metrics = definitions.EngineMetrics(config, engine)
        self._aggregator = MetricsAggregator(engine.shared_state)
        self._processes = ProcessSampler()
        self._next_publish_time = 0.0
        self._registry = CollectorRegistry()
        self._registry.register(self)

    async def render(self) -> bytes:
        await self._processes.refresh()
        return generate_latest(self._registry)

    def publish(self) -> None:
        """Share this API server's values with the others, and with the one that may replace it."""
        if (
            self._engine.shared_state.api_server_count > 1
            or time.monotonic() >= self._next_publish_time
        ):
            self._next_publish_time = time.monotonic() + PUBLISH_INTERVAL_SECONDS
            self._aggregator.publish(self._merged_families())

    def collect(self) -> Iterator[Metric]:
        for family, samples in self._aggregator.merge(list(self._merged_families())):
            yield _to_metric(family, samples)
        for family in self._unmerged_families():
            yield _to_metric(family, flatten(family))

    def _merged_families(self) -> Iterator[Family]:
        return chain(
            self._engine_metrics.families(),
            self.http_stats.families(),
            definitions.server_counters(self._processes, *self.dropped),
        )

    def _unmerged_families(self) -> Iterator[Family]:
        yield from definitions.process_metrics(self._processes)
        if report := self._engine.stats.store_report:
            yield from definitions.kv_store_metrics(report)


def _to_metric(family: Family, samples: Samples) -> Metric:
    metric = Metric(family.name, family.help, family.type)
    for (name, labels), value in samples.items():
        metric.add_sample(name, dict(labels), value)
    return metric
