"""Derives a `CallFormat` from the way in which a chat template renders probe calls.

The text around the probes' names, keys and values is markers. Where two of them meet, they are told
apart by what two renderings have in common.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from stoker.text.derive.pairs import KEY, VALUE, derive_pairs
from stoker.text.derive.probes import (
    MAX_MARKER_CHARACTERS,
    SHORT_IDS,
    NoFormat,
    Prober,
    common_prefix,
    common_suffix,
    make_call_turns,
    make_tools,
    quote,
)
from stoker.text.derive.turn import CONTENT, TurnFormat
from stoker.text.markers import first_tag, has_letters, is_tag, split_pieces
from stoker.text.tool_parsers.call_format import (
    CallFormat,
    CallIds,
    CallStyle,
    JsonObject,
    NameAndJson,
    PythonCall,
)
from stoker.text.tool_parsers.tool import ToolCall, to_json

_NAME, _OTHER_NAME = "probefirst", "probesecond"
_ARGUMENTS = {KEY: VALUE}
_FIRST, _SECOND = ToolCall(_NAME, _ARGUMENTS), ToolCall(_OTHER_NAME, _ARGUMENTS)
_INDEX = re.compile(r"(?<![A-Za-z0-9])[0-9]{1,2}(?![A-Za-z0-9])")
_MAX_OBJECTS = 32  # Of one turn's opening braces, so many are tried as the start of JSON.
_STYLES: tuple[CallStyle, ...] = ("mapping", "text", "null_content", "metadata")


class CallRenderer:
    """Renders probe calls as the text that a model would write."""

    def __init__(self, prober: Prober, turn: TurnFormat, style: CallStyle, ids: CallIds) -> None:
        self.style = style
        self.ids = ids
        self._prober = prober
        self._turn = turn
        self._prompt = prober.render(tools=make_tools([_FIRST]))

    def render(self, *calls: ToolCall, content: str = "") -> str:
        """The output, through the end of the turn."""
        turns = make_call_turns(calls, self.style, self.ids, content)
        return self._turn.find_output(self._prompt, self._prober.render(turns, make_tools(calls)))

    def find_accepted_ids(self) -> CallIds:
        """The ids that the template needs. Probes have short ones, which every template takes."""
        turns = make_call_turns([_FIRST], self.style, "any")
        takes_any = _NAME in self._prober.try_render(turns, make_tools([_FIRST]))
        return "any" if takes_any else self.ids


class _Span(NamedTuple):
    """Where the body of a call is in a text."""

    start: int
    stop: int


def find_call_renderer(prober: Prober, turn: TurnFormat) -> CallRenderer:
    """A renderer for the form in which the template takes calls. Raises NoFormat if it has none."""
    failure = None
    found = []
    for style in _STYLES:
        if style == "metadata" and "metadata" not in prober.source:
            continue
        try:
            renderer = CallRenderer(prober, turn, style, "short")
            text = renderer.render(_FIRST)
            if _NAME not in text and SHORT_IDS[0] in text:
                renderer.ids = "named"
                text = renderer.render(_FIRST)
        except NoFormat as error:
            failure = error if style == "mapping" else failure
            continue
        if _NAME in text and VALUE in text:
            found.append(renderer)
            # A template that expects text prints a mapping as Python does, which no model writes.
            if repr(_ARGUMENTS) not in text:
                break
    if not found:
        raise failure or NoFormat("the chat template does not render tool calls")
    return found[-1] if found[-1].style == "text" else found[0]


def derive_call_format(renderer: CallRenderer, turn: TurnFormat) -> CallFormat:
    """Derive the format of calls. Raises NoFormat if it is not one that a `CallFormat` can hold."""
    return _Derivation(renderer, turn).derive()


class _Derivation:
    """The renderings from which one format is derived, with slots for their ids and indices."""

    def __init__(self, renderer: CallRenderer, turn: TurnFormat) -> None:
        self._renderer = renderer
        self._turn = turn
        one = renderer.render(_FIRST)
        two = ""
        with suppress(NoFormat):
            two = renderer.render(_FIRST, _SECOND)
        indices = set(_INDEX.findall(two))
        self._has_indices = renderer.ids == "named" or bool(indices - set(_INDEX.findall(one)))
        self._first_index = min(map(int, indices), default=0) if self._has_indices else 0
        self._turn_end = _find_turn_end(one.rpartition(VALUE)[2], turn)
        self._one = self._clean(one)
        self._two = self._clean(two) if _NAME in two and _OTHER_NAME in two else ""

    def derive(self) -> CallFormat:
        one = self._one
        body, span = self._find_body(one, _NAME)
        opening, closing = one[: span.start], one[span.stop :].replace(_NAME, "{name}")
        form = CallFormat(
            call_start=opening, body=body or NameAndJson(name_end=""), call_end=closing
        )
        if self._two:
            rest = self._two[self._find_body(self._two, _NAME)[1].stop :]
            between = rest[: self._find_body(rest, _OTHER_NAME)[1].start]
            # Calls in turns of their own cannot be in one output.
            if not (has_letters(self._turn_end) and self._turn_end.strip() in between):
                form = _split_frame(form, opening, between, closing)
        if body is None:
            form = derive_pairs(form, self._render_arguments)
        form = self._add_variants(form)
        form = msgspec.structs.replace(
            form,
            turn_end=self._turn_end[:MAX_MARKER_CHARACTERS],
            first_index=self._first_index,
            call_ids=self._renderer.find_accepted_ids(),
            call_style=self._renderer.style,
        )
        if max(map(len, form.list_markers())) > MAX_MARKER_CHARACTERS:
            raise NoFormat(f"a call has a marker of over {MAX_MARKER_CHARACTERS} characters")
        if any("probe" in marker for marker in form.list_markers()):
            raise NoFormat(f"the chat template repeats a part of the call in {quote(one)}")
        return form

    def _clean(self, text: str) -> str:
        """A rendering without the end of its turn, and with slots for ids and indices."""
        text = text.removesuffix(self._turn_end)
        for call_id in SHORT_IDS:
            text = text.replace(call_id, "{id}")
        return _INDEX.sub("{index}", text) if self._has_indices else text

    def _render_arguments(self, arguments: dict[str, Any]) -> str:
        """The text of one call with these arguments, from after its name."""
        text = self._clean(self._renderer.render(ToolCall(_NAME, arguments)))
        return text.partition(_NAME)[2].replace(_NAME, "{name}")

    def _find_body(self, text: str, name: str) -> tuple[JsonObject | NameAndJson | None, _Span]:
        """The body of the first call. For pairs it is None, and spans up to the value's end."""
        name_start = text.find(name)
        objects = list(_find_objects(text))
        for value, span in objects:
            if span.start < name_start < span.stop and (body := _match_object(value, name)):
                layout = _make_layout(text[span.start : span.stop], name)
                return msgspec.structs.replace(body, layout=layout), span
        for value, span in objects:
            if value == _ARGUMENTS and 0 <= name_start < span.start:
                name_end = text[name_start + len(name) : span.start].replace(name, "{name}")
                return NameAndJson(name_end=name_end), _Span(name_start, span.stop)
        key_start = text.find(KEY, name_start)
        value_start = text.find(VALUE, key_start)
        if min(name_start, key_start, value_start) < 0:
            raise NoFormat(f"a call's name, key and value are not in that order in {quote(text)}")
        return None, _Span(name_start, value_start + len(VALUE))

    def _add_variants(self, form: CallFormat) -> CallFormat:
        """Add how calls differ after content and without arguments."""
        changes: dict[str, Any] = {}
        other_starts = []
        with suppress(NoFormat):
            text = self._clean(self._renderer.render(_FIRST, content=CONTENT))
            if CONTENT in text.partition(_NAME)[0]:
                text = text.partition(CONTENT)[2]
                start = text[: self._find_body(text, _NAME)[1].start]
                if start.strip() != form.opening.strip() or not has_letters(start):
                    other_starts.append(start)
        body = form.body
        if not isinstance(body, JsonObject | PythonCall):
            text = self._render_arguments({}).removesuffix(form.section_end)
            empty = "{}" if isinstance(body, NameAndJson) else ""
            regular = body.name_end + empty + form.call_end
            if "".join(text.split()) != "".join(regular.split()):
                changes["no_arguments"] = text
        if isinstance(body, NameAndJson):
            tags = list(filter(is_tag, split_pieces(body.name_end)))
            if len(tags) > 1 and body.name_end.endswith(tags[-1]):
                # The name is one field of a header, and models write such fields in any order.
                changes["body"] = NameAndJson(
                    name_end=body.name_end, other_name_ends=("{any}" + tags[-1],)
                )
                if not is_tag(first_tag(form.opening)):
                    other_starts.append(first_tag(body.name_end) + form.opening)
        return msgspec.structs.replace(form, other_starts=tuple(other_starts), **changes)


def _find_turn_end(after_call: str, turn: TurnFormat) -> str:
    """The end of the text after a call that is not part of the call, but ends the turn."""
    answer_end = turn.answer_end
    if not answer_end.strip():
        return after_call[len(after_call.rstrip()) :]
    shared = common_suffix(after_call, answer_end)
    tag = first_tag(answer_end)
    if not turn.answer_start and has_letters(tag) and tag in after_call.removesuffix(shared):
        return after_call[after_call.index(tag) :]
    if shared.strip():
        return shared
    # A turn with calls has an end tag of its own.
    last = split_pieces(after_call.strip())[-1:]
    return after_call[after_call.rindex(last[0]) :] if last and is_tag(last[0]) else ""


def _split_frame(form: CallFormat, opening: str, between: str, closing: str) -> CallFormat:
    """Divide the text before, between and after calls into what each call has and the rest."""
    between = between.replace(_NAME, "{name}")
    call_start = common_suffix(opening, between)
    between = between.removesuffix(call_start)
    call_end = common_prefix(between, closing)
    return msgspec.structs.replace(
        form,
        section_start=opening.removesuffix(call_start),
        call_start=call_start,
        call_end=call_end,
        separator=between.removeprefix(call_end),
        section_end=closing.removeprefix(call_end),
    )


def _find_objects(text: str) -> Iterator[tuple[dict[str, Any], _Span]]:
    """The JSON objects in a text, nested ones included, in the order in which they begin."""
    # A number's slot is not JSON. A number of the same length keeps the positions.
    text = text.replace("{index}", "1" * len("{index}"))
    for found, _ in zip(re.finditer(r'\{\s*"', text), range(_MAX_OBJECTS), strict=False):
        with suppress(ValueError, RecursionError):
            value, stop = json.JSONDecoder().raw_decode(text, found.start())
            yield value, _Span(found.start(), stop)


def _match_object(value: dict[str, Any], name: str) -> JsonObject | None:
    """The keys of an object that has the call's name and arguments as members, if it does."""
    encoded = (to_json(_ARGUMENTS), json.dumps(_ARGUMENTS, separators=(",", ":")))
    name_key = next((key for key, member in value.items() if member == name), None)
    arguments_key = next(
        (k for k, member in value.items() if member in (_ARGUMENTS, *encoded)), None
    )
    if name_key is None or arguments_key is None:
        return None
    other_keys = tuple(key for key in value if key not in (name_key, arguments_key))
    return JsonObject(
        layout="", name_key=name_key, arguments_key=arguments_key, other_keys=other_keys
    )


def _make_layout(text: str, name: str) -> str:
    """A call object's text, with slots for its name and for its arguments, even if in a string."""
    arguments = rf'"?\{{\s*\\?"{KEY}\\?"\s*:\s*\\?"{VALUE}\\?"\s*\}}"?'
    return re.sub(arguments, "{arguments}", text).replace(name, "{name}")
