"""Runs transformers' weight converters and initializers, without reading a checkpoint's tensors."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import WeightConverter

from stoker.intmath import ceil_div
from stoker.weights.sharding import Shape
from stoker.weights.views import Conversion, ConversionCache, TensorView, concatenate


def convert_views(
    hf_model: PreTrainedModel,
    converter: WeightConverter,
    target: str,
    inputs: Sequence[tuple[str, TensorView]],
    cache: ConversionCache,
) -> dict[str, TensorView]:
    """Views of what `converter` makes for the parameter `target`, and for any of its siblings.

    Each input comes with the source pattern that it matched. A converter that only stacks, splits
    and transposes gives views of the stored tensors. Any other runs when its outputs are read.
    """

    def run(tensors: Sequence[Any]) -> dict[str, Any]:
        instance = deepcopy(converter)
        for (pattern, _), tensor in zip(inputs, tensors, strict=True):
            instance.collected_tensors[pattern].append(tensor)
        outputs = instance.convert(target, model=hf_model, config=hf_model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in outputs.items()}

    views = [view for _, view in inputs]
    try:
        outputs = run([_LazyTensor(view) for view in views])
    except (AttributeError, TypeError):  # It uses an operation that _LazyTensor lacks.
        return Conversion(views, run, cache).view_outputs()
    return {name: output.value for name, output in outputs.items()}


def compute_initial_value(hf_model: PreTrainedModel, name: str) -> torch.Tensor | None:
    """The value that transformers gives a parameter that is not stored. None if it is random."""
    *path, attribute = name.split(".")
    modules = [hf_model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    owner = [each for each in modules if isinstance(each, PreTrainedModel)][-1]
    values = []
    for filler in (0, 1):  # A value that the initializer leaves alone differs too.
        module = deepcopy(modules[-1])
        value = torch.full_like(getattr(module, attribute), filler, device="cpu")
        tensors = module._buffers if attribute in module._buffers else module._parameters
        tensors[attribute] = value  # type: ignore[assignment]
        owner._init_weights(module)
        values.append(getattr(module, attribute).detach())
    return values[0] if torch.equal(*values) else None


@dataclass
class _LazyTensor:
    """Takes a tensor's place in the torch functions whose result is again a view."""

    value: TensorView

    @property
    def shape(self) -> Shape:
        return self.value.shape

    def contiguous(self) -> "_LazyTensor":
        return self

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function not in _LAZY_FUNCTIONS:
            return NotImplemented
        return _LAZY_FUNCTIONS[function](*args, **(kwargs or {}))


def _axis(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise ValueError(f"it has no axis {dim}")
    return dim % rank


def _cat(tensors: Sequence[_LazyTensor], dim: int = 0) -> _LazyTensor:
    axis = _axis(dim, len(tensors[0].shape))
    return _LazyTensor(concatenate([tensor.value for tensor in tensors], axis))


def _stack(tensors: Sequence[_LazyTensor], dim: int = 0) -> _LazyTensor:
    axis = _axis(dim, len(tensors[0].shape) + 1)
    return _LazyTensor(concatenate([tensor.value.unsqueeze(axis) for tensor in tensors], axis))


def _split(tensor: _LazyTensor, sizes: int | Sequence[int], dim: int = 0) -> list[_LazyTensor]:
    axis = _axis(dim, len(tensor.shape))
    total = tensor.shape[axis]
    edges = [*range(0, total, sizes), total] if isinstance(sizes, int) else [0, *accumulate(sizes)]
    if edges[-1] != total:
        raise ValueError(f"{list(tensor.shape)} does not split into parts of {sizes}")
    return [_LazyTensor(tensor.value.narrow(axis, range(*each))) for each in pairwise(edges)]


def _chunk(tensor: _LazyTensor, chunks: int, dim: int = 0) -> list[_LazyTensor]:
    return _split(tensor, ceil_div(tensor.shape[_axis(dim, len(tensor.shape))], chunks), dim)


def _transpose(tensor: _LazyTensor, dim0: int, dim1: int) -> _LazyTensor:
    rank = len(tensor.shape)
    return _LazyTensor(tensor.value.transpose(_axis(dim0, rank), _axis(dim1, rank)))


_LAZY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.cat: _cat,
    torch.stack: _stack,
    torch.split: _split,
    torch.chunk: _chunk,
    torch.transpose: _transpose,
}
