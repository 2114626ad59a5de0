"""`PoolingParams`: the options of a call to a pooling model."""

import copy
from dataclasses import dataclass, field
from typing import Any

from stoker.config import PoolingTask
from stoker.errors import InvalidArgument
from stoker.sampling_params import RequestOutputKind

__all__ = ["PoolingParams"]

_REFUSED_FIELDS = ("step_tag_id", "returned_token_ids", "extra_kwargs")


@dataclass(slots=True)
class PoolingParams:
    """What to make of a prompt's hidden states, under vLLM's names. None is the model's default."""

    use_activation: bool | None = None  # Normalize an embedding, or turn logits into probabilities.
    dimensions: int | None = None
    # These two are refused, like `extra_kwargs`.
    step_tag_id: int | None = field(default=None, repr=False)
    returned_token_ids: list[int] | None = field(default=None, repr=False)
    task: PoolingTask | None = None
    prompt_name: str | None = None  # One of sentence-transformers' prompts, or "" for none.
    truncate_prompt_tokens: int | None = None  # -1: to the model's limit.
    normalize: bool | None = None  # vLLM's older name for `use_activation`.
    extra_kwargs: dict[str, Any] | None = field(default=None, repr=False)
    # These are accepted and ignored, since they change no result.
    skip_reading_prefix_cache: bool | None = field(default=None, repr=False)
    output_kind: RequestOutputKind = field(default=RequestOutputKind.FINAL_ONLY, repr=False)

    def __post_init__(self) -> None:
        check_supported(self)

    def clone(self) -> "PoolingParams":
        return copy.deepcopy(self)


def check_supported(params: PoolingParams) -> None:
    """Raise `InvalidArgument` for fields that Stoker refuses, or that conflict."""
    for name in _REFUSED_FIELDS:
        if getattr(params, name) not in (None, [], {}):
            raise InvalidArgument(f"{name} is not supported.", "Leave it out.")
    if {params.use_activation, params.normalize} == {True, False}:
        raise InvalidArgument("normalize and use_activation disagree.", "Pass use_activation only.")
