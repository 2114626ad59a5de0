"""The media connector: gets the bytes of an image file from any supported kind of URL."""

import base64
import binascii
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from stoker.config import MultiModalConfig
from stoker.errors import UsageError
from stoker.multimodal.fetch.detached_threads import DetachedThreads
from stoker.multimodal.fetch.http import HttpFetcher
from stoker.multimodal.fetch.local_file import read_local_file
from stoker.multimodal.fetch.url_policy import UrlPolicy
from stoker.multimodal.inputs import InvalidImage

MAX_FILE_BYTES = 20 << 20

_DATA_URL_HEADER = re.compile(r"data:[^,]{0,200};\s*base64,", re.IGNORECASE)
# Replaced directly: urllib's unquote takes seconds on a URL of millions of percent signs.
_PERCENT_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"="}


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def decode_data_url(url: str) -> bytes:
    """Decode a data URL's base64, which may be line-wrapped, URL-safe, escaped or unpadded."""
    header = _DATA_URL_HEADER.match(url)
    if header is None:
        raise InvalidImage("is a data URL, but does not begin like data:image/png;base64,.")
    encoded = url[header.end() :].encode(errors="replace")
    if b"%" in encoded:
        for escape, character in _PERCENT_ESCAPES.items():
            encoded = encoded.replace(escape, character).replace(escape.lower(), character)
    encoded = encoded.translate(None, b" \t\r\n").rstrip(b"=")
    _check_size(len(encoded) * 3 // 4)
    encoded += b"=" * (-len(encoded) % 4)
    try:
        return base64.b64decode(encoded, altchars=b"-_", validate=True)
    except binascii.Error:
        raise InvalidImage("is not valid base64.") from None


class MediaConnector:
    """Fetches http:, https: and file: URLs. A stalled fetch occupies no thread that others need."""

    def __init__(self, config: MultiModalConfig) -> None:
        self._http = HttpFetcher(UrlPolicy(config.allowed_media_domains))
        self._file_threads = DetachedThreads("files")
        self._local_root = (
            Path(config.allowed_local_media_path).absolute()
            if config.allowed_local_media_path
            else None
        )
        if self._local_root and not self._local_root.is_dir():
            raise UsageError(
                f"--allowed-local-media-path is {self._local_root}, which is not a directory."
            )

    async def fetch(self, url: str, reserve: Callable[[int], None]) -> bytes:
        """Fetch a file. `reserve` is called with each count of bytes, and raises to stop it."""
        total_bytes = 0

        def on_bytes(num_bytes: int) -> None:
            nonlocal total_bytes
            total_bytes += num_bytes
            _check_size(total_bytes)
            reserve(num_bytes)

        scheme = url[:6].lower()
        if scheme.startswith(("http:", "https:")):
            return await self._http.fetch(url, on_bytes)
        if not scheme.startswith("file:"):
            raise InvalidImage("has a URL that does not begin with data:, http:, https: or file:.")
        if self._local_root is None:
            raise InvalidImage(
                "is a local file. The server's operator can allow those with "
                "--allowed-local-media-path."
            )
        read = partial(read_local_file, url, self._local_root, MAX_FILE_BYTES + 1)
        data = await self._file_threads.call(read)
        on_bytes(len(data))
        return data


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_FILE_BYTES:
        raise InvalidImage(f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
