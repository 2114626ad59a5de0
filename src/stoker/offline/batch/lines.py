"""The lines of a batch's input, one at a time, however the file was saved."""

import codecs
import gzip
import io
import os
import re
import shutil
import sys
import tempfile
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPException
from typing import IO, NamedTuple, cast
from urllib.parse import urlsplit

from stoker.api.body import MAX_BODY_BYTES
from stoker.checkpoint.files import encoding_of
from stoker.errors import StokerError
from stoker.offline.batch.request import BadLine, BatchRequest, parse_request

DOWNLOAD_SECONDS = 60
MAX_LINE_CHARACTERS = MAX_BODY_BYTES + (64 << 10)  # The largest body, and the fields around it.

_GZIP_MAGIC = b"\x1f\x8b"
_READ_ERRORS = (OSError, EOFError, zlib.error)

# Bytes that do not decode spoil their own line and no other.
_UNDECODABLE = "\udc80"
codecs.register_error("stoker-mark", lambda error: (_UNDECODABLE, error.end))
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*"([^"\\\udc80]{1,512})"')


class Line(NamedTuple):
    number: int
    text: str

    def request(self) -> BatchRequest:
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise BadLine(f"It is longer than the limit of {MAX_BODY_BYTES >> 20} MiB.")
        if _UNDECODABLE in self.text:
            raise BadLine("It is not UTF-8 text. Save the file as UTF-8.")
        return parse_request(self.text)

    @property
    def likely_id(self) -> str | None:
        """For the result of a line that cannot be read."""
        found = _CUSTOM_ID.search(self.text)
        return found[1] if found else None


class Source:
    """Can be read again and again."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        file.seek(0)
        compressed = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        if compressed:
            file = cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))
        self._text = io.TextIOWrapper(file, encoding_of(file.read(4)), "stoker-mark")

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        number = 0
        try:
            while piece := self._text.readline(MAX_LINE_CHARACTERS + 2):
                number += 1
                # Files that were joined have a BOM at each seam.
                if text := piece.strip().strip("\ufeff\x1a"):
                    yield Line(number, text if len(piece) < MAX_LINE_CHARACTERS + 2 else piece)
                while piece and not piece.endswith("\n"):
                    piece = self._text.readline(1 << 20)
        except _READ_ERRORS as error:
            raise _cannot_read(self.name, error) from None


def _cannot_read(name: str, error: Exception) -> StokerError:
    return StokerError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.")


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


@contextmanager
def open_source(name: str) -> Iterator[Source]:
    """What can be read only once, such as a pipe or a URL, is first copied to a temporary file."""
    shown = "standard input" if name == "-" else name
    with ExitStack() as stack:
        try:
            if is_url(name):
                shown = "the input's URL"  # Whose query may hold a signature.
                if urlsplit(name).username is not None:
                    raise ValueError("it holds a user name or password")
                file = urllib.request.urlopen(name, timeout=DOWNLOAD_SECONDS)
            elif name == "-":
                file = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
            else:
                file = open(os.path.expanduser(name), "rb")  # noqa: SIM115
            stack.enter_context(file)
            if not file.seekable():
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(file, copy)
                if getattr(file, "length", None):
                    raise ValueError("the download was cut short")
                file = copy
            source = Source(shown, file)
        except HTTPException as error:
            raise StokerError(f"Cannot read {shown}: {type(error).__name__}.") from None
        except (*_READ_ERRORS, ValueError) as error:
            raise _cannot_read(shown, error) from None
        yield source
