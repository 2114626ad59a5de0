"""Experts whose routing weight scales their input, as in Llama 4.

transformers runs every such expert on every token, and not through its experts interface. So the
tracer replaces the whole layer by one that runs only the chosen experts.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations.moe import _default_apply_gate

from stoker.models.transformers.experts import trace_experts

_LAYER_CLASSES = ("Llama4TextMoe",)


class _Experts:
    """The layer's experts, as transformers' experts interface would describe them."""

    has_gate = True
    has_bias = False
    is_transposed = True
    _apply_gate = _default_apply_gate

    def __init__(self, experts: Any) -> None:
        self.down_proj = experts.down_proj
        self.act_fn = experts.act_fn


def weighs_inputs(module: nn.Module) -> bool:
    """Whether a module is a mixture of such experts."""
    return type(module).__name__ in _LAYER_CLASSES


def trace_layer(layer: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The layer's output and its router's logits, each with a row for each token."""
    x = hidden_states.flatten(0, 1)
    logits = functional.linear(x, layer.router.weight)
    top_logits, ids = logits.topk(layer.top_k)
    weights = top_logits.sigmoid()
    inputs = (x[:, None] * weights[..., None]).flatten(0, 1)
    ones = 0 * weights + 1  # Unlike a constant, this has a row for each token.
    routed = trace_experts(_Experts(layer.experts), inputs, ids, ones)
    return layer.shared_expert(x) + routed, logits


def transposed_matrices(name: str, layer: Any) -> Iterator[str]:
    """The declared names of the experts' matrices, which the layer holds as [inputs, outputs]."""
    for expert in range(layer.num_experts):
        for projection in ("gate", "up", "down"):
            yield f"{name}.experts.{expert}.{projection}_proj.weight"
