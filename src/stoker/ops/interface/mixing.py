"""Operations in which a token reads earlier ones: attention, MLA and the gated delta rule."""

from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from stoker.ops.interface.caches import Cache, CacheOps
from stoker.ops.interface.forward_batch import Batch


class DeltaWeights(NamedTuple):
    """The parameters of a gated delta net's convolution and gates."""

    filter: Tensor  # [conv_kernel_size, conv_dim]
    speeds: Tensor  # exp(A_log): each value head's rate of decay.
    step_bias: Tensor


class MixingOps(CacheOps):
    """Operations over a cache. Each first writes the batch's own tokens to it."""

    @abstractmethod
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, batch: Batch, scale: float
    ) -> Tensor:
        """Paged attention, with grouped queries and the cache's sliding window if it has one."""

    @abstractmethod
    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, cache: Cache, batch: Batch, count: int
    ) -> Tensor:
        """Select the `top_k` positions that each token attends to in sparse attention.

        A key's score is the sum over heads of weight * relu(q . k). Positions are in ascending
        order. A token with fewer than `top_k` candidates leaves the rest of its row unset.
        """

    @abstractmethod
    def latent_attention(
        self,
        absorbed: Tensor,
        queries: Tensor,
        latents: Tensor,
        keys: Tensor,
        chosen: Tensor | None,
        cache: Cache,
        batch: Batch,
        scale: float,
    ) -> Tensor:
        """Multi-head latent attention. Return each head's weighted sum of latent vectors.

        A head's query is its part of `q_absorbed`, followed by the RoPE part that ends its part of
        `queries`. With `topk_indices`, a token attends to those positions only.
        """

    @abstractmethod
    def delta_rule(
        self, inputs: Tensor, rates: Tensor, weights: DeltaWeights, cache: Cache, batch: Batch
    ) -> Tensor:
        """Convolve the queries, keys and values, and run the gated delta rule over them.

        A row of `gates` holds each value head's beta, and then each one's dt, before activation.
        """
