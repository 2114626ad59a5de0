"""What a weight holder reports about the model, for the supervisor and the API servers."""

from msgspec import Struct, field

from stoker.config import CacheDtype, Dtype
from stoker.logs import size


class ModelFacts(Struct, frozen=True):
    """The limits of the loaded model, against which an API server checks requests."""

    max_len: int
    input_ids: int  # Rows of the embedding table.
    output_ids: int  # Width of the logits.


class PoolPlan(Struct, frozen=True, kw_only=True):
    """The size of one KV cache group, which serves all layers with the same kind of cache.

    In a recurrent group, a block holds one state. The encoded names are keys of incident files.
    """

    window: int = field(default=0, name="window")  # 0 means that a sequence keeps all its blocks.
    recurrent: bool = field(default=False, name="recurrent")
    unit_bytes: int = field(name="unit_bytes")
    units: int = field(name="units")
    # The fewest blocks with which a request of max_model_len tokens can run.
    request_units: int = field(name="request_units")


class MemoryPlan(Struct, frozen=True, kw_only=True):
    """How one rank divides its memory among weights, KV cache, activations and the runtime.

    The encoded names are keys of incident files.
    """

    device: str
    dtype: Dtype
    quantization: str | None
    cache_dtype: CacheDtype
    parameters: int = field(name="parameters")
    memory: int = field(name="memory")
    weights: int = field(name="weights")
    activations: int = field(name="activations")
    runtime: int = field(name="runtime")
    block_size: int
    pools: list[PoolPlan] = field(name="pools")
    max_len: int = field(name="max_len")
    step_tokens: int = field(name="step_tokens")

    @property
    def cache(self) -> int:
        return sum(group.units * group.unit_bytes for group in self.pools)

    @property
    def blocks(self) -> int:
        """The number of blocks in the first KV cache group."""
        return self.pools[0].units

    @property
    def token_bytes(self) -> int:
        """The KV cache that each further token of a long request takes."""
        first = self.pools[0]
        if first.window or first.recurrent:
            return 0
        return first.unit_bytes // self.block_size

    @property
    def fixed_bytes(self) -> int:
        """The cache that a long request needs at any length: sliding windows and states."""
        bounded = [group for group in self.pools if group.window or group.recurrent]
        return sum(group.request_units * group.unit_bytes for group in bounded)

    @property
    def full_requests(self) -> int:
        """How many requests of max_model_len tokens fit in the KV cache at once."""
        return min(group.units // group.request_units for group in self.pools)

    @property
    def cache_tokens(self) -> int:
        if self.token_bytes:
            return self.blocks * self.block_size
        return self.full_requests * self.max_len

    @property
    def used(self) -> int:
        return self.weights + self.cache + self.activations + self.runtime

    @property
    def summary(self) -> str:
        """One line for the start-up log."""
        return (
            f"{self.quantization or self.dtype}, {self.device}; weights {size(self.weights)}, "
            f"KV cache {size(self.cache)} for {self.cache_tokens:,} tokens, "
            f"context {self.max_len:,}"
        )
