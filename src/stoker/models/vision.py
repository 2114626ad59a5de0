"""The SigLIP tower, which turns a square picture into embeddings for the decoder."""

from collections.abc import Callable, Generator
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from stoker.config import PAGE_TOKENS
from stoker.models.config import BaseConfig, Count, Few, Width
from stoker.models.interfaces import MultiModalEncoder
from stoker.models.layers import LayerNorm, Linear
from stoker.ops.interface import Batch, BlockTable, Cache, PagedKV
from stoker.weights.blueprint import Scope


class VisionConfig(BaseConfig, kw_only=True):
    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Few = 12
    num_attention_heads: Few = 12
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: Few = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("num_attention_heads does not divide hidden_size into even heads")
        if self.image_size < self.patch_size:
            raise ValueError("patch_size is above image_size")

    @property
    def grid(self) -> int:
        return self.image_size // self.patch_size


class _Block:
    def __init__(self, config: VisionConfig, scope: Scope) -> None:
        hidden, width, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self.ops, self.scale = scope.ops, (hidden // config.num_attention_heads) ** -0.5
        self.before_attention = LayerNorm(scope / "layer_norm1", hidden, eps)
        qkv = dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden)
        self.qkv = Linear(scope / "self_attn", qkv, hidden, True, precise=True)
        self.out = Linear(scope / "self_attn", {"out_proj": hidden}, hidden, True, precise=True)
        self.before_mlp = LayerNorm(scope / "layer_norm2", hidden, eps)
        self.up = Linear(scope / "mlp", {"fc1": width}, hidden, True, precise=True)
        self.down = Linear(scope / "mlp", {"fc2": hidden}, width, True, precise=True)

    def attend(self, x: Tensor, cache: Cache, batch: Batch) -> Tensor:
        q, k, v = self.qkv.apart(self.before_attention(x))
        return self.ops.add(x, self.out(self.ops.attention(q, k, v, cache, batch, self.scale)))

    def transform(self, x: Tensor) -> Tensor:
        return self.ops.add(x, self.down(self.ops.activate(self.up(self.before_mlp(x)), "gelu")))


class Vision(MultiModalEncoder):
    """`project` makes tokens of squares of `merged` patches a side, as [squares, patches, width].

    With `whole`, the decoder lets the tokens of a picture see each other in both directions.
    """

    def __init__(
        self,
        config: VisionConfig,
        scope: Scope,
        project: Callable[[Tensor], Tensor],
        *,
        merged: int,
        whole: bool,
    ) -> None:
        hidden, patch, heads = config.hidden_size, config.patch_size, config.num_attention_heads
        self.ops, self.config, self.project = scope.ops, config, project
        self.merged, self.whole, self.tokens = merged, whole, (config.grid // merged) ** 2
        self._dtype, self._keys = scope.blueprint.dtype, PagedKV(heads, hidden // heads)
        embeddings, inputs = scope / "embeddings", 3 * patch * patch
        self._padding = inputs % 2  # Products take inputs in pairs.
        (self.patches,) = embeddings.derived(
            "patch_embedding.weight",
            (hidden, 3, patch, patch),
            [(hidden, inputs + self._padding)],
            lambda stored: [self._padded(stored.flatten(1))],
        )
        self.patch_bias = embeddings.vector({"patch_embedding.bias": hidden})
        self.positions = embeddings.tensor("position_embedding.weight", (config.grid**2, hidden))
        layers = range(config.num_hidden_layers)
        self.blocks = [_Block(config, scope / "encoder" / "layers" / i) for i in layers]
        self.norm = LayerNorm(scope / "post_layernorm", hidden, config.layer_norm_eps)

    @property
    def activation_bytes(self) -> int:
        config = self.config
        floats = 2 * config.intermediate_size + 10 * config.hidden_size
        return config.grid**2 * (4 * floats + self.ops.cache_bytes(self._keys, self._dtype))

    def encode(self, pixels: bytes) -> Generator[None, None, Tensor]:
        """Pauses after each sublayer, so that steps can run in between.

        Those reuse the device's buffers, so all that outlives a pause is a copy.
        """
        ops, side, patch = self.ops, self.config.image_size, self.config.patch_size
        grid, small = self.config.grid, self.config.grid // self.merged
        image = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(side, side, 3)
        image = ops.card.upload(image)
        image = image[: grid * patch, : grid * patch].reshape(grid, patch, grid, patch, 3)
        x = self._padded(image.permute(0, 2, 4, 1, 3).reshape(grid**2, -1) / 127.5 - 1)
        x = ops.linear(x, self.patches.value, self.patch_bias.value) + self.positions.value
        for block in self.blocks:
            x.copy_(block.attend(x, *self._scratch))
            yield
            x.copy_(block.transform(x))
            yield
        x = self.norm(x).view(small, self.merged, small, self.merged, -1).transpose(1, 2)
        return self.project(x.reshape(self.tokens, self.merged**2, -1)).clone()

    @cached_property
    def _scratch(self) -> tuple[Cache, Batch]:
        """One layer's keys, which each layer overwrites, and a batch in which all see all."""
        count = self.config.grid**2
        blocks = -(-count // PAGE_TOKENS)
        rows, ends = torch.arange(count, dtype=torch.int32), torch.tensor([0, count]).int()
        rows, ends = self.ops.card.upload(rows), self.ops.card.upload(ends)
        tables, last = {0: BlockTable(rows[:blocks], ends[:1])}, torch.full_like(rows, count - 1)
        batch = Batch(rows, rows, last, ends, tables, [range(count)], count)
        return self.ops.cache(self._keys, 0, blocks, PAGE_TOKENS, self._dtype), batch

    def _padded(self, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x, (0, self._padding))
