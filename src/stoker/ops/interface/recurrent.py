"""The parts of recurrent layers: a short convolution, and linear attention."""

from abc import abstractmethod

from torch import Tensor

from stoker.ops.interface.forward_batch import ForwardBatch
from stoker.ops.interface.kv_cache import CacheHandle, CacheOps


class RecurrentOps(CacheOps):
    """Operations over a state slot. A sequence with no slot to read starts from zeros.

    Results are float32, and so are the arguments, except that `x` may be an activation.
    """

    @abstractmethod
    def causal_conv1d(
        self, x: Tensor, weight: Tensor, cache: CacheHandle, batch: ForwardBatch
    ) -> Tensor:
        """Convolve each channel over time, with no bias or activation.

        `weight` is [kernel size, channels], and its last row multiplies the current token.
        """

    @abstractmethod
    def linear_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        cache: CacheHandle,
        batch: ForwardBatch,
    ) -> Tensor:
        """The recurrence of Mamba, Mamba-2, the gated delta rule and Kimi's delta attention.

        For each token, a value head's state S, of [head_k_dim, head_v_dim], goes through:

            S = decay * S
            S = S + outer(k, v)  # Or with `beta`: S + outer(k, beta * (v - k @ S))
            out = q @ S

        A row of `beta` has a value for each value head. So has one of `decay`, or else it has
        `head_k_dim` for each, one for each row of S.
        """
