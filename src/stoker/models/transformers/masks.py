"""Finds out which keys an attention mask lets a token see, at any length of sequence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import eager_mask

from stoker.models.transformers.graph import Unsupported

_PROBED_POSITIONS = 2**21  # A window at least this long counts as none.
_PATTERN = "_stoker_pattern"  # The attribute of a mask tensor that holds its MaskPattern.

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class MaskPattern(NamedTuple):
    """A causal mask. With a `chunk_size`, a token sees only the keys in its own chunk."""

    sliding_window: int | None = None
    chunk_size: int | None = None


def make_mask(*, mask_function: MaskFunction, **kwargs: Any) -> Tensor:
    """transformers' mask for eager attention, which also remembers the function that made it."""
    kwargs["allow_is_bidirectional_skip"] = False
    with torch._C.DisableTorchFunction():  # Its `arange` must not turn into symbolic positions.
        mask = eager_mask(mask_function=mask_function, **kwargs)
    setattr(mask, _PATTERN, (mask_function, mask.clone()))
    return mask


class MaskReader:
    """Recognizes the masks of one forward pass. Layers share them, so each is probed once."""

    def __init__(self) -> None:
        self._patterns: dict[MaskFunction, MaskPattern] = {}

    def pattern_of(self, mask: object) -> MaskPattern:
        if mask is None:
            raise Unsupported("attends without a causal mask")
        function, original = getattr(mask, _PATTERN, (None, None))
        if not (isinstance(mask, Tensor) and function and torch.equal(mask, original)):
            raise Unsupported("attends under a mask of its own")
        if function not in self._patterns:
            self._patterns[function] = _probe(function)
        return self._patterns[function]


def _probe(function: MaskFunction) -> MaskPattern:
    zero = torch.tensor(0)
    everywhere = torch.arange(0, _PROBED_POSITIONS, 1)
    sees_first_key = function(zero, zero, everywhere, zero).expand(everywhere.shape)
    span = _PROBED_POSITIONS if sees_first_key.all() else int(sees_first_key.byte().argmin())
    near_span = [span - 1, span, span + 1, 2 * span - 1, 2 * span, 2 * span + span // 2]
    queries = [0, 1, 2, 100, 4099, *(each for each in near_span if 0 <= each < _PROBED_POSITIONS)]

    def agrees(first_visible: Callable[[int], int]) -> bool:
        for head, query in enumerate(queries):
            keys = everywhere[: query + 1000]
            visible = function(zero, torch.tensor(head % 2), torch.tensor(query), keys)
            if not (visible == ((keys <= query) & (keys >= first_visible(query)))).all():
                return False
        return True

    if span and agrees(lambda query: query - span + 1):
        return MaskPattern(sliding_window=span if span < _PROBED_POSITIONS else None)
    if span and agrees(lambda query: query - query % span):
        return MaskPattern(chunk_size=span)
    raise Unsupported("attends under a mask that is neither causal nor a sliding window")
