"""Decodes an image file to an upright RGB image, as a viewer would show it."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct
from PIL import Image, ImageFile, UnidentifiedImageError

# Each import registers a format. Asking for an unregistered one would import every plugin.
from PIL import BmpImagePlugin, GifImagePlugin, JpegImagePlugin  # noqa: F401  # isort: skip
from PIL import PngImagePlugin, WebPImagePlugin  # noqa: F401  # isort: skip

from stoker.multimodal.image.cost import RGB_BYTES, Cost, Size, per_pixel_cost, sequential_cost
from stoker.multimodal.image.metadata import (
    SWAPS_SIDES,
    StrippedImage,
    strip_metadata,
    upright_transpose,
)
from stoker.multimodal.inputs import InvalidImage

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 8192 * 8192
MAX_SIDE = 65535  # Resizing takes memory by the side, as well as by the area.
MAX_JPEG_SCANS = 500  # Each is a pass over the whole image, and may be a few bytes long.

_BAND_PIXELS = 1 << 18
_LIMITS = f"The limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side."

# Pillow's warnings about a client's file do not belong in the server's log.
warnings.filterwarnings("ignore", module=r"PIL\.")


class ImageHeader(Struct, frozen=True):
    """What is known of an image before its pixels are decoded."""

    size: Size  # After the EXIF orientation is applied.
    cost: Cost  # Of decoding it.


def read_header(data: bytes) -> ImageHeader:
    """Read an image's size, and estimate its cost. Time and memory are linear in the file size."""
    with _as_invalid_image():
        image, stripped, transpose_method = _open(data)
    steps = [_load_cost(image, stripped), _rgb_cost(image)]
    if transpose_method is not None:
        steps.append(per_pixel_cost(image.size, 6, 2 * RGB_BYTES))
    width, height = image.size
    return ImageHeader(
        (height, width) if transpose_method in SWAPS_SIDES else (width, height),
        sequential_cost(steps),
    )


def decode(data: bytes) -> Image.Image:
    """Decode an image file, or the first frame of an animation."""
    image: Image.Image
    with _as_invalid_image():
        image, _, transpose_method = _open(data)
        image.load()
        if image.format == "WEBP":
            image = image.copy()  # Frees its decoder, which holds two more canvases.
        image = _to_rgb(image)
    return image if transpose_method is None else image.transpose(transpose_method)


@contextmanager
def _as_invalid_image() -> Iterator[None]:
    """Turn Pillow's exceptions into InvalidImage."""
    try:
        yield
    except (InvalidImage, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidImage("is not a JPEG, PNG, WebP, GIF or BMP image.") from None
    except Image.DecompressionBombError:
        raise InvalidImage(f"has too many pixels. {_LIMITS}") from None
    except Exception as error:  # Pillow's decoders raise nearly every type of exception.
        raise InvalidImage(f"is damaged or cut off: {str(error)[:100].rstrip('.')}.") from None


def _open(data: bytes) -> tuple[ImageFile.ImageFile, StrippedImage, Image.Transpose | None]:
    """Strip and open a file, and check its size limits, without decoding any pixel."""
    stripped = strip_metadata(data)
    image = Image.open(io.BytesIO(stripped.data), formats=FORMATS)
    width, height = image.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InvalidImage(f"has too many pixels: {width:,} by {height:,}. {_LIMITS}")
    if stripped.num_scans > MAX_JPEG_SCANS:
        raise InvalidImage(f"is a JPEG of more than {MAX_JPEG_SCANS} scans.")
    # Only a WebP still has its metadata in `image.info`.
    transpose_method = upright_transpose(
        image.info.get("exif", stripped.exif), image.info.get("xmp", stripped.xmp)
    )
    return image, stripped, transpose_method


def _load_cost(image: ImageFile.ImageFile, stripped: StrippedImage) -> Cost:
    """The worst-case cost of decoding this format at this size, however short the file is."""
    channels = len(image.getbands())
    pixel_bytes = _pixel_bytes(image)
    if image.format == "JPEG":
        # It is decoded in whole blocks, and may keep two bytes for each coefficient.
        padded = (image.width + 32, image.height + 32)
        scan_nanoseconds = 150 * channels if stripped.is_arithmetic else 2
        return per_pixel_cost(
            padded,
            10 * channels + scan_nanoseconds * stripped.num_scans,
            pixel_bytes + 2 * channels,
        )
    if image.format == "WEBP":  # libwebp keeps two canvases, and Pillow copies one twice.
        return per_pixel_cost(image.size, 50, 4 * RGB_BYTES)
    if any(tile[0] == "bmp_rle" for tile in image.tile):  # Pillow decodes it in Python.
        return per_pixel_cost(image.size, 250, pixel_bytes + 3)
    return per_pixel_cost(image.size, 6 * pixel_bytes, pixel_bytes)


def _rgb_cost(image: Image.Image) -> Cost:
    """The cost of `_to_rgb`."""
    bytes_per_pixel = _pixel_bytes(image) + RGB_BYTES
    if image.has_transparency_data:
        bands = Cost(memory_bytes=5 * RGB_BYTES * min(_BAND_PIXELS, image.width * image.height))
        return per_pixel_cost(image.size, 15, bytes_per_pixel) + bands
    return Cost() if image.mode == "RGB" else per_pixel_cost(image.size, 5, bytes_per_pixel)


def _pixel_bytes(image: Image.Image) -> int:
    return 1 if image.mode in ("1", "L", "P") else RGB_BYTES


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Sixteen bits of gray, which Pillow would clip to white.
        image = image.point(lambda value: value / 257 + 0.5).convert("L")
        image.info.clear()
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    # Composite onto white in bands, so that a large image is in memory twice and not four times.
    flat = Image.new("RGB", image.size)
    rows = max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height))).convert("RGBA")
        white = Image.new("RGBA", band.size, "white")
        flat.paste(Image.alpha_composite(white, band).convert("RGB"), (0, top))
    return flat
