"""Which weights deserve more than four bits in w4a8.

In SmolLM2-1.7B, the value projections are 6% of the weights and cause 34% of int4's divergence. The
MLPs' down projections are 25% and cause 36%, mostly in the early layers and the very last ones.
SmolLM2-360M is alike. Giving those a fifth bit takes the memory of llama.cpp's Q4_K_M.
"""

import re
from collections.abc import Iterable

_VALUE_PROJECTION = re.compile(r"\.v_proj\.")
_DOWN_PROJECTION = re.compile(r"(?P<stack>.*?\.)(?P<layer>\d+)\..*\b(down_proj|w2)\b")


def find_sensitive_tensors(names: Iterable[str]) -> frozenset[str]:
    """Choose from the names of all of a model's matrices."""
    sensitive = set()
    layer_of: dict[str, tuple[str, int]] = {}
    num_layers: dict[str, int] = {}  # For each stack of layers, such as a vision tower's.
    for name in names:
        if _VALUE_PROJECTION.search(name):
            sensitive.add(name)
        elif found := _DOWN_PROJECTION.match(name):
            stack, layer = layer_of[name] = found["stack"], int(found["layer"])
            num_layers[stack] = max(num_layers.get(stack, 0), layer + 1)
    for name, (stack, layer) in layer_of.items():
        if not 1 / 2 <= layer / num_layers[stack] < 7 / 8:
            sensitive.add(name)
    return frozenset(sensitive)
