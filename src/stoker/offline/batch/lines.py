"""The lines of a batch's input, one at a time, however the file was saved."""

import codecs
import hashlib
import io
import os
import re
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http.client import HTTPException
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from stoker.api.body import MAX_BODY_BYTES
from stoker.checkpoint.files import encoding_of
from stoker.errors import StokerError

DOWNLOAD_SECONDS = 60

# Bytes that do not decode spoil their own line and no other.
_UNDECODABLE = "\udc80"
codecs.register_error("stoker-mark", lambda error: (_UNDECODABLE, error.end))
_CUSTOM_ID = re.compile(r'"custom_id"\s*:\s*"([^"\\\udc80]{1,512})"')


class BadLine(Exception):
    pass


class Order(msgspec.Struct):
    custom_id: str | int
    url: str
    body: msgspec.Raw
    method: str = "POST"


class _Streaming(msgspec.Struct):
    stream: Any = None


class Line(NamedTuple):
    number: int
    text: str

    def digest(self, model: str) -> str:
        """Names the work, wherever in the file the line is."""
        data = f"{model}\n{self.text}".encode(errors="surrogatepass")
        return hashlib.sha256(data).hexdigest()[:24]

    def order(self) -> Order:
        if len(self.text) > MAX_BODY_BYTES:
            raise BadLine(f"It is longer than the limit of {MAX_BODY_BYTES >> 20} MiB.")
        if _UNDECODABLE in self.text:
            raise BadLine("It is not UTF-8 text. Save the file as UTF-8.")
        try:
            order = msgspec.json.decode(self.text, type=Order)
            if not bytes(order.body).startswith(b"{"):
                raise BadLine("Its body must be a JSON object.")
            streams = msgspec.json.decode(order.body, type=_Streaming).stream
        except msgspec.ValidationError as error:
            raise BadLine(f"It is not a request with custom_id, url and body: {error}.") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise BadLine(f"It is not one whole JSON value: {error}.") from None
        if order.method.upper() != "POST":
            raise BadLine("Its method must be POST.")
        if streams and str(streams).lower() not in ("false", "0"):
            raise BadLine("A batch cannot stream: leave stream out.")
        return order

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
        self._text = io.TextIOWrapper(file, encoding_of(file.read(4)), "stoker-mark")

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        number = 0
        try:
            while piece := self._text.readline(MAX_BODY_BYTES + 2):
                number += 1
                # Files that were joined have a BOM at each seam.
                if text := piece.strip().strip("\ufeff\x1a"):
                    yield Line(number, text if len(piece) < MAX_BODY_BYTES + 2 else piece)
                while piece and not piece.endswith("\n"):
                    piece = self._text.readline(1 << 20)
        except OSError as error:
            raise StokerError(f"Cannot read {self.name}: {error.strerror}.") from None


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
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise StokerError(f"Cannot read {shown}: {reason}.") from None
        yield source
