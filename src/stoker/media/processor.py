"""What the families' processors share: their files, their options, and making a tile."""

import hashlib
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct
from PIL import Image

from stoker.checkpoint.description import Json
from stoker.checkpoint.files import read_object
from stoker.errors import CheckpointError
from stoker.media.cost import RGB_BYTES, Cost, Size, in_turn, per_pixel, resize_cost
from stoker.media.prompt import Cut, ImageToken, Tile
from stoker.text.tokenizer import Tokenizer

OptionsT = TypeVar("OptionsT", bound=Struct)
FileT = TypeVar("FileT", bound="Preprocessing")

TEXT_ONLY = "Pass --language-model-only to serve the model without images."

Box = tuple[int, int, int, int]  # Left, top, right, bottom.


class Layout(Struct, frozen=True):
    """How an image becomes tiles. It follows from the image's size, so it precedes decoding."""

    text: str  # With one image token for each tile.
    crops: list[Box | None]  # Each is resized to a tile. None: the whole image.
    resizes: list[Size] = []  # What the image is resized to first, in order.


class Preprocessing(Struct, kw_only=True):
    """preprocessor_config.json."""

    resample: Literal[0, 1, 2, 3, 4, 5] | None = None
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    rescale_factor: float = 1 / 255
    image_mean: float | list[float] = 0.5
    image_std: float | list[float] = 0.5


class Processor(ABC, Generic[OptionsT]):
    """Cuts an image into the squares that a tower takes, to the pixel as transformers does."""

    marker: str  # What the chat template writes for an image.
    token: ImageToken
    side: int
    resample: Image.Resampling
    defaults: OptionsT

    @abstractmethod
    def layout(self, size: Size, options: OptionsT) -> Layout: ...

    @property
    def tile_bytes(self) -> int:
        return 3 * self.side**2

    def cut(self, image: Image.Image, layout: Layout) -> Cut:
        for size in layout.resizes:
            image = self._resized(image, size)
        tiles = [self._tile(image.crop(box) if box else image) for box in layout.crops]
        return Cut(layout.text, tuple(tiles))

    def cost(self, size: Size, layout: Layout) -> Cost:
        """Of `cut`, apart from the memory of the tiles that it returns."""
        square, steps = (self.side, self.side), []
        for resized in layout.resizes:
            steps.append(per_pixel(size, 0, RGB_BYTES) + resize_cost(size, resized, self.resample))
            size = resized
        source, hashing = per_pixel(size, 0, RGB_BYTES), per_pixel(square, 5, 3)
        for box in layout.crops:
            part = (box[2] - box[0], box[3] - box[1]) if box else size
            cropping = per_pixel(part, 2, RGB_BYTES) if box else Cost()
            steps.append(source + cropping + resize_cost(part, square, self.resample) + hashing)
        return in_turn(steps)

    def options(self, given: dict[str, Any]) -> OptionsT:
        """Raises ValueError, with words that follow the name of the flag or field."""
        defaults = msgspec.to_builtins(self.defaults)
        if unknown := [name for name in given if name not in defaults]:
            raise ValueError(
                f"has {unknown[0][:60]!r}, which this model does not take. "
                f"It takes {', '.join(defaults)}."
            )
        given = {name: value for name, value in given.items() if value is not None}
        try:
            return msgspec.convert(defaults | given, type(self.defaults))
        except msgspec.ValidationError as error:
            raise ValueError(f"is not valid: {str(error)[:200]}.") from None

    def _resized(self, image: Image.Image, size: Size) -> Image.Image:
        return image if image.size == size else image.resize(size, self.resample)

    def _tile(self, image: Image.Image) -> Tile:
        pixels = self._resized(image, (self.side, self.side)).tobytes()
        return Tile(hashlib.sha256(pixels).digest(), pixels)


def read_preprocessing(folder: Path, kind: type[FileT]) -> tuple[FileT, Json]:
    """The image processor's settings, and those of processor_config.json."""
    path = folder / "processor_config.json"
    outer = read_object(path, optional=True)
    if not isinstance(settings := outer.get("image_processor"), dict):
        path = folder / "preprocessor_config.json"
        if not path.exists():
            raise CheckpointError(f"{path} is missing, and images need it.", TEXT_ONLY)
        settings = read_object(path)
    try:
        found = msgspec.convert({k: v for k, v in settings.items() if v is not None}, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path} is not usable: {error}.", TEXT_ONLY) from None
    # The replica maps a byte x to x / 127.5 - 1.
    for name, value in (("rescale_factor", 1 / 255), ("image_mean", 0.5), ("image_std", 0.5)):
        stated = getattr(found, name)
        channels = stated if isinstance(stated, list) else [stated]
        if not all(math.isclose(each, value, rel_tol=1e-6) for each in channels):
            raise CheckpointError(
                f"{path} has {name} {stated}, and Stoker supports only {value:.6g}.", TEXT_ONLY
            )
    return found, outer


def check_agree(name: str, stated: object, needed: object) -> None:
    if stated not in (None, needed):
        raise CheckpointError(
            f"The model's processor has {name} {stated}, but its config.json implies {needed}.",
            TEXT_ONLY,
        )


def image_token(tokenizer: Tokenizer, text: str, run: int) -> ImageToken:
    ids = tokenizer.encode(text * 2, special=False)
    if len(ids) != 2 or ids[0] != ids[1]:
        raise CheckpointError(f"The tokenizer has no token {text}, and images need it.", TEXT_ONLY)
    return ImageToken(text, ids[0], run)
