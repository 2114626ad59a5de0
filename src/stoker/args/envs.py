"""The table of environment variables that `stoker serve` reads, in the same rows as the flags."""

import re
from collections.abc import Iterator, Mapping

from stoker.args import arg_types as types
from stoker.args.base import Flag, ignored, refused, supported
from stoker.args.error_text import did_you_mean, excerpt
from stoker.args.ignored_flags import LOGGING, RETIRED
from stoker.args.numbers import integer
from stoker.args.refused_flags import PLUGIN

KERNELS = types.choice(
    *("amx", "avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2"),
    *("neon_bf16", "neon_i8mm", "neon_dot", "portable", "reference", "triton"),
    aliases={"auto": None},
)
# The one variable that wins over a flag, as it does in vLLM.
CPU_KVCACHE_SPACE = supported(
    "VLLM_CPU_KVCACHE_SPACE",
    types.KV_CACHE_GIB,
    "cache.kv_cache_memory_bytes",
    "Wins over --kv-cache-memory-bytes",
)

_INTERNAL = "it tunes vLLM's internals"
_NO_USAGE_STATS = "Stoker sends no usage statistics"
_STALL_TIMEOUT = "a load or a step may take any time while it progresses; see --stall-timeout"
_NOT_THE_LISTENER = "it names vLLM's internal sockets; the listener takes --host and --port"

# vLLM has dozens of variables for its kernel and communication libraries, and each release
# renames some. They are recognized by the library's name.
_KERNEL_VARIABLE = re.compile(
    r"VLLM_(\w+_)?(ALLREDUCE|DEEP_GEMM|DEEPEP|FLASHINFER|INDUCTOR|MARLIN|NCCL|ROCM|TRITON|TRTLLM"
    r"|XLA|XPU)(_\w+)?"
)

# fmt: off
ENV_VARS: tuple[Flag, ...] = (
    supported("STOKER_HOST", types.HOST, "http.host", "Used when there is no --host"),
    supported("STOKER_CPU_KERNELS", KERNELS, "device.kernels",
              "Kernels to use; by default the fastest that can run"),
    supported("OMP_NUM_THREADS", types.THREADS, "device.num_threads",
              "Compute threads; by default one per physical core"),
    supported("VLLM_API_KEY", types.API_KEYS, "http.api_keys",
              "One key, used when there is no --api-key"),
    CPU_KVCACHE_SPACE,
    supported("VLLM_CPU_OMP_THREADS_BIND", types.CORES, "device.cores",
              "Cores to use, such as 0-7,16-23"),
    supported("VLLM_CPU_NUM_OF_RESERVED_CPU", integer(0, types.MAX_CORES),
              "device.num_reserved_cores", "Cores to leave free"),
    supported("VLLM_LOGGING_LEVEL", types.LOG_LEVEL, "log.level",
              "Used when there is no --log-level"),
    supported("VLLM_ALLOW_LONG_MAX_MODEL_LEN", types.SWITCH, "model.allow_long_max_model_len",
              "1 allows a --max-model-len beyond the model's"),
    supported("VLLM_SKIP_MODEL_NAME_VALIDATION", types.INVERTED_SWITCH, "http.check_model_name",
              "1 serves a request whatever model it names"),
    supported("VLLM_MAX_STOP_STRINGS", types.NATURAL, "limits.max_stop_strings",
              "Maximum stop strings per request"),
    supported("VLLM_MAX_COMPLETION_PROMPTS", types.COUNT, "limits.max_completion_prompts",
              "Maximum prompts per request"),
    supported("VLLM_MAX_N_SEQUENCES", types.COUNT, "limits.max_n_sequences",
              "Maximum prompts times n per request"),
    supported("VLLM_MAX_NUM_BAD_WORDS", types.NATURAL, "limits.max_num_bad_words",
              "Maximum bad words per request"),
    supported("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", integer(0, 10**9, "SECONDS"),
              "http.keep_alive_seconds", "How long an idle connection stays open"),
    supported("VLLM_BATCH_INVARIANT", types.SWITCH, "device.batch_invariant",
              "1 means --batch-invariant"),
    supported("VLLM_ENABLE_RESPONSES_API_STORE", types.SWITCH, "http.store_responses",
              "0 stores no response of /v1/responses"),
    supported("VLLM_ALLOW_RUNTIME_LORA_UPDATING", types.SWITCH, "lora.allow_runtime_updates",
              "1 lets clients load and unload LoRA adapters"),
    supported("VLLM_SERVER_DEV_MODE", types.SWITCH, "http.dev_mode",
              "1 turns on the routes that pause, sleep and update the weights"),
    supported("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", types.SWITCH,
              "kv_events.use_int_block_hashes", "0 publishes whole block hashes, as bytes"),
    supported("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", types.TEXT, "tracing.protocol",
              "grpc or http/protobuf, for --otlp-traces-endpoint"),
    supported("VLLM_NIXL_SIDE_CHANNEL_HOST", types.HOST, "kv_store.transfer_host",
              "The address at which decode servers reach this prefill server"),
    supported("VLLM_NIXL_SIDE_CHANNEL_PORT", types.PORT, "kv_store.transfer_port",
              "The port for that; by default any free one"),
    supported("STOKER_KV_TRANSFER_SECRET", types.SHARED_SECRET, "kv_store.transfer_secret",
              "The secret that prefill and decode servers share"),
    ignored("VLLM_NIXL_ABORT_REQUEST_TIMEOUT", types.TEXT, "no block waits for a decode server"),
    ignored("VLLM_CACHE_ROOT", types.TEXT, _INTERNAL),
    ignored("VLLM_DISABLE_COMPILE_CACHE", types.TEXT, _INTERNAL),
    ignored("VLLM_ENABLE_V1_MULTIPROCESSING", types.TEXT, _INTERNAL),
    ignored("VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", types.TEXT, _INTERNAL),
    ignored("VLLM_USE_RUST_FRONTEND", types.TEXT, _INTERNAL),
    ignored("VLLM_USE_FLASHINFER_SAMPLER", types.TEXT, _INTERNAL),
    ignored("VLLM_USE_V2_MODEL_RUNNER", types.TEXT, _INTERNAL),
    ignored("VLLM_WORKER_MULTIPROC_METHOD", types.TEXT, _INTERNAL),
    ignored("VLLM_ATTENTION_BACKEND", types.TEXT, RETIRED),
    ignored("VLLM_TORCH_PROFILER_DIR", types.TEXT, RETIRED),
    ignored("VLLM_USE_V1", types.TEXT, RETIRED),
    ignored("VLLM_CONFIGURE_LOGGING", types.TEXT, LOGGING),
    ignored("VLLM_LOGGING_CONFIG_PATH", types.TEXT, LOGGING),
    ignored("VLLM_LOG_STATS_INTERVAL", types.TEXT, LOGGING),
    ignored("VLLM_HOST_IP", types.TEXT, _NOT_THE_LISTENER),
    ignored("VLLM_PORT", types.TEXT, _NOT_THE_LISTENER),
    ignored("VLLM_DO_NOT_TRACK", types.TEXT, _NO_USAGE_STATS),
    ignored("VLLM_NO_USAGE_STATS", types.TEXT, _NO_USAGE_STATS),
    ignored("VLLM_ENGINE_READY_TIMEOUT_S", types.TEXT, _STALL_TIMEOUT),
    ignored("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", types.TEXT, _STALL_TIMEOUT),
    ignored("VLLM_MEDIA_URL_ALLOW_REDIRECTS", types.TEXT,
            "an image's redirects are followed, and each is checked as its URL was"),
    refused("VLLM_MODEL_REDIRECT_PATH", types.TEXT,
            "Unset it; serve the directory, and give the model id as --served-model-name"),
    refused("VLLM_MEDIA_CONNECTOR", types.WORD, PLUGIN, unless=("http",)),
    refused("VLLM_USE_MODELSCOPE", types.SWITCH,
            "Unset it; download the model and serve its directory"),
)
# fmt: on


def describe_kernel_env_vars(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield a sentence for each variable of vLLM's kernel libraries that is not in the table."""
    known = [variable.name for variable in ENV_VARS]
    for name in sorted(environ):
        if name not in known and _KERNEL_VARIABLE.fullmatch(name):
            yield f"{excerpt(name)} is ignored: it tunes vLLM's kernels."


def describe_unknown_env_vars(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield a sentence for each VLLM_* or STOKER_* variable that is not recognized."""
    known = [variable.name for variable in ENV_VARS]
    for name in sorted(environ):
        is_recognized = name in known or _KERNEL_VARIABLE.fullmatch(name)
        if is_recognized or not name.startswith(("VLLM_", "STOKER_")):
            continue
        hint = did_you_mean(name, known, cutoff=0.85)
        # Kubernetes sets many STOKER_* for a service of that name; only a near miss is a typo.
        if hint or name.startswith("VLLM_"):
            yield f"{excerpt(name)} is not a variable that Stoker reads.{hint}"
