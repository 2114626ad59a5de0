"""Renders the metrics in Prometheus's text format, for GET /metrics."""

import time
from collections.abc import Iterator
from itertools import chain

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from stoker.api.metrics import definitions, kv_transfer
from stoker.api.metrics.aggregator import MetricsAggregator, Samples, flatten
from stoker.api.metrics.load_header import Load
from stoker.api.metrics.lora import lora_requests_info
from stoker.api.metrics.processes import ProcessSampler
from stoker.config import Config
from stoker.engine.engine import Engine
from stoker.engine.metrics import LORA_REQUESTS, EngineMetrics, Family

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# With one API server, its death loses at most this much of the counting that was not scraped.
PUBLISH_INTERVAL_SECONDS = 2
OTHERS_LOAD_SECONDS = 0.1  # How long the other API servers' load is reused, as it is slow to read.


class Exporter(Collector):
    """Collects the metrics of one API server, and serves those of the whole server."""

    def __init__(self, config: Config, engine: Engine) -> None:
        self.http_stats = definitions.HttpStats()
        self.dropped = (0, 0)  # Log lines and incident files, as the supervisor counts them.
        self._engine = engine
        self._lora = config.lora
        self._has_kv_transfer = bool(config.kv_store and config.kv_store.transfer)
        self._engine_metrics = EngineMetrics(config, engine)
        self._aggregator = MetricsAggregator(engine.shared_state)
        self._processes = ProcessSampler()
        self._next_publish_time = 0.0
        self._other_loads: list[Load] = []
        self._next_load_time = 0.0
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

    def get_load(self) -> Load:
        """The whole server's load, merged as its gauges are."""
        if (now := time.monotonic()) >= self._next_load_time:
            self._next_load_time = now + OTHERS_LOAD_SECONDS
            names = [f"vllm:{name}" for name in Load._fields]
            self._other_loads = [Load(*values) for values in self._aggregator.read_others(names)]
        own = self._engine.queue_stats
        loads = [Load(own.cache_usage, own.waiting), *self._other_loads]
        return Load(
            float(max(each.kv_cache_usage_perc for each in loads)),
            float(sum(each.num_requests_waiting for each in loads)),
        )

    def collect(self) -> Iterator[Metric]:
        for family, samples in self._aggregator.merge(list(self._merged_families())):
            yield _to_metric(family, samples)
            if self._lora and family.name == LORA_REQUESTS:
                info = lora_requests_info(self._lora, samples)
                yield _to_metric(info, flatten(info))
        for family in self._unmerged_families():
            yield _to_metric(family, flatten(family))

    def _merged_families(self) -> Iterator[Family]:
        tickets = self._engine.stats.kv_transfer_tickets
        return chain(
            self._engine_metrics.families(),
            self.http_stats.families(),
            kv_transfer.ticket_metrics(tickets) if self._has_kv_transfer else (),
            definitions.server_counters(self._processes, *self.dropped),
        )

    def _unmerged_families(self) -> Iterator[Family]:
        yield from definitions.process_metrics(self._processes)
        if report := self._engine.stats.store_report:
            yield from definitions.kv_store_metrics(report)
            if self._has_kv_transfer:
                yield from kv_transfer.transfer_metrics(report.transfers)


def _to_metric(family: Family, samples: Samples) -> Metric:
    metric = Metric(family.name, family.help, family.type)
    for (name, labels), value in samples.items():
        metric.add_sample(name, dict(labels), value)
    return metric
