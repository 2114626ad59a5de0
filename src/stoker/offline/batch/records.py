"""The format of a result, and the id by which a later run knows what it answers.

Version 2 is `stoker-2-LINE-REQUEST-SETUP`: the line's number when it ran, a digest of its request,
and a digest of the weights and flags. Version 1 is `stoker-1-LINE-DIGEST`, with one digest of the
model's name and the line's exact text.
"""

import hashlib
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import msgspec

from stoker.control import Attach, Start
from stoker.engine.defaults import Defaults
from stoker.engine.fingerprint import settings_digest

FORMAT_VERSION = 2

_ID = re.compile(r"stoker-(?:1-\d+-([0-9a-f]+)|2-\d+-([0-9a-f]+)-([0-9a-f]+))")


class Result(msgspec.Struct):
    id: str
    custom_id: str | int | None
    response: Any
    error: dict[str, Any] | None


class Record(NamedTuple):
    """What a run needs to know of a result."""

    digest: str
    setup: str | None  # None in version 1.
    failed: bool
    truncated: bool  # By max_tokens.
    model: str | None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Body(msgspec.Struct):
    """Of a reply on any route."""

    model: str | None = None
    choices: list[_Choice] = []
    stop_reason: str | None = None
    incomplete_details: dict[str, Any] | None = None

    @property
    def truncated(self) -> bool:
        return (
            any(choice.finish_reason == "length" for choice in self.choices)
            or self.stop_reason == "max_tokens"
            or (self.incomplete_details or {}).get("reason") == "max_output_tokens"
        )


class _Response(msgspec.Struct):
    body: _Body | None = None


class _Stored(msgspec.Struct):
    id: str
    response: _Response | None
    error: dict[str, Any] | None


def read_record(data: bytes) -> Record | None:
    """None unless it is one whole result."""
    try:
        stored = msgspec.json.decode(data, type=_Stored)
    except (ValueError, RecursionError):
        return None
    if not (found := _ID.fullmatch(stored.id)):
        return None
    body = (stored.response and stored.response.body) or _Body()
    failed = stored.error is not None
    return Record(found[1] or found[2], found[3], failed, body.truncated, body.model)


def result_id(number: int, digest: str, setup: str) -> str:
    return f"stoker-{FORMAT_VERSION}-{number}-{digest}-{setup}"


def line_digest(request_digest: bytes, repeat: int) -> str:
    """`repeat` counts the equal requests before it, so that each has a result of its own."""
    return hashlib.sha256(b"%d %b" % (repeat, request_digest)).hexdigest()[:24]


def setup_digest(start: Start, defaults: Defaults, replica: Attach) -> str:
    """Of the weights and flags. Unlike the fingerprint, it outlasts an upgrade or a new machine."""
    config = start.config
    facts = [
        [replica.model_digest, replica.facts.max_len, settings_digest(start, defaults).hex()],
        [config.device.invariant, config.http.prompt_tokens_details],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def version_1_digests(names: Iterable[str], revision: str | None, text: str) -> set[str]:
    """Of the line as it is, and as the usual JSON writers would have spaced and escaped it.

    Each of `names` is a hub id, or the real path of a folder.
    """
    texts = {text}
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        for separators, escaped in product([(",", ":"), (", ", ": ")], [True, False]):
            texts.add(json.dumps(value, separators=separators, ensure_ascii=escaped))
    named = (f"{name}@{revision or ''}\n{each}" for name, each in product(names, texts))
    return {hashlib.sha256(each.encode(errors="surrogatepass")).hexdigest()[:24] for each in named}
