"""Which way up an image is stored. No other field of its EXIF or XMP is read."""

import re
import struct

from PIL import ExifTags, Image

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SWAPS_SIDES = {_TURNS[orientation] for orientation in (5, 6, 7, 8)}

_TIFF_HEADER = re.compile(rb"(?:Exif\0\0){0,2}(II|MM)")
_INTEGER_TYPES = {3: "H", 4: "I", 8: "h", 9: "i"}
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


def upright_turn(exif: bytes, xmp: bytes) -> Image.Transpose | None:
    orientation = _from_exif(exif)
    if orientation is None and (found := _XMP_ORIENTATION.search(xmp)):
        orientation = int(found[1])
    return _TURNS.get(orientation or 1)


def _from_exif(exif: bytes) -> int | None:
    header = _TIFF_HEADER.match(exif)
    if header is None:
        return None
    tiff, order = exif[header.start(1) :], "<" if header[1] == b"II" else ">"
    try:
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (fields,) = struct.unpack_from(f"{order}H", tiff, directory)
        for position in range(directory + 2, directory + 2 + 12 * fields, 12):
            tag, kind, _, value = struct.unpack_from(f"{order}HHI4s", tiff, position)
            if tag == ExifTags.Base.Orientation and kind in _INTEGER_TYPES:
                return int(struct.unpack_from(order + _INTEGER_TYPES[kind], value)[0])
    except struct.error:
        pass  # Viewers show an image whose EXIF is broken, as it is stored.
    return None
