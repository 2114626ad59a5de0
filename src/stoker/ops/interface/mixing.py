"""The operations in which a token reads earlier ones. Each first stores this step's own."""

from abc import abstractmethod
from typing import NamedTuple

from torch import Tensor

from stoker.ops.interface.caches import Batch, Cache, CacheOps


class DeltaWeights(NamedTuple):
    filter: Tensor  # [taps, channels]
    speeds: Tensor  # How fast each value head forgets.
    step_bias: Tensor


class MixingOps(CacheOps):
    @abstractmethod
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, batch: Batch, scale: float
    ) -> Tensor: ...

    @abstractmethod
    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, cache: Cache, batch: Batch, count: int
    ) -> Tensor:
        """For each token, the positions with the best sums over heads of weight * relu(q . k).

        They rise, and a token with fewer than `count` before it leaves the rest of its row unset.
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
        """Each head's mix of latents. Its query is `absorbed`, then the end of its `queries`."""

    @abstractmethod
    def delta_rule(
        self, inputs: Tensor, rates: Tensor, weights: DeltaWeights, cache: Cache, batch: Batch
    ) -> Tensor:
        """Convolve queries, keys and values, and run them through the state.

        A row of `rates` is each value head's strength of writing, and then each one's step.
        """
