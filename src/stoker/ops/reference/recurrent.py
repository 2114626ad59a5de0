"""The short convolution and linear attention in plain torch, one token at a time.

In einsum strings, s is a sequence, h a value head, k a key channel and v a value channel.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from stoker.ops.interface.forward_batch import ForwardBatch
from stoker.ops.interface.kv_cache import ConvSpec, LinearAttentionSpec
from stoker.ops.interface.recurrent import RecurrentOps
from stoker.ops.reference.attention import PagedCache, ReferenceAttention


class ReferenceRecurrent(ReferenceAttention, RecurrentOps):
    """The recurrent operations in plain torch.

    A slot holds [kernel size - 1, channels], oldest first, or [value heads, key dim, value dim].
    """

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, cache: PagedCache, batch: ForwardBatch
    ) -> Tensor:
        spec: ConvSpec = cache.spec

        def step(state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            past = state.unflatten(1, (spec.kernel_size - 1, spec.channels))
            window = torch.cat([past, x[rows][:, None].float()], dim=1)
            return window[:, 1:].flatten(1), (window * weight).sum(1)

        return self._scan(step, spec.channels, cache, batch)

    def linear_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        cache: PagedCache,
        batch: ForwardBatch,
    ) -> Tensor:
        spec: LinearAttentionSpec = cache.spec
        heads = spec.num_v_heads

        def by_value_head(x: Tensor) -> Tensor:
            x = x.unflatten(1, (spec.num_k_heads, -1))
            return x.repeat_interleave(heads // spec.num_k_heads, dim=1)

        def step(state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            key, value = by_value_head(k[rows]), v[rows].unflatten(1, (heads, -1))
            state = state.unflatten(1, (heads, spec.head_k_dim, spec.head_v_dim))
            state = state * decay[rows].unflatten(1, (heads, -1, 1))
            if beta is not None:
                value = beta[rows][..., None] * (value - torch.einsum("shkv,shk->shv", state, key))
            state = state + key[..., None] * value[:, :, None]
            out = torch.einsum("shkv,shk->shv", state, by_value_head(q[rows]))
            return state.flatten(1), out.flatten(1)

        return self._scan(step, heads * spec.head_v_dim, cache, batch)

    def _scan(
        self,
        step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
        width: int,
        cache: PagedCache,
        batch: ForwardBatch,
    ) -> Tensor:
        """Run a recurrence over the batch, and return its outputs, which have this width.

        `step(state, rows)` takes the states of some sequences and the next row of each. It returns
        their new states and their outputs.
        """
        assert batch.state_slots
        slots = cache.data[:, 0]
        out = slots.new_empty(len(batch.positions), width)
        for rows, sequences, _, _ in self._sub_batches(
            batch, None, lambda *_: slots.shape[1], None
        ):
            read_slots = batch.state_slots.read_slots[sequences]
            state = slots[read_slots[:, 0] % len(slots)].masked_fill(read_slots < 0, 0)
            for row in rows.unbind(1):
                self._tick()
                state, out[row] = step(state, row)
                slots[batch.state_slots.write_slots[row] % len(slots)] = state
        return out
