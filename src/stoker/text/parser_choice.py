"""Chooses a chat template's parsers: those that flags name, those detected, or derived ones."""

from dataclasses import dataclass, field
from typing import cast, get_args

from stoker.config import ReasoningParserName, ToolParserName
from stoker.text.answer_markers import AnswerMarkers
from stoker.text.derive import FormatFinder
from stoker.text.derive.probes import (
    NoFormat,
    Prober,
    common_prefix,
    make_answer,
    make_call_turns,
    make_tools,
)
from stoker.text.events import Content, ToolCallEnd
from stoker.text.reasoning import (
    REASONING_PARSERS,
    ReasoningMarkers,
    choose_markers,
    detect_markers,
)
from stoker.text.tool_parsers import TOOL_PARSERS, detect_tool_parser
from stoker.text.tool_parsers.abstract_tool_parser import ToolParser
from stoker.text.tool_parsers.history import HistoryFormat
from stoker.text.tool_parsers.json_parsers import HermesListToolParser
from stoker.text.tool_parsers.tool import ToolCall

_CALL = ToolCall("probetool", {"probekey": "probevalue"})
_GRANITE_ANSWER = AnswerMarkers(("<response>",), "</response>")  # From Granite 3.3 on.


@dataclass
class ParserChoice:
    """How a template's outputs are parsed. A `source` is set if a format was derived from it."""

    tool_parser: type[ToolParser] = HermesListToolParser
    tool_parser_name: ToolParserName | None = None  # Set if it is one of Stoker's own.
    detected_name: ToolParserName | None = None
    calls_source: str | None = None
    calls_failure: str | None = None  # Why no format of calls could be derived.
    history_format: HistoryFormat = field(default_factory=HistoryFormat)
    reasoning_markers: ReasoningMarkers | None = None
    answer_markers: AnswerMarkers | None = None
    markers_source: str | None = None
    markers_failure: str | None = None
    response_template_failure: str | None = None  # Why the response template was passed over.

    @property
    def knows_calls(self) -> bool:
        """Whether the parser is the model's own, and not that of the fallback tool prompt."""
        return bool(self.tool_parser_name or self.calls_source)


def is_derived_tool_parser(name: str | None) -> bool:
    """Whether this --tool-call-parser asks for the derived parser."""
    return name is not None and name not in TOOL_PARSERS


def is_derived_reasoning_parser(name: str | None) -> bool:
    """Whether this --reasoning-parser asks for derived markers."""
    return name is not None and name not in get_args(ReasoningParserName)


def choose_parsers(
    prober: Prober,
    tool_parser_name: str | None,
    reasoning_parser_name: str | None,
    response_template: object,
) -> ParserChoice:
    """Choose the parsers. No format is derived for a model that has one of Stoker's own."""
    detected = detect_tool_parser(prober.source)
    choice = ParserChoice(detected_name=detected, reasoning_markers=detect_markers(prober.source))
    if tool_parser_name is None:
        choice.tool_parser_name = detected
        derives_calls = not detected or _misreads_calls(TOOL_PARSERS[detected], prober)
    elif not (derives_calls := is_derived_tool_parser(tool_parser_name)):
        choice.tool_parser_name = cast(ToolParserName, tool_parser_name)
    # For a template that shows no calls, hermes means the format of the fallback tool prompt.
    if choice.tool_parser_name and (detected or choice.tool_parser_name != "hermes"):
        choice.tool_parser = TOOL_PARSERS[choice.tool_parser_name]

    finder = FormatFinder(prober, response_template)
    choice.history_format = finder.find_history_format()
    if derives_calls:
        try:
            choice.tool_parser, choice.calls_source = finder.find_calls()
            choice.tool_parser_name = None
        except NoFormat as error:
            choice.calls_failure = str(error)
    if derives_calls or is_derived_reasoning_parser(reasoning_parser_name):
        try:
            markers = finder.find_markers()
            choice.reasoning_markers, choice.answer_markers, choice.markers_source = markers
            if markers.reasoning is None:
                choice.markers_failure = "the chat template shows no markers of reasoning"
        except NoFormat as error:
            choice.markers_failure = str(error)
    if reasoning_parser_name in REASONING_PARSERS:
        choice.reasoning_markers = choose_markers(reasoning_parser_name, choice.reasoning_markers)
        if reasoning_parser_name == "granite" and _GRANITE_ANSWER.end in prober.source:
            choice.answer_markers = _GRANITE_ANSWER
    choice.response_template_failure = finder.response_template_failure
    return choice


def _misreads_calls(parser: type[ToolParser], prober: Prober) -> bool:
    """Whether the template renders a call that this parser, detected by a few tags, cannot read."""
    tools = make_tools([_CALL])
    with_call = prober.try_render(make_call_turns([_CALL]), tools)
    with_answer = prober.try_render([make_answer("probecontent")], tools)
    if _CALL.name not in with_call or not with_answer:
        return False
    output = with_call.removeprefix(common_prefix(with_call, with_answer))
    events = parser({tool.name: tool for tool in tools}).extract_tool_calls_streaming(output, True)
    return ToolCallEnd(0) not in events or isinstance(events[0], Content)
