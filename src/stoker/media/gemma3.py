"""Gemma 3's images: squeezed into a square, and with pan-and-scan also cut into strips."""

import math
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from PIL import Image

from stoker.checkpoint.description import Json, parse
from stoker.media.cost import Size
from stoker.media.processor import (
    Box,
    Layout,
    Preprocessing,
    Processor,
    check_agree,
    image_token,
    read_preprocessing,
)
from stoker.text.tokenizer import Tokenizer

MAX_CROPS = 32


class Options(Struct, frozen=True):
    """As in transformers, the checkpoint's files do not change these defaults."""

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Annotated[int, Meta(ge=1)] = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=MAX_CROPS)] = 4
    pan_and_scan_min_ratio_to_activate: Annotated[float, Meta(ge=0)] = 1.2


class _Tower(Struct, frozen=True):
    image_size: int = 224


class _Model(Struct):
    vision_config: _Tower
    mm_tokens_per_image: int = 256


class _File(Preprocessing, kw_only=True):
    do_resize: Literal[True] = True
    size: dict[str, int] | None = None


class Gemma3(Processor[Options]):
    def __init__(self, folder: Path, description: Json, tokenizer: Tokenizer) -> None:
        model, (file, outer) = parse(description, _Model), read_preprocessing(folder, _File)
        self.side, run = model.vision_config.image_size, model.mm_tokens_per_image
        check_agree("size", file.size, {"height": self.side, "width": self.side})
        check_agree("image_seq_length", outer.get("image_seq_length"), run)
        self.resample = Image.Resampling(2 if file.resample is None else file.resample)
        self.defaults, names = Options(), tokenizer.variables
        self.marker = names.get("boi_token", "<start_of_image>")
        self.token = image_token(tokenizer, names.get("image_token", "<image_soft_token>"), run)
        closing = names.get("eoi_token", "<end_of_image>")
        self._text = f"\n\n{self.marker}{self.token.text}{closing}\n\n"

    def layout(self, size: Size, options: Options) -> Layout:
        strips = _strips(*size, options)
        text = self._text
        if strips:
            crops = " ".join([text] * len(strips))
            text = f"Here is the original image {text} and here are some crops to help you see "
            text += f"better {crops}"
        return Layout(text, [None, *strips])


def _strips(width: int, height: int, options: Options) -> list[Box]:
    long, short = max(width, height), min(width, height)
    least = options.pan_and_scan_min_crop_size
    if not options.do_pan_and_scan or long / short < options.pan_and_scan_min_ratio_to_activate:
        return []
    count = min(math.floor(long / short + 0.5), long // least)
    step = math.ceil(long / min(max(count, 2), options.pan_and_scan_max_num_crops))
    if min(step, short) < least:
        return []
    spans = [(start, min(start + step, long)) for start in range(0, long, step)]
    return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans]
