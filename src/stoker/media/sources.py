"""From an image's URL to the bytes of its file."""

import binascii
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stoker.config import MediaConfig
from stoker.errors import UsageError
from stoker.media.addresses import Reach
from stoker.media.disk import read_file
from stoker.media.failure import BadImage
from stoker.media.stalls import Stalls
from stoker.media.web import Web

MAX_FILE_BYTES = 20 << 20

_DATA = re.compile(r"data:[^,]{0,200};\s*base64,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"="}


def is_inline(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_inline(url: str) -> bytes:
    """Base64 as encoders write it: wrapped in lines, URL-safe, escaped, or with no padding."""
    header = _DATA.match(url)
    if header is None:
        raise BadImage("is a data URL, but does not begin like data:image/png;base64,.")
    text = url[header.end() :].encode(errors="replace")
    if b"%" in text:
        for escape, plain in _ESCAPES.items():
            text = text.replace(escape, plain).replace(escape.lower(), plain)
    text = text.translate(_FROM_URL_SAFE, b" \t\r\n").rstrip(b"=")
    _check_size(len(text) * 3 // 4)
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise BadImage("is not valid base64.") from None


class Sources:
    """The web and the disk. Waiting for either occupies no thread that others need."""

    def __init__(self, config: MediaConfig) -> None:
        self._web, self._disk = Web(Reach(config.domains)), Stalls("files")
        self._folder = Path(config.local_path).absolute() if config.local_path else None
        if self._folder and not self._folder.is_dir():
            raise UsageError(f"--allowed-local-media-path is {self._folder}, which is no folder.")

    async def read(self, url: str, hold: Callable[[int], None]) -> bytes:
        """`hold` hears of the bytes as they arrive, and raises to stop."""
        size = 0

        def count(more: int) -> None:
            nonlocal size
            size += more
            _check_size(size)
            hold(more)

        scheme = url[:6].lower()
        if scheme.startswith(("http:", "https:")):
            return await self._web.read(url, count)
        if not scheme.startswith("file:"):
            raise BadImage("has a URL that does not begin with data:, http:, https: or file:.")
        if self._folder is None:
            raise BadImage(
                "is a local file. The server's operator can allow those with "
                "--allowed-local-media-path."
            )
        data = await self._disk.call(partial(read_file, url, self._folder, MAX_FILE_BYTES + 1))
        count(len(data))
        return data


def _check_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise BadImage(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
