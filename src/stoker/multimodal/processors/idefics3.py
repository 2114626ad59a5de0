"""The image processor of SmolVLM and Idefics3."""

import math
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from PIL import Image

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.intmath import round_up
from stoker.multimodal.image.cost import Size
from stoker.multimodal.inputs import InvalidImage
from stoker.multimodal.processors.base import (
    PreprocessorConfig,
    TileLayout,
    TileProcessor,
    check_matches_config,
    find_image_token,
    read_preprocessor_config,
)
from stoker.text.tokenizer import Tokenizer

MAX_EDGE = 4096
MAX_TILES = 144  # Enough for MAX_EDGE with the smallest tiles of any published model.

_BOUNDARY_TOKEN = "<fake_token_around_image>"


class _LongestEdge(Struct, frozen=True, forbid_unknown_fields=True):
    """A size, as this processor's settings write it."""

    longest_edge: Annotated[int, Meta(ge=1, le=MAX_EDGE)]


class Idefics3Options(Struct, frozen=True):
    """Idefics3's mm_processor_kwargs. Their defaults come from preprocessor_config.json."""

    do_image_splitting: bool
    do_resize: bool
    size: _LongestEdge


class _VisionConfig(Struct, frozen=True):
    """The keys of vision_config that the processor needs."""

    image_size: int = 224
    patch_size: Annotated[int, Meta(ge=1)] = 32


class _ModelConfig(Struct):
    """The keys of config.json that the processor needs."""

    vision_config: _VisionConfig
    scale_factor: Annotated[int, Meta(ge=1)] = 2


class _PreprocessorConfig(PreprocessorConfig, kw_only=True):
    """The family's keys of preprocessor_config.json."""

    do_image_splitting: bool = True
    do_resize: bool = True
    size: _LongestEdge = _LongestEdge(4 * 364)
    max_image_size: _LongestEdge = _LongestEdge(364)


class Idefics3Processor(TileProcessor[Idefics3Options]):
    """Resizes an image to a grid of tiles, and adds one more tile that shows the whole image."""

    marker = "<image>"

    def __init__(self, directory: Path, hf_config: Json, tokenizer: Tokenizer) -> None:
        model = parse_config(hf_config, _ModelConfig)
        preprocessor, processor_config = read_preprocessor_config(directory, _PreprocessorConfig)
        self.tile_size = model.vision_config.image_size
        num_patches = (self.tile_size // model.vision_config.patch_size) ** 2
        self.tokens_per_tile = num_patches // model.scale_factor**2
        check_matches_config(
            "max_image_size", preprocessor.max_image_size.longest_edge, self.tile_size
        )
        check_matches_config(
            "image_seq_len", processor_config.get("image_seq_len"), self.tokens_per_tile
        )
        self.resample = preprocessor.resampling(default=Image.Resampling.LANCZOS)
        self.default_options = Idefics3Options(
            preprocessor.do_image_splitting, preprocessor.do_resize, preprocessor.size
        )
        self.token = find_image_token(tokenizer, self.marker)

    def plan_tiles(self, size: Size, options: Idefics3Options) -> TileLayout:
        side = self.tile_size
        overview = f"{_BOUNDARY_TOKEN}<global-img>{self.marker}{_BOUNDARY_TOKEN}"
        resizes = []
        if options.do_resize:
            size = _scale_to_longest_edge(size, options.size.longest_edge)
            resizes.append(size)
        columns, rows = _tile_grid(size, side) if options.do_image_splitting else (1, 1)
        if columns * rows == 1:
            return TileLayout(overview, [None], resizes)
        if columns * rows > MAX_TILES:
            raise InvalidImage(
                f"would make {columns * rows:,} tiles, and the limit is {MAX_TILES}. "
                "Give mm_processor_kwargs a smaller size."
            )
        resizes.append((columns * side, rows * side))
        text = ""
        crops = []
        for row in range(rows):
            for column in range(columns):
                left, top = column * side, row * side
                crops.append((left, top, left + side, top + side))
                text += f"{_BOUNDARY_TOKEN}<row_{row + 1}_col_{column + 1}>{self.marker}"
            text += "\n"
        return TileLayout(f"{text}\n{overview}", [*crops, None], resizes)


def _scale_to_longest_edge(size: Size, longest: int) -> Size:
    short = _short_side(size, longest)
    short = max(round_up(short, 2), 1)
    return (longest, short) if size[0] >= size[1] else (short, longest)


def _tile_grid(size: Size, side: int) -> Size:
    """The columns and rows of tiles that cover an image."""
    along = math.ceil(max(size) / side)
    across = max(math.ceil(_short_side(size, along * side) / side), 1)
    return (along, across) if size[0] >= size[1] else (across, along)


def _short_side(size: Size, longest: int) -> int:
    """The short side of an image that is scaled so that its long side is `longest`.

    The operations are in transformers' order, which decides the rounding and so the pixels.
    """
    aspect = size[0] / size[1]
    return int(longest / aspect if size[0] >= size[1] else longest * aspect)
