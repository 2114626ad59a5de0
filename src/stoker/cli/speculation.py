"""The many spellings of speculation, as one SpeculationConfig."""

from typing import Annotated, Any

import msgspec

from stoker.config import SpeculationConfig
from stoker.errors import UsageError

DEFAULT_LOOKUP = 5
DEFAULT_TOKENS = 5

_Small = Annotated[int, msgspec.Meta(ge=1, le=1024)]


class _Given(msgspec.Struct):
    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: _Small | None = None
    prompt_lookup_min: _Small | None = None
    prompt_lookup_max: _Small | None = None


def read_speculation(settings: dict[str, Any], notices: list[str]) -> SpeculationConfig | None:
    try:
        given = msgspec.convert(settings, _Given, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"--speculative-config: {error}.") from None

    method = given.method or ("ngram" if given.model in ("ngram", "[ngram]") else "draft_model")
    if method not in ("ngram", "draft_model") or (method != "ngram" and not given.model):
        notices.append(
            "Serving without speculation, with the same output: Stoker has the method ngram, "
            "and draft_model with a model."
        )
        return None
    if method == "ngram" and given.model not in (None, "ngram", "[ngram]"):
        notices.append("--speculative-config: model is ignored, as the method ngram needs none.")
    low = given.prompt_lookup_min or given.prompt_lookup_max or DEFAULT_LOOKUP
    high = given.prompt_lookup_max or low
    if low > high:
        raise UsageError(f"--speculative-config: prompt_lookup_min {low} is above the max, {high}.")
    return SpeculationConfig(
        model=given.model if method == "draft_model" else None,
        revision=given.revision,
        tokens=given.num_speculative_tokens or DEFAULT_TOKENS,
        lookup_min=low,
        lookup_max=high,
    )
