"""A text encoder's attention and pooling in plain torch."""

import torch
from torch import Tensor

from stoker.ops.interface.encoder import EncoderAttentionSpec, EncoderBatch, EncoderOps, Reduction
from stoker.ops.reference.base import MAX_TEMP_FLOATS, ReferenceBase


class ReferenceEncoder(ReferenceBase, EncoderOps):
    """The encoder operations in plain torch, one sequence at a time."""

    def encoder_attention(
        self, q: Tensor, k: Tensor, v: Tensor, spec: EncoderAttentionSpec, batch: EncoderBatch
    ) -> Tensor:
        heads = (x.unflatten(1, (spec.num_heads, -1)).split(list(batch.lengths)) for x in (q, k, v))
        outputs = []
        for queries, keys, values in zip(*heads, strict=True):
            positions = torch.arange(len(keys), device=q.device)
            for rows in positions.split(max(1, MAX_TEMP_FLOATS // (spec.num_heads * len(keys)))):
                scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) * spec.head_dim**-0.5
                distances = positions - rows[:, None]
                if spec.relative_bias is not None:
                    reach = spec.relative_bias.shape[1] // 2
                    scores = scores + spec.relative_bias[:, distances.clamp(-reach, reach) + reach]
                if spec.window:
                    scores = scores.masked_fill(distances.abs() > spec.window, -torch.inf)
                outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1).to(v.dtype), values))
                self._tick()
        return torch.cat(outputs).flatten(1)

    def reduce_rows(self, x: Tensor, starts: Tensor, stops: Tensor, reduction: Reduction) -> Tensor:
        reduced = []
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            rows = x[start:stop].float()
            if reduction == "max":
                reduced.append(rows.amax(0))
            elif reduction == "mean":
                reduced.append(rows.mean(0))
            else:
                weights = torch.arange(1, len(rows) + 1, dtype=torch.float32, device=x.device)
                reduced.append(weights @ rows / weights.sum())
        return torch.stack(reduced)
