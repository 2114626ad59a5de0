"""A format of tool calls as data, from which a parser, a writer and a grammar all follow.

Every string in it is a marker, as `text/markers.py` defines them.
"""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from stoker.text.markers import fill_slots
from stoker.text.tool_parsers.tool import ToolCall, to_json

# The ids that a chat template needs: any, nine letters or digits, or those of `make_named_id`.
CallIds = Literal["any", "short", "named"]
# How a chat template takes earlier calls: as `tool_calls` whose arguments are a mapping or JSON
# text, as the latter with null content, or as messages with the name in `metadata`.
CallStyle = Literal["mapping", "text", "null_content", "metadata"]
TEXT_STYLES = ("text", "null_content")

TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
ALL_TYPES = frozenset(TYPE_NAMES.values())


def make_named_id(name: str, index: int) -> str:
    """A call's id in Kimi's form, which templates that write the id and not the name follow."""
    return f"functions.{name}:{index}"


class JsonObject(Struct, frozen=True, kw_only=True):
    """A call that is one JSON object, whose members may come in any order."""

    layout: str  # The object, with the slots `{name}` and `{arguments}`.
    name_key: str
    arguments_key: str
    other_keys: tuple[str, ...] = ()


class NameAndJson(Struct, frozen=True, kw_only=True):
    """A call that is a name, and then a JSON object of arguments."""

    name_end: str
    other_name_ends: tuple[str, ...] = ()  # These are read too, but never written.


class ValueMarkers(Struct, frozen=True):
    """What comes between a key and a value of one of these JSON types, and after that value."""

    start: str
    end: str
    types: frozenset[str] = ALL_TYPES


class NameAndPairs(Struct, frozen=True, kw_only=True):
    """A call that is a name, and then each argument's key and value."""

    name_end: str
    key_start: str = ""
    values: tuple[ValueMarkers, ...]
    separator: str = ""
    # Whether a string is written as it is. If not, it has quotes and escapes, as in JSON or Python.
    has_raw_strings: bool = True
    trims_strings: bool = False  # White space around a raw string is not part of it.
    # The tags around a string within an array or object, if those have no quotes.
    nested_quotes: tuple[str, str] | None = None
    sorts_keys: bool = False  # Arguments come in the order of their keys, and not of the schema.
    # These are read too, but never written. A spelling is a `key_start` and the markers after it.
    other_name_ends: tuple[str, ...] = ()
    other_spellings: tuple[tuple[str, ValueMarkers], ...] = ()

    @property
    def spellings(self) -> list[tuple[str, ValueMarkers]]:
        """Each `key_start` that is read, with the markers of the value after it."""
        return [*((self.key_start, markers) for markers in self.values), *self.other_spellings]

    def may_quote_strings(self, markers: ValueMarkers) -> bool:
        """Whether a model may quote raw strings too: some templates print `f(a=b)` for Python."""
        return self.name_end.strip() == "(" and not markers.end.strip()

    def markers_for(self, type_name: str) -> ValueMarkers:
        """The markers with which any value of this type can be written."""
        return next((v for v in reversed(self.values) if type_name in v.types), self.values[-1])


class PythonCall(Struct, frozen=True):
    """A call that is Python with keyword arguments, from its name through its parenthesis."""


class CallFormat(Struct, frozen=True, kw_only=True):
    """How a model writes its calls.

    They are `section_start`, each call between `call_start` and `call_end` with `separator` between
    two calls, and then `section_end`. Calls that open with mere punctuation count only at the start
    of the answer, unless that is one of `other_starts`.
    """

    section_start: str = ""
    call_start: str = ""
    body: JsonObject | NameAndJson | NameAndPairs | PythonCall
    call_end: str = ""
    separator: str | None = None  # None if a turn has one call at most.
    section_end: str = ""
    # What follows the name of a call without arguments, through its end, if that is irregular.
    no_arguments: str | None = None
    # Other markers that can take the place of `opening`, anywhere in the answer.
    other_starts: tuple[str, ...] = ()
    # These are read too, but never written.
    other_call_starts: tuple[str, ...] = ()
    other_call_ends: tuple[str, ...] = ()
    turn_end: str = ""  # Follows `section_end`. It is read, but never written: it ends generation.
    first_index: int = 0
    call_ids: CallIds = "any"
    call_style: CallStyle = "mapping"

    @property
    def opening(self) -> str:
        """What comes before the first call."""
        return self.section_start + self.call_start

    @property
    def call_starts(self) -> list[str]:
        """The markers that can begin a call. One that extends another comes before it."""
        return sorted((self.call_start, *self.other_call_starts), key=len, reverse=True)

    @property
    def call_ends(self) -> list[str]:
        """The markers that can end a call. One that extends another comes before it."""
        return sorted((self.call_end, *self.other_call_ends), key=len, reverse=True)

    def list_markers(self) -> list[str]:
        """Every marker that a model may write within its calls."""
        body = self.body
        if isinstance(body, JsonObject):
            inner = [body.layout]
        elif isinstance(body, NameAndJson):
            inner = [body.name_end, *body.other_name_ends]
        elif isinstance(body, NameAndPairs):
            inner = [body.name_end, body.separator, *(body.nested_quotes or ())]
            for key_start, value in body.spellings:
                inner += [key_start, value.start, value.end]
        else:
            inner = []
        outer = [*self.call_ends, self.separator or "", self.section_end, self.no_arguments or ""]
        return [self.section_start, *self.call_starts, *self.other_starts, *inner, *outer]

    def write(self, calls: Sequence[ToolCall]) -> str:
        """The text that a model would write for these calls."""
        texts = (self._write_call(call, i) for i, call in enumerate(calls, self.first_index))
        if self.separator is None:
            return "\n".join(self.section_start + text + self.section_end for text in texts)
        return self.section_start + self.separator.join(texts) + self.section_end

    def _write_call(self, call: ToolCall, index: int) -> str:
        def fill(marker: str, **values: str) -> str:
            slots = {"name": call.name, "index": str(index), "id": f"call{index:05}", "any": ""}
            return fill_slots(marker, **slots, **values)

        body = self.body
        if isinstance(body, JsonObject):
            name = to_json(call.name)[1:-1]
            text = fill(fill_slots(body.layout, name=name), arguments=to_json(call.arguments))
        elif not call.arguments and self.no_arguments is not None:
            return fill(self.call_start) + call.name + fill(self.no_arguments)
        elif isinstance(body, NameAndJson):
            text = call.name + fill(body.name_end) + to_json(call.arguments)
        elif isinstance(body, PythonCall):
            text = f"{call.name}({', '.join(f'{k}={v!r}' for k, v in call.arguments.items())})"
        else:
            pairs = []
            for key in sorted(call.arguments) if body.sorts_keys else call.arguments:
                value = call.arguments[key]
                markers = body.markers_for(TYPE_NAMES[type(value)])
                is_raw = body.has_raw_strings and isinstance(value, str)
                pairs.append(
                    fill(body.key_start + "{key}" + markers.start, key=key)
                    + (value if is_raw else to_json(value))
                    + fill(markers.end, key=key)
                )
            text = call.name + fill(body.name_end) + fill(body.separator).join(pairs)
        return fill(self.call_start) + text + fill(self.call_end)
