"""Operations in which a token reads earlier ones: attention, MLA and the gated delta rule."""

from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from stoker.ops.interface.forward_batch import ForwardBatch
from stoker.ops.interface.kv_cache import CacheHandle, CacheOps


class GatedDeltaWeights(NamedTuple):
    """The parameters of a gated delta net's convolution and gates."""

    conv_weight: Tensor  # [conv_kernel_size, conv_dim]
    decay: Tensor  # exp(A_log): each value head's rate of decay.
    dt_bias: Tensor


class AttentionOps(CacheOps):
    """Operations over a cache. Each first writes the batch's own tokens to it."""

    @abstractmethod
    def write_kv(self, k: Tensor, v: Tensor, cache: CacheHandle, batch: ForwardBatch) -> None:
        """Write keys and values as `attention` does, for tokens whose result nobody reads."""

    @abstractmethod
    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: CacheHandle,
        batch: ForwardBatch,
        scale: float,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Paged attention, with grouped queries and the cache's sliding window or chunks if any.

        With a `softcap`, each scaled score becomes softcap * tanh(score / softcap). `sinks` has a
        float32 logit for each query head, which joins the softmax's denominator as it is.
        """

    @abstractmethod
    def indexer_topk(
        self,
        q: Tensor,
        k: Tensor,
        weights: Tensor,
        cache: CacheHandle,
        batch: ForwardBatch,
        top_k: int,
    ) -> Tensor:
        """Select the `top_k` positions that each token attends to in sparse attention.

        A key's score is the sum over heads of weight * relu(q . k). Positions are in ascending
        order. A token with fewer than `top_k` candidates leaves the rest of its row unset.
        """

    @abstractmethod
    def mla_attention(
        self,
        q_absorbed: Tensor,
        queries: Tensor,
        kv_c: Tensor,
        k_pe: Tensor,
        topk_indices: Tensor | None,
        cache: CacheHandle,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        """Multi-head latent attention. Return each head's weighted sum of latent vectors.

        A head's query is its part of `q_absorbed`, followed by the RoPE part that ends its part of
        `queries`. With `topk_indices`, a token attends to those positions only.
        """

    @abstractmethod
    def gated_delta_rule(
        self,
        mixed_qkv: Tensor,
        gates: Tensor,
        weights: GatedDeltaWeights,
        cache: CacheHandle,
        batch: ForwardBatch,
    ) -> Tensor:
        """Convolve the queries, keys and values, and run the gated delta rule over them.

        A row of `gates` holds each value head's beta, and then each one's dt, before activation.
        """
