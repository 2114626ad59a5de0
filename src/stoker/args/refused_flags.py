"""The vLLM flags and JSON keys that are not implemented and would change results or security.

Those that would change capacity are refused too. Each says what to do instead. Its default in vLLM
leaves the feature off, and is accepted.
"""

from typing import Any, NamedTuple

from stoker.args import arg_types as types
from stoker.args.base import Flag, refused
from stoker.config.validation import KeyPath, Origin, walk
from stoker.errors import UsageError

PLUGIN = "Stoker cannot load classes written for vLLM: leave it out"
_EXTRA_OUTPUT = "Responses cannot include that: leave it out"

_PARALLELISM = "Leave it out: -tp, -pp and -dp divide the work, and Ray spans machines"
_OFFLOAD = "Weights cannot be offloaded: use -tp, -pp or --quantization to fit them"
_DISAGGREGATION = "Disaggregated serving is not implemented: leave it out"
_HEADERS = "A request's headers may take 64 KiB in all: put a proxy in front for other limits"
_FINGERPRINT = "system_fingerprint is always a digest of the weights and settings: leave it out"
_HTTP = "Leave it out, and use the HTTP API"

# Unformatted, so that it reads as a table.
# fmt: off
REFUSED: tuple[Flag, ...] = (
    # Parallelism and offloading.
    refused("--prefill-context-parallel-size -pcp", types.COUNT, _PARALLELISM, unless=(1,)),
    refused("--nnodes -n", types.COUNT, _PARALLELISM, unless=(1,)),
    refused("--node-rank -r", types.NATURAL, _PARALLELISM, unless=(0,)),
    refused("--master-addr", types.TEXT, _PARALLELISM, unless=("127.0.0.1",)),
    refused("--headless", types.SWITCH, _PARALLELISM),
    refused("--data-parallel-address -dpa", types.TEXT, _PARALLELISM, unless=("127.0.0.1",)),
    refused("--data-parallel-backend -dpb", types.WORD,
            "Use --distributed-executor-backend ray", unless=("mp",)),
    refused("--data-parallel-external-lb -dpe", types.SWITCH, _PARALLELISM),
    refused("--data-parallel-hybrid-lb -dph", types.SWITCH, _PARALLELISM),
    refused("--data-parallel-multi-port-external-lb -dpm", types.SWITCH, _PARALLELISM),
    refused("--data-parallel-rank -dpn", types.NATURAL, _PARALLELISM, unless=(0,)),
    refused("--data-parallel-start-rank -dpr", types.NATURAL, _PARALLELISM, unless=(0,)),
    refused("--enable-elastic-ep", types.SWITCH, _PARALLELISM),
    refused("--device-ids", types.COMMA_LIST, "Choose the devices with CUDA_VISIBLE_DEVICES"),
    refused("--cpu-offload-gb", types.GIB, _OFFLOAD, unless=(0,)),
    refused("--offload-group-size", types.NATURAL, _OFFLOAD, unless=(0,)),
    refused("--mm-encoder-only", types.SWITCH, _DISAGGREGATION),
    refused("--ec-transfer-config", types.OBJECT, _DISAGGREGATION, unless=({},)),
    refused("--tokens-only", types.SWITCH, "Use --skip-tokenizer-init, and send ids as the prompt"),

    # Other models and numerics.
    refused("--default-mm-loras", types.OBJECT,
            "Load the adapter with --lora-modules, and name it as the model", unless=({},)),
    refused("--enable-prompt-adapter", types.SWITCH,
            "Leave it out, and put the text in the prompt"),
    refused("--diffusion-config -dc", types.OBJECT, "Use another server for diffusion",
            unless=({},)),
    refused("--omni", types.SWITCH, "Stoker only generates text: use vLLM-Omni for other outputs"),
    refused("--model-weights", types.TEXT, "Download the weights, and serve their directory"),
    refused("--hf-config-path", types.TEXT,
            "Use --hf-overrides, or put that config.json beside the weights"),
    refused("--disable-sliding-window", types.SWITCH,
            "To stay inside the window, set --max-model-len to its size"),
    refused("--quantization-config", types.OBJECT,
            "Use --quantization w8a8, w4a8 or fp8, or serve a quantized checkpoint", unless=({},)),
    refused("--kv-cache-dtype-skip-layers", types.NAMES,
            "All layers share one --kv-cache-dtype: leave out both for full precision"),
    refused("--mm-encoder-fp8-scale-save-path", types.TEXT,
            "The vision encoder computes in --dtype, and has no scales to save: leave it out"),

    # Other request and response features.
    refused("--use-fp64-gumbel", types.SWITCH,
            "The sampler's noise is not configurable: leave it out"),
    refused("--watermark-config", types.OBJECT, "Use another server to watermark text"),
    refused("--tool-strict-level", types.WORD, "Set strict to true in a request's tools",
            unless=("auto",)),
    refused("--tool-server", types.TEXT, "Leave it out, and run tools in the client"),
    refused("--anthropic-disabled-thinking-effort", types.WORD,
            "Leave it out: the chat template decides how little the model can think",
            unless=("auto",)),
    refused("--enable-prompt-embeds", types.SWITCH, "Leave it out, and send text or token ids"),
    refused("--enable-mm-embeds", types.SWITCH, "Leave it out, and send the images"),
    refused("--enable-trace-replay", types.SWITCH, "Score given tokens with prompt_logprobs"),
    refused("--enable-return-routed-experts", types.SWITCH, _EXTRA_OUTPUT),
    refused("--aux-output-config", types.OBJECT, _EXTRA_OUTPUT,
            unless=({}, {"enable_return_routed_experts": False})),
    refused("--return-sampling-mask", types.SWITCH, "Only the Python API returns it: leave it out"),
    refused("--enable-per-request-metrics", types.SWITCH, "Read the access log or /metrics"),
    refused("--per-request-spec-decode-metrics", types.WORD, "Read /metrics", unless=("none",)),
    refused("--fingerprint-mode", types.WORD, _FINGERPRINT, unless=("full", "hash")),
    refused("--fingerprint-value", types.TEXT, _FINGERPRINT),

    # Security.
    refused("--ssl-ciphers", types.TEXT, "Put a proxy in front that ends TLS with those ciphers"),
    refused("--enable-ssl-refresh", types.SWITCH,
            "Restart after renewing the certificate, or put a proxy in front that ends TLS"),
    refused("--h11-max-incomplete-event-size", types.COUNT, _HEADERS, unless=(4 << 20,)),
    refused("--h11-max-header-count", types.COUNT, _HEADERS, unless=(256,)),
    refused("--mm-hasher-algorithm", types.WORD, "Images are hashed with SHA-256: leave it out",
            unless=("blake3", "sha256")),
    refused("--middleware", types.TEXT, "Use --api-key, or put a proxy in front"),

    # Plugins and other services.
    refused("--ec-manager-config", types.OBJECT, PLUGIN, unless=({},)),
    refused("--io-processor-plugin", types.TEXT, PLUGIN),
    refused("--logits-processors", types.NAMES, PLUGIN),
    refused("--model-class-overrides", types.OBJECT, PLUGIN, unless=({},)),
    refused("--scheduler-cls", types.TEXT, PLUGIN),
    refused("--worker-cls", types.TEXT, PLUGIN, unless=("auto",)),
    refused("--worker-extension-cls", types.TEXT,
            "A worker has no vLLM model for the class to reach into: leave it out, and pass "
            "tensors to reload_weights or /update_weights"),
    refused("--grpc", types.SWITCH, _HTTP),
    refused("--grpc-port", types.NATURAL, _HTTP),
)
# fmt: on


class _RefusedKey(NamedTuple):
    """A key inside a JSON flag whose feature is not implemented."""

    allowed_values: tuple[object, ...]  # Values that leave the feature off, as null does.
    remedy: str


_MARKERS = "The reasoning markers come from the chat template: leave it out"
_LONG_INPUTS = "An input is pooled whole: split long texts in the client, or truncate them"
_STEPS = "STEP pooling is not implemented: ask for token_classify, and pick the rows in the client"
_IMAGES = "Images are composited on white and read as RGB: convert them in the client"

_REFUSED_KEYS: dict[str, dict[KeyPath, _RefusedKey]] = {
    "--attention-config": {
        ("use_non_causal",): _RefusedKey((False,), "Attention is always causal: leave it out"),
    },
    "--default-chat-template-kwargs": {("chat_template",): _RefusedKey((), "Use --chat-template")},
    "--media-io-kwargs": {
        ("image", "rgba_background_color"): _RefusedKey(([255, 255, 255],), _IMAGES),
        ("image", "image_mode"): _RefusedKey(("RGB",), _IMAGES),
    },
    "--pooler-config": {
        ("enable_chunked_processing",): _RefusedKey((False,), _LONG_INPUTS),
        ("max_embed_len",): _RefusedKey((), _LONG_INPUTS),
        ("step_tag_id",): _RefusedKey((), _STEPS),
        ("returned_token_ids",): _RefusedKey((), _STEPS),
    },
    "--reasoning-config": {
        ("reasoning_start_str",): _RefusedKey(("", "<think>"), _MARKERS),
        ("reasoning_end_str",): _RefusedKey(("", "</think>"), _MARKERS),
    },
    "--speculative-config": {
        ("rejection_sample_method",): _RefusedKey(
            ("standard", "block"),
            "A draft token is accepted only if it is the one sampled: leave it out",
        ),
    },
    "--weight-transfer-config": {
        ("backend",): _RefusedKey(
            ("nccl",), "Leave it out, and pass tensors to reload_weights or /update_weights"
        ),
    },
}


def check_refused_keys(flag_name: str, settings: Any, origin: Origin) -> None:
    """Raise UsageError if a JSON flag's value turns on a feature that is not implemented."""
    refusals = _REFUSED_KEYS.get(flag_name, {})
    for path, value in walk(settings):
        refusal = refusals.get(path)
        if refusal and value is not None and value not in refusal.allowed_values:
            raise UsageError(
                f"{origin.prefix(*path)}that value of {path[-1]} is not supported.",
                f"{refusal.remedy}.",
            )
