"""The flags of vLLM that only tune its speed or memory, or a feature that is refused here.

Each is accepted with a log line. A key inside one can still be refused: see `refused_flags.py`.
A flag that gives up precision for speed belongs here, and one that asks for more precision than
Stoker would use does not.
"""

from stoker.args import arg_types as types
from stoker.args.base import ArgType, Flag, ignored
from stoker.args.numbers import number

RETIRED = "it tuned an earlier vLLM"
LOGGING = "Stoker has its own log; set --log-level for less or more of it"

_NUMBER = number("X")

# By reason, then by type of value. A flag's aliases follow it after commas.
# fmt: off
_TABLE: dict[str, dict[ArgType, str]] = {
    "Stoker runs no code from a checkpoint": {
        types.SWITCH: "--trust-remote-code",
        types.TEXT: "--code-revision",
    },
    "Stoker runs no plugin, and derives a parser that it lacks from the chat template": {
        types.TEXT: "--reasoning-parser-plugin --tool-parser-plugin",
    },
    "it tunes vLLM's compiler": {
        types.UNCHECKED_JSON: "--compilation-config,-cc --optimization-level,-O",
        types.NAMES: "--cudagraph-capture-sizes",
        types.NATURAL: "--max-cudagraph-capture-size",
        types.WORD: "--performance-mode",
    },
    "it tunes vLLM's kernels": {
        types.UNCHECKED_JSON: """--additional-config --attention-config,-ac --engram-config
            --ir-op-priority --kernel-config --mamba-config""",
        types.WORD: """--attention-backend --gdn-prefill-backend --kda-decode-backend
            --kda-prefill-backend --linear-backend --mamba-backend --mamba-ssu-algorithm
            --moe-backend --sparse-indexer-topk-backend""",
        types.SWITCH: "--disable-cascade-attn --enable-flashinfer-autotune --use-replayssm",
        types.NATURAL: "--mamba-cache-philox-rounds --replayssm-buffer-len",
    },
    "it tunes vLLM's scheduler and caches": {
        types.SWITCH: """--disable-chunked-mm-input --disable-hybrid-kv-cache-manager
            --enable-cumem-allocator --enable-mamba-shared-prefix-checkpoint
            --kv-sharing-fast-prefill --long-prefill-token-threshold-adaptive
            --scheduler-reserve-full-isl --swa-bounded-replay""",
        types.NATURAL: """--mamba-block-size --max-num-scheduled-tokens --prefill-schedule-interval
            --prefix-cache-retention-interval --prefix-match-unit""",
        types.WORD: "--mamba-cache-mode --prefix-caching-hash-algo",
        _NUMBER: "--watermark",
    },
    "it tunes vLLM's processes and their communication": {
        types.SWITCH: """--disable-custom-all-reduce --disable-nccl-for-dp-synchronization
            --enable-batch-sharded-sampling --enable-dbo --enable-eplb --enable-hc-sp
            --enable-shm-tensor-arena --numa-bind""",
        types.NATURAL: """--cpu-distributed-timeout-seconds --data-parallel-rpc-port,-dpp
            --dbo-decode-token-threshold --dbo-prefill-token-threshold
            --distributed-timeout-seconds --dp-sync-interval --master-port --renderer-num-workers
            --ubatch-size""",
        types.WORD: "--all2all-backend --expert-placement-strategy",
        types.NAMES: "--numa-bind-cpus --numa-bind-nodes",
    },
    "ranks do not divide the KV cache by position, so it may hold fewer tokens than in vLLM": {
        types.COUNT: "--decode-context-parallel-size,-dcp",
    },
    "recurrent states are always kept in float32": {
        types.WORD: "--mamba-cache-dtype --mamba-ssm-cache-dtype",
        types.SWITCH: "--enable-mamba-cache-stochastic-rounding",
    },
    "the vision encoder always computes in --dtype": {
        types.WORD: "--mm-encoder-attn-dtype",
        types.TEXT: "--mm-encoder-fp8-scale-path",
    },
    "an fp8 cache always scales each token": {types.SWITCH: "--calculate-kv-scales"},
    "a failed worker is always replaced": {
        types.SWITCH: "--enable-fault-tolerance",
        types.UNCHECKED_JSON: "--fault-tolerance-config",
    },
    "it tunes vLLM's loader": {
        types.SWITCH: """--allow-deprecated-quantization --enable-ep-weight-filter
            --use-tqdm-on-load""",
        types.NATURAL: """--max-parallel-loading-workers --safetensors-prefetch-block-size
            --safetensors-prefetch-num-threads""",
        types.WORD: "--safetensors-load-strategy",
        types.NAMES: "--ignore-patterns",
        types.UNCHECKED_JSON: "--model-loader-extra-config --pt-load-map-location",
    },
    "it tunes how vLLM prepares and encodes images": {
        types.WORD: """--mm-encoder-attn-backend --mm-encoder-tp-mode --mm-processor-cache-type
            --mm-processor-device --mm-tensor-ipc""",
        types.SWITCH: "--mm-device-do-normalize --skip-mm-profiling",
        types.NATURAL: "--mm-shm-cache-max-object-size-mb",
        types.GIB: "--mm-ipc-gpu-memory-gb",
    },
    "Stoker takes no video or audio": {
        types.OBJECT: "--media-io-kwargs",
        types.WORD: "--video-pruning-method",
        _NUMBER: "--video-pruning-rate",
    },
    "it sets vLLM's own statistics and profiling": {
        types.SWITCH: """--aggregate-engine-logging --cudagraph-metrics
            --enable-layerwise-nvtx-tracing --enable-mfu-metrics --enable-mm-processor-stats
            --enable-server-load-tracking --jit-monitor-verbose --kv-cache-metrics
            --ray-workers-use-nsight""",
        types.UNCHECKED_JSON: "--custom-histogram-buckets --profiler-config",
        types.TEXT: "--jit-monitor-mode --show-hidden-metrics-for-version",
        _NUMBER: "--kv-cache-metrics-sample",
    },
    LOGGING: {
        types.SWITCH: "--enable-log-deltas --enable-logging-iteration-details --log-error-stack",
        types.TEXT: "--log-config-file",
    },
    "Stoker has no /docs and no route for Cohere's protocol": {
        types.SWITCH: "--cohere-is-reasoning-model --disable-fastapi-docs --enable-offline-docs",
        types.WORD: "--cohere-format",
    },
    "Stoker has no routes that only render or only generate": {types.SWITCH: "--enable-scale-out"},
    "a span always has the times in the queue, in prefill and in decode": {
        types.NAMES: "--collect-detailed-traces",
    },
    "an adapter on experts, a vision encoder or a classifier is refused when it is loaded": {
        types.SWITCH: """--enable-mixed-moe-lora-format --enable-moe-shared-loras
            --enable-tower-connector-lora""",
        types.NATURAL: "--max-lora-cls-labels",
    },
    "it tunes vLLM's LoRA kernels": {
        types.SWITCH: "--fully-sharded-loras --specialize-active-lora",
    },
    "every loaded adapter stays in host memory, once for the whole server": {
        types.NATURAL: "--max-cpu-loras",
    },
    "an engine can always sleep": {types.SWITCH: "--enable-sleep-mode"},
    "weights can always be updated, though not over NCCL: run the trainer with `stoker as-vllm`": {
        types.OBJECT: "--weight-transfer-config",
    },
    "it tunes a feature that is off": {
        types.SWITCH: """--dcp-q-replicate --enable-flash-late-interaction
            --enable-nccl-comm-suspend --sleep-mode-offload-cudagraph""",
        types.NATURAL: """--cp-kv-cache-interleave-size --data-parallel-supervisor-port
            --dcp-kv-cache-interleave-size --dp-supervisor-probe-failure-threshold
            --elastic-ep-max-dp-size --offload-num-in-group --offload-prefetch-step""",
        _NUMBER: """--dp-supervisor-probe-interval-s --dp-supervisor-probe-timeout-s
            --mm-encoder-fp8-scale-save-margin""",
        types.WORD: "--dcp-comm-backend --offload-backend",
        types.NAMES: "--cpu-offload-params --offload-params --sleep-preserve-parameter-names",
        types.UNCHECKED_JSON: "--eplb-config",
    },
    RETIRED: {
        types.SWITCH: """--disable-async-output-proc
            --disable-frontend-multiprocessing --disable-log-requests
            --disable-mm-preprocessor-cache --enable-reasoning --multi-step-stream-outputs
            --use-v2-block-manager""",
        types.NATURAL: """--lora-extra-vocab-size --max-long-partial-prefills
            --max-num-partial-prefills --max-seq-len-to-capture --num-lookahead-slots
            --num-scheduler-steps --tokenizer-pool-size""",
        types.WORD: "--preemption-mode",
        types.GUIDED_DECODING_BACKEND: "--guided-decoding-backend",
        types.NAMES: "--cuda-graph-sizes",
        _NUMBER: "--scheduler-delay-factor",
        types.GIB: "--swap-space",
    },
}
# fmt: on

IGNORED: tuple[Flag, ...] = tuple(
    ignored(names.replace(",", " "), arg_type, reason)
    for reason, flags_by_type in _TABLE.items()
    for arg_type, flags in flags_by_type.items()
    for names in flags.split()
)
