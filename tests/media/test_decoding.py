"""Files as cameras and editors write them, and as nobody should."""

import base64
import random

import pytest
from PIL import ExifTags, Image, ImageOps

from stoker.media.decoding import FORMATS, decode
from stoker.media.failure import BadImage
from stoker.media.sources import read_inline
from tests.support.pictures import encoded, noise


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(orientation):
    image = noise(5, 3)
    exif = image.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    assert decode(encoded(image, exif=exif)).tobytes() == ImageOps.exif_transpose(image).tobytes()


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "seen"),
    [
        ("1", 1, "PNG", 255),
        ("L", 90, "GIF", 90),
        ("I;16", 90 * 257, "PNG", 90),
        ("RGBA", (0, 0, 0, 0), "PNG", 255),
        ("LA", (0, 128), "PNG", 127),
        ("CMYK", (0, 0, 0, 255), "JPEG", 0),
    ],
)
def test_every_colour_mode_looks_as_it_does_on_a_white_page(mode, colour, kind, seen):
    assert decode(encoded(Image.new(mode, (1, 1), colour), kind)).getpixel((0, 0)) == (seen,) * 3


@pytest.mark.parametrize("size", [(9000, 9000), (70000, 1), (20000, 20000)])
def test_a_small_file_of_many_pixels_is_refused(size):
    with pytest.raises(BadImage, match="too many pixels"):
        decode(encoded(Image.new("1", size)))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_file_is_an_image_or_a_refusal(kind):
    whole, chance = encoded(noise(24, 24), kind), random.Random(0)
    with pytest.raises(BadImage):
        decode(whole[: len(whole) // 2])
    for _ in range(100):
        data = bytearray(whole)
        data[chance.randrange(200)] = chance.randrange(256)
        try:
            image = decode(bytes(data))
        except BadImage:
            continue
        assert image.mode == "RGB"


def test_base64_is_read_however_an_encoder_wrote_it():
    data = bytes(range(256))
    plain = base64.b64encode(data).decode()
    for written in (
        plain.rstrip("="),
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode(),
        plain.replace("+", "%2B").replace("=", "%3d"),
    ):
        assert read_inline(f"data:image/png;base64,{written}") == data
    with pytest.raises(BadImage, match="base64"):
        read_inline("data:image/png;base64,@@@@")
