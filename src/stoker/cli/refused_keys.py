"""The keys inside JSON flags that would change results in vLLM, and are not built."""

from typing import Any, NamedTuple

from stoker.cli.refused_flags import STATE_PRECISION
from stoker.errors import UsageError
from stoker.setting_checks import KeyPath, Origin, walk


class _Refusal(NamedTuple):
    neutral: tuple[object, ...]  # Values that ask for nothing unbuilt, as null does.
    remedy: str


_MARKERS = "The markers of reasoning come from the chat template: leave it out"
_IMAGES = "Images are laid on white and read as RGB: convert them in the client"

_REFUSED: dict[str, dict[KeyPath, _Refusal]] = {
    "--attention-config": {
        ("use_non_causal",): _Refusal((False,), "Attention is always causal: leave it out"),
        ("indexer_kv_dtype",): _Refusal(("auto",), "Set the cache's precision by --kv-cache-dtype"),
    },
    "--default-chat-template-kwargs": {("chat_template",): _Refusal((), "Use --chat-template")},
    "--mamba-config": {("enable_stochastic_rounding",): _Refusal((False,), STATE_PRECISION)},
    "--media-io-kwargs": {
        ("image", "rgba_background_color"): _Refusal(([255, 255, 255],), _IMAGES),
        ("image", "image_mode"): _Refusal(("RGB",), _IMAGES),
    },
    "--reasoning-config": {
        ("reasoning_start_str",): _Refusal(("", "<think>"), _MARKERS),
        ("reasoning_end_str",): _Refusal(("", "</think>"), _MARKERS),
    },
    "--speculative-config": {
        ("rejection_sample_method",): _Refusal(
            ("standard", "block"), "A guess is kept only if the sampler draws it: leave it out"
        ),
    },
}


def check_refused_keys(flag_name: str, settings: Any, origin: Origin) -> None:
    refusals = _REFUSED.get(flag_name, {})
    for path, value in walk(settings):
        refusal = refusals.get(path)
        if refusal and value is not None and value not in refusal.neutral:
            raise UsageError(
                f"{origin.at(*path)}that value of {path[-1]} is not supported.",
                f"{refusal.remedy}.",
            )
