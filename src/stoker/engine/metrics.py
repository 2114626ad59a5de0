"""The engine's metrics: their names, types, help texts and labels, and where the values come from.

A metric has vLLM's name wherever vLLM has one. /metrics and `LLM.get_metrics` report them.
"""

from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import Literal, NamedTuple, get_args

from stoker import __version__
from stoker.config import Config
from stoker.engine.engine import REJECTION_REASONS, Engine
from stoker.engine.stats import FinishedReason, Histogram
from stoker.ipc.control_messages import FailureKind

# The second name under which a metric is exported, for older dashboards and autoscalers.
LEGACY_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
    "vllm:request_queue_time_seconds": "vllm:time_in_queue_requests",
}

LORA_REQUESTS = "stoker_lora_requests"

Labels = dict[str, str]
Series = list[tuple[Labels, float | Histogram]]


class Merge(Enum):
    """How the values that several API servers have for a metric become one."""

    SUM = auto()  # Each counts its own part.
    MAX = auto()  # Each sees the whole.
    # Each reads the whole count since the server started, so a restarted one adds nothing to its
    # predecessor's. The highest reading stands.
    PEAK = auto()


class Family(NamedTuple):
    """A metric, with the current value of each of its series."""

    type: Literal["gauge", "counter", "histogram"]
    name: str  # A counter's samples have `_total` appended.
    help: str
    series: Series
    merge: Merge


def gauge(name: str, help: str, series: Series, merge: Merge = Merge.MAX) -> Family:
    return Family("gauge", name, help, series, merge)


def counter(name: str, help: str, series: Series, merge: Merge = Merge.SUM) -> Family:
    return Family("counter", name, help, series, merge)


def histogram(name: str, help: str, series: Series, merge: Merge = Merge.SUM) -> Family:
    return Family("histogram", name, help, series, merge)


class EngineMetrics:
    """The engine's metrics, which have vLLM's `model_name` and `engine` labels."""

    def __init__(self, config: Config, engine: Engine) -> None:
        self._config = config
        self._engine = engine
        self._labels = {"model_name": config.served_model_names[0], "engine": "0"}

    def families(self) -> Iterator[Family]:
        for group in (
            self._state(),
            self._tokens(),
            self._requests(),
            self._spec_decode(),
            self._lora(),
            self._recovery(),
            self._latencies(),
            self._sizes(),
        ):
            for family in group:
                yield family
                if legacy_name := LEGACY_NAMES.get(family.name):
                    help = f"{family.help} An older name of {family.name}."
                    yield family._replace(name=legacy_name, help=help)

    def _one(self, value: float | Histogram) -> Series:
        return [(self._labels, value)]

    def _by(self, label: str, values: Mapping[str, float]) -> Series:
        return [(self._labels | {label: key}, value) for key, value in values.items()]

    def _state(self) -> Iterator[Family]:
        engine = self._engine
        running, waiting, kv_cache_usage = engine.queue_stats
        state = engine.training.state
        deferred = 0 if engine.has_live_replica and not state.holds_requests else waiting
        yield gauge(
            "vllm:num_requests_running",
            "Requests in the running batch.",
            self._one(running),
            Merge.SUM,
        )
        yield gauge(
            "vllm:num_requests_waiting",
            "Requests in the waiting queue.",
            self._one(waiting),
            Merge.SUM,
        )
        yield gauge(
            "vllm:num_requests_waiting_by_reason",
            "Requests that wait for capacity, or are deferred until a worker has restarted.",
            self._by("reason", {"capacity": waiting - deferred, "deferred": deferred}),
            Merge.SUM,
        )
        yield gauge(
            "vllm:kv_cache_usage_perc",
            "The fraction of the KV cache in use, from 0 to 1.",
            self._one(kv_cache_usage),
        )
        yield gauge(
            "vllm:cache_config_info",
            "The KV cache's configuration, in the labels.",
            self._cache_config(),
        )
        yield gauge(
            "vllm:engine_sleep_state",
            "1 for the engine's sleep state.",
            self._by(
                "sleep_state",
                {
                    "awake": int(not state.sleeping_tags),
                    "weights_offloaded": int(bool(state.sleeping_tags) and state.has_weights),
                    "discard_all": int(bool(state.sleeping_tags) and not state.has_weights),
                },
            ),
        )
        yield gauge(
            "stoker_worker_up", "1 while a worker is serving.", self._one(engine.has_live_replica)
        )
        yield gauge(
            "stoker_replicas_up",
            "Data-parallel replicas that are serving.",
            self._one(len(engine.live_replicas)),
        )
        yield gauge(
            "stoker_build_info",
            "Stoker's version, in a label.",
            self._by("version", {__version__: 1}),
        )
        if self._config.http.api_key_file:
            yield gauge(
                "stoker_api_key_file_stale",
                "1 while the key file cannot be used, and its last good keys are.",
                self._one(engine.tenants.api_keys.is_stale),
            )

    def _cache_config(self) -> Series:
        worker = self._engine.incidents.latest_replica
        if worker is None:
            return []
        settings = {
            "engine": 0,
            "block_size": worker.plan.block_size,
            "num_gpu_blocks": worker.plan.num_blocks,
            "cache_dtype": worker.plan.cache_dtype,
            "kv_cache_memory_bytes": worker.plan.kv_cache_bytes,
            "kv_cache_size_tokens": worker.plan.kv_cache_tokens,
            "enable_prefix_caching": self._config.cache.enable_prefix_caching,
        }
        return [({name: str(value) for name, value in settings.items()}, 1)]

    def _tokens(self) -> Iterator[Family]:
        stats = self._engine.stats
        store = self._config.kv_store
        prompt = stats.prompt_tokens
        cached = stats.cached_tokens
        external_hits = stats.loaded_tokens
        local_hits = cached - external_hits
        local_queries = prompt if self._config.cache.enable_prefix_caching else 0
        external_queries = prompt - local_hits if store and store.is_kv_consumer else 0
        by_source = {
            "local_compute": prompt - cached,
            "local_cache_hit": local_hits,
            "external_kv_transfer": external_hits,
        }
        yield counter(
            "vllm:prompt_tokens", "Prompt tokens, cached ones included.", self._one(prompt)
        )
        yield counter(
            "vllm:prompt_tokens_cached",
            "Prompt tokens from the prefix cache or the KV store.",
            self._one(cached),
        )
        yield counter(
            "vllm:prompt_tokens_by_source",
            "Prompt tokens, by where their KV cache entries came from.",
            self._by("source", by_source),
        )
        yield counter(
            "vllm:generation_tokens", "Generated tokens.", self._one(stats.generated_tokens)
        )
        yield counter(
            "vllm:prefix_cache_queries",
            "Tokens looked up in the prefix cache.",
            self._one(local_queries),
        )
        yield counter(
            "vllm:prefix_cache_hits", "Tokens found in the prefix cache.", self._one(local_hits)
        )
        yield counter(
            "vllm:external_prefix_cache_queries",
            "Tokens looked up in the KV store.",
            self._one(external_queries),
        )
        yield counter(
            "vllm:external_prefix_cache_hits",
            "Tokens loaded from the KV store.",
            self._one(external_hits),
        )

    def _requests(self) -> Iterator[Family]:
        stats = self._engine.stats
        finished = {reason: stats.finish_reasons[reason] for reason in get_args(FinishedReason)}
        model = {"model_name": self._labels["model_name"]}
        yield counter(
            "vllm:num_preemptions",
            "Preemptions of running requests.",
            self._one(stats.preemptions),
        )
        yield counter(
            "vllm:request_success",
            "Finished requests, by finish reason. Aborts and errors are included.",
            self._by("finished_reason", finished),
        )
        yield counter(
            "vllm:admission_rejections",
            "Requests rejected at a limit on the queue.",
            [
                (model | {"reason": reason}, stats.rejections[reason])
                for reason in REJECTION_REASONS
            ],
        )
        yield counter(
            "stoker_worker_busy_seconds",
            "Time spent running engine steps.",
            self._one(stats.busy_seconds),
        )

    def _lora(self) -> Iterator[Family]:
        if self._config.lora:
            yield gauge(
                LORA_REQUESTS,
                "Requests with an adapter, which count as waiting until their first token.",
                [
                    (self._labels | {"lora_name": name, "state": state}, count)
                    for (name, state), count in self._engine.count_lora_requests().items()
                ],
                Merge.SUM,
            )

    def _spec_decode(self) -> Iterator[Family]:
        if self._config.speculative is None:
            return
        drafts = self._engine.stats.drafts  # Counts by draft length and accepted length.
        draft_tokens = sum(length * count for (length, _), count in drafts.items())
        accepted_by_position = {
            str(position): sum(
                count for (_, accepted), count in drafts.items() if accepted > position
            )
            for position in range(self._config.speculative.num_speculative_tokens)
        }
        yield counter(
            "vllm:spec_decode_num_drafts",
            "Drafts of speculative decoding.",
            self._one(drafts.total()),
        )
        yield counter(
            "vllm:spec_decode_num_draft_tokens", "Draft tokens proposed.", self._one(draft_tokens)
        )
        yield counter(
            "vllm:spec_decode_num_accepted_tokens",
            "Draft tokens accepted.",
            self._one(sum(accepted_by_position.values())),
        )
        yield counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens accepted, by their position in the draft.",
            self._by("position", accepted_by_position),
        )

    def _recovery(self) -> Iterator[Family]:
        incidents = self._engine.incidents
        restarts = incidents.restarts
        by_reason = {kind.replace(" ", "_"): restarts[kind] for kind in get_args(FailureKind)}
        yield counter(
            "stoker_worker_restarts",
            "Worker restarts, by the kind of failure.",
            self._by("reason", by_reason),
            Merge.MAX,
        )
        yield counter(
            "stoker_worker_stalls",
            "Restarts of a worker that made no progress.",
            self._one(restarts["hang"] + restarts["frozen"]),
            Merge.MAX,
        )
        yield counter(
            "stoker_requests_resumed",
            "Requests resubmitted to a new worker.",
            self._one(incidents.num_resumed),
        )
        yield counter(
            "stoker_recomputed_prompt_tokens",
            "Prompt tokens computed again, after a preemption or the loss of the KV cache.",
            self._one(self._engine.stats.recomputed_tokens),
        )
        yield counter(
            "stoker_requests_convicted",
            "Poison requests that were rejected for crashing workers.",
            self._one(incidents.num_poison_rejected),
        )
        yield histogram(
            "stoker_recovery_seconds",
            "Time from the detection of a worker's failure until a new one is serving.",
            self._one(incidents.recovery_time),
            Merge.MAX,
        )

    def _latencies(self) -> Iterator[Family]:
        stats = self._engine.stats
        yield histogram(
            "vllm:time_to_first_token_seconds",
            "Time from a request's arrival to its first token.",
            self._one(stats.time_to_first_token),
        )
        yield histogram(
            "vllm:inter_token_latency_seconds",
            "Time between a request's consecutive outputs.",
            self._one(stats.inter_token_latency),
        )
        yield histogram(
            "vllm:request_time_per_output_token_seconds",
            "A request's mean time for each token after its first.",
            self._one(stats.time_per_output_token),
        )
        yield histogram(
            "vllm:e2e_request_latency_seconds",
            "Time from a request's arrival to its last token.",
            self._one(stats.e2e_latency),
        )
        yield histogram(
            "vllm:request_queue_time_seconds",
            "Time from when a request is queued until it is first scheduled.",
            self._one(stats.queue_time),
        )
        yield histogram(
            "vllm:request_prefill_time_seconds",
            "Time from when a request is first scheduled to its first token.",
            self._one(stats.prefill_time),
        )
        yield histogram(
            "vllm:request_decode_time_seconds",
            "Time from a request's first token to its last.",
            self._one(stats.decode_time),
        )
        yield histogram(
            "vllm:request_inference_time_seconds",
            "Time from when a request is first scheduled to its last token.",
            self._one(stats.inference_time),
        )

    def _sizes(self) -> Iterator[Family]:
        stats = self._engine.stats
        yield histogram(
            "vllm:iteration_tokens_total",
            "Tokens computed in an engine step.",
            self._one(stats.iteration_tokens),
        )
        yield histogram("vllm:request_params_n", "A request's n.", self._one(stats.n_param))
        yield histogram(
            "vllm:request_num_preemptions",
            "Times that a request was preempted.",
            self._one(stats.preemptions_per_request),
        )
        # The buckets of the others end at max_model_len, which is not known until a worker is up.
        worker = self._engine.incidents.latest_replica
        if worker is None:
            return

        def lengths(values: Histogram) -> Series:
            return self._one(values.up_to(worker.model_info.max_model_len))

        yield histogram(
            "vllm:request_prompt_tokens",
            "A request's prompt tokens.",
            lengths(stats.prompt_length),
        )
        yield histogram(
            "vllm:request_prefill_kv_computed_tokens",
            "A request's prompt tokens that were not cached.",
            lengths(stats.computed_prompt_length),
        )
        yield histogram(
            "vllm:request_generation_tokens",
            "A request's generated tokens.",
            lengths(stats.output_length),
        )
        yield histogram(
            "vllm:request_max_num_generation_tokens",
            "The generated tokens of a request's longest choice.",
            lengths(stats.max_output_length),
        )
        yield histogram(
            "vllm:request_params_max_tokens",
            "A request's max_tokens.",
            lengths(stats.max_tokens_param),
        )
