"""The shapes of real models, and the tiny ones that stand in for them in a rehearsal."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """The shapes and the load of a stage's cases."""

    rehearsal: bool
    dtype: str
    repeats: int  # Of a timed kernel in one graph, each on its own data so that no cache holds it.
    # The load.
    context: int
    streams: int
    output: int
    long_output: int  # Of a stream that must still be running when its worker is killed.
    # Llama 3 8B.
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocab: int
    # Layers of other families.
    wide_heads: dict[str, int]  # Qwen3-Next.
    delta: dict[str, int]  # Qwen3-Next.
    experts: dict[str, int]  # Qwen3-30B-A3B.
    latent: dict[str, int]  # One of eight ranks of DeepSeek-V3.
    indexer: dict[str, int]  # GLM-5.

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads

    @property
    def bytes_for_a_token(self) -> int:
        """The weight bytes that one decode step reads."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return 2 * self.hidden * (self.layers * (attention + 3 * self.mlp) + self.vocab)


REAL = Sizes(
    rehearsal=False,
    dtype="bfloat16",
    repeats=8,
    context=4096,
    streams=64,
    output=256,
    long_output=1024,
    layers=32,
    hidden=4096,
    mlp=14336,
    heads=32,
    kv_heads=8,
    vocab=128256,
    wide_heads={"heads": 16, "kv_heads": 2, "head_dim": 256},
    delta={"key_heads": 16, "value_heads": 32, "head_dim": 128},
    experts={"count": 128, "chosen": 8, "hidden": 2048, "width": 768},
    latent={"heads": 16, "rank": 512, "rope": 64},
    indexer={"heads": 32, "head_dim": 128, "count": 2048},
)
REHEARSAL = Sizes(
    rehearsal=True,
    dtype="float16",  # The interpreter's bfloat16 is wrong.
    repeats=1,
    context=32,
    streams=2,
    output=6,
    long_output=48,
    layers=1,
    hidden=64,
    mlp=64,
    heads=2,
    kv_heads=1,
    vocab=300,
    wide_heads={"heads": 2, "kv_heads": 1, "head_dim": 256},
    delta={"key_heads": 1, "value_heads": 2, "head_dim": 16},
    experts={"count": 3, "chosen": 2, "hidden": 32, "width": 16},
    latent={"heads": 2, "rank": 32, "rope": 16},
    indexer={"heads": 2, "head_dim": 16, "count": 16},
)
