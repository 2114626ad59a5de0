"""From the bytes of a file to the upright RGB image that a person would see."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from PIL import Image, ImageFile, UnidentifiedImageError

# Each registers its format. Asking for one that is missing would import all of Pillow's.
from PIL import BmpImagePlugin, GifImagePlugin, JpegImagePlugin  # noqa: F401  # isort: skip
from PIL import PngImagePlugin, WebPImagePlugin  # noqa: F401  # isort: skip

from stoker.media.containers import Stripped, strip
from stoker.media.cost import RGB_BYTES, Cost, Size, in_turn, per_pixel
from stoker.media.failure import BadImage
from stoker.media.orientation import SWAPS_SIDES, upright_turn

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 8192 * 8192
MAX_SIDE = 65535  # Resizing takes memory by the side, as well as by the area.
MAX_JPEG_SCANS = 500  # Each is a pass over the whole image, and may be a few bytes long.

_BAND_PIXELS = 1 << 18
_LIMITS = f"The limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side."

# Its remarks on a client's file are nothing for the server's log.
warnings.filterwarnings("ignore", module=r"PIL\.")


class Header(Struct, frozen=True):
    size: Size  # Upright.
    cost: Cost  # Of decoding it.


def read_header(data: bytes) -> Header:
    """Decodes no pixel, and takes time and memory in proportion to the file."""
    with _as_bad_image():
        image, file, turn = _open(data)
    steps = [_load_cost(image, file), _rgb_cost(image)]
    if turn is not None:
        steps.append(per_pixel(image.size, 6, 2 * RGB_BYTES))
    width, height = image.size
    return Header((height, width) if turn in SWAPS_SIDES else (width, height), in_turn(steps))


def decode(data: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    image: Image.Image
    with _as_bad_image():
        image, _, turn = _open(data)
        image.load()
        if image.format == "WEBP":
            image = image.copy()  # Frees its decoder, which holds two more canvases.
        image = _as_rgb(image)
    return image if turn is None else image.transpose(turn)


@contextmanager
def _as_bad_image() -> Iterator[None]:
    try:
        yield
    except (BadImage, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadImage("is not a JPEG, PNG, WebP, GIF or BMP image.") from None
    except Image.DecompressionBombError:
        raise BadImage(f"has too many pixels. {_LIMITS}") from None
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        raise BadImage(f"is damaged or cut off: {str(error)[:100].rstrip('.')}.") from None


def _open(data: bytes) -> tuple[ImageFile.ImageFile, Stripped, Image.Transpose | None]:
    file = strip(data)
    image = Image.open(io.BytesIO(file.data), formats=FORMATS)
    width, height = image.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BadImage(f"has too many pixels: {width:,} by {height:,}. {_LIMITS}")
    if file.scans > MAX_JPEG_SCANS:
        raise BadImage(f"is a JPEG of more than {MAX_JPEG_SCANS} scans.")
    # Only a WebP still has its own.
    turn = upright_turn(image.info.get("exif", file.exif), image.info.get("xmp", file.xmp))
    return image, file, turn


def _load_cost(image: ImageFile.ImageFile, file: Stripped) -> Cost:
    """The most that a file of this format and size can cost, however short it is."""
    channels, stored = len(image.getbands()), _pixel_bytes(image)
    if image.format == "JPEG":
        # It is decoded in whole blocks, and may keep two bytes for each coefficient.
        padded = (image.width + 32, image.height + 32)
        scan = 150 * channels if file.arithmetic else 2
        return per_pixel(padded, 10 * channels + scan * file.scans, stored + 2 * channels)
    if image.format == "WEBP":  # libwebp keeps two canvases, and Pillow copies one twice.
        return per_pixel(image.size, 50, 4 * RGB_BYTES)
    if any(tile[0] == "bmp_rle" for tile in image.tile):  # Pillow decodes it in Python.
        return per_pixel(image.size, 250, stored + 3)
    return per_pixel(image.size, 6 * stored, stored)


def _rgb_cost(image: Image.Image) -> Cost:
    both = _pixel_bytes(image) + RGB_BYTES
    if image.has_transparency_data:
        bands = Cost(memory=5 * RGB_BYTES * min(_BAND_PIXELS, image.width * image.height))
        return per_pixel(image.size, 15, both) + bands
    return Cost() if image.mode == "RGB" else per_pixel(image.size, 5, both)


def _pixel_bytes(image: Image.Image) -> int:
    return 1 if image.mode in ("1", "L", "P") else RGB_BYTES


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Sixteen bits of grey, which Pillow would clip to white.
        image = image.point(lambda value: value / 257 + 0.5).convert("L")
        image.info.clear()
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # On white, and in bands, so that a large image is held twice and not four times.
    flat, rows = Image.new("RGB", image.size), max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        white = Image.new("RGBA", band.size, "white")
        flat.paste(Image.alpha_composite(white, band).convert("RGB"), (0, top))
    return flat
