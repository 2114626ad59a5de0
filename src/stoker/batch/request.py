"""Parses the request on one line of a batch's input, and defines when two are the same."""

import hashlib
import json
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec

from stoker.text.template import without_surrogates

# A result is always one whole response, even if the line asks for a stream.
_STREAMING_FIELDS = ("stream", "stream_options")
_NO_SEED = (-1, "-1")
_BINARY_FORMATS = ("bytes", "bytes_only")


class InvalidLine(Exception):
    """A line of the input is not a valid request. The message is a sentence about it."""


class _Envelope(msgspec.Struct):
    """A line of the input, in OpenAI's batch format."""

    custom_id: str | int
    url: str
    body: dict[str, Any]
    method: str | None = None


class BatchRequest(NamedTuple):
    """A line's request, without the fields that have no effect in a batch."""

    custom_id: str | int
    path: str
    body: dict[str, Any]
    adapter_digest: str | None = None  # Of the adapter that it names as the model.

    @property
    def model(self) -> str | None:
        name = self.body.get("model")
        return without_surrogates(str(name)) if name else None

    def digest(self) -> bytes:
        """Digest the request, whatever its spacing, escapes, key order and spelling of numbers.

        The model's name is left out, since it changes when the model's directory moves. An
        adapter counts by its content.
        """
        body = {name: value for name, value in self.body.items() if name != "model"}
        adapter = [self.adapter_digest] if self.adapter_digest else []
        text = json.dumps([self.custom_id, self.path, body, *adapter])
        value = json.loads(text, parse_float=_normalize_number, object_hook=_keep_property_order)
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()

    def payload(self) -> bytes:
        text = json.dumps(self.body, ensure_ascii=False, separators=(",", ":"))
        return text.encode(errors="backslashreplace")  # Half a surrogate pair stays an escape.


def parse_request(text: str) -> BatchRequest:
    """Parse a line with the server's JSON parser, so that both accept the same bodies."""
    try:
        line = msgspec.convert(json.loads(text), _Envelope)
        path = unquote(urlsplit(without_surrogates(line.url)).path).rstrip("/")
    except msgspec.ValidationError as error:
        raise InvalidLine(f"It is not a request with custom_id, url and body: {error}.") from None
    except json.JSONDecodeError as error:
        raise InvalidLine(
            f"It is not one whole JSON value: {error.msg}: column {error.colno}."
        ) from None
    except RecursionError:
        raise InvalidLine("It is nested too deeply.") from None
    except ValueError as error:
        raise InvalidLine(f"It has a value that cannot be read: {error}.") from None
    if (line.method or "POST").upper() != "POST":
        raise InvalidLine(f"Its method must be POST, not {line.method!r:.40}.")
    body = {
        name: value
        for name, value in line.body.items()
        if value is not None and name not in _STREAMING_FIELDS
    }
    if body.get("encoding_format") in _BINARY_FORMATS:
        raise InvalidLine("Its encoding_format must be float or base64, since a result is JSON.")
    if body.get("seed") in _NO_SEED:
        del body["seed"]
    custom_id = line.custom_id
    if isinstance(custom_id, str):
        custom_id = without_surrogates(custom_id)
    return BatchRequest(custom_id, path, body)


def _normalize_number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() else value


def _keep_property_order(fields: dict[str, Any]) -> dict[str, Any]:
    """Keep the order of a schema's properties in the digest, since the output follows it."""
    if isinstance(properties := fields.get("properties"), dict):
        fields["properties"] = {"order": list(properties), "schemas": properties}
    return fields
