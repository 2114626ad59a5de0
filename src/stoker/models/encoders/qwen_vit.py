"""Qwen's vision transformer, which takes an image of any size as one sequence of patches."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Annotated, Literal

import torch
from msgspec import Meta, Struct
from torch import Tensor

from stoker.config import PAGE_TOKENS
from stoker.errors import CheckpointError
from stoker.intmath import ceil_div, round_up
from stoker.ipc.engine_messages import Array, MultiModalItem
from stoker.models.config import BaseConfig, EvenSize, SmallCount
from stoker.models.decoder import Decoder
from stoker.models.encoders import EncoderError
from stoker.models.encoders.attention import EncoderAttention
from stoker.models.encoders.qwen_layers import PatchMerger, PositionEmbedding, VisionBlock
from stoker.models.interfaces import MultiModalEncoder
from stoker.ops.interface import KVSpec
from stoker.weights.spec import ParamScope

# A layer runs on this many patches at a time. That bounds its memory, and how long steps wait.
CPU_CHUNK_PATCHES = 256
CPU_CHUNK_PATCHES_PER_THREAD = 64
ACCELERATOR_CHUNK_PATCHES = 8192
DEFAULT_MAX_TOKENS = 4096  # Of an image, until the processor's settings give the real limit.

_FLOAT32_BYTES = 4


class AxialRope(Struct, frozen=True):
    """A vision_config's rope_parameters. Half of the frequencies follow each axis."""

    rope_type: Literal["axial", "default"] = "axial"
    rope_theta: Annotated[float, Meta(gt=1)] | None = None


class QwenVisionConfig(BaseConfig, kw_only=True):
    """The keys that all of Qwen's vision_configs share."""

    depth: SmallCount = 32
    num_heads: SmallCount = 16
    hidden_size: EvenSize = 3584
    out_hidden_size: EvenSize = 3584
    in_channels: Literal[3] = 3
    patch_size: EvenSize = 14
    spatial_merge_size: SmallCount = 2
    temporal_patch_size: SmallCount = 2
    rope_theta: Annotated[float, Meta(gt=1)] = 10000.0
    rope_parameters: AxialRope | None = None
    # transformers' aliases of depth and num_heads.
    num_hidden_layers: SmallCount | None = None
    num_attention_heads: SmallCount | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.depth = self.num_hidden_layers or self.depth
        self.num_heads = self.num_attention_heads or self.num_heads
        if self.rope_parameters and self.rope_parameters.rope_theta:
            self.rope_theta = self.rope_parameters.rope_theta
        if self.width % (4 * self.num_heads):
            raise ValueError("num_heads does not divide the tower into heads of a multiple of 4")

    @property
    def width(self) -> int:
        """The size of the tower's hidden states."""
        return self.hidden_size

    @property
    def out_size(self) -> int:
        """The size of a token's embedding."""
        return self.out_hidden_size

    @property
    def joined_width(self) -> int:
        """The size of the patches that make one token, side by side."""
        return self.width * self.spatial_merge_size**2


def tower_scope(root: ParamScope, config: QwenVisionConfig | None, decoder: Decoder) -> ParamScope:
    """Where the checkpoint keeps the tower. Without a `config`, those tensors are skipped."""
    root.spec.weight_map.add_aliases("model.visual.", "visual.", "model.language_model.visual.")
    if config is None:
        root.spec.weight_map.ignore(r"(model\.(language_model\.)?)?visual\..*")
    elif config.out_size != decoder.hidden_size:
        raise CheckpointError(
            f"The model's vision_config has an out_hidden_size of {config.out_size}, but its text "
            f"model has a hidden_size of {decoder.hidden_size}."
        )
    return root / "model" / "visual"


class QwenVisionEncoder(MultiModalEncoder):
    """The patch embedding, `blocks` and a merger. The result has a row for each token of the grid.

    With DeepStack, `deepstack_mergers` has further mergers, by the index of the block whose output
    they take. Their results follow in each row. `window_side` is in tokens. An item's arrays are
    "pixels", as RGB bytes, and each channel's "scale" and "offset", which normalize those.
    """

    bidirectional = False
    uses_mrope = True

    def __init__(
        self,
        config: QwenVisionConfig,
        scope: ParamScope,
        blocks: list[VisionBlock],
        merger: PatchMerger,
        *,
        deepstack_mergers: Mapping[int, PatchMerger] | None = None,
        position_embedding: PositionEmbedding | None = None,
        window_side: int | None = None,
    ) -> None:
        self.ops = ops = scope.ops
        self.config = config
        self.blocks = blocks
        self.merger = merger
        self.deepstack_mergers = deepstack_mergers or {}
        self.num_deepstack_levels = len(self.deepstack_mergers)
        self.position_embedding = position_embedding
        self.window_side = window_side
        self.max_item_tokens = DEFAULT_MAX_TOKENS
        self.chunk_patches = ACCELERATOR_CHUNK_PATCHES
        if ops.device.is_host:
            wanted = CPU_CHUNK_PATCHES_PER_THREAD * ops.num_threads
            self.chunk_patches = min(max(wanted, CPU_CHUNK_PATCHES), ACCELERATOR_CHUNK_PATCHES)
        self._dtype = scope.spec.dtype
        self._activation_dtype = ops.activation_dtype(self._dtype)
        self._patches_per_token = config.spatial_merge_size**2
        self._head_dim = config.width // config.num_heads

        patch_shape = (3, config.temporal_patch_size, config.patch_size, config.patch_size)
        embedding = scope / "patch_embed" / "proj"
        (self.patch_weight,) = embedding.declare_derived(
            "weight",
            (config.width, *patch_shape),
            [(config.width, torch.Size(patch_shape).numel())],
            lambda stored: [stored.flatten(1)],
        )
        # Only the towers that learn their positions have this bias.
        self.patch_bias = (
            embedding.declare_vector({"bias": config.width}) if position_embedding else None
        )
        axis_dim = self._head_dim // 2
        self._inv_freq = 1.0 / config.rope_theta ** (torch.arange(0, axis_dim, 2) / axis_dim)
        scope.spec.computed_tables[f"{scope.prefix}frequencies"] = self._inv_freq

    @property
    def activation_bytes(self) -> int:
        config = self.config
        num_patches = self.max_item_tokens * self._patches_per_token
        # For the whole image: the hidden states, the queries, RoPE's tables and the result.
        values = num_patches * (2 * config.width + 4 * self._head_dim)
        values += self.max_item_tokens * self._out_features
        # For one chunk. Twice, since buffers come in powers of two.
        widest = 3 * max(block.mlp.intermediate_size for block in self.blocks)
        chunk = min(self._chunk_size, num_patches)
        chunk_values = 2 * chunk * (widest + 12 * config.width + 3 * self.patch_weight.shape[1])
        return (
            values * self._activation_dtype.itemsize
            + chunk_values * _FLOAT32_BYTES
            + 2 * num_patches * 3 * config.patch_size**2  # The item's pixels, and their copy.
            + self._make_attention().num_bytes
        )

    def encode(self, item: MultiModalItem) -> Generator[None, None, Tensor]:
        """Encode an image, and yield after each chunk of a layer, so that steps run in between.

        Those steps reuse the device's buffers, so whatever must outlive a yield is copied.
        """
        grid = self._check_grid(item)
        upload = self.ops.device.upload
        windows = self._split_into_windows(grid)
        order = torch.cat(windows)  # The tokens, by their index in the grid, window after window.
        coordinates = upload(self._patch_coordinates(order, grid))
        cos_sin = self._cos_sin(coordinates)
        x = yield from self._embed_patches(item.arrays, coordinates)

        window_lengths = [len(window) * self._patches_per_token for window in windows]
        order = upload(order)
        out = x.new_empty(len(order), self._out_features)
        embeddings, *levels = out.split_with_sizes(
            [self.merger.mlp.out_features] * (1 + self.num_deepstack_levels), dim=1
        )
        for index, block in enumerate(self.blocks):
            lengths = window_lengths if block.is_windowed else [len(x)]
            if max(lengths) <= self._chunk_size:
                yield from self._run_windows(block, x, cos_sin, lengths)
            else:
                yield from self._run_in_two_passes(block, x, cos_sin)
            if merger := self.deepstack_mergers.get(index):
                yield from self._merge(merger, x, order, levels.pop(0))
        yield from self._merge(self.merger, x, order, embeddings)
        return out

    @property
    def _out_features(self) -> int:
        return self.merger.mlp.out_features * (1 + self.num_deepstack_levels)

    @property
    def _window_patches(self) -> int:
        return (self.window_side or 1) ** 2 * self._patches_per_token

    @property
    def _chunk_size(self) -> int:
        """The patches of a chunk: whole pages and whole tokens, and at least a window."""
        size = max(self.chunk_patches, self._window_patches)
        return round_up(size, PAGE_TOKENS * self._patches_per_token)

    @cached_property
    def _attention(self) -> EncoderAttention:
        return self._make_attention()

    def _make_attention(self) -> EncoderAttention:
        num_patches = self.max_item_tokens * self._patches_per_token
        num_blocks = ceil_div(num_patches + self._chunk_size, PAGE_TOKENS)
        if self.window_side:  # Each window of a chunk begins a page.
            num_blocks += self._chunk_size // self._window_patches
        spec = KVSpec(self.config.num_heads, self._head_dim)
        return EncoderAttention(self.ops, spec, self._dtype, num_blocks)

    def _check_grid(self, item: MultiModalItem) -> tuple[int, int]:
        rows, columns = item.grid or (0, 0)
        side = self.config.patch_size * self.config.spatial_merge_size
        pixels = item.arrays.get("pixels")
        if not pixels or pixels.shape != (rows * side, columns * side, 3):
            raise EncoderError("its pixels do not fit its grid")
        if rows * columns > self.max_item_tokens:
            raise EncoderError(f"it has more than the {self.max_item_tokens:,} tokens planned for")
        return rows, columns

    def _split_into_windows(self, grid: tuple[int, int]) -> list[Tensor]:
        """The indices of each window's tokens. Those at the right and bottom edges are smaller."""
        tokens = torch.arange(grid[0] * grid[1]).view(grid)
        side = self.window_side or max(grid)
        return [
            tokens[top : top + side, left : left + side].flatten()
            for top in range(0, grid[0], side)
            for left in range(0, grid[1], side)
        ]

    def _patch_coordinates(self, tokens: Tensor, grid: tuple[int, int]) -> Tensor:
        """The row and column of each patch of these tokens, as [patches, 2]."""
        merge_size = self.config.spatial_merge_size
        corners = torch.stack([tokens // grid[1], tokens % grid[1]], dim=1) * merge_size
        within = torch.cartesian_prod(torch.arange(merge_size), torch.arange(merge_size))
        return (corners[:, None] + within).view(-1, 2)

    def _cos_sin(self, coordinates: Tensor) -> Tensor:
        """RoPE's table, in which the row's frequencies come before the column's."""
        inv_freq = self.ops.device.upload(self._inv_freq)
        by_axis = self.ops.cos_sin(coordinates.int().view(-1), inv_freq, 1.0)
        by_function = by_axis.view(len(coordinates), 2, 2, -1).transpose(1, 2)
        return by_function.clone(memory_format=torch.contiguous_format).flatten(1)

    def _embed_patches(
        self, arrays: dict[str, Array], coordinates: Tensor
    ) -> Generator[None, None, Tensor]:
        config = self.config
        pixels, scale, offset = (self._upload(arrays[key]) for key in ("pixels", "scale", "offset"))
        side = config.patch_size
        grid = len(pixels) // side, pixels.shape[1] // side
        patches = pixels.view(grid[0], side, grid[1], side, 3).permute(0, 2, 4, 1, 3)
        bias = self.patch_bias.value if self.patch_bias else None
        x = pixels.new_empty(len(coordinates), config.width, dtype=self._activation_dtype)
        for rows in self._chunks(len(x)):
            at = coordinates[rows]
            values = patches[at[:, 0], at[:, 1]].flatten(2) * scale[:, None] + offset[:, None]
            # A still image is repeated for each frame of a patch.
            frames = values.to(x.dtype).repeat(1, 1, config.temporal_patch_size)
            x[rows] = self.ops.linear(frames.flatten(1), self.patch_weight.value, bias)
            if self.position_embedding:
                x[rows] += self.position_embedding(at, grid)
            yield
        return x

    def _run_windows(
        self, block: VisionBlock, x: Tensor, cos_sin: Tensor, lengths: Sequence[int]
    ) -> Iterator[None]:
        """Run a block whose attention stays within runs of rows that each fit in a chunk."""
        windows_per_chunk = self._chunk_size // self._window_patches
        rows = slice(0, 0)
        for first in range(0, len(lengths), windows_per_chunk):
            chunk = lengths[first : first + windows_per_chunk]
            rows = slice(rows.stop, rows.stop + sum(chunk))
            attended = self._attention.attend_within(*block.project(x[rows], cos_sin[rows]), chunk)
            x[rows] = block.finish(x[rows], attended)
            yield

    def _run_in_two_passes(self, block: VisionBlock, x: Tensor, cos_sin: Tensor) -> Iterator[None]:
        """Run a block that attends to the whole image, when that is more than one chunk."""
        queries = torch.empty_like(x)
        for rows in self._chunks(len(x)):
            queries[rows], k, v = block.project(x[rows], cos_sin[rows])
            self._attention.store(k, v, rows.start)
            yield
        for rows in self._chunks(len(x)):
            x[rows] = block.finish(x[rows], self._attention.attend_to_stored(queries[rows], len(x)))
            yield

    def _merge(self, merger: PatchMerger, x: Tensor, order: Tensor, out: Tensor) -> Iterator[None]:
        """Write each token's embedding to its row of `out`, which is in the grid's order."""
        by_token = x.view(len(order), -1)
        for tokens in self._chunks(len(order), self._patches_per_token):
            out[order[tokens]] = merger(by_token[tokens].view(-1, x.shape[1]))
            yield

    def _chunks(self, num_rows: int, patches_per_row: int = 1) -> list[slice]:
        size = self._chunk_size // patches_per_row
        return [slice(start, start + size) for start in range(0, num_rows, size)]

    def _upload(self, array: Array) -> Tensor:
        host = torch.frombuffer(bytearray(array.data), dtype=getattr(torch, array.dtype))
        return self.ops.device.upload(host.view(array.shape))
