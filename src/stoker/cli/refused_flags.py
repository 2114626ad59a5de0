"""The flags of vLLM that would change results, capacity or security, and are not built.

Each says what to do instead. Its default in vLLM asks for nothing, and is accepted.
"""

from stoker.cli import kinds as k
from stoker.cli.numbers import number
from stoker.cli.rows import Flag, refused

LORA = "Merge the adapter into the model and serve the result"
PLUGIN = "Stoker cannot load classes written for vLLM: leave it out"
EXTRA_OUTPUT = "Replies do not carry that: leave it out"
STATE_PRECISION = "Recurrent states are kept in float32: leave it out"

_LAYOUTS = "Leave it out: -tp, -pp and -dp divide the work, and Ray spans machines"
_POOLING = "Stoker only generates text: use another server for embeddings and scores"
_OFFLOAD = "The weights stay where they are computed: use -tp, -pp or --quantization to fit them"
_ONE_SERVER = "One server runs a whole request: leave it out"
_ENCODER_PRECISION = "The vision tower computes in --dtype: leave it out"
_HEADERS = "A request's headers may take 64 KiB in all: put a proxy in front for other limits"
_FINGERPRINT = "system_fingerprint is always a digest of the weights and settings: leave it out"
_HTTP = "Leave it out, and use the HTTP API"
_STATES = ("auto", "float32")

# One flag a line reads as a table.
# fmt: off
REFUSED: tuple[Flag, ...] = (
    # Layouts.
    refused("--decode-context-parallel-size -dcp", k.COUNT, _LAYOUTS, but=(1,)),
    refused("--prefill-context-parallel-size -pcp", k.COUNT, _LAYOUTS, but=(1,)),
    refused("--nnodes -n", k.COUNT, _LAYOUTS, but=(1,)),
    refused("--node-rank -r", k.NATURAL, _LAYOUTS, but=(0,)),
    refused("--master-addr", k.TEXT, _LAYOUTS, but=("127.0.0.1",)),
    refused("--master-port", k.NATURAL, _LAYOUTS, but=(29501,)),
    refused("--headless", k.SWITCH, _LAYOUTS),
    refused("--data-parallel-address -dpa", k.TEXT, _LAYOUTS, but=("127.0.0.1",)),
    refused("--data-parallel-backend -dpb", k.WORD, _LAYOUTS, but=("mp",)),
    refused("--data-parallel-external-lb -dpe", k.SWITCH, _LAYOUTS),
    refused("--data-parallel-hybrid-lb -dph", k.SWITCH, _LAYOUTS),
    refused("--data-parallel-multi-port-external-lb -dpm", k.SWITCH, _LAYOUTS),
    refused("--data-parallel-rank -dpn", k.NATURAL, _LAYOUTS, but=(0,)),
    refused("--data-parallel-rpc-port -dpp", k.NATURAL, _LAYOUTS, but=(29550,)),
    refused("--data-parallel-size-local -dpl", k.NATURAL, _LAYOUTS, but=(1,)),
    refused("--data-parallel-start-rank -dpr", k.NATURAL, _LAYOUTS, but=(0,)),
    refused("--enable-elastic-ep", k.SWITCH, _LAYOUTS),
    refused("--enable-eplb", k.SWITCH, _LAYOUTS),
    refused("--device-ids", k.COMMA_LIST, "Choose the devices with CUDA_VISIBLE_DEVICES"),
    refused("--cpu-offload-gb", k.GIB, _OFFLOAD, but=(0,)),
    refused("--offload-group-size", k.NATURAL, _OFFLOAD, but=(0,)),
    refused("--mm-encoder-only", k.SWITCH, _ONE_SERVER),
    refused("--ec-transfer-config", k.OBJECT, _ONE_SERVER, but=({},)),
    refused("--enable-scale-out", k.SWITCH, _ONE_SERVER),
    refused("--tokens-only", k.SWITCH, "Use --skip-tokenizer-init, and send ids as the prompt"),

    # Another model, or other arithmetic.
    refused("--enable-lora", k.SWITCH, LORA),
    refused("--lora-modules", k.NAMES, LORA),
    refused("--default-mm-loras", k.OBJECT, LORA, but=({},)),
    refused("--enable-prompt-adapter", k.SWITCH, "Leave it out, and put the text in the prompt"),
    refused("--runner", k.WORD, _POOLING, but=("auto", "generate")),
    refused("--task", k.WORD, _POOLING, but=("auto", "generate")),
    refused("--convert", k.WORD, _POOLING, but=("auto", "none")),
    refused("--pooler-config --override-pooler-config", k.OBJECT, _POOLING, but=({},)),
    refused("--diffusion-config -dc", k.OBJECT, "Use another server for diffusion", but=({},)),
    refused("--model-impl", k.WORD, "Stoker has one implementation of each model: leave it out",
            but=("auto", "vllm", "transformers")),
    refused("--model-weights", k.TEXT, "Download the weights, and serve their folder"),
    refused("--hf-config-path", k.TEXT,
            "Use --hf-overrides, or put that config.json beside the weights"),
    refused("--disable-sliding-window", k.SWITCH,
            "To stay inside the window, set --max-model-len to its size"),
    refused("--quantization-config", k.OBJECT,
            "Use --quantization w8a8 or w4a8, or serve a quantized checkpoint", but=({},)),
    refused("--kv-cache-dtype-skip-layers", k.NAMES,
            "All layers share one --kv-cache-dtype: leave out both for full precision"),
    refused("--mamba-cache-dtype", k.WORD, STATE_PRECISION, but=_STATES),
    refused("--mamba-ssm-cache-dtype", k.WORD, STATE_PRECISION, but=_STATES),
    refused("--enable-mamba-cache-stochastic-rounding", k.SWITCH, STATE_PRECISION),
    refused("--mm-encoder-attn-dtype", k.WORD, _ENCODER_PRECISION),
    refused("--mm-encoder-fp8-scale-path", k.TEXT, _ENCODER_PRECISION),
    refused("--mm-encoder-fp8-scale-save-path", k.TEXT, _ENCODER_PRECISION),
    refused("--video-pruning-rate", number("X"), "Stoker takes no video: leave it out", but=(0,)),

    # Other requests and replies.
    refused("--use-fp64-gumbel", k.SWITCH, "The sampler has one kind of noise: leave it out"),
    refused("--watermark-config", k.OBJECT, "Use another server to watermark text"),
    refused("--tool-strict-level", k.WORD, "Set strict to true in a request's tools",
            but=("auto",)),
    refused("--tool-server", k.TEXT, "Leave it out, and run tools in the client"),
    refused("--anthropic-disabled-thinking-effort", k.WORD,
            "Leave it out: the chat template decides how little the model can think",
            but=("auto",)),
    refused("--enable-prompt-embeds", k.SWITCH, "Leave it out, and send text or token ids"),
    refused("--enable-mm-embeds", k.SWITCH, "Leave it out, and send the images"),
    refused("--enable-trace-replay", k.SWITCH, "Score given tokens with prompt_logprobs"),
    refused("--enable-return-routed-experts", k.SWITCH, EXTRA_OUTPUT),
    refused("--aux-output-config", k.OBJECT, EXTRA_OUTPUT,
            but=({}, {"enable_return_routed_experts": False})),
    refused("--return-sampling-mask", k.SWITCH, EXTRA_OUTPUT),
    refused("--enable-per-request-metrics", k.SWITCH, "Read the access log or /metrics"),
    refused("--per-request-spec-decode-metrics", k.WORD, "Read /metrics", but=("none",)),
    refused("--fingerprint-mode", k.WORD, _FINGERPRINT, but=("full", "hash")),
    refused("--fingerprint-value", k.TEXT, _FINGERPRINT),

    # Security.
    refused("--ssl-ciphers", k.TEXT, "Put a proxy in front that ends TLS with those ciphers"),
    refused("--enable-ssl-refresh", k.SWITCH,
            "Restart after renewing the certificate, or put a proxy in front that ends TLS"),
    refused("--h11-max-incomplete-event-size", k.COUNT, _HEADERS, but=(4 << 20,)),
    refused("--h11-max-header-count", k.COUNT, _HEADERS, but=(256,)),
    refused("--mm-hasher-algorithm", k.WORD, "Images are hashed with SHA-256: leave it out",
            but=("blake3", "sha256")),
    refused("--middleware", k.TEXT, "Use --api-key, or put a proxy in front"),

    # Plugins and other services.
    refused("--ec-manager-config", k.OBJECT, PLUGIN, but=({},)),
    refused("--io-processor-plugin", k.TEXT, PLUGIN),
    refused("--logits-processors", k.NAMES, PLUGIN),
    refused("--model-class-overrides", k.OBJECT, PLUGIN, but=({},)),
    refused("--reasoning-parser-plugin", k.TEXT, PLUGIN),
    refused("--scheduler-cls", k.TEXT, PLUGIN),
    refused("--tool-parser-plugin", k.TEXT, PLUGIN),
    refused("--worker-cls", k.TEXT, PLUGIN, but=("auto",)),
    refused("--worker-extension-cls", k.TEXT, PLUGIN),
    refused("--grpc", k.SWITCH, _HTTP),
    refused("--grpc-port", k.NATURAL, _HTTP),
    refused("--enable-sleep-mode", k.SWITCH, "Stop the server to free its memory"),
    refused("--weight-transfer-config", k.OBJECT, "Restart the server to load other weights"),
    refused("--kv-events-config", k.OBJECT, "No events are published: leave it out", but=({},)),
    refused("--otlp-traces-endpoint", k.TEXT, "Read the access log or /metrics"),
)
# fmt: on
