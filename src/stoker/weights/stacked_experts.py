"""Finds a native family's experts in a checkpoint that stacks all those of a layer."""

import re
from collections import defaultdict
from collections.abc import Iterable

from stoker.checkpoint.tensors import FLOAT_BYTES, StoredTensor
from stoker.weights.mismatches import Mismatches
from stoker.weights.quantization.base import QuantConfig
from stoker.weights.quantized_views import take_stacks
from stoker.weights.sharding import Shape
from stoker.weights.views import TensorView, view_stored

_EXPERT_MATRIX = re.compile(r"(.*\.experts\.)(\d+)\.(gate|up|down)_proj\.weight")
_STACK_NAMES = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}


def stack_names(declared_names: Iterable[str]) -> list[str]:
    """The names of the stacks that may hold some of these weights."""
    matches = filter(None, map(_EXPERT_MATRIX.fullmatch, declared_names))
    return list(dict.fromkeys(match[1] + _STACK_NAMES[match[3]] for match in matches))


def take_stacked_experts(
    modules: dict[str, dict[str, StoredTensor]],
    expected: dict[str, Shape],
    quant_config: QuantConfig | None,
    mismatches: Mismatches,
) -> dict[str, TensorView]:
    """Views of the declared experts that are stored in stacks.

    The stacks leave `modules`, and their experts leave `expected`.
    """
    matches_by_prefix = defaultdict(list)
    for match in filter(None, map(_EXPERT_MATRIX.fullmatch, expected)):
        if match[1] in modules:
            matches_by_prefix[match[1]].append(match)
    views = {}
    for prefix, matches in matches_by_prefix.items():
        num_experts = len({match[2] for match in matches})
        hidden_size, intermediate_size = expected[f"{prefix}0.down_proj.weight"]
        shapes: dict[str, Shape] = {
            f"{prefix}gate_up_proj": (num_experts, 2 * intermediate_size, hidden_size),
            f"{prefix}down_proj": (num_experts, hidden_size, intermediate_size),
        }
        stacks = _take_layer(prefix, modules[prefix], shapes, quant_config)
        for match in matches:
            name, stack_name = match[0], prefix + _STACK_NAMES[match[3]]
            if (stack := stacks.get(stack_name)) is None:
                continue
            num_rows, _ = expected.pop(name)
            if stack.shape == shapes[stack_name]:
                first = num_rows if match[3] == "up" else 0
                expert = stack.select(0, int(match[2]))
                views[name] = expert.narrow(0, range(first, first + num_rows))
            else:
                found, wanted = list(stack.shape), list(shapes[stack_name])
                mismatches.misshapen.append(f"{stack_name} is {found}, not {wanted}")
    return views


def _take_layer(
    prefix: str,
    tensors: dict[str, StoredTensor],
    shapes: dict[str, Shape],
    quant_config: QuantConfig | None,
) -> dict[str, TensorView]:
    """Views of a layer's stacks as [experts, outputs, inputs], in whichever order they are stored.

    Only the shapes tell the order. One of the two stacks may be square, but never both.
    """
    stacks = take_stacks(prefix, tensors, quant_config) if quant_config else {}
    for last_part, tensor in list(tensors.items()):
        name = prefix + last_part
        if name in shapes and len(tensor.shape) == 3 and tensor.dtype in FLOAT_BYTES:
            stacks[name] = view_stored(name, tensors.pop(last_part))
    transposed = {name: stack.transpose(1, 2) for name, stack in stacks.items()}
    is_transposed = all(stack.shape == shapes.get(name) for name, stack in transposed.items())
    return transposed if is_transposed else stacks
