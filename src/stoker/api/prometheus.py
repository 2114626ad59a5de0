"""The engine's numbers under their Prometheus names, which are vLLM's wherever it has one."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from stoker import __version__
from stoker.api.process_metrics import ProcessMetrics
from stoker.api.store_metrics import store_families
from stoker.api.totals import DROPPED, Totals
from stoker.config import Config
from stoker.control import Kind
from stoker.engine.engine import REJECTIONS, Engine
from stoker.engine.metrics import Histogram, Reason

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PUBLISH_SECONDS = 2  # With one API server: the most unscraped counting that its death can lose.

# Today's name, and the one that older dashboards and autoscalers ask for.
OLD_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
    "vllm:request_queue_time_seconds": "vllm:time_in_queue_requests",
}

_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_FINE_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5)

Labels = dict[str, str]
Series = list[tuple[Labels, float | Histogram]]


class Traffic:
    """HTTP requests. No label holds a client's text, so no client can add series."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str, str]] = Counter()
        self.seconds: dict[tuple[str, str], Histogram] = defaultdict(
            lambda: Histogram((0.1, 0.5, 1))
        )
        self.all_seconds = Histogram((*_FINE_SECONDS, 7.5, 10, 30, 60))
        self.overflow_connections = 0

    def record(self, route: str | None, method: str, status: int, seconds: float) -> None:
        key = route or "none", method if method in _METHODS else "other"
        self.counts[*key, f"{status // 100}xx"] += 1
        self.seconds[key].observe(seconds)
        self.all_seconds.observe(seconds)


class Exporter(Collector):
    def __init__(self, config: Config, engine: Engine) -> None:
        self.traffic = Traffic()
        self.dropped = (0, 0)  # Log lines and incident files.
        self._config, self._engine = config, engine
        self._labels = {"model_name": config.served_names[0], "engine": "0"}
        self._totals, self._processes = Totals(engine.commons), ProcessMetrics()
        self._next_publishing = 0.0
        self._registry = CollectorRegistry()
        self._registry.register(self)

    async def render(self) -> bytes:
        await self._processes.refresh()
        return generate_latest(self._registry)

    def publish(self) -> None:
        """For the other API servers' scrapes, and for this one's successor."""
        if self._engine.commons.seats > 1 or time.monotonic() >= self._next_publishing:
            self._next_publishing = time.monotonic() + PUBLISH_SECONDS
            self._totals.publish(self._own())

    def collect(self) -> Iterator[Metric]:
        yield from self._totals.of(list(self._own()))
        yield from self._processes.families()
        if report := self._engine.metrics.store:  # Every front is told all of it.
            yield from store_families(report)

    def _own(self) -> Iterator[Metric]:
        tables = {
            "gauge": self._gauges(),
            "counter": self._counters() | self._speculation() | self._recoveries(),
            "histogram": self._latencies() | self._sizes(),
        }
        for kind, table in tables.items():
            for name, (text, series) in table.items():
                yield _family(kind, name, text, series)
                if name in OLD_NAMES:
                    yield _family(kind, OLD_NAMES[name], f"{text} An older name.", series)
        yield from self._http()
        yield self._processes.total_cpu()
        for name, count in zip(DROPPED, self.dropped, strict=True):
            yield _family("counter", name, "Dropped, as writing stalled or failed.", [({}, count)])

    def _one(self, text: str, value: float | Histogram) -> tuple[str, Series]:
        return text, [(self._labels, value)]

    def _by(self, text: str, label: str, values: Mapping[str, float]) -> tuple[str, Series]:
        return text, [(self._labels | {label: key}, value) for key, value in values.items()]

    def _gauges(self) -> dict[str, tuple[str, Series]]:
        engine, one, by = self._engine, self._one, self._by
        running, waiting, usage = engine.load
        deferred = 0 if engine.attached else waiting
        return {
            "vllm:num_requests_running": one("Requests that the model is running.", running),
            "vllm:num_requests_waiting": one("Requests that wait to run.", waiting),
            "vllm:num_requests_waiting_by_reason": by(
                "Requests that wait for room, or are deferred until a worker is back.",
                "reason",
                {"capacity": waiting - deferred, "deferred": deferred},
            ),
            "vllm:kv_cache_usage_perc": one("The share of the KV cache in use, 0 to 1.", usage),
            "vllm:cache_config_info": ("The KV cache's settings.", self._cache_settings()),
            "vllm:engine_sleep_state": by(
                "Stoker is always awake.",
                "sleep_state",
                {"awake": 1, "weights_offloaded": 0, "discard_all": 0},
            ),
            "stoker_worker_up": one("1 while a worker is serving.", engine.attached),
            "stoker_replicas_up": one("Replicas that are serving.", len(engine.replicas_up)),
            "stoker_build_info": by("Stoker's version.", "version", {__version__: 1}),
        }

    def _cache_settings(self) -> Series:
        if (worker := self._engine.incidents.worker) is None:
            return []
        settings = {
            "engine": 0,
            "block_size": worker.plan.block_size,
            "num_gpu_blocks": worker.plan.blocks,
            "cache_dtype": worker.plan.cache_dtype,
            "kv_cache_memory_bytes": worker.plan.cache,
            "kv_cache_size_tokens": worker.plan.cache_tokens,
            "enable_prefix_caching": self._config.cache.prefix_caching,
        }
        return [({name: str(value) for name, value in settings.items()}, 1)]

    def _counters(self) -> dict[str, tuple[str, Series]]:
        metrics, one, by = self._engine.metrics, self._one, self._by
        prompt, cached = metrics.prompt_tokens, metrics.cached_tokens
        loaded, store = metrics.loaded_tokens, self._config.store
        local = cached - loaded
        model = {"model_name": self._labels["model_name"]}
        return {
            "vllm:prompt_tokens": one("Prompt tokens, cached ones included.", prompt),
            "vllm:prompt_tokens_cached": one("Prompt tokens that were not computed.", cached),
            "vllm:prompt_tokens_by_source": by(
                "Prompt tokens, by where their keys and values came from.",
                "source",
                {"local_compute": prompt - cached, "local_cache_hit": local}
                | {"external_kv_transfer": loaded},
            ),
            "vllm:generation_tokens": one("Generated tokens.", metrics.generated_tokens),
            "vllm:prefix_cache_queries": one(
                "Tokens sought in the prefix cache.", prompt * self._config.cache.prefix_caching
            ),
            "vllm:prefix_cache_hits": one("Tokens found in the prefix cache.", local),
            "vllm:external_prefix_cache_queries": one(
                "Tokens sought in the store.", (prompt - local) * bool(store and store.loads)
            ),
            "vllm:external_prefix_cache_hits": one("Tokens loaded from the store.", loaded),
            "vllm:num_preemptions": one("Requests put back for lack of room.", metrics.preemptions),
            "vllm:request_success": by(
                "Requests that have ended, well or not.",
                "finished_reason",
                {reason: metrics.endings[reason] for reason in get_args(Reason)},
            ),
            "vllm:admission_rejections": (
                "Requests refused at a limit on the queue.",
                [(model | {"reason": why}, metrics.rejections[why]) for why in REJECTIONS],
            ),
            "stoker_worker_busy_seconds": one("Time spent in steps.", metrics.busy_seconds),
        }

    def _speculation(self) -> dict[str, tuple[str, Series]]:
        if self._config.speculation is None:
            return {}
        guesses, one = self._engine.metrics.guesses, self._one
        made = sum(length * times for (length, _), times in guesses.items())
        kept = {
            str(position): sum(times for (_, right), times in guesses.items() if right > position)
            for position in range(self._config.speculation.tokens)
        }
        return {
            "vllm:spec_decode_num_drafts": one("Runs of guessed tokens.", guesses.total()),
            "vllm:spec_decode_num_draft_tokens": one("Guessed tokens.", made),
            "vllm:spec_decode_num_accepted_tokens": one("Right guesses.", sum(kept.values())),
            "vllm:spec_decode_num_accepted_tokens_per_pos": self._by(
                "Right guesses, by their place in a run.", "position", kept
            ),
        }

    def _recoveries(self) -> dict[str, tuple[str, Series]]:
        incidents, one = self._engine.incidents, self._one
        restarts = incidents.restarts
        return {
            "stoker_worker_restarts": self._by(
                "Workers that were replaced.",
                "reason",
                {kind.replace(" ", "_"): restarts[kind] for kind in get_args(Kind)},
            ),
            "stoker_worker_stalls": one(
                "Restarts of a worker that made no progress.", restarts["hang"] + restarts["frozen"]
            ),
            "stoker_requests_resumed": one("Requests handed to a new worker.", incidents.resumed),
            "stoker_requests_convicted": one(
                "Requests that were ended for killing workers.", incidents.convictions
            ),
        }

    def _latencies(self) -> dict[str, tuple[str, Series]]:
        metrics, one = self._engine.metrics, self._one
        return {
            "vllm:time_to_first_token_seconds": one("Arrival to first token.", metrics.first_token),
            "vllm:inter_token_latency_seconds": one("Between outputs.", metrics.between_tokens),
            "vllm:request_time_per_output_token_seconds": one(
                "A request's mean time for each token after its first.", metrics.per_token
            ),
            "vllm:e2e_request_latency_seconds": one("Arrival to last token.", metrics.whole),
            "vllm:request_queue_time_seconds": one("Admission to first step.", metrics.queue),
            "vllm:request_prefill_time_seconds": one("First step to first token.", metrics.prefill),
            "vllm:request_decode_time_seconds": one("First token to last.", metrics.decode),
            "vllm:request_inference_time_seconds": one(
                "First step to last token.", metrics.inference
            ),
            "stoker_recovery_seconds": one(
                "From learning of a worker's failure to having another.",
                self._engine.incidents.recovery,
            ),
        }

    def _sizes(self) -> dict[str, tuple[str, Series]]:
        metrics, one, worker = self._engine.metrics, self._one, self._engine.incidents.worker
        sizes = {
            "vllm:iteration_tokens_total": one("Tokens computed in a step.", metrics.step_tokens),
            "vllm:request_params_n": one("A request's n.", metrics.choices),
            "vllm:request_num_preemptions": one("Times a request was put back.", metrics.preempted),
        }
        lengths = {
            "prompt_tokens": ("A request's prompt tokens.", metrics.prompt_length),
            "prefill_kv_computed_tokens": ("Those not cached.", metrics.computed_length),
            "generation_tokens": ("A request's generated tokens.", metrics.output_length),
            "max_num_generation_tokens": ("Those of its longest choice.", metrics.longest),
            "params_max_tokens": ("A request's max_tokens.", metrics.allowed),
        }
        if worker:  # Their buckets end at the model's length, which is not known before.
            for name, (text, histogram) in lengths.items():
                sizes[f"vllm:request_{name}"] = one(text, histogram.up_to(worker.facts.max_len))
        return sizes

    def _http(self) -> Iterator[Metric]:
        traffic, names = self.traffic, ("handler", "method", "status")
        for kind, name, text, values in (
            ("counter", "http_requests", "HTTP requests.", traffic.counts),
            ("histogram", "http_request_duration_seconds", "By route.", traffic.seconds),
        ):
            series: Series = [(dict(zip(names, k, strict=False)), v) for k, v in values.items()]
            yield _family(kind, name, text, series)
        name, text = "stoker_overflow_connections", "Connections past the limit of open files."
        yield _family("counter", name, text, [({}, traffic.overflow_connections)])
        name = "http_request_duration_highr_seconds"
        yield _family("histogram", name, "Of all routes, finely.", [({}, traffic.all_seconds)])


def _family(kind: str, name: str, text: str, series: Series) -> Metric:
    family = Metric(name, text, kind)
    for labels, value in series:
        if isinstance(value, Histogram):
            for bound, count in zip(
                (*value.bounds, math.inf), accumulate(value.counts), strict=True
            ):
                limit = floatToGoString(bound)  # type: ignore[no-untyped-call]
                family.add_sample(f"{name}_bucket", labels | {"le": limit}, count)
            family.add_sample(f"{name}_count", labels, sum(value.counts))
            family.add_sample(f"{name}_sum", labels, value.sum)
        else:
            family.add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
    return family
