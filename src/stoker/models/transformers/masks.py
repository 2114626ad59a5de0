"""Finds out which keys an attention mask lets a token see, at any length of sequence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import eager_mask

from stoker.models.transformers.graph import Unsupported

_PROBED_POSITIONS = 2**21  # A window at least this long counts as none.

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class MaskPattern(NamedTuple):
    """A causal mask. With `is_chunked`, the window starts at a multiple of its size."""

    sliding_window: int | None = None
    is_chunked: bool = False


class _Mask(NamedTuple):
    tensor: Tensor
    original: Tensor  # A copy, which shows whether the model has changed it in place.
    function: MaskFunction


class MaskReader:
    """Makes the masks of one forward pass, and recognizes them where attention is given them."""

    def __init__(self) -> None:
        self._made: list[_Mask] = []
        self._patterns: dict[MaskFunction, MaskPattern] = {}

    def make_mask(self, *, mask_function: MaskFunction, **kwargs: Any) -> Tensor:
        """transformers' mask for eager attention. The function that defines it is kept."""
        kwargs["allow_is_bidirectional_skip"] = False
        with torch._C.DisableTorchFunction():  # Its `arange` must not turn into symbolic positions.
            mask = eager_mask(mask_function=mask_function, **kwargs)
        self._made.append(_Mask(mask, mask.clone(), mask_function))
        return mask

    def pattern_of(self, mask: object) -> MaskPattern:
        if mask is None:
            raise Unsupported("attends without a causal mask")
        for tensor, original, function in self._made:
            # A traced sequence is shorter than a window, so equal values alone would prove nothing.
            is_same = type(mask) is Tensor and mask.data_ptr() == tensor.data_ptr()
            if is_same and isinstance(mask, Tensor) and torch.equal(mask, original):
                if function not in self._patterns:
                    self._patterns[function] = _probe(function)
                return self._patterns[function]
        raise Unsupported("attends under a mask of its own")


def without_images(block_sequence_ids: Tensor) -> MaskFunction:
    """Stands in for the part of a mask that lets an image's tokens see each other, in a text."""
    if type(block_sequence_ids) is not Tensor or (block_sequence_ids >= 0).any():
        raise Unsupported("lets blocks of text tokens attend to each other in both directions")
    return lambda batch, head, query, key: torch.tensor(False)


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
        return MaskPattern(span, is_chunked=True)
    raise Unsupported("attends under a mask that is neither causal nor a sliding window")
