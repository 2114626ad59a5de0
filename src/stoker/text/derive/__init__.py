"""Finds the format of a model's reasoning and tool calls, where Stoker has no parser for it.

The format comes from the tokenizer's `response_template`, or else from probes rendered through the
chat template. It is used only if other probes parse back. The number of renderings is fixed, and
each has a budget, so no template makes this slow.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import msgspec

from stoker.text.answer_markers import AnswerMarkers
from stoker.text.derive.calls import CallRenderer, derive_call_format, find_call_renderer
from stoker.text.derive.check import check_calls, check_turn
from stoker.text.derive.probes import NoFormat, Prober
from stoker.text.derive.response_template import ResponseTemplate, read_response_template
from stoker.text.derive.turn import TurnFormat, derive_turn_format
from stoker.text.reasoning import ReasoningMarkers
from stoker.text.tool_parsers.format_base import FormatToolParser
from stoker.text.tool_parsers.format_parser import make_tool_parser
from stoker.text.tool_parsers.history import HistoryFormat
from stoker.text.tool_parsers.tool import ToolCall

CHAT_TEMPLATE = "the chat template"
RESPONSE_TEMPLATE = "the tokenizer's response_template"


class DerivedCalls(NamedTuple):
    """A tool parser that has passed its check, and where its format comes from."""

    parser: type[FormatToolParser]
    source: str


class DerivedMarkers(NamedTuple):
    """The markers of reasoning and of an answer, and where they come from."""

    reasoning: ReasoningMarkers | None
    answer: AnswerMarkers | None
    source: str


class FormatFinder:
    """Finds the formats of one model. Its methods raise NoFormat, with the reason."""

    def __init__(self, prober: Prober, response_template: object = None) -> None:
        self._prober = prober
        self._entry = response_template
        # Why the response template was passed over, if it was.
        self.response_template_failure: str | None = None

    def find_markers(self) -> DerivedMarkers:
        """The markers of reasoning and of an answer. A model may have neither."""
        reasoning = answer = None
        if self._response_template:
            try:
                reasoning = self._response_template.find_reasoning_markers()
                answer = self._response_template.find_answer_markers()
            except NoFormat as error:
                self.response_template_failure = str(error)
        if reasoning:
            return DerivedMarkers(reasoning, answer, RESPONSE_TEMPLATE)
        try:
            check_turn(self._prober, self._turn)
        except NoFormat:
            if answer is None:
                raise
            return DerivedMarkers(None, answer, RESPONSE_TEMPLATE)
        answer = answer or self._turn.answer_markers
        return DerivedMarkers(self._turn.reasoning, answer, CHAT_TEMPLATE)

    def find_calls(self) -> DerivedCalls:
        """The parser of tool calls."""
        declared = self._read_declared_calls()
        if declared is None:
            return DerivedCalls(self._derive_calls(), CHAT_TEMPLATE)
        form = declared.call_format
        with suppress(NoFormat):
            form = msgspec.structs.replace(
                form, call_ids=self._renderer.find_accepted_ids(), call_style=self._renderer.style
            )
            # If both describe one format, only the chat template shows its white space, which a
            # grammar needs and a string may begin with.
            rendered = self._derive_calls().call_format
            if rendered.separator is None:  # Only one call can be rendered for the check.
                declared = make_tool_parser(msgspec.structs.replace(form, separator=None))
            self._check_against_template(declared, rendered.turn_end)
            if type(rendered.body) is type(form.body):
                starts = tuple(dict.fromkeys((*rendered.other_starts, *form.other_starts)))
                form = msgspec.structs.replace(rendered, other_starts=starts)
        return DerivedCalls(make_tool_parser(form), RESPONSE_TEMPLATE)

    def find_history_format(self) -> HistoryFormat:
        """The form in which the chat template takes earlier calls, whichever parser reads them."""
        try:
            return HistoryFormat(self._renderer.find_accepted_ids(), self._renderer.style)
        except NoFormat:
            return HistoryFormat()

    @cached_property
    def _response_template(self) -> ResponseTemplate | None:
        try:
            return None if self._entry is None else read_response_template(self._entry)
        except NoFormat as error:
            self.response_template_failure = str(error)
            return None

    @cached_property
    def _turn(self) -> TurnFormat:
        return derive_turn_format(self._prober)

    @cached_property
    def _renderer(self) -> CallRenderer:
        return find_call_renderer(self._prober, self._turn)

    def _read_declared_calls(self) -> type[FormatToolParser] | None:
        """The parser for the response template's calls, if it has any that pass the check."""
        try:
            form = self._response_template and self._response_template.find_call_format()
            if not form:
                return None
            parser = make_tool_parser(form)
            check_calls(
                parser, TurnFormat(None, "", ""), lambda calls, content: content + form.write(calls)
            )
        except NoFormat as error:
            self.response_template_failure = str(error)
            return None
        return parser

    def _derive_calls(self) -> type[FormatToolParser]:
        parser = make_tool_parser(derive_call_format(self._renderer, self._turn))
        self._check_against_template(parser, parser.call_format.turn_end)
        return parser

    def _check_against_template(self, parser: type[FormatToolParser], turn_end: str) -> None:
        """Raise NoFormat unless the parser reads the calls that the chat template renders."""

        def write(calls: Sequence[ToolCall], content: str) -> str:
            output = self._renderer.render(*calls, content=content)
            return output.rsplit(turn_end, 1)[0] if turn_end.strip() else output

        check_calls(parser, self._turn, write)
