"""The SigLIP vision encoder, which turns a square image into embeddings for the decoder."""

from collections.abc import Callable, Generator
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from stoker.config import PAGE_TOKENS
from stoker.intmath import ceil_div
from stoker.ipc.engine_messages import MultiModalItem
from stoker.models.config import BaseConfig, Count, EvenSize, SmallCount
from stoker.models.interfaces import MultiModalEncoder
from stoker.models.layers.layernorm import LayerNorm
from stoker.models.layers.linear import Linear
from stoker.ops.interface import BlockTable, CacheHandle, ForwardBatch, KVSpec
from stoker.weights.spec import ParamScope


class SiglipConfig(BaseConfig, kw_only=True):
    """The keys of a vision_config, with transformers' defaults for SigLIP."""

    hidden_size: EvenSize = 768
    intermediate_size: EvenSize = 3072
    num_hidden_layers: SmallCount = 12
    num_attention_heads: SmallCount = 12
    num_channels: Literal[3] = 3
    image_size: Count = 224
    patch_size: SmallCount = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("num_attention_heads does not divide hidden_size into even heads")
        if self.image_size < self.patch_size:
            raise ValueError("patch_size is above image_size")

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size

    @property
    def num_patches(self) -> int:
        return self.patches_per_side**2


class _SiglipLayer:
    """One pre-norm encoder layer. Its two sublayers are called separately."""

    def __init__(self, config: SiglipConfig, scope: ParamScope) -> None:
        def linear(name: str, out_features: dict[str, int], in_features: int) -> Linear:
            return Linear(
                scope / name, out_features, in_features, bias=True, skip_quantization=True
            )

        hidden_size = config.hidden_size
        self.ops = scope.ops
        self.scale = (hidden_size // config.num_attention_heads) ** -0.5
        self.layer_norm1 = LayerNorm(scope / "layer_norm1", hidden_size, config.layer_norm_eps)
        qkv_features = dict.fromkeys(("q_proj", "k_proj", "v_proj"), hidden_size)
        self.qkv_proj = linear("self_attn", qkv_features, hidden_size)
        self.out_proj = linear("self_attn", {"out_proj": hidden_size}, hidden_size)
        self.layer_norm2 = LayerNorm(scope / "layer_norm2", hidden_size, config.layer_norm_eps)
        self.fc1 = linear("mlp", {"fc1": config.intermediate_size}, hidden_size)
        self.fc2 = linear("mlp", {"fc2": hidden_size}, config.intermediate_size)

    def run_attention(self, x: Tensor, cache: CacheHandle, batch: ForwardBatch) -> Tensor:
        ops = self.ops
        q, k, v = self.qkv_proj.split(self.layer_norm1(x))
        return ops.add(x, self.out_proj(ops.attention(q, k, v, cache, batch, self.scale)))

    def run_mlp(self, x: Tensor) -> Tensor:
        return self.ops.add(x, self.fc2(self.ops.activate(self.fc1(self.layer_norm2(x)), "gelu")))


class SiglipEncoder(MultiModalEncoder):
    """SigLIP's vision tower, followed by a family's projector.

    Each square of `merge_size` by `merge_size` patches becomes one token. `projector` takes them
    as [tokens, patches, hidden size], and returns the decoder's embeddings. An item has one
    array, "pixels": a square of RGB bytes.
    """

    def __init__(
        self,
        config: SiglipConfig,
        scope: ParamScope,
        projector: Callable[[Tensor], Tensor],
        *,
        merge_size: int,
        bidirectional: bool,
    ) -> None:
        hidden_size, num_heads = config.hidden_size, config.num_attention_heads
        self.ops = scope.ops
        self.config = config
        self.projector = projector
        self.merge_size = merge_size
        self.bidirectional = bidirectional
        self.max_item_tokens = (config.patches_per_side // merge_size) ** 2
        self._dtype = scope.spec.dtype
        self._kv_spec = KVSpec(num_heads, hidden_size // num_heads)

        embeddings = scope / "embeddings"
        patch_values = 3 * config.patch_size**2
        self._padding = patch_values % 2  # A matmul needs an even number of input features.
        (self.patch_weight,) = embeddings.declare_derived(
            "patch_embedding.weight",
            (hidden_size, 3, config.patch_size, config.patch_size),
            [(hidden_size, patch_values + self._padding)],
            lambda stored: [self._pad(stored.flatten(1))],
        )
        self.patch_bias = embeddings.declare_vector({"patch_embedding.bias": hidden_size})
        self.position_embedding = embeddings.declare_tensor(
            "position_embedding.weight", (config.num_patches, hidden_size)
        )
        self.layers = [
            _SiglipLayer(config, scope / "encoder" / "layers" / index)
            for index in range(config.num_hidden_layers)
        ]
        self.post_layernorm = LayerNorm(
            scope / "post_layernorm", hidden_size, config.layer_norm_eps
        )

    @property
    def activation_bytes(self) -> int:
        floats_per_patch = 2 * self.config.intermediate_size + 10 * self.config.hidden_size
        kv_bytes_per_patch = self.ops.cache_bytes(self._kv_spec, self._dtype)
        return self.config.num_patches * (4 * floats_per_patch + kv_bytes_per_patch)

    def encode(self, item: MultiModalItem) -> Generator[None, None, Tensor]:
        """Encode an image, and yield after each sublayer so that steps can run in between.

        Those steps reuse the device's buffers, so whatever must outlive a yield is copied.
        """
        x = self._pad(self._split_into_patches(item.arrays["pixels"].data))
        x = self.ops.linear(x, self.patch_weight.value, self.patch_bias.value)
        x = x + self.position_embedding.value
        for layer in self.layers:
            x.copy_(layer.run_attention(x, *self._attention_inputs))
            yield
            x.copy_(layer.run_mlp(x))
            yield
        merge_size = self.merge_size
        side = self.config.patches_per_side // merge_size
        x = self.post_layernorm(x).view(side, merge_size, side, merge_size, -1).transpose(1, 2)
        return self.projector(x.reshape(self.max_item_tokens, merge_size**2, -1)).clone()

    def _split_into_patches(self, pixels: bytes) -> Tensor:
        """Turn RGB bytes into one row for each patch, normalized to [-1, 1]."""
        size, patch = self.config.image_size, self.config.patch_size
        side = self.config.patches_per_side
        image = torch.frombuffer(bytearray(pixels), dtype=torch.uint8).view(size, size, 3)
        image = self.ops.device.upload(image)
        image = image[: side * patch, : side * patch].reshape(side, patch, side, patch, 3)
        return image.permute(0, 2, 4, 1, 3).reshape(side**2, -1) / 127.5 - 1

    @cached_property
    def _attention_inputs(self) -> tuple[CacheHandle, ForwardBatch]:
        """A scratch KV cache that each layer overwrites, and a batch without a causal mask.

        The attention operation only reads keys from a paged cache, so the encoder needs one too.
        """
        num_patches = self.config.num_patches
        num_blocks = ceil_div(num_patches, PAGE_TOKENS)
        positions = self.ops.device.upload(torch.arange(num_patches, dtype=torch.int32))
        query_start_loc = self.ops.device.upload(torch.tensor([0, num_patches], dtype=torch.int32))
        last_visible = torch.full_like(positions, num_patches - 1)
        block_tables = {0: BlockTable(positions[:num_blocks], query_start_loc[:1])}
        batch = ForwardBatch(
            positions,  # In place of token ids, which attention does not read.
            positions,
            last_visible,
            query_start_loc,
            block_tables,
            [range(num_patches)],
            num_patches,
        )
        return self.ops.allocate_cache(
            self._kv_spec, 0, num_blocks, PAGE_TOKENS, self._dtype
        ), batch

    def _pad(self, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x, (0, self._padding))
