"""Every environment variable that `stoker serve` reads, in rows like those of the flags."""

from collections.abc import Iterator, Mapping

from stoker.cli import kinds as k
from stoker.cli.ignored_flags import LOGGING, RETIRED
from stoker.cli.numbers import integer
from stoker.cli.refused_flags import LORA, PLUGIN
from stoker.cli.rows import Flag, ignored, refused, works
from stoker.cli.wording import excerpt, suggestion

KERNELS = k.choice(
    *("avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable", "reference", "triton"),
    also={"auto": None},
)
# The one variable that wins over a flag, as it does in vLLM.
POOL_SIZE = works(
    "VLLM_CPU_KVCACHE_SPACE", k.POOL_GIB, "cache.size_bytes", "Wins over --kv-cache-memory-bytes"
)

_INTERNAL = "it tunes vLLM's internals"
_NO_ROUTES = "Stoker does not have those routes"
_NOT_THE_LISTENER = "it names vLLM's internal sockets; the listener takes --host and --port"

# fmt: off
VARIABLES: tuple[Flag, ...] = (
    works("STOKER_HOST", k.HOST, "http.host", "Used when there is no --host"),
    works("STOKER_CPU_KERNELS", KERNELS, "device.kernels", "In place of the best that can run"),
    works("OMP_NUM_THREADS", k.THREADS, "device.threads", "In place of one a physical core"),
    works("VLLM_API_KEY", k.API_KEYS, "http.api_keys", "One key, used when there is no --api-key"),
    POOL_SIZE,
    works("VLLM_CPU_OMP_THREADS_BIND", k.CORES, "device.cores", "Cores to use, such as 0-7,16-23"),
    works("VLLM_CPU_NUM_OF_RESERVED_CPU", integer(0, k.MAX_CORES), "device.reserved_cores",
          "Cores to leave free"),
    works("VLLM_LOGGING_LEVEL", k.LOG_LEVEL, "log.level", "Used when there is no --log-level"),
    works("VLLM_ALLOW_LONG_MAX_MODEL_LEN", k.SWITCH, "model.allow_long_max_len",
          "1 allows a --max-model-len beyond the model's"),
    works("VLLM_SKIP_MODEL_NAME_VALIDATION", k.OFF_SWITCH, "http.check_model_name",
          "1 serves a request whatever model it names"),
    works("VLLM_MAX_STOP_STRINGS", k.NATURAL, "limits.stop_strings", "Most in a request"),
    works("VLLM_MAX_COMPLETION_PROMPTS", k.COUNT, "limits.prompts", "Most in a request"),
    works("VLLM_MAX_N_SEQUENCES", k.COUNT, "limits.choices", "Most prompts times n in a request"),
    works("VLLM_MAX_NUM_BAD_WORDS", k.NATURAL, "limits.bad_words", "Most in a request"),
    works("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", integer(0, 10**9, "SECONDS"), "http.keep_alive_seconds",
          "How long an idle connection stays open"),
    works("VLLM_BATCH_INVARIANT", k.SWITCH, "device.invariant", "1 means --batch-invariant"),
    works("VLLM_ENABLE_RESPONSES_API_STORE", k.SWITCH, "http.store_responses",
          "0 stores no response of /v1/responses"),
    ignored("VLLM_CACHE_ROOT", k.TEXT, _INTERNAL),
    ignored("VLLM_ENABLE_V1_MULTIPROCESSING", k.TEXT, _INTERNAL),
    ignored("VLLM_USE_FLASHINFER_SAMPLER", k.TEXT, _INTERNAL),
    ignored("VLLM_USE_V2_MODEL_RUNNER", k.TEXT, _INTERNAL),
    ignored("VLLM_WORKER_MULTIPROC_METHOD", k.TEXT, _INTERNAL),
    ignored("VLLM_ATTENTION_BACKEND", k.TEXT, RETIRED),
    ignored("VLLM_TORCH_PROFILER_DIR", k.TEXT, RETIRED),
    ignored("VLLM_USE_V1", k.TEXT, RETIRED),
    ignored("VLLM_CONFIGURE_LOGGING", k.TEXT, LOGGING),
    ignored("VLLM_LOGGING_CONFIG_PATH", k.TEXT, LOGGING),
    ignored("VLLM_LOG_STATS_INTERVAL", k.TEXT, LOGGING),
    ignored("VLLM_SERVER_DEV_MODE", k.TEXT, _NO_ROUTES),
    ignored("VLLM_HOST_IP", k.TEXT, _NOT_THE_LISTENER),
    ignored("VLLM_PORT", k.TEXT, _NOT_THE_LISTENER),
    ignored("VLLM_NO_USAGE_STATS", k.TEXT, "Stoker sends no usage statistics"),
    ignored("VLLM_MEDIA_URL_ALLOW_REDIRECTS", k.TEXT,
            "an image's redirects are followed, and each is checked as its URL was"),
    refused("VLLM_MODEL_REDIRECT_PATH", k.TEXT,
            "Unset it; serve the folder, and give the hub id as --served-model-name"),
    refused("VLLM_MEDIA_CONNECTOR", k.WORD, PLUGIN, but=("http",)),
    refused("VLLM_ALLOW_RUNTIME_LORA_UPDATING", k.SWITCH, LORA),
    refused("VLLM_USE_MODELSCOPE", k.SWITCH, "Unset it; download the model and serve its folder"),
)
# fmt: on


def unknown_variables(environ: Mapping[str, str]) -> Iterator[str]:
    """A sentence for each variable that looks meant for us and is not in the table."""
    known = [variable.name for variable in VARIABLES]
    for name in sorted(environ):
        if name in known or not name.startswith(("VLLM_", "STOKER_")):
            continue
        nearest = suggestion(name, known, cutoff=0.85)
        # Kubernetes sets many STOKER_* for a service of that name; only a near miss is a typo.
        if nearest or name.startswith("VLLM_"):
            yield f"{excerpt(name)} is not a variable that Stoker reads.{nearest}"
