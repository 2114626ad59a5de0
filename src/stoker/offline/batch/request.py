"""The request on one line of a batch's input, and what makes two lines the same request."""

import hashlib
import json
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec

from stoker.text.template import without_surrogates

# A result is one whole reply, however the line asked for it to be sent.
_STREAMING_FIELDS = ("stream", "stream_options")
_NO_SEED = (-1, "-1")


class BadLine(Exception):
    pass


class _Envelope(msgspec.Struct):
    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: str | None = None


class BatchRequest(NamedTuple):
    custom_id: str | int
    path: str
    body: dict[str, Any]

    @property
    def model(self) -> str | None:
        name = self.body.get("model")
        return without_surrogates(str(name)) if name else None

    def digest(self) -> bytes:
        """The same for any spacing, escapes, order of keys and spelling of numbers.

        The model's name is left out, since it changes when the model's folder moves.
        """
        body = {name: value for name, value in self.body.items() if name != "model"}
        text = json.dumps([self.custom_id, self.path, body])
        value = json.loads(text, parse_float=_number, object_hook=_fix_property_order)
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()

    def payload(
        self,
    ) -> bytes:
        text = json.dumps(self.body, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")  # Half a surrogate pair stays an escape.


def parse_request(text: str) -> BatchRequest:
    """With the server's own JSON parser, so that a body which it takes is taken here."""
    try:
        line = msgspec.convert(json.loads(text), _Envelope)
        path = unquote(urlsplit(without_surrogates(line.url)).path).rstrip("/")
    except msgspec.ValidationError as error:
        raise BadLine(f"It is not a request with custom_id, url and body: {error}.") from None
    except json.JSONDecodeError as error:
        raise BadLine(
            f"It is not one whole JSON value: {error.msg}: column {error.colno}."
        ) from None
    except RecursionError:
        raise BadLine("It is nested too deeply.") from None
    except ValueError as error:
        raise BadLine(f"It has a value that cannot be read: {error}.") from None
    if (line.method or "POST").upper() != "POST":
        raise BadLine(f"Its method must be POST, not {line.method!r:.40}.")
    body = {
        name: value
        for name, value in line.body.items()
        if value is not None and name not in _STREAMING_FIELDS
    }
    if body.get("seed") in _NO_SEED:
        del body["seed"]
    custom_id = line.custom_id
    if isinstance(custom_id, str):
        custom_id = without_surrogates(custom_id)
    return BatchRequest(custom_id, path, body)


def _number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _fix_property_order(fields: dict[str, Any]) -> dict[str, Any]:
    """A reply has its fields in the order of its schema's properties, so that order counts."""
    if isinstance(properties := fields.get("properties"), dict):
        fields["properties"] = {"order": list(properties), "schemas": properties}
    return fields
