"""The flags of vLLM that change no result there, or only tune a feature that is refused here.

Each is accepted with a log line. A key inside one can still be refused: see `refused_keys.py`.
"""

from stoker.cli import kinds as k
from stoker.cli.numbers import number
from stoker.cli.rows import Flag, Kind, ignored

RETIRED = "it tuned an earlier vLLM"
LOGGING = "Stoker has its own log; set --log-level for less or more of it"

_NUMBER = number("X")

# By reason, then by kind of value. A flag's other names follow it after commas.
# fmt: off
_TABLE: dict[str, dict[Kind, str]] = {
    "Stoker runs no code from a checkpoint": {
        k.SWITCH: "--trust-remote-code",
        k.TEXT: "--code-revision",
    },
    "it tunes vLLM's compiler": {
        k.UNREAD: "--compilation-config,-cc --optimization-level,-O",
        k.NAMES: "--cudagraph-capture-sizes",
        k.NATURAL: "--max-cudagraph-capture-size",
        k.WORD: "--performance-mode",
    },
    "it tunes vLLM's kernels": {
        k.UNREAD: """--additional-config --attention-config,-ac --engram-config --ir-op-priority
            --kernel-config --mamba-config""",
        k.WORD: """--attention-backend --gdn-prefill-backend --kda-decode-backend
            --kda-prefill-backend --linear-backend --mamba-backend --mamba-ssu-algorithm
            --moe-backend --sparse-indexer-topk-backend""",
        k.SWITCH: "--disable-cascade-attn --enable-flashinfer-autotune --use-replayssm",
        k.NATURAL: "--mamba-cache-philox-rounds --replayssm-buffer-len",
    },
    "it tunes vLLM's scheduler and caches": {
        k.SWITCH: """--disable-chunked-mm-input --disable-hybrid-kv-cache-manager
            --enable-cumem-allocator --enable-mamba-shared-prefix-checkpoint
            --kv-sharing-fast-prefill --long-prefill-token-threshold-adaptive
            --scheduler-reserve-full-isl --swa-bounded-replay""",
        k.NATURAL: """--mamba-block-size --max-num-scheduled-tokens --prefill-schedule-interval
            --prefix-cache-retention-interval --prefix-match-unit""",
        k.WORD: "--mamba-cache-mode --prefix-caching-hash-algo",
        _NUMBER: "--watermark",
    },
    "it tunes vLLM's processes and their communication": {
        k.SWITCH: """--disable-custom-all-reduce --disable-nccl-for-dp-synchronization
            --enable-batch-sharded-sampling --enable-dbo --enable-hc-sp --enable-shm-tensor-arena
            --numa-bind""",
        k.NATURAL: """--cpu-distributed-timeout-seconds --dbo-decode-token-threshold
            --dbo-prefill-token-threshold --distributed-timeout-seconds --dp-sync-interval
            --renderer-num-workers --ubatch-size""",
        k.WORD: "--all2all-backend --expert-placement-strategy",
        k.NAMES: "--numa-bind-cpus --numa-bind-nodes",
    },
    "an fp8 cache always scales each token": {k.SWITCH: "--calculate-kv-scales"},
    "a failed worker is always replaced": {
        k.SWITCH: "--enable-fault-tolerance",
        k.UNREAD: "--fault-tolerance-config",
    },
    "it tunes vLLM's loader": {
        k.SWITCH: "--allow-deprecated-quantization --enable-ep-weight-filter --use-tqdm-on-load",
        k.NATURAL: """--max-parallel-loading-workers --safetensors-prefetch-block-size
            --safetensors-prefetch-num-threads""",
        k.WORD: "--safetensors-load-strategy",
        k.NAMES: "--ignore-patterns",
        k.UNREAD: "--model-loader-extra-config --pt-load-map-location",
    },
    "it tunes how vLLM prepares and encodes images": {
        k.WORD: """--mm-encoder-attn-backend --mm-encoder-tp-mode --mm-processor-cache-type
            --mm-processor-device --mm-tensor-ipc""",
        k.SWITCH: "--mm-device-do-normalize --skip-mm-profiling",
        k.NATURAL: "--mm-shm-cache-max-object-size-mb",
        k.GIB: "--mm-ipc-gpu-memory-gb",
    },
    "Stoker takes no video or audio": {
        k.OBJECT: "--media-io-kwargs",
        k.WORD: "--video-pruning-method",
    },
    "it sets vLLM's own statistics and profiling": {
        k.SWITCH: """--aggregate-engine-logging --cudagraph-metrics --enable-layerwise-nvtx-tracing
            --enable-mfu-metrics --enable-mm-processor-stats --enable-server-load-tracking
            --jit-monitor-verbose --kv-cache-metrics --ray-workers-use-nsight""",
        k.UNREAD: "--custom-histogram-buckets --profiler-config",
        k.TEXT: "--jit-monitor-mode --show-hidden-metrics-for-version",
        _NUMBER: "--kv-cache-metrics-sample",
    },
    LOGGING: {
        k.SWITCH: "--enable-log-deltas --enable-logging-iteration-details --log-error-stack",
        k.TEXT: "--log-config-file",
    },
    "Stoker has no /docs and no route for Cohere's protocol": {
        k.SWITCH: "--cohere-is-reasoning-model --disable-fastapi-docs --enable-offline-docs",
        k.WORD: "--cohere-format",
    },
    "no LoRA adapters are loaded": {
        k.SWITCH: """--enable-mixed-moe-lora-format --enable-moe-shared-loras
            --enable-tower-connector-lora --fully-sharded-loras --specialize-active-lora""",
        k.NATURAL: "--max-cpu-loras --max-lora-cls-labels --max-lora-rank --max-loras",
        k.WORD: "--lora-dtype",
        k.NAMES: "--lora-target-modules",
    },
    "it tunes a feature that is off": {
        k.SWITCH: """--dcp-q-replicate --enable-flash-late-interaction --enable-nccl-comm-suspend
            --sleep-mode-offload-cudagraph""",
        k.NATURAL: """--cp-kv-cache-interleave-size --data-parallel-supervisor-port
            --dcp-kv-cache-interleave-size --dp-supervisor-probe-failure-threshold
            --elastic-ep-max-dp-size --offload-num-in-group --offload-prefetch-step""",
        _NUMBER: """--dp-supervisor-probe-interval-s --dp-supervisor-probe-timeout-s
            --mm-encoder-fp8-scale-save-margin""",
        k.WORD: "--dcp-comm-backend --offload-backend",
        k.NAMES: """--collect-detailed-traces --cpu-offload-params --offload-params
            --sleep-preserve-parameter-names""",
        k.UNREAD: "--eplb-config",
    },
    RETIRED: {
        k.SWITCH: """--disable-async-output-proc
            --disable-frontend-multiprocessing --disable-log-requests
            --disable-mm-preprocessor-cache --enable-reasoning --multi-step-stream-outputs
            --use-v2-block-manager""",
        k.NATURAL: """--lora-extra-vocab-size --max-long-partial-prefills --max-num-partial-prefills
            --max-seq-len-to-capture --num-lookahead-slots --num-scheduler-steps
            --tokenizer-pool-size""",
        k.WORD: "--preemption-mode",
        k.GRAMMAR_BACKEND: "--guided-decoding-backend",
        k.NAMES: "--cuda-graph-sizes",
        _NUMBER: "--scheduler-delay-factor",
        k.GIB: "--swap-space",
    },
}
# fmt: on

IGNORED: tuple[Flag, ...] = tuple(
    ignored(names.replace(",", " "), kind, reason)
    for reason, kinds in _TABLE.items()
    for kind, flags in kinds.items()
    for names in flags.split()
)
