"""The RoPE types whose frequencies depend on the sequence's length: longrope and dynamic."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from stoker.models.interfaces import ContextLimit
from stoker.models.transformers.complex_numbers import Complex
from stoker.models.transformers.graph import BatchInput, Graph, Unsupported
from stoker.models.transformers.symbolic import NUM_TOKENS, add_node


class RopePatcher:
    """Keeps a model's RoPE modules from changing their frequencies, which a trace would not see.

    With longrope, a module runs with each set of factors, and a token takes the result for its
    sequence's length. With dynamic scaling, the context ends where the scaling would start.
    """

    def __init__(self, graph: Graph) -> None:
        self.limits: list[ContextLimit] = []
        self.long_sequence_threshold: int | None = None  # As in `Model`.
        self._graph = graph

    def patch(self, module: Any, stack: ExitStack) -> None:
        """Patch a module until `stack` closes, if it computes RoPE."""
        rope_type = getattr(module, "rope_type", None)
        if not rope_type:
            return
        by_layer_type = rope_type if isinstance(rope_type, dict) else {None: rope_type}
        long_buffers = {}
        for layer_type, name in by_layer_type.items():
            if name == "longrope":
                buffer_name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"
                long_buffers[buffer_name] = self._long_frequencies(module.config, layer_type)
            elif "dynamic" in name:
                length = module.config.max_position_embeddings
                self.limits.append(ContextLimit.of_dynamic_rope(length))
        fixed = dict.fromkeys(rope_type, "default") if isinstance(rope_type, dict) else "default"
        stack.enter_context(patch.object(module, "rope_type", fixed))
        if long_buffers:
            forward = partial(self._run_both, module, module.forward, long_buffers)
            stack.enter_context(patch.object(module, "forward", forward))

    def _long_frequencies(self, config: Any, layer_type: str | None) -> Tensor:
        rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        length = rope["original_max_position_embeddings"]
        if self.long_sequence_threshold not in (None, length):
            raise Unsupported("changes its longrope factors at more than one length")
        self.long_sequence_threshold = length
        compute: Callable[..., tuple[Tensor, float]] = ROPE_INIT_FUNCTIONS["longrope"]
        return compute(config, seq_len=length + 1, layer_type=layer_type)[0]

    def _run_both(
        self,
        module: Any,
        forward: Callable[..., Any],
        long_buffers: dict[str, Tensor],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        short = forward(*args, **kwargs)
        with patch.dict(module._buffers, long_buffers):
            long = forward(*args, **kwargs)
        is_long = add_node(self._graph, BatchInput(width=1, name="is_long"), 1) > 0
        return _select(is_long, long, short)


def _select(is_long: Tensor, long: Any, short: Any) -> Any:
    """For each token, its part of one of two results: cosines and sines, or complex numbers."""
    if isinstance(long, tuple):
        return tuple(map(partial(_select, is_long), long, short))
    if isinstance(long, Complex):
        return Complex(*_select(is_long, (long.real, long.imag), (short.real, short.imag)))
    rows = (1, NUM_TOKENS, -1)
    return torch.where(is_long, long.reshape(rows), short.reshape(rows)).view(long.shape)
