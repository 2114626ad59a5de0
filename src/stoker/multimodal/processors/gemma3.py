"""Gemma 3's image processor."""

import math
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from PIL import Image

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.multimodal.image.cost import Size
from stoker.multimodal.processors.base import (
    Box,
    PreprocessorConfig,
    TileLayout,
    TileProcessor,
    check_matches_config,
    find_image_token,
    read_preprocessor_config,
)
from stoker.text.tokenizer import Tokenizer

MAX_CROPS = 32


class Gemma3Options(Struct, frozen=True):
    """Gemma 3's mm_processor_kwargs. As in transformers, no model file changes the defaults."""

    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Annotated[int, Meta(ge=1)] = 256
    pan_and_scan_max_num_crops: Annotated[int, Meta(ge=1, le=MAX_CROPS)] = 4
    pan_and_scan_min_ratio_to_activate: Annotated[float, Meta(ge=0)] = 1.2


class _VisionConfig(Struct, frozen=True):
    """The keys of vision_config that the processor needs."""

    image_size: int = 224


class _ModelConfig(Struct):
    """The keys of config.json that the processor needs."""

    vision_config: _VisionConfig
    mm_tokens_per_image: int = 256


class _PreprocessorConfig(PreprocessorConfig, kw_only=True):
    """The family's keys of preprocessor_config.json."""

    do_resize: Literal[True] = True
    size: dict[str, int] | None = None


class Gemma3Processor(TileProcessor[Gemma3Options]):
    """Resizes an image to one square tile. With pan-and-scan, crops of a long image follow it."""

    def __init__(self, directory: Path, hf_config: Json, tokenizer: Tokenizer) -> None:
        model = parse_config(hf_config, _ModelConfig)
        preprocessor, processor_config = read_preprocessor_config(directory, _PreprocessorConfig)
        self.tile_size = model.vision_config.image_size
        self.tokens_per_tile = model.mm_tokens_per_image
        check_matches_config(
            "size", preprocessor.size, {"height": self.tile_size, "width": self.tile_size}
        )
        check_matches_config(
            "image_seq_length", processor_config.get("image_seq_length"), self.tokens_per_tile
        )
        self.resample = preprocessor.resampling(default=Image.Resampling.BILINEAR)
        self.default_options = Gemma3Options()
        special_tokens = tokenizer.special_tokens_map
        self.marker = special_tokens.get("boi_token", "<start_of_image>")
        self.token = find_image_token(
            tokenizer, special_tokens.get("image_token", "<image_soft_token>")
        )
        end_marker = special_tokens.get("eoi_token", "<end_of_image>")
        self._text = f"\n\n{self.marker}{self.token.text}{end_marker}\n\n"

    def plan_tiles(self, size: Size, options: Gemma3Options) -> TileLayout:
        boxes = _pan_and_scan_crops(*size, options)
        text = self._text
        if boxes:
            crops = " ".join([text] * len(boxes))
            text = f"Here is the original image {text} and here are some crops to help you see "
            text += f"better {crops}"
        return TileLayout(text, [None, *boxes])


def _pan_and_scan_crops(width: int, height: int, options: Gemma3Options) -> list[Box]:
    """Split an image along its long side. Empty if pan-and-scan does not apply to it."""
    long, short = max(width, height), min(width, height)
    min_crop_size = options.pan_and_scan_min_crop_size
    if not options.do_pan_and_scan or long / short < options.pan_and_scan_min_ratio_to_activate:
        return []
    num_crops = min(math.floor(long / short + 0.5), long // min_crop_size)
    step = math.ceil(long / min(max(num_crops, 2), options.pan_and_scan_max_num_crops))
    if min(step, short) < min_crop_size:
        return []
    spans = [(start, min(start + step, long)) for start in range(0, long, step)]
    if width >= height:
        return [(left, 0, right, height) for left, right in spans]
    return [(0, top, width, bottom) for top, bottom in spans]
