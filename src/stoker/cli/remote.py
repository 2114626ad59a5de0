"""A small blocking client of any OpenAI-compatible server."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any

from stoker.bench.sse import EventReader
from stoker.errors import StokerError
from stoker.logs import printable

LIST_SECONDS = 60  # A server that is still loading holds the question for a while.
MAX_ANSWER_BYTES = 4 << 20


class Remote:
    def __init__(self, url: str, key: str) -> None:
        self._url, self._key = url, key
        self._shown = url.partition("?")[0]

    def first_model(self) -> str:
        with self._open("/models", None, LIST_SECONDS) as response:
            models = json.loads(response.read(MAX_ANSWER_BYTES))
        try:
            return str(models["data"][0]["id"])
        except (LookupError, TypeError):
            raise StokerError(f"{self._shown} lists no model.", "Pass --model-name.") from None

    def stream(self, path: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The chunks of a reply. Closing this closes the connection, which ends the request."""
        data = json.dumps(body | {"stream": True}).encode()
        with self._open(path, data, None) as response:
            reader = EventReader()
            while True:
                piece = response.read1()
                for event in reader.feed(piece) if piece else reader.close():
                    if event.data == "[DONE]":
                        return
                    chunk = json.loads(event.data)
                    if not isinstance(chunk, dict) or chunk.get("error") or event.name == "error":
                        raise StokerError(f"The reply failed: {self._message(event.data)}")
                    yield chunk
                if not piece:
                    raise StokerError(f"{self._shown} broke off its reply.")

    @contextmanager
    def _open(self, path: str, data: bytes | None, seconds: float | None) -> Iterator[HTTPResponse]:
        try:
            request = urllib.request.Request(self._url + path, data)
            request.add_header("Content-Type", "application/json")
            if self._key:
                bearer = f"Bearer {self._key}".encode().decode("latin-1")
                request.add_unredirected_header("Authorization", bearer)
            with urllib.request.urlopen(request, timeout=seconds) as response:
                yield response
        except urllib.error.HTTPError as error:
            with error:
                text = self._message(error.read(MAX_ANSWER_BYTES).decode(errors="replace"))
            remedy = "\nPass --api-key, or set OPENAI_API_KEY." if error.code == 401 else ""
            raise StokerError(f"The server answered {error.code}: {text}{remedy}") from None
        except urllib.error.URLError as error:
            reason = getattr(error.reason, "strerror", None) or error.reason
            raise StokerError(
                f"Cannot reach {self._shown}: {reason}.",
                "Start `stoker serve MODEL`, or pass --url.",
            ) from None
        except (OSError, HTTPException) as error:
            raise StokerError(
                f"{self._shown} broke off its reply ({type(error).__name__})."
            ) from None
        except (ValueError, RecursionError):
            raise StokerError(
                f"{self._shown} does not speak the OpenAI API.", "Check --url."
            ) from None

    def _message(self, text: str) -> str:
        try:
            error = json.loads(text)
            error = error.get("error", error)
            text = str(error.get("message", error) if isinstance(error, dict) else error)
        except (ValueError, AttributeError, RecursionError):
            pass
        if len(self._key) >= 8:  # Some servers quote the key that they refuse.
            text = text.replace(self._key, "<secret>")
        return printable(" ".join(text.split())[:1000])
