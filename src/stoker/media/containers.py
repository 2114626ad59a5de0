"""Separates an image file's pixel data from its metadata.

Pillow parses metadata as it opens a file, before its size can be checked, and a few bytes can make
that dear: compressed text in a PNG, EXIF fields that all point at the same data, a GIF frame to be
cleared. So it is given only what the first frame's pixels depend on.
"""

import re
import struct
import zlib
from contextlib import suppress

from msgspec import Struct

MAX_TEXT_BYTES = 1 << 20  # Of a PNG's compressed text, only this much is read.

_PNG = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_PNG_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")

_JPEG_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")
_JPEG_SEGMENT_OR_END = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_START_OF_SCAN, _END_OF_IMAGE, _APP1 = 0xDA, 0xD9, 0xE1
# Frame headers, coding tables, and the two APP segments that name the colour space.
_JPEG_PIXEL_SEGMENTS = {*range(0xC0, 0xC8), *range(0xC9, 0xD0), 0xDB, 0xDD, 0xE0, 0xEE}
_ARITHMETIC_FRAMES = (0xC9, 0xCA, 0xCB, 0xCD, 0xCE, 0xCF)
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"

_GIF_IMAGE_OR_EXTENSION = re.compile(rb"[,;!]")
_GIF_GRAPHIC_CONTROL = b"!\xf9"


class Stripped(Struct):
    data: bytes  # A file of the same format, with the same first frame.
    exif: bytes = b""
    xmp: bytes = b""
    scans: int = 0  # Of a JPEG. Each is a pass over the whole image.
    arithmetic: bool = False  # A JPEG's rare, slow alternative to Huffman coding.


def strip(data: bytes) -> Stripped:
    """A damaged file stays damaged, for the decoder to report."""
    if data.startswith(_PNG):
        return _strip_png(data)
    if data.startswith(b"\xff\xd8\xff"):
        return _strip_jpeg(data)
    if data.startswith((b"GIF87a", b"GIF89a")):
        return _strip_gif(data)
    return Stripped(data)  # Pillow leaves a WebP's metadata unparsed, and a BMP has none.


def _strip_png(data: bytes) -> Stripped:
    kept, exif, position = bytearray(_PNG), b"", len(_PNG)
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
    return Stripped(bytes(kept), exif, _png_text(*xmp) if xmp else b"")


def _png_text(kind: bytes, text: bytes) -> bytes:
    compressed = kind == b"zTXt"
    if kind == b"zTXt":
        text = text[1:]
    elif kind == b"iTXt":
        compressed, text = text.startswith(b"\1"), text[2:].split(b"\0", 2)[-1]
    try:
        return zlib.decompressobj().decompress(text, MAX_TEXT_BYTES) if compressed else text
    except zlib.error:
        return b""


def _strip_jpeg(data: bytes) -> Stripped:
    stripped, kept, position = Stripped(b""), bytearray(data[:2]), 2
    while found := _JPEG_SEGMENT.search(data, position):
        marker, position = found[1][0], _segment_end(data, found.end())
        content = data[found.end() + 2 : position]
        if marker == _START_OF_SCAN:
            scans = data[found.start() : _image_end(data, position)]
            stripped.scans = scans.count(found[0])
            kept += scans
            break
        if marker in _JPEG_PIXEL_SEGMENTS:
            kept += data[found.start() : position]
        if marker in _ARITHMETIC_FRAMES:
            stripped.arithmetic = True
        elif marker == _APP1 and content.startswith(_EXIF):
            stripped.exif = stripped.exif or content
        elif marker == _APP1 and content.startswith(_XMP):
            stripped.xmp = content
    stripped.data = bytes(kept)
    return stripped


def _segment_end(data: bytes, position: int) -> int:
    return position + max(2, int.from_bytes(data[position : position + 2]))


def _image_end(data: bytes, position: int) -> int:
    """Cameras append further images, or a video."""
    while found := _JPEG_SEGMENT_OR_END.search(data, position):
        if found[1][0] == _END_OF_IMAGE:
            return found.end()
        position = _segment_end(data, found.end())
    return len(data)


def _strip_gif(data: bytes) -> Stripped:
    flags = int.from_bytes(data[10:11])
    palette_bytes = 3 << ((flags & 7) + 1) if flags & 0x80 else 0
    position = 13 + palette_bytes
    header, transparency = data[:position], b""
    while found := _GIF_IMAGE_OR_EXTENSION.search(data, position):
        if found[0] != b"!":
            return Stripped(header + transparency + data[found.start() :])
        extension = data[found.start() : found.start() + 7]
        if extension.startswith(_GIF_GRAPHIC_CONTROL) and len(extension) == 7 and extension[3] & 1:
            transparency = _GIF_GRAPHIC_CONTROL + bytes([4, 1, 0, 0, extension[6], 0])
        position = found.start() + 2
        while position < len(data) and data[position]:
            position += data[position] + 1
    return Stripped(header)
