"""SmolVLM's images: stretched to a grid of tiles, which an overview follows."""

import math
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from PIL import Image

from stoker.checkpoint.description import Json, parse
from stoker.media.cost import Size
from stoker.media.failure import BadImage
from stoker.media.processor import (
    Layout,
    Preprocessing,
    Processor,
    check_agree,
    image_token,
    read_preprocessing,
)
from stoker.text.tokenizer import Tokenizer

MAX_EDGE = 4096
MAX_TILES = 144  # The longest edge, in the smallest tiles that are published.

_AROUND = "<fake_token_around_image>"


class Edge(Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Annotated[int, Meta(ge=1, le=MAX_EDGE)]


class Options(Struct, frozen=True):
    do_image_splitting: bool
    do_resize: bool
    size: Edge


class _Tower(Struct, frozen=True):
    image_size: int = 224
    patch_size: Annotated[int, Meta(ge=1)] = 32


class _Model(Struct):
    vision_config: _Tower
    scale_factor: Annotated[int, Meta(ge=1)] = 2


class _File(Preprocessing, kw_only=True):
    do_image_splitting: bool = True
    do_resize: bool = True
    size: Edge = Edge(4 * 364)
    max_image_size: Edge = Edge(364)


class Idefics3(Processor[Options]):
    marker = "<image>"

    def __init__(self, folder: Path, description: Json, tokenizer: Tokenizer) -> None:
        model, (file, outer) = parse(description, _Model), read_preprocessing(folder, _File)
        self.side = model.vision_config.image_size
        run = (self.side // model.vision_config.patch_size) ** 2 // model.scale_factor**2
        check_agree("max_image_size", file.max_image_size.longest_edge, self.side)
        check_agree("image_seq_len", outer.get("image_seq_len"), run)
        self.resample = Image.Resampling(1 if file.resample is None else file.resample)
        self.defaults = Options(file.do_image_splitting, file.do_resize, file.size)
        self.token = image_token(tokenizer, self.marker, run)

    def layout(self, size: Size, options: Options) -> Layout:
        side, overview = self.side, f"{_AROUND}<global-img>{self.marker}{_AROUND}"
        resizes = []
        if options.do_resize:
            size = _scaled(size, options.size.longest_edge)
            resizes.append(size)
        columns, rows = _grid(size, side) if options.do_image_splitting else (1, 1)
        if columns * rows == 1:
            return Layout(overview, [None], resizes)
        if columns * rows > MAX_TILES:
            raise BadImage(
                f"would make {columns * rows:,} tiles, and the limit is {MAX_TILES}. "
                "Give mm_processor_kwargs a smaller size."
            )
        resizes.append((columns * side, rows * side))
        text, crops = "", []
        for row in range(rows):
            for column in range(columns):
                left, top = column * side, row * side
                crops.append((left, top, left + side, top + side))
                text += f"{_AROUND}<row_{row + 1}_col_{column + 1}>{self.marker}"
            text += "\n"
        return Layout(f"{text}\n{overview}", [*crops, None], resizes)


def _scaled(size: Size, longest: int) -> Size:
    other = _other_side(size, longest)
    other = max(other + other % 2, 1)
    return (longest, other) if size[0] >= size[1] else (other, longest)


def _grid(size: Size, side: int) -> Size:
    along = math.ceil(max(size) / side)
    across = max(math.ceil(_other_side(size, along * side) / side), 1)
    return (along, across) if size[0] >= size[1] else (across, along)


def _other_side(size: Size, longest: int) -> int:
    """The order of these operations decides the rounding, and so the pixels."""
    aspect = size[0] / size[1]
    return int(longest / aspect if size[0] >= size[1] else longest * aspect)
