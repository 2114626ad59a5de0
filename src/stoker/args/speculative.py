"""Builds the SpeculativeConfig from --speculative-config and the flags that set its keys."""

from typing import Annotated, Any

import msgspec

from stoker.config import SpeculativeConfig
from stoker.errors import UsageError

DEFAULT_PROMPT_LOOKUP = 5
DEFAULT_NUM_SPECULATIVE_TOKENS = 5

_Count = Annotated[int, msgspec.Meta(ge=1, le=1024)]


class _SpeculativeKeys(msgspec.Struct):
    """The keys of --speculative-config that Stoker reads."""

    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: _Count | None = None
    prompt_lookup_min: _Count | None = None
    prompt_lookup_max: _Count | None = None


def build_speculative_config(
    settings: dict[str, Any], notices: list[str]
) -> SpeculativeConfig | None:
    """Validate the settings. An unsupported method gives None, since it only affects speed."""
    try:
        keys = msgspec.convert(settings, _SpeculativeKeys, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"--speculative-config: {error}.") from None

    method = keys.method or ("ngram" if keys.model in ("ngram", "[ngram]") else "draft_model")
    if method not in ("ngram", "draft_model") or (method != "ngram" and not keys.model):
        notices.append(
            "Serving without speculative decoding, which changes no output: the supported methods "
            "are ngram, and draft_model with a model."
        )
        return None
    if method == "ngram" and keys.model not in (None, "ngram", "[ngram]"):
        notices.append("--speculative-config: model is ignored, as the method ngram needs none.")
    low = keys.prompt_lookup_min or keys.prompt_lookup_max or DEFAULT_PROMPT_LOOKUP
    high = keys.prompt_lookup_max or low
    if low > high:
        raise UsageError(f"--speculative-config: prompt_lookup_min {low} is above the max, {high}.")
    return SpeculativeConfig(
        model=keys.model if method == "draft_model" else None,
        revision=keys.revision,
        num_speculative_tokens=keys.num_speculative_tokens or DEFAULT_NUM_SPECULATIVE_TOKENS,
        prompt_lookup_min=low,
        prompt_lookup_max=high,
    )
