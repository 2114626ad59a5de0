"""Decompression bombs: tiny image files with a huge size or with expensive metadata."""

import struct
import zlib

from PIL import Image

from tests.support.images import encoded

_DOT = Image.new("RGB", (1, 1), "red")


def png_chunk(kind, content):
    checksum = struct.pack(">I", zlib.crc32(kind + content))
    return struct.pack(">I", len(content)) + kind + content + checksum


def png(width, height, *chunks, bits=1, color_type=0):
    channels = {0: 1, 2: 3, 3: 1, 6: 4}[color_type]
    rows = bytes((1 + (width * bits * channels + 7) // 8) * height)
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, color_type, 0, 0, 0))
    ending = png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + header + b"".join(chunks) + ending


def transparent_turned_png(side):
    exif = Image.Exif()
    exif[0x112] = 6
    chunks = {b"PLTE": bytes(6), b"tRNS": b"\x80", b"eXIf": exif.tobytes()[6:]}
    return png(side, side, *(png_chunk(*chunk) for chunk in chunks.items()), color_type=3)


def gif(canvas, frame, disposal=0):
    screen = b"GIF89a" + struct.pack("<HHBBB", canvas, canvas, 0x80, 0, 0) + b"\xff\0\0\0\0\xff"
    control = b"!\xf9\x04" + bytes([disposal << 2 | 1, 0, 0, 1, 0])
    descriptor = b"," + struct.pack("<HHHHB", 0, 0, frame, frame, 0)
    return screen + control + descriptor + b"\x02\x02\x44\x01\x00;"


def webp(side):
    """A lossless WebP of one color, which needs no bits for its pixels."""
    sizes = (side - 1) | (side - 1) << 14 | 1 << 28
    no_transforms = 3
    one_symbol_codes = sum(1 << 4 * code for code in range(5))
    stream = b"\x2f" + struct.pack("<II", sizes, one_symbol_codes << no_transforms) + b"\0"
    chunk = b"VP8L" + struct.pack("<I", len(stream)) + stream
    return b"RIFF" + struct.pack("<I", 4 + len(chunk)) + b"WEBP" + chunk


def jpeg(side, mode="RGB", more_scans=0, arithmetic=False):
    """A progressive JPEG with the data of one pixel. Decoders treat the missing data as zeros."""
    data = bytearray(encoded(_DOT.convert(mode), "JPEG", progressive=True, subsampling=0))
    frame = data.index(b"\xff\xc2")
    data[frame + 5 : frame + 9] = struct.pack(">HH", side, side)
    if arithmetic:
        data[frame + 1] = 0xCA
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    return bytes(data[:-2] + last_scan * more_scans + data[-2:])


def run_length_bmp(side):
    """A run-length encoded BMP in which each row is one pixel and an end-of-line code."""
    rows = b"\x01\x01\0\0" * side
    info = struct.pack("<IiiHHIIiiII", 40, side, side, 1, 8, 1, len(rows), 0, 0, 2, 0)
    start = 14 + len(info) + 8
    return b"BM" + struct.pack("<III", start + len(rows), 0, start) + info + b"\1\2\3\0" * 2 + rows


def overlapping_tiff(fields, size):
    """A TIFF directory whose fields all point at the same `size` bytes, as rational numbers."""
    entries = [struct.pack("<HHII", 1000 + tag, 5, size // 8, 8) for tag in range(fields)]
    directory = b"II*\0\x08\0\0\0" + struct.pack("<H", fields) + b"".join(entries) + bytes(4)
    return directory.ljust(size + 8, b"\1")


def png_with_overlapping_exif():
    text = b"\nexif\n0\n" + overlapping_tiff(1000, 400_000).hex().encode()
    return png(1, 1, png_chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(text)))


def png_with_text_and_profiles():
    text = zlib.compress("🔥".encode() + b"a" * 1_000_000)
    texts = [png_chunk(b"iTXt", b"%d\0\1\0\0\0" % number + text) for number in range(10)]
    return png(1, 1, *texts, png_chunk(b"iCCP", b"p\0\0" + zlib.compress(bytes(2_000_000))))


def jpeg_with_overlapping_index():
    segment = b"MPF\0" + overlapping_tiff(1100, 13_000)
    plain = encoded(_DOT, "JPEG")
    return plain[:2] + b"\xff\xe2" + struct.pack(">H", len(segment) + 2) + segment + plain[2:]
