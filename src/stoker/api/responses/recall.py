"""Reading stored items into a request, within limits: a few bytes of body can name megabytes."""

from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import msgspec

from stoker.api.body import MAX_BODY_BYTES
from stoker.api.nodes import Node
from stoker.api.responses.store import Store
from stoker.api.transcript import INSTRUCTION_ROLES
from stoker.api.wire import Json, encode
from stoker.errors import TooLarge

PREVIOUS = "previous_response_id"
# The limits hold up to this context length, and grow in proportion to a longer one.
BASE_CONTEXT_TOKENS = 128 << 10
MIN_COUNTED_BYTES = 256 << 10
COUNTED_BYTES_PER_TOKEN = 5


class Cost(NamedTuple):
    """What stored items take to decode and render. Images count only towards `total_bytes`."""

    items: int = 0
    total_bytes: int = 0
    text_bytes: int = 0
    brackets: int = 0
    commas: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))

    def exceeds(self, limit: "Cost") -> bool:
        return any(a > b for a, b in zip(self, limit, strict=True))


LIMIT = Cost(
    items=4096, total_bytes=MAX_BODY_BYTES, text_bytes=2 << 20, brackets=50_000, commas=100_000
)
_UNITS = ("items", "bytes", "bytes of text", "opening brackets", "commas")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference to it needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def output_lines(items: list[Json]) -> bytes:
    """A response's output for the store, without the logprobs, which no later prompt needs."""
    lines = []
    for item in items:
        if item["type"] == "message":
            item = item | {"content": [part | {"logprobs": []} for part in item["content"]]}
        lines.append(encode(item) + b"\n")
    return b"".join(lines)


class Recall:
    """One request's reads from the store."""

    def __init__(self, store: Store, max_model_len: int, *, counting: bool = False) -> None:
        """A count of tokens reads all of its text, where generation stops at the context's end."""
        scale = max(1.0, max_model_len / BASE_CONTEXT_TOKENS)
        self._store, self._limit = store, Cost(*(int(each * scale) for each in LIMIT))
        if counting:
            text_bytes = max(MIN_COUNTED_BYTES, COUNTED_BYTES_PER_TOKEN * max_model_len)
            self._limit = self._limit._replace(text_bytes=text_bytes)
        self._counting, self._spent = counting, Cost()
        self._bytes_read = 0
        self._outputs: dict[str, list[bytes]] = {}

    def item(self, reference: Node) -> Node:
        """The output item that an `item_reference` names."""
        name = reference.need("id", str)
        response, _, index = name.partition("_")[2].rpartition("_")
        lines = self._output(f"resp_{response}")
        if not (index.isdecimal() and len(index) < 10 and int(index) < len(lines)):
            reference.refuse("names no item", "id")
        line = lines[int(index)]
        self._spend(_cost(line), "input")
        value = msgspec.json.decode(line)
        if value["id"] != name:
            reference.refuse("names no item", "id")
        return Node(value, reference.where)

    def conversation(self, name: str, *, truncate: bool) -> list[bytes]:
        """A response's inputs and outputs. With `truncate`, the latest turns that fit."""
        truncate = truncate and not self._counting
        stop = self._store.check(name, PREVIOUS).outputs_end
        start = max(0, stop - self._limit.total_bytes)
        # The first piece is a line only if neither limit cut it, and the last is empty.
        *lines, _ = self._store.read(name, PREVIOUS, start, stop).rsplit(b"\n", self._limit.items)
        if start or b"\n" in lines[0]:
            if not truncate:
                raise self._too_large(Cost(items=len(lines) + 1, total_bytes=stop), PREVIOUS)
            return self._latest_turns(name, lines[1:])
        total = Cost()
        for line in lines:
            total = total.plus(_cost(line))
            if self._spent.plus(total).exceeds(self._limit):
                if truncate:
                    return self._latest_turns(name, lines)
                break
        self._spend(total, PREVIOUS)
        return lines

    def _latest_turns(self, name: str, lines: list[bytes]) -> list[bytes]:
        """Half of the limit, so that the turns that follow begin alike and share their memory."""
        half, total, kept = Cost(*(each // 2 for each in self._limit)), self._spent, []
        for line in reversed(lines):
            if (total := total.plus(_cost(line))).exceeds(half):
                break
            kept.append(line)
        kept.reverse()
        # Templates want a conversation to open with the user, and no result without its call.
        items = list(map(_Item.of, kept))
        users = (i for i, item in enumerate(items) if item.is_from("user"))
        steps = (
            i + 1
            for i, item in enumerate(items[:-1])
            if item.is_result and not items[i + 1].is_result
        )
        return self._instructions(name) + kept[next(chain(users, steps), 0) :]

    def _instructions(self, name: str) -> list[bytes]:
        """The system and developer messages that open it, within an eighth of the limit."""
        eighth, total, kept = Cost(*(each // 8 for each in self._limit)), Cost(), []
        stop = min(self._store.check(name, PREVIOUS).inputs_end, eighth.text_bytes)
        *lines, _ = self._store.read(name, PREVIOUS, 0, stop).split(b"\n")
        for line in lines:
            total = total.plus(_cost(line))
            if total.exceeds(eighth) or not _Item.of(line).is_from(*INSTRUCTION_ROLES):
                break
            kept.append(line)
        return kept

    def _output(self, name: str) -> list[bytes]:
        if name not in self._outputs:
            header = self._store.check(name, "input")
            self._bytes_read += header.outputs_end - header.inputs_end
            if self._bytes_read > self._limit.total_bytes:
                raise self._too_large(Cost(total_bytes=self._bytes_read), "input")
            data = self._store.read(name, "input", header.inputs_end, header.outputs_end)
            self._outputs[name] = data.splitlines()
        return self._outputs[name]

    def _spend(self, cost: Cost, param: str) -> None:
        self._spent = self._spent.plus(cost)
        if self._spent.exceeds(self._limit):
            raise self._too_large(self._spent, param)

    def _too_large(self, cost: Cost, param: str) -> TooLarge:
        rows = zip(cost, self._limit, _UNITS, strict=True)
        limit, unit = next((most, unit) for count, most, unit in rows if count > most)
        return TooLarge(
            f"The stored part of the conversation has more than {limit:,} {unit}.",
            "Set truncation to auto, or start a new conversation."
            if param == PREVIOUS and not self._counting
            else "Refer to fewer stored items.",
            param=param,
        )


class _Item(msgspec.Struct):
    """Raw fields are not copied or decoded."""

    role: msgspec.Raw = msgspec.Raw(b"null")
    content: msgspec.Raw = msgspec.Raw(b"null")
    output: msgspec.Raw = msgspec.Raw(b"null")

    @staticmethod
    def of(line: bytes) -> "_Item":
        return msgspec.json.decode(line, type=_Item)

    def is_from(self, *roles: str) -> bool:
        return any(self.role == msgspec.Raw(encode(role)) for role in roles)

    @property
    def is_result(self) -> bool:
        return self.output != msgspec.Raw(b"null")


class _Part(msgspec.Struct):
    type: str = ""
    image_url: msgspec.Raw = msgspec.Raw(b"")


def _cost(line: bytes) -> Cost:
    brackets, commas = line.count(b"{") + line.count(b"["), line.count(b",")
    # A line with too many parts is refused without decoding them.
    images = _image_bytes(line) if brackets <= LIMIT.brackets else 0
    return Cost(1, len(line), len(line) - images, brackets, commas)


def _image_bytes(line: bytes) -> int:
    if b'"input_image"' not in line:
        return 0
    item, parts = _Item.of(line), []
    for field in (item.content, item.output):
        with suppress(msgspec.ValidationError):
            parts += msgspec.json.decode(field, type=list[_Part])
    urls = (bytes(part.image_url) for part in parts if part.type == "input_image")
    # One character beyond ASCII can make a string take four times its length.
    return sum(len(url) for url in urls if url.isascii())
