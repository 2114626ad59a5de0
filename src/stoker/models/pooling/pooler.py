"""The pooler: reduces hidden states to a vector, runs the head, and applies the activation."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.checkpoint.pooling import OutputActivation, PoolingSpec
from stoker.checkpoint.sentence_transformers import PoolingMode
from stoker.ipc.engine_messages import Array, ResolvedPooling
from stoker.ipc.model_info import PoolingInfo
from stoker.models.pooling.interfaces import Pooler
from stoker.models.pooling.layers import HeadLayer
from stoker.ops.interface import Ops

TOKEN_TASKS = ("token_embed", "token_classify")
_MIN_NORM = 1e-12  # As in torch's `normalize`.


class _Span(NamedTuple):
    """The rows of one input that are pooled."""

    start: int
    stop: int
    num_excluded: int  # The rows of the input before `start`.


class HeadPooler(Pooler):
    """Pools by each of `modes`, and passes the concatenated vectors through a head's layers."""

    def __init__(
        self,
        ops: Ops,
        info: PoolingInfo,
        spec: PoolingSpec,
        modes: Sequence[PoolingMode],
        layers: Sequence[HeadLayer],
        final_norm: HeadLayer | None = None,
    ) -> None:
        self.info = info
        self._ops = ops
        self._spec = spec
        self._modes = tuple(modes)
        self._layers = layers
        self._final_norm = final_norm

    def reads_only_last_token(self, params: ResolvedPooling) -> bool:
        return params.task not in TOKEN_TASKS and self._modes == ("lasttoken",)

    def __call__(
        self, hidden_states: Tensor, lengths: Sequence[int], params: Sequence[ResolvedPooling]
    ) -> list[Array]:
        x = self._final_norm(hidden_states) if self._final_norm else hidden_states
        spans, token_rows = [], []
        for stop, length, each in zip(accumulate(lengths), lengths, params, strict=True):
            if each.task in TOKEN_TASKS:
                token_rows.append(x[stop - length : stop])
            else:
                num_excluded = min(each.num_excluded_tokens, length - 1)
                spans.append(_Span(stop - length + num_excluded, stop, num_excluded))
        vectors = iter(self._run_head(self._pool(x, spans)) if spans else ())
        matrices = iter(self._run_head_on_tokens(token_rows) if token_rows else ())
        return [
            self._finish(next(matrices if each.task in TOKEN_TASKS else vectors), each)
            for each in params
        ]

    def _pool(self, x: Tensor, spans: list[_Span]) -> Tensor:
        vectors = [self._pool_by(mode, x, spans) for mode in self._modes]
        return torch.cat([each.float() for each in vectors], 1) if len(vectors) > 1 else vectors[0]

    def _pool_by(self, mode: PoolingMode, x: Tensor, spans: list[_Span]) -> Tensor:
        ops = self._ops
        if mode == "lasttoken":
            return ops.index_select(x, self._upload_indices([span.stop - 1 for span in spans]))
        starts = self._upload_indices([span.start for span in spans])
        if mode == "cls":
            return ops.index_select(x, starts)
        stops = self._upload_indices([span.stop for span in spans])
        if mode in ("max", "mean"):
            return ops.reduce_rows(x, starts, stops, mode)
        mean = ops.reduce_rows(x, starts, stops, "mean")
        if mode == "mean_sqrt_len_tokens":
            return mean * self._upload_factors([(span.stop - span.start) ** 0.5 for span in spans])
        # A token's weight counts the excluded tokens too, which adds a share of the plain mean.
        shares = self._upload_factors(
            [2 * skipped / (2 * skipped + stop - start + 1) for start, stop, skipped in spans]
        )
        return ops.reduce_rows(x, starts, stops, "weighted_mean") * (1 - shares) + mean * shares

    def _run_head(self, x: Tensor) -> np.ndarray:
        x = x.float()
        for layer in self._layers:
            x = layer(x)
        return self._ops.device.download(x).wait().numpy()

    def _run_head_on_tokens(self, token_rows: list[Tensor]) -> list[np.ndarray]:
        stops = list(accumulate(map(len, token_rows)))
        return np.split(self._run_head(torch.cat(token_rows)), stops[:-1])

    def _finish(self, output: np.ndarray, params: ResolvedPooling) -> Array:
        """Cut and activate one input's output. NumPy sees it alone, so no batch affects a sum."""
        spec = self._spec
        values = output[..., : params.dimensions].astype(np.float64)
        if spec.logit_mean != 0 or spec.logit_sigma != 1:
            values = (values - spec.logit_mean) / spec.logit_sigma
        if params.use_activation:
            values = _activate(values, spec.activation)
        return Array("float32", values.shape, values.astype(np.float32).tobytes())

    def _upload_indices(self, indices: list[int]) -> Tensor:
        return self._ops.device.upload(torch.from_numpy(np.array(indices, np.int32)))

    def _upload_factors(self, factors: list[float]) -> Tensor:
        """A column with a factor for each row."""
        return self._ops.device.upload(torch.tensor(factors, dtype=torch.float32)[:, None])


def _activate(values: np.ndarray, activation: OutputActivation) -> np.ndarray:
    result: np.ndarray = values
    if activation == "normalize":
        norms = np.sqrt(np.square(values).sum(-1, keepdims=True))
        result = values / np.maximum(norms, _MIN_NORM)
    elif activation == "sigmoid":
        result = np.exp(-np.logaddexp(0, -values))  # This form cannot overflow.
    elif activation == "softmax":
        weights = np.exp(values - values.max(-1, keepdims=True))
        result = weights / weights.sum(-1, keepdims=True)
    return result
