"""Strips the metadata from an image file, and reads the orientation from it.

Pillow parses metadata as it opens a file, before the image's size can be checked, and a few bytes
can make that expensive: compressed text in a PNG, EXIF fields that all point at the same data, or a
GIF frame that must be cleared. So Pillow is given only what the first frame's pixels depend on.
"""

import re
import struct
import zlib
from contextlib import suppress

from msgspec import Struct
from PIL import ExifTags, Image

MAX_TEXT_BYTES = 1 << 20  # The most that a PNG's compressed text is decompressed to.

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")

_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")
_JPEG_SEGMENT_OR_END = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_START_OF_SCAN = 0xDA
_END_OF_IMAGE = 0xD9
_APP1 = 0xE1
# Frame headers, coding tables, and the two APP segments that name the color space.
_JPEG_PIXEL_SEGMENTS = {*range(0xC0, 0xC8), *range(0xC9, 0xD0), 0xDB, 0xDD, 0xE0, 0xEE}
_ARITHMETIC_FRAMES = (0xC9, 0xCA, 0xCB, 0xCD, 0xCE, 0xCF)
_EXIF = b"Exif\0\0"
_XMP = b"http://ns.adobe.com/xap/1.0/\0"

_GIF_IMAGE_OR_EXTENSION = re.compile(rb"[,;!]")
_GIF_GRAPHIC_CONTROL = b"!\xf9"

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SWAPS_SIDES = {_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)}

_TIFF_HEADER = re.compile(rb"(?:Exif\0\0){0,2}(II|MM)")
_INTEGER_TYPES = {3: "H", 4: "I", 8: "h", 9: "i"}
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


class StrippedImage(Struct):
    """An image file without its metadata, and the parts of the metadata that are needed."""

    data: bytes  # A file of the same format, with the same first frame.
    exif: bytes = b""
    xmp: bytes = b""
    num_scans: int = 0  # In a JPEG. Each is a pass over the whole image.
    is_arithmetic: bool = False  # Whether a JPEG uses the rare, slow arithmetic coding.


def strip_metadata(data: bytes) -> StrippedImage:
    """Remove what the first frame's pixels do not depend on.

    A damaged file stays damaged, for the decoder to report.
    """
    if data.startswith(_PNG_SIGNATURE):
        return _strip_png(data)
    if data.startswith(b"\xff\xd8\xff"):
        return _strip_jpeg(data)
    if data.startswith((b"GIF87a", b"GIF89a")):
        return _strip_gif(data)
    return StrippedImage(data)  # Pillow leaves a WebP's metadata unparsed, and a BMP has none.


def _strip_png(data: bytes) -> StrippedImage:
    kept = bytearray(_PNG_SIGNATURE)
    exif = b""
    position = len(_PNG_SIGNATURE)
    texts: dict[bytes, tuple[bytes, bytes]] = {}
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        chunk = data[position : position + length + 12]
        position += len(chunk)
        if kind in _PNG_PIXEL_CHUNKS:
            kept += chunk
        elif kind == b"eXIf":
            exif = chunk[8:-4]
        elif kind in _PNG_TEXT_CHUNKS:
            keyword, _, text = chunk[8:-4].partition(b"\0")
            texts[keyword] = kind, text
        if kind == b"IEND":
            break
    if not exif and (profile := texts.get(b"Raw profile type exif")):
        with suppress(ValueError):  # ImageMagick's form: three lines of heading, then hexadecimal.
            exif = bytes.fromhex(_png_text(*profile).split(b"\n", 3)[-1].decode())
    xmp = texts.get(b"XML:com.adobe.xmp")
    return StrippedImage(bytes(kept), exif, _png_text(*xmp) if xmp else b"")


def _png_text(kind: bytes, text: bytes) -> bytes:
    """The text of a tEXt, zTXt or iTXt chunk, given what follows its keyword."""
    compressed = kind == b"zTXt"
    if kind == b"zTXt":
        text = text[1:]
    elif kind == b"iTXt":
        compressed = text.startswith(b"\1")
        text = text[2:].split(b"\0", 2)[-1]
    try:
        return zlib.decompressobj().decompress(text, MAX_TEXT_BYTES) if compressed else text
    except zlib.error:
        return b""


def _strip_jpeg(data: bytes) -> StrippedImage:
    stripped = StrippedImage(b"")
    kept = bytearray(data[:2])
    position = 2
    while match := _JPEG_SEGMENT.search(data, position):
        marker = match[1][0]
        position = _segment_end(data, match.end())
        content = data[match.end() + 2 : position]
        if marker == _START_OF_SCAN:
            scans = data[match.start() : _image_end(data, position)]
            stripped.num_scans = scans.count(match[0])
            kept += scans
            break
        if marker in _JPEG_PIXEL_SEGMENTS:
            kept += data[match.start() : position]
        if marker in _ARITHMETIC_FRAMES:
            stripped.is_arithmetic = True
        elif marker == _APP1 and content.startswith(_EXIF):
            stripped.exif = stripped.exif or content
        elif marker == _APP1 and content.startswith(_XMP):
            stripped.xmp = content
    stripped.data = bytes(kept)
    return stripped


def _segment_end(data: bytes, position: int) -> int:
    return position + max(2, int.from_bytes(data[position : position + 2]))


def _image_end(data: bytes, position: int) -> int:
    """Find the end of the first JPEG image. Cameras append further images, or a video."""
    while match := _JPEG_SEGMENT_OR_END.search(data, position):
        if match[1][0] == _END_OF_IMAGE:
            return match.end()
        position = _segment_end(data, match.end())
    return len(data)


def _strip_gif(data: bytes) -> StrippedImage:
    flags = int.from_bytes(data[10:11])
    palette_bytes = 3 << ((flags & 7) + 1) if flags & 0x80 else 0
    position = 13 + palette_bytes
    header = data[:position]
    transparency = b""
    while match := _GIF_IMAGE_OR_EXTENSION.search(data, position):
        if match[0] != b"!":
            return StrippedImage(header + transparency + data[match.start() :])
        extension = data[match.start() : match.start() + 7]
        if extension.startswith(_GIF_GRAPHIC_CONTROL) and len(extension) == 7 and extension[3] & 1:
            transparency = _GIF_GRAPHIC_CONTROL + bytes([4, 1, 0, 0, extension[6], 0])
        position = match.start() + 2
        while position < len(data) and data[position]:
            position += data[position] + 1
    return StrippedImage(header)


def upright_transpose(exif: bytes, xmp: bytes) -> Image.Transpose | None:
    """The transpose that makes an image upright, if any. Only the orientation field is read."""
    orientation = _exif_orientation(exif)
    if orientation is None and (match := _XMP_ORIENTATION.search(xmp)):
        orientation = int(match[1])
    return _TRANSPOSES.get(orientation or 1)


def _exif_orientation(exif: bytes) -> int | None:
    header = _TIFF_HEADER.match(exif)
    if header is None:
        return None
    tiff = exif[header.start(1) :]
    order = "<" if header[1] == b"II" else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (fields,) = struct.unpack_from(f"{order}H", tiff, directory)
        for position in range(directory + 2, directory + 2 + 12 * fields, 12):
            tag, kind, _, value = struct.unpack_from(f"{order}HHI4s", tiff, position)
            if tag == ExifTags.Base.Orientation and kind in _INTEGER_TYPES:
                return int(struct.unpack_from(order + _INTEGER_TYPES[kind], value)[0])
    except struct.error:
        pass  # Like a viewer, leave an image with broken EXIF as it is stored.
    return None
