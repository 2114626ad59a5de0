"""The format of a result, and the id by which a later run matches it to an input line.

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

from stoker.engine.fingerprint import settings_digest
from stoker.engine.generation_config import GenerationDefaults
from stoker.ipc.control_messages import AttachReplica, StartupInfo

FORMAT_VERSION = 2

_ID = re.compile(r"stoker-(?:1-\d+-([0-9a-f]+)|2-\d+-([0-9a-f]+)-([0-9a-f]+))")


class BatchRequestOutput(msgspec.Struct):
    """One line of the output, in OpenAI's batch format."""

    id: str
    custom_id: str | int | None
    response: Any
    error: dict[str, Any] | None


class ResultSummary(NamedTuple):
    """The parts of a stored result that resuming needs."""

    digest: str
    setup: str | None  # The digest of the weights and flags. None in version 1.
    failed: bool
    truncated: bool  # By max_tokens.
    model: str | None


class _Choice(msgspec.Struct):
    """The part of a completion's choice that shows truncation."""

    finish_reason: str | None = None


class _Body(msgspec.Struct):
    """The parts of a response body, from any route, that give its model and show truncation."""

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
    """The `response` of a stored result."""

    body: _Body | None = None


class _StoredResult(msgspec.Struct):
    """The parts of a stored result that are decoded."""

    id: str
    response: _Response | None
    error: dict[str, Any] | None


def parse_summary(data: bytes) -> ResultSummary | None:
    """Parse a line of the output, or return None if it is not one whole result."""
    try:
        stored = msgspec.json.decode(data, type=_StoredResult)
    except (ValueError, RecursionError):
        return None
    if not (match := _ID.fullmatch(stored.id)):
        return None
    body = stored.response.body if stored.response and stored.response.body else _Body()
    failed = stored.error is not None
    return ResultSummary(match[1] or match[2], match[3], failed, body.truncated, body.model)


def result_id(number: int, digest: str, setup: str) -> str:
    return f"stoker-{FORMAT_VERSION}-{number}-{digest}-{setup}"


def line_digest(request_digest: bytes, repeat: int) -> str:
    """Digest a line. `repeat` counts the equal requests before it, so each gets its own result."""
    return hashlib.sha256(b"%d %b" % (repeat, request_digest)).hexdigest()[:24]


def setup_digest(start: StartupInfo, defaults: GenerationDefaults, replica: AttachReplica) -> str:
    """Digest the weights and flags. Unlike the fingerprint, it survives an upgrade or a move."""
    config = start.config
    facts = [
        [
            replica.model_digest,
            replica.model_info.max_model_len,
            settings_digest(start, defaults).hex(),
        ],
        [config.device.batch_invariant, config.http.enable_prompt_tokens_details],
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]


def version_1_digests(names: Iterable[str], revision: str | None, text: str) -> set[str]:
    """Return a line's version 1 digests: as it is, and as common JSON writers would format it.

    Each of `names` is a Hugging Face model id, or the real path of a directory.
    """
    texts = {text}
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        for separators, escaped in product([(",", ":"), (", ", ": ")], [True, False]):
            texts.add(json.dumps(value, separators=separators, ensure_ascii=escaped))
    named = (f"{name}@{revision or ''}\n{each}" for name, each in product(names, texts))
    return {hashlib.sha256(each.encode(errors="surrogatepass")).hexdigest()[:24] for each in named}
