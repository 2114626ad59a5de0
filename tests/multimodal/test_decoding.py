"""Decoding of ordinary image files, and of damaged or oversized ones."""

import base64
import io
import random
from itertools import product

import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from stoker.multimodal.fetch.connector import decode_data_url
from stoker.multimodal.image.decoding import FORMATS, decode, read_header
from stoker.multimodal.inputs import InvalidImage
from tests.support.images import encoded, noise


def oriented(orientation, kind, place):
    exif = Image.Exif()
    info = PngImagePlugin.PngInfo()
    exif.endian = "<" if orientation % 2 else ">"
    exif[ExifTags.Base.ImageWidth] = 5
    exif[ExifTags.Base.Orientation] = orientation
    xmp = f'<rdf:Description tiff:Orientation="{orientation}"/>'
    if place == "xmp":
        info.add_itxt("XML:com.adobe.xmp", xmp, zip=orientation > 4)
    if place == "text":
        info.add_text("Raw profile type exif", f"\nexif\n44\n{exif.tobytes().hex()}\n", zip=True)
    options = {"exif": {"exif": exif}, "xmp": {"xmp": xmp.encode()}, "text": {}}[place]
    return encoded(noise(5, 3), kind, pnginfo=info, **options)


@pytest.mark.parametrize(
    ("kind", "place"),
    [*product(["JPEG", "PNG", "WEBP"], ["exif", "xmp"]), ("PNG", "text")],
)
def test_a_photo_is_turned_upright(kind, place):
    for orientation in range(1, 9):
        data = oriented(orientation, kind, place)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert read_header(data).size == expected.size == ((5, 3) if orientation < 5 else (3, 5))
        assert decode(data).tobytes() == expected.tobytes()


FRAMES = {"save_all": True, "append_images": [noise(37, 21, seed=1)]}


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {"icc_profile": bytes(100_000), "comment": b"\xff\xda\xff\xd9"}),
        ("RGB", "JPEG", {"progressive": True, "restart_marker_blocks": 1}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("CMYK", "JPEG", {}),
        ("RGB", "MPO", FRAMES),
        ("RGB", "PNG", FRAMES | {"icc_profile": bytes(1000)}),
        ("P", "PNG", {"transparency": 3}),
        ("RGBA", "WEBP", FRAMES),
        ("P", "GIF", FRAMES | {"comment": b",;!" * 200, "loop": 0, "disposal": 2}),
        ("P", "GIF", {"transparency": 3, "disposal": 3}),
        ("P", "BMP", {}),
    ],
)
def test_the_pixels_are_those_that_pillow_reads_from_the_whole_file(mode, kind, options):
    data = encoded(noise(37, 21).quantize(16).convert(mode), kind, **options)
    reference = Image.open(io.BytesIO(data)).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", reference.size, "white"), reference)
    assert decode(data).tobytes() == expected.convert("RGB").tobytes()


def test_what_follows_a_jpeg_is_not_counted_as_its_scans():
    photo = encoded(noise(9, 9), "JPEG")
    assert read_header(photo + b"\xff\xda" * 1000) == read_header(photo)


@pytest.mark.parametrize(
    ("mode", "color", "kind", "seen"),
    [
        ("1", 1, "PNG", 255),
        ("L", 90, "GIF", 90),
        ("I;16", 90 * 257, "PNG", 90),
        ("RGBA", (0, 0, 0, 0), "PNG", 255),
        ("LA", (0, 128), "PNG", 127),
        ("CMYK", (0, 0, 0, 255), "JPEG", 0),
    ],
)
def test_every_color_mode_looks_as_it_does_on_a_white_page(mode, color, kind, seen):
    assert decode(encoded(Image.new(mode, (1, 1), color), kind)).getpixel((0, 0)) == (seen,) * 3


@pytest.mark.parametrize("size", [(9000, 9000), (70000, 1), (20000, 20000)])
def test_a_small_file_of_many_pixels_is_refused(size):
    with pytest.raises(InvalidImage, match="too many pixels"):
        decode(encoded(Image.new("1", size)))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_file_is_an_image_or_a_refusal(kind):
    whole = encoded(noise(24, 24), kind)
    rng = random.Random(0)
    with pytest.raises(InvalidImage):
        decode(whole[: len(whole) // 2])
    for _ in range(100):
        data = bytearray(whole)
        data[rng.randrange(200)] = rng.randrange(256)
        try:
            image = decode(bytes(data))
        except InvalidImage:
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
        assert decode_data_url(f"data:image/png;base64,{written}") == data
    with pytest.raises(InvalidImage, match="base64"):
        decode_data_url("data:image/png;base64,@@@@")
