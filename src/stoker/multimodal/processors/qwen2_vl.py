"""The image processor of Qwen2-VL, which Qwen2.5-VL, Qwen3-VL and Qwen3.5 share."""

import hashlib
from array import array
from typing import Any

from PIL import Image

from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.qwen_processor import (
    MAX_ASPECT_RATIO,
    ProcessorSettings,
    ResizeOptions,
    published_settings,
)
from stoker.ipc.engine_messages import Array
from stoker.multimodal.image.cost import (
    RGB_BYTES,
    Size,
    per_pixel_cost,
    resize_cost,
    sequential_cost,
)
from stoker.multimodal.image.decoding import decode
from stoker.multimodal.inputs import InvalidImage, ProcessedImage, ProcessedItem
from stoker.multimodal.processors.base import (
    ImagePlan,
    ImageProcessor,
    check_matches_config,
    find_image_token,
)
from stoker.text.tokenizer import Tokenizer

_IMAGE_TOKEN = "<|image_pad|>"


class Qwen2VLProcessor(ImageProcessor[ResizeOptions]):
    """Resizes an image to whole tokens, with its aspect ratio kept as nearly as those allow."""

    marker = f"<|vision_start|>{_IMAGE_TOKEN}<|vision_end|>"

    def __init__(self, settings: ProcessorSettings, hf_config: Json, tokenizer: Tokenizer) -> None:
        implied = published_settings(hf_config)
        for name in ("patch_size", "merge_size", "temporal_patch_size"):
            check_matches_config(name, getattr(settings, name), getattr(implied, name))
        self.token = find_image_token(tokenizer, _IMAGE_TOKEN)
        self.default_options = settings.options
        self._factor = settings.factor
        self._resample = Image.Resampling(settings.resample)
        self._normalization = {
            name: Array("float32", (3,), array("f", values).tobytes())
            for name, values in zip(("scale", "offset"), settings.scale_and_offset, strict=True)
        }

    def parse_options(self, kwargs: dict[str, Any]) -> ResizeOptions:
        return self.default_options.merge(kwargs)

    def plan(self, size: Size, options: ResizeOptions) -> ImagePlan:
        resized = self._choose_size(size, options)
        num_tokens = resized[0] * resized[1] // self._factor**2
        if num_tokens > (limit := self.default_options.max_tokens(self._factor)):
            raise InvalidImage(
                f"would make {num_tokens:,} tokens, and the server has planned memory for "
                f"{limit:,}. Give mm_processor_kwargs a smaller min_pixels and max_pixels."
            )
        resizing = per_pixel_cost(size, 0, RGB_BYTES) + resize_cost(size, resized, self._resample)
        hashing = per_pixel_cost(resized, 6, RGB_BYTES + 3)
        return ImagePlan(
            sequential_cost([resizing, hashing]),
            num_embeds=num_tokens,
            num_bytes=3 * resized[0] * resized[1],
            process=lambda data: self._process(data, resized),
        )

    def _choose_size(self, size: Size, options: ResizeOptions) -> Size:
        width, height = size
        if not options.do_resize:
            if width % self._factor or height % self._factor:
                raise InvalidImage(
                    f"is {width}x{height}. Without do_resize, its sides must be multiples of "
                    f"{self._factor}."
                )
            return size
        if max(size) / min(size) > MAX_ASPECT_RATIO:
            raise InvalidImage(
                f"is {width}x{height}, and this model takes an aspect ratio of up to "
                f"{MAX_ASPECT_RATIO}."
            )
        return options.resized(width, height, self._factor)

    def _process(self, data: bytes, size: Size) -> ProcessedImage:
        image = decode(data)
        if image.size != size:
            image = image.resize(size, self._resample)
        width, height = size
        arrays = {"pixels": Array("uint8", (height, width, 3), image.tobytes())}
        arrays |= self._normalization
        # Equal bytes in another shape, as of two blank images, have other positions.
        digest = hashlib.sha256(f"{width}x{height} ".encode())
        for each in arrays.values():
            digest.update(each.data)
        rows, columns = height // self._factor, width // self._factor
        item = ProcessedItem(digest.digest(), arrays, (rows * columns,), (rows, columns))
        return ProcessedImage(self.marker, (item,))
