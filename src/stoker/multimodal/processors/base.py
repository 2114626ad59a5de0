"""The base classes of the image processors, and the reading of their config files."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct
from PIL import Image

from stoker.checkpoint.files import read_json_object
from stoker.checkpoint.hf_config import Json
from stoker.errors import CheckpointError
from stoker.ipc.engine_messages import Array
from stoker.multimodal.image.cost import (
    RGB_BYTES,
    Cost,
    Size,
    per_pixel_cost,
    resize_cost,
    sequential_cost,
)
from stoker.multimodal.image.decoding import decode
from stoker.multimodal.inputs import ImageToken, ProcessedImage, ProcessedItem
from stoker.text.tokenizer import Tokenizer

OptionsT = TypeVar("OptionsT", bound=Hashable)
PreprocessorT = TypeVar("PreprocessorT", bound="PreprocessorConfig")

_TEXT_ONLY_HINT = "Pass --language-model-only to serve the model without images."

Box = tuple[int, int, int, int]  # Left, top, right, bottom.


class TileLayout(Struct, frozen=True):
    """How an image is split into tiles. It depends only on the size, so it precedes decoding."""

    text: str  # For the prompt, with one image token for each tile.
    crops: list[Box | None]  # Each is resized to a tile. None means the whole image.
    resizes: list[Size] = []  # What the image is resized to first, in order.


class PreprocessorConfig(Struct, kw_only=True):
    """The keys of preprocessor_config.json that all families share."""

    resample: Literal[0, 1, 2, 3, 4, 5] | None = None
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    rescale_factor: float = 1 / 255
    image_mean: float | list[float] = 0.5
    image_std: float | list[float] = 0.5

    def resampling(self, default: Image.Resampling) -> Image.Resampling:
        return default if self.resample is None else Image.Resampling(self.resample)


class ImagePlan(Struct, frozen=True):
    """What a processor knows of an image from its size alone, and the function that does the rest.

    The tokens and bytes are those of the result, or fewer if the processor cannot tell.
    """

    cost: Cost  # Not counting decoding, or the memory of the result.
    num_embeds: int
    num_bytes: int
    process: Callable[[bytes], ProcessedImage]  # Takes the image's file.


class ImageProcessor(ABC, Generic[OptionsT]):
    """Turns an image into inputs of the multimodal encoder, and text for the prompt.

    `OptionsT` holds the family's mm_processor_kwargs.
    """

    marker: str  # What the chat template writes for an image.
    token: ImageToken
    default_options: OptionsT
    # Whether an image goes where the chat template writes its marker, and not where its part is.
    follows_markers = False
    takes_one_image = False  # In a prompt.

    @property
    def min_image_tokens(self) -> int:
        return 1

    @abstractmethod
    def parse_options(self, kwargs: dict[str, Any]) -> OptionsT:
        """Merge mm_processor_kwargs into the default options.

        Raises ValueError, with a message that is meant to follow the name of the flag or field.
        """

    @abstractmethod
    def plan(self, size: Size, options: OptionsT) -> ImagePlan:
        """Plan the processing of an image of this size, before it is decoded."""


class TileProcessor(ImageProcessor[OptionsT]):
    """Splits an image into a native encoder's square tiles, to the pixel as transformers does."""

    tile_size: int  # The side of a tile, in pixels.
    tokens_per_tile: int
    resample: Image.Resampling

    @abstractmethod
    def plan_tiles(self, size: Size, options: OptionsT) -> TileLayout:
        """Decide how an image of this size is resized and cropped, and its prompt text."""

    @property
    def min_image_tokens(self) -> int:
        return self.tokens_per_tile

    def plan(self, size: Size, options: OptionsT) -> ImagePlan:
        layout = self.plan_tiles(size, options)
        num_tiles = len(layout.crops)
        return ImagePlan(
            self.estimate_cost(size, layout),
            num_embeds=num_tiles * self.tokens_per_tile,
            num_bytes=num_tiles * 3 * self.tile_size**2,
            process=lambda data: self.process(decode(data), layout),
        )

    def process(self, image: Image.Image, layout: TileLayout) -> ProcessedImage:
        """Resize and crop a decoded image into the tiles of `layout`."""
        for size in layout.resizes:
            image = self._resize(image, size)
        tiles = [self._make_tile(image.crop(box) if box else image) for box in layout.crops]
        return ProcessedImage(layout.text, tuple(tiles))

    def estimate_cost(self, size: Size, layout: TileLayout) -> Cost:
        """The cost of `process`, not counting the memory of the tiles that it returns."""
        square = (self.tile_size, self.tile_size)
        steps = []
        for resized in layout.resizes:
            steps.append(
                per_pixel_cost(size, 0, RGB_BYTES) + resize_cost(size, resized, self.resample)
            )
            size = resized
        source = per_pixel_cost(size, 0, RGB_BYTES)
        hashing = per_pixel_cost(square, 5, 3)
        for box in layout.crops:
            part = (box[2] - box[0], box[3] - box[1]) if box else size
            cropping = per_pixel_cost(part, 2, RGB_BYTES) if box else Cost()
            steps.append(source + cropping + resize_cost(part, square, self.resample) + hashing)
        return sequential_cost(steps)

    def parse_options(self, kwargs: dict[str, Any]) -> OptionsT:
        defaults = msgspec.to_builtins(self.default_options)
        check_option_names(kwargs, defaults)
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        try:
            return msgspec.convert(defaults | kwargs, type(self.default_options))
        except msgspec.ValidationError as error:
            raise ValueError(f"is not valid: {str(error)[:200]}.") from None

    def _resize(self, image: Image.Image, size: Size) -> Image.Image:
        return image if image.size == size else image.resize(size, self.resample)

    def _make_tile(self, image: Image.Image) -> ProcessedItem:
        side = self.tile_size
        pixels = self._resize(image, (side, side)).tobytes()
        arrays = {"pixels": Array("uint8", (side, side, 3), pixels)}
        return ProcessedItem(hashlib.sha256(pixels).digest(), arrays, (self.tokens_per_tile,))


def check_option_names(kwargs: dict[str, Any], known: Collection[str]) -> None:
    if unknown := [name for name in kwargs if name not in known]:
        raise ValueError(
            f"has {unknown[0][:60]!r}, which this model does not take. It takes {', '.join(known)}."
        )


def read_preprocessor_config(
    directory: Path, config_class: type[PreprocessorT]
) -> tuple[PreprocessorT, Json]:
    """Return the image processor's validated settings, and the content of processor_config.json."""
    path = directory / "processor_config.json"
    processor_config = read_json_object(path, optional=True)
    if not isinstance(settings := processor_config.get("image_processor"), dict):
        path = directory / "preprocessor_config.json"
        if not path.exists():
            raise CheckpointError(f"{path} is missing, and images need it.", _TEXT_ONLY_HINT)
        settings = read_json_object(path)
    try:
        preprocessor = msgspec.convert(
            {k: v for k, v in settings.items() if v is not None}, config_class
        )
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path} is not usable: {error}.", _TEXT_ONLY_HINT) from None
    # The vision encoder always normalizes a byte x to x / 127.5 - 1.
    for name, value in (("rescale_factor", 1 / 255), ("image_mean", 0.5), ("image_std", 0.5)):
        stated = getattr(preprocessor, name)
        channels = stated if isinstance(stated, list) else [stated]
        if not all(math.isclose(each, value, rel_tol=1e-6) for each in channels):
            raise CheckpointError(
                f"{path} has {name} {stated}, and Stoker supports only {value:.6g}.",
                _TEXT_ONLY_HINT,
            )
    return preprocessor, processor_config


def check_matches_config(name: str, stated: object, implied: object) -> None:
    """Refuse a processor setting that contradicts what config.json implies."""
    if stated not in (None, implied):
        raise CheckpointError(
            f"The model's processor has {name} {stated}, but its config.json implies {implied}.",
            _TEXT_ONLY_HINT,
        )


def find_image_token(tokenizer: Tokenizer, text: str) -> ImageToken:
    """Look up the image token, which must encode to a single id even when it is repeated."""
    ids = tokenizer.encode(text * 2, special=False)
    if len(ids) != 2 or ids[0] != ids[1]:
        raise CheckpointError(
            f"The tokenizer has no token {text}, and images need it.", _TEXT_ONLY_HINT
        )
    return ImageToken(text, ids[0])
