"""Builds the SpeculativeConfig from --speculative-config and the flags that set its keys."""

import re
from pathlib import PurePath
from typing import Annotated, Any

import msgspec

from stoker.args.error_text import excerpt
from stoker.config import DEFAULT_SPECULATION, SpeculativeConfig
from stoker.errors import UsageError

DEFAULT_DRAFT_MODEL_TOKENS = 5

_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
# Draft heads read the served model's hidden states, so they cannot run as a draft model. They are
# published under their method's name, which vLLM goes by too. Gemma's MTP heads are "assistants".
_DRAFT_HEAD = re.compile(
    r"(?<![a-z])(eagle|dflash|dspark|medusa|mtp|speculator|assistant$)(?![a-z])", re.IGNORECASE
)

_Count = Annotated[int, msgspec.Meta(ge=1, le=1024)]


class _SpeculativeKeys(msgspec.Struct):
    """The keys of --speculative-config that Stoker reads."""

    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int, msgspec.Meta(ge=0, le=1024)] | None = None
    prompt_lookup_min: _Count | None = None
    prompt_lookup_max: _Count | None = None


def build_speculative_config(
    settings: dict[str, Any], notices: list[str]
) -> SpeculativeConfig | None:
    """Validate the settings. An unsupported method is ignored, since it only affects speed."""
    try:
        keys = msgspec.convert(settings, _SpeculativeKeys, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"--speculative-config: {error}.") from None

    if keys.num_speculative_tokens == 0:
        return None
    method = "ngram" if keys.method in _NGRAM_NAMES else keys.method
    if method is None:
        method = "ngram" if keys.model in (None, *_NGRAM_NAMES) else "draft_model"
    if reason := _why_unsupported(method, keys):
        notices.append(f"Ignoring the speculative settings, which change no output: {reason}.")
        return DEFAULT_SPECULATION
    if method == "ngram" and keys.model not in (None, *_NGRAM_NAMES):
        notices.append("--speculative-config: model is ignored, as the method ngram needs none.")
    low = keys.prompt_lookup_min or keys.prompt_lookup_max or DEFAULT_SPECULATION.prompt_lookup_min
    high = keys.prompt_lookup_max or keys.prompt_lookup_min or DEFAULT_SPECULATION.prompt_lookup_max
    if low > high:
        raise UsageError(f"--speculative-config: prompt_lookup_min {low} is above the max, {high}.")
    num_tokens = (
        DEFAULT_SPECULATION.num_speculative_tokens
        if method == "ngram"
        else DEFAULT_DRAFT_MODEL_TOKENS
    )
    return SpeculativeConfig(
        model=keys.model if method == "draft_model" else None,
        revision=keys.revision,
        num_speculative_tokens=keys.num_speculative_tokens or num_tokens,
        prompt_lookup_min=low,
        prompt_lookup_max=high,
    )


def _why_unsupported(method: str, keys: _SpeculativeKeys) -> str | None:
    """Say why Stoker cannot speculate in this way. None if it can."""
    if method == "ngram":
        return None
    if method != "draft_model":
        return f"the method {excerpt(method)} is not implemented, and ngram and draft_model are"
    if not keys.model:
        return "name a draft model, or use the method ngram"
    if keys.method is None and _DRAFT_HEAD.search(PurePath(keys.model).name):
        return (
            f"{excerpt(keys.model)} is named like a draft head, such as EAGLE or MTP, and those "
            "are not implemented. If it is a whole model, set the method to draft_model"
        )
    return None
