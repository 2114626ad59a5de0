"""Reads a batch's input line by line: UTF-8 JSON Lines, plain or gzipped."""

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
from stoker.batch.request import BatchRequest, InvalidLine, parse_request
from stoker.errors import StokerError

DOWNLOAD_TIMEOUT_SECONDS = 60
MAX_LINE_CHARACTERS = MAX_BODY_BYTES + (64 << 10)  # The largest body, and the fields around it.

_GZIP_MAGIC = b"\x1f\x8b"
_READ_ERRORS = (OSError, EOFError, zlib.error)

# Bytes that do not decode are replaced with this mark, so that only their own line fails.
_UNDECODABLE = "\udc80"
codecs.register_error("stoker-mark", lambda error: (_UNDECODABLE, error.end))
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*"([^"\\\udc80]{1,512})"')


class Line(NamedTuple):
    """A line of the input that is not blank. `number` counts from 1."""

    number: int
    text: str

    def parse(self) -> BatchRequest:
        """Parse the line. Raises InvalidLine."""
        if len(self.text) > MAX_LINE_CHARACTERS:
            raise InvalidLine(f"It is longer than the limit of {MAX_BODY_BYTES >> 20} MiB.")
        if _UNDECODABLE in self.text or "\0" in self.text:  # UTF-16 decodes as UTF-8, with NULs.
            raise InvalidLine("It is not UTF-8 text. Save the file as UTF-8.")
        return parse_request(self.text)

    @property
    def likely_custom_id(self) -> str | None:
        """The custom_id as a text search finds it, for the result of a line that is invalid."""
        found = _CUSTOM_ID.search(self.text)
        return found[1] if found else None


class InputFile:
    """An input file whose lines can be iterated over more than once."""

    def __init__(self, name: str, file: IO[bytes]) -> None:
        self.name = name
        file.seek(0)
        is_gzip = file.read(2) == _GZIP_MAGIC
        file.seek(0)
        if is_gzip:
            file = cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))
        self._text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="stoker-mark")

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        number = 0
        try:
            while piece := self._text.readline(MAX_LINE_CHARACTERS + 2):
                number += 1
                # Concatenated files have a BOM at the start of each part.
                if text := piece.strip().strip("\ufeff\x1a"):
                    yield Line(number, text if len(piece) < MAX_LINE_CHARACTERS + 2 else piece)
                while piece and not piece.endswith("\n"):  # Skip the rest of an overlong line.
                    piece = self._text.readline(1 << 20)
        except _READ_ERRORS as error:
            raise _read_error(self.name, error) from None


def _read_error(name: str, error: Exception) -> StokerError:
    return StokerError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.")


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


@contextmanager
def open_input(name: str) -> Iterator[InputFile]:
    """Open a path, a URL or `-`. What cannot seek is first copied to a temporary file."""
    shown = "standard input" if name == "-" else name
    with ExitStack() as stack:
        try:
            if is_url(name):
                shown = "the input's URL"  # Its query may hold a signature.
                if urlsplit(name).username is not None:
                    raise ValueError("it holds a user name or password")
                file = urllib.request.urlopen(name, timeout=DOWNLOAD_TIMEOUT_SECONDS)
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
            input_file = InputFile(shown, file)
        except HTTPException as error:
            raise StokerError(f"Cannot read {shown}: {type(error).__name__}.") from None
        except (*_READ_ERRORS, ValueError) as error:
            raise _read_error(shown, error) from None
        yield input_file
