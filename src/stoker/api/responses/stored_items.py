"""Reads the stored items that a request refers to, within limits on their cost.

The limits on a body do not cover them, as a few bytes of it can name megabytes of stored items.
"""

from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import msgspec

from stoker.api.body import MAX_BODY_BYTES
from stoker.api.message_builder import INSTRUCTION_ROLES
from stoker.api.responses.protocol import ItemReference
from stoker.api.responses.store import ResponseStore
from stoker.api.wire import Json, encode
from stoker.errors import TooLarge

PREVIOUS_ID = "previous_response_id"
# The limits hold up to this context length, and grow in proportion to a longer one.
BASE_CONTEXT_TOKENS = 128 << 10
MIN_COUNTED_BYTES = 256 << 10
COUNTED_BYTES_PER_TOKEN = 5


class Cost(NamedTuple):
    """The work of decoding and rendering stored items. Images count only in `total_bytes`."""

    items: int = 0
    total_bytes: int = 0
    text_bytes: int = 0
    brackets: int = 0
    commas: int = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))

    def exceeds(self, limit: "Cost") -> bool:
        return any(a > b for a, b in zip(self, limit, strict=True))


COST_LIMIT = Cost(
    items=4096, total_bytes=MAX_BODY_BYTES, text_bytes=2 << 20, brackets=50_000, commas=100_000
)
_COST_UNITS = ("items", "bytes", "bytes of text", "opening brackets", "commas")


def item_id(prefix: str, response_id: str, index: int) -> str:
    """Make an item's id. It contains its response's id, so a reference needs no separate index."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def output_lines(items: list[Json]) -> bytes:
    """Encode output items as JSON lines for the store, without logprobs, which no prompt needs."""
    lines = []
    for item in items:
        if item["type"] == "message":
            item = item | {"content": [part | {"logprobs": []} for part in item["content"]]}
        lines.append(encode(item) + b"\n")
    return b"".join(lines)


class StoredItemReader:
    """Reads stored items for one request, and refuses it once their total cost is too high."""

    def __init__(self, store: ResponseStore, max_model_len: int, *, counting: bool = False) -> None:
        """`counting` is for a token count, which has a lower limit on text.

        A count tokenizes all of its text, whereas generation stops at the end of the context.
        """
        scale = max(1.0, max_model_len / BASE_CONTEXT_TOKENS)
        self._store = store
        self._limit = Cost(*(int(each * scale) for each in COST_LIMIT))
        if counting:
            text_bytes = max(MIN_COUNTED_BYTES, COUNTED_BYTES_PER_TOKEN * max_model_len)
            self._limit = self._limit._replace(text_bytes=text_bytes)
        self._is_counting = counting
        self._spent = Cost()
        self._bytes_read = 0
        self._outputs: dict[str, list[bytes]] = {}

    def read_item(self, reference: ItemReference) -> Json:
        """Read the output item that an `item_reference` names."""
        response, _, index = reference.id.partition("_")[2].rpartition("_")
        lines = self._read_output(f"resp_{response}")
        if not (index.isdecimal() and len(index) < 10 and int(index) < len(lines)):
            reference.refuse("names no item", "id")
        line = lines[int(index)]
        self._spend(_line_cost(line), "input")
        item: Json = msgspec.json.decode(line)
        if item["id"] != reference.id:
            reference.refuse("names no item", "id")
        return item

    def read_conversation(self, response_id: str, *, truncate: bool) -> list[bytes]:
        """Read a response's input and output items. With `truncate`, only the turns that fit."""
        truncate = truncate and not self._is_counting
        stop = self._store.check(response_id, PREVIOUS_ID).outputs_end
        start = max(0, stop - self._limit.total_bytes)
        # The last piece is empty, and the first is a whole line only if neither limit cut it.
        *lines, _ = self._store.read(response_id, PREVIOUS_ID, start, stop).rsplit(
            b"\n", self._limit.items
        )
        if start or b"\n" in lines[0]:
            if not truncate:
                raise self._too_large(Cost(items=len(lines) + 1, total_bytes=stop), PREVIOUS_ID)
            return self._keep_latest_turns(response_id, lines[1:])
        total = Cost()
        for line in lines:
            total = total.plus(_line_cost(line))
            if self._spent.plus(total).exceeds(self._limit):
                if truncate:
                    return self._keep_latest_turns(response_id, lines)
                break
        self._spend(total, PREVIOUS_ID)
        return lines

    def _keep_latest_turns(self, response_id: str, lines: list[bytes]) -> list[bytes]:
        """Keep the opening instructions, and the latest turns that fit in half of the limit.

        The other half lets the next turns begin with the same items, and so share their memory.
        """
        half = Cost(*(limit // 2 for limit in self._limit))
        total = self._spent
        kept = []
        for line in reversed(lines):
            if (total := total.plus(_line_cost(line))).exceeds(half):
                break
            kept.append(line)
        kept.reverse()
        # Chat templates need a user message first, and a call before each tool result.
        items = list(map(_LazyItem.parse, kept))
        user_messages = (i for i, item in enumerate(items) if item.is_from("user"))
        after_results = (
            i + 1
            for i, item in enumerate(items[:-1])
            if item.is_result and not items[i + 1].is_result
        )
        return (
            self._read_instructions(response_id)
            + kept[next(chain(user_messages, after_results), 0) :]
        )

    def _read_instructions(self, response_id: str) -> list[bytes]:
        """Read the opening system and developer messages, within an eighth of the limit."""
        eighth = Cost(*(limit // 8 for limit in self._limit))
        total = Cost()
        kept = []
        stop = min(self._store.check(response_id, PREVIOUS_ID).inputs_end, eighth.text_bytes)
        *lines, _ = self._store.read(response_id, PREVIOUS_ID, 0, stop).split(b"\n")
        for line in lines:
            total = total.plus(_line_cost(line))
            if total.exceeds(eighth) or not _LazyItem.parse(line).is_from(*INSTRUCTION_ROLES):
                break
            kept.append(line)
        return kept

    def _read_output(self, response_id: str) -> list[bytes]:
        if response_id not in self._outputs:
            header = self._store.check(response_id, "input")
            self._bytes_read += header.outputs_end - header.inputs_end
            if self._bytes_read > self._limit.total_bytes:
                raise self._too_large(Cost(total_bytes=self._bytes_read), "input")
            data = self._store.read(response_id, "input", header.inputs_end, header.outputs_end)
            self._outputs[response_id] = data.splitlines()
        return self._outputs[response_id]

    def _spend(self, cost: Cost, param: str) -> None:
        self._spent = self._spent.plus(cost)
        if self._spent.exceeds(self._limit):
            raise self._too_large(self._spent, param)

    def _too_large(self, cost: Cost, param: str) -> TooLarge:
        rows = zip(cost, self._limit, _COST_UNITS, strict=True)
        limit, unit = next((most, unit) for count, most, unit in rows if count > most)
        return TooLarge(
            f"The stored part of the conversation has more than {limit:,} {unit}.",
            "Set truncation to auto, or start a new conversation."
            if param == PREVIOUS_ID and not self._is_counting
            else "Refer to fewer stored items.",
            param=param,
        )


class _LazyItem(msgspec.Struct):
    """The fields of a stored item that are needed here, neither copied nor decoded."""

    role: msgspec.Raw = msgspec.Raw(b"null")
    content: msgspec.Raw = msgspec.Raw(b"null")
    output: msgspec.Raw = msgspec.Raw(b"null")

    @staticmethod
    def parse(line: bytes) -> "_LazyItem":
        return msgspec.json.decode(line, type=_LazyItem)

    def is_from(self, *roles: str) -> bool:
        return any(self.role == msgspec.Raw(encode(role)) for role in roles)

    @property
    def is_result(self) -> bool:
        return self.output != msgspec.Raw(b"null")


class _LazyPart(msgspec.Struct):
    """A content part of a stored item, with its image URL left undecoded."""

    type: str = ""
    image_url: msgspec.Raw = msgspec.Raw(b"")


def _line_cost(line: bytes) -> Cost:
    brackets = line.count(b"{") + line.count(b"[")
    commas = line.count(b",")
    # A line with too many parts is refused without decoding them.
    images = _image_bytes(line) if brackets <= COST_LIMIT.brackets else 0
    return Cost(1, len(line), len(line) - images, brackets, commas)


def _image_bytes(line: bytes) -> int:
    """Count the bytes of image URLs in a stored item."""
    if b'"input_image"' not in line:
        return 0
    item = _LazyItem.parse(line)
    parts = []
    for field in (item.content, item.output):
        with suppress(msgspec.ValidationError):
            parts += msgspec.json.decode(field, type=list[_LazyPart])
    urls = (bytes(part.image_url) for part in parts if part.type == "input_image")
    # One character beyond ASCII can make a string take four times its length.
    return sum(len(url) for url in urls if url.isascii())
