"""Quantized tensors that hold all of a layer's experts, split into a linear layer for each."""

from collections.abc import Iterator
from typing import NamedTuple

from stoker.checkpoint.tensors import StoredTensor
from stoker.weights.quantization.base import ACTIVATION_TENSORS, E4M3
from stoker.weights.reading import TORCH_DTYPES

# What follows a stack's name in the names of its other tensors, and their names in a linear layer.
_SUFFIXES = {
    "_scales": "weight_scale",  # gpt-oss.
    "_scale_inv": "weight_scale_inv",  # transformers' FP8.
    "_activation_scale": "activation_scale",
    "_weight_scale": "weight_scale",  # ModelOpt.
    "_weight_scale_2": "weight_scale_2",
    "_input_scale": "input_scale",
    "_scale": "weight_scale",  # compressed-tensors, where the stack is a module's `weight`.
}


class ExpertStack(NamedTuple):
    """The experts of one stacked tensor. Each has its tensors as a linear layer would."""

    name: str
    stored_names: list[str]  # Of the tensors that it was made from.
    experts: list[dict[str, StoredTensor]]
    is_transposed: bool  # Whether the name stands for [experts, inputs, outputs].


def find_stacks(tensors: dict[str, StoredTensor]) -> Iterator[ExpertStack]:
    """Find the quantized stacks among a module's tensors, given by the last part of their names."""
    for stored_name, qweight in tensors.items():
        name = stored_name.removesuffix("_blocks")
        has_blocks = name != stored_name and len(qweight.shape) == 4 and not qweight.strides
        if has_blocks:  # gpt-oss gives each block of 32 inputs an axis of its own.
            *outer, num_blocks, block_bytes = qweight.shape
            qweight = qweight._replace(shape=(*outer, num_blocks * block_bytes))
        if len(qweight.shape) != 3 or qweight.dtype not in (E4M3, "U8"):
            continue
        names = {name + suffix: part for suffix, part in _SUFFIXES.items()}
        if name == "weight":
            names |= {each: each for each in ACTIVATION_TENSORS}
        parts = {part: tensors[each] for each, part in names.items() if each in tensors}
        scales = parts.get("weight_scale") or parts.get("weight_scale_inv")
        if not scales or any(each.dtype not in TORCH_DTYPES for each in parts.values()):
            continue
        parts["weight"] = qweight
        is_input_major = _is_input_major(qweight, scales)
        num_experts = qweight.shape[0]
        experts = [
            {
                part: _select_expert(each, index, num_experts, is_input_major)
                for part, each in parts.items()
            }
            for index in range(num_experts)
        ]
        stored_names = [stored_name, *(each for each in names if each in tensors)]
        yield ExpertStack(name, stored_names, experts, has_blocks or is_input_major)


def _is_input_major(qweight: StoredTensor, scales: StoredTensor) -> bool:
    """Whether each column has scales of its own, and so is an output.

    That is how ModelOpt stores the experts of Llama 4 and gpt-oss.
    """
    _, num_rows, num_columns = qweight.shape
    grid = scales.shape[1:]
    return grid[-1:] == (num_columns,) and grid[0] != num_rows


def _select_expert(
    stack: StoredTensor, index: int, num_experts: int, is_input_major: bool
) -> StoredTensor:
    if stack.shape[:1] != (num_experts,):
        return stack  # One scale for all experts.
    size = TORCH_DTYPES[stack.dtype].itemsize
    stride, *strides = stack.element_strides
    expert = stack._replace(shape=stack.shape[1:], offset=stack.offset + index * stride * size)
    if is_input_major:
        return expert.with_strides(expert.shape[::-1], strides[::-1])
    return expert.with_strides(expert.shape, strides)
