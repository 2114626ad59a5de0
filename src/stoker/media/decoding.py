"""From the bytes of a file to the upright RGB image that a person would see."""

import io
import warnings

from PIL import ExifTags, Image, UnidentifiedImageError

# Each registers its format. Asking for one that is missing would import all of Pillow's.
from PIL import BmpImagePlugin, GifImagePlugin, JpegImagePlugin  # noqa: F401  # isort: skip
from PIL import PngImagePlugin, WebPImagePlugin  # noqa: F401  # isort: skip

from stoker.media.failure import BadImage

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MAX_PIXELS = 8192 * 8192
MAX_SIDE = 65535  # Resizing takes memory by the side, as well as by the area.
MAX_JPEG_SCANS = 500  # Each is a pass over the whole image, and may be a few bytes long.

_BAND_PIXELS = 1 << 20
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_LIMITS = f"The limits are {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side."

# Its remarks on a client's file are nothing for the server's log.
warnings.filterwarnings("ignore", module=r"PIL\.")


def decode(data: bytes) -> Image.Image:
    """Of an animation, the first frame."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        _check_cost(image, data)
        image.load()
        turn = _turn(image)
        image = _as_rgb(image)
    except (BadImage, MemoryError):
        raise
    except UnidentifiedImageError:
        raise BadImage("is not a JPEG, PNG, WebP, GIF or BMP image.") from None
    except Image.DecompressionBombError:
        raise BadImage(f"has too many pixels. {_LIMITS}") from None
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        raise BadImage(f"is damaged or cut off: {str(error)[:100].rstrip('.')}.") from None
    return image if turn is None else image.transpose(turn)


def _check_cost(image: Image.Image, data: bytes) -> None:
    width, height = image.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BadImage(f"has too many pixels: {width:,} by {height:,}. {_LIMITS}")
    jpeg = isinstance(image, JpegImagePlugin.JpegImageFile)
    if jpeg and data.count(b"\xff\xda") > MAX_JPEG_SCANS:
        raise BadImage(f"is a JPEG of more than {MAX_JPEG_SCANS} scans.")


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show an image whose EXIF is broken, as it is stored.
        return None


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
