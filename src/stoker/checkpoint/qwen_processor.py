"""The settings of Qwen's image processor, and the size to which it resizes an image.

An API server needs them to process images, and a weight holder to plan memory for the largest.
"""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from stoker.checkpoint.files import read_json_object
from stoker.checkpoint.hf_config import Json, parse_config
from stoker.errors import CheckpointError, UsageError

MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

MAX_ASPECT_RATIO = 200
PUBLISHED_MAX_TOKENS = 16384  # What the published processors allow an image.
# Memory is planned for an image of at least this many tokens, so a request may raise a low limit.
MIN_PLANNED_TOKENS = 4096

_OPTION_NAMES = ("min_pixels", "max_pixels", "size", "do_resize", "images_kwargs")
_VIDEO_OPTION_NAMES = ("videos_kwargs", "fps", "num_frames", "do_sample_frames")

_Area = Annotated[int, Meta(ge=1, le=2**32)]
_Size = Annotated[int, Meta(ge=1, le=4096)]
_Channels = Annotated[list[float], Meta(min_length=3, max_length=3)]


class ResizeOptions(Struct, frozen=True):
    """The areas, in pixels, between which an image is resized."""

    min_pixels: _Area = 56 * 56
    max_pixels: _Area = 28 * 28 * 1280
    do_resize: bool = True

    def merge(self, kwargs: dict[str, Any]) -> "ResizeOptions":
        """Apply mm_processor_kwargs. Those for video change nothing, since none is accepted.

        Raises ValueError, with a message that is meant to follow the name of the flag or field.
        """
        nested = kwargs.get("images_kwargs") or {}
        if not isinstance(nested, dict):
            raise ValueError("is not valid: images_kwargs must be an object.")
        kwargs = kwargs | nested
        if unknown := [key for key in kwargs if key not in _OPTION_NAMES + _VIDEO_OPTION_NAMES]:
            raise ValueError(
                f"has {unknown[0][:60]!r}, which this model does not take. "
                f"It takes {', '.join(_OPTION_NAMES)}."
            )
        try:
            return self.updated(msgspec.convert(kwargs, _Resizing))
        except msgspec.ValidationError as error:
            raise ValueError(f"is not valid: {str(error)[:200]}.") from None

    def updated(self, given: "_Resizing") -> "ResizeOptions":
        size = given.size or _Areas()
        return ResizeOptions(
            given.min_pixels or size.shortest_edge or size.min_pixels or self.min_pixels,
            given.max_pixels or size.longest_edge or size.max_pixels or self.max_pixels,
            self.do_resize if given.do_resize is None else given.do_resize,
        )

    def resized(self, width: int, height: int, factor: int) -> tuple[int, int]:
        """Qwen's "smart resize": the nearest multiples of `factor` whose area is within bounds.

        The operations are in transformers' order, which decides the rounding.
        """
        sides = width, height
        counts = [round(side / factor) for side in sides]
        area = math.prod(counts) * factor**2
        if area > self.max_pixels:
            shrinking = math.sqrt(width * height / self.max_pixels)
            counts = [max(1, math.floor(side / shrinking / factor)) for side in sides]
        elif area < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            counts = [math.ceil(side * growth / factor) for side in sides]
        return counts[0] * factor, counts[1] * factor

    def max_tokens(self, factor: int) -> int:
        """The most tokens of an image on a server with these options."""
        # An image that is enlarged has each side rounded up, which adds most to the longest strip.
        fewest = self.min_pixels / factor**2
        enlarged = math.ceil(fewest + 2 * math.sqrt(MAX_ASPECT_RATIO * fewest) + 1)
        return max(self.max_pixels // factor**2, enlarged, MIN_PLANNED_TOKENS)


class _Areas(Struct, forbid_unknown_fields=True):
    """The `size` of the settings. Despite their names, its values are areas."""

    shortest_edge: _Area | None = None
    longest_edge: _Area | None = None
    min_pixels: _Area | None = None  # These two are in older files.
    max_pixels: _Area | None = None


class _Resizing(Struct, kw_only=True):
    """The keys that the processor's file and mm_processor_kwargs share."""

    size: _Areas | None = None
    min_pixels: _Area | None = None
    max_pixels: _Area | None = None
    do_resize: bool | None = None


class ProcessorSettings(_Resizing, kw_only=True):
    """The keys of preprocessor_config.json, with the defaults of `Qwen2VLImageProcessor`."""

    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | _Channels = msgspec.field(
        default_factory=lambda: [0.48145466, 0.4578275, 0.40821073]
    )
    image_std: float | _Channels = msgspec.field(
        default_factory=lambda: [0.26862954, 0.26130258, 0.27577711]
    )
    patch_size: _Size = 14
    temporal_patch_size: _Size = 2
    merge_size: _Size = 2

    def __post_init__(self) -> None:
        if self.do_normalize and 0 in _by_channel(self.image_std):
            raise ValueError("image_std is 0")

    @property
    def factor(self) -> int:
        """The side of a token, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def options(self) -> ResizeOptions:
        return ResizeOptions().updated(self)

    @property
    def scale_and_offset(self) -> tuple[list[float], list[float]]:
        """For each channel, what multiplies a byte and what is then added, to normalize it."""
        factor = self.rescale_factor if self.do_rescale else 1
        means = _by_channel(self.image_mean if self.do_normalize else 0.0)
        stds = _by_channel(self.image_std if self.do_normalize else 1.0)
        offsets = [-mean / std for mean, std in zip(means, stds, strict=True)]
        return [factor / std for std in stds], offsets


class _VisionConfig(Struct, frozen=True):
    """The keys of vision_config that the processor must agree with."""

    patch_size: _Size | None = None
    spatial_merge_size: _Size = 2
    temporal_patch_size: _Size = 2


class _ModelConfig(Struct):
    """The keys of config.json that the processor needs."""

    model_type: str
    vision_config: _VisionConfig


def has_qwen_tower(hf_config: Json) -> bool:
    return hf_config.get("model_type") in MODEL_TYPES and bool(hf_config.get("vision_config"))


def published_settings(hf_config: Json) -> ProcessorSettings:
    """The patches that config.json implies, and the largest area of the published processors."""
    model = parse_config(hf_config, _ModelConfig)
    vision = model.vision_config
    settings = ProcessorSettings(
        patch_size=vision.patch_size or (14 if model.model_type.startswith("qwen2") else 16),
        temporal_patch_size=vision.temporal_patch_size,
        merge_size=vision.spatial_merge_size,
    )
    settings.max_pixels = PUBLISHED_MAX_TOKENS * settings.factor**2
    return settings


def read_settings(directory: Path) -> ProcessorSettings | None:
    """The image processor's settings, or None if the checkpoint has none."""
    path = directory / "processor_config.json"
    settings = read_json_object(path, optional=True).get("image_processor")
    if not isinstance(settings, dict):
        path = directory / "preprocessor_config.json"
        if not path.exists():
            return None
        settings = read_json_object(path)
    try:
        given = {key: value for key, value in settings.items() if value is not None}
        return msgspec.convert(given, ProcessorSettings)
    except msgspec.ValidationError as error:
        raise CheckpointError(
            f"{path} is not usable: {error}.",
            "Pass --language-model-only to serve the model without images.",
        ) from None


def max_image_tokens(settings: ProcessorSettings, mm_processor_kwargs: dict[str, Any]) -> int:
    """The most tokens of an image on a server with this --mm-processor-kwargs."""
    try:
        return settings.options.merge(mm_processor_kwargs).max_tokens(settings.factor)
    except ValueError as error:
        raise UsageError(f"--mm-processor-kwargs {error}") from None


def _by_channel(value: float | list[float]) -> list[float]:
    return value if isinstance(value, list) else [value] * 3
