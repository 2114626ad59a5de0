"""Derives the markers of reasoning and of an answer, and where a turn begins and ends."""

from typing import NamedTuple

from stoker.text.answer_markers import AnswerMarkers
from stoker.text.derive.probes import (
    MAX_MARKER_CHARACTERS,
    THINKING_OFF,
    THINKING_ON,
    NoFormat,
    Prober,
    common_markers,
    common_prefix,
    make_answer,
    make_call_turns,
    make_tools,
)
from stoker.text.markers import first_tag, has_letters, is_tag, split_pieces
from stoker.text.reasoning import ReasoningMarkers, detect_markers
from stoker.text.tool_parsers.tool import ToolCall

CONTENT = "probecontent"
_REASONING = "probereasoning"
_CALL = ToolCall("probetool", {})
_NEXT_QUESTION = {"role": "user", "content": "probenext"}


class TurnFormat(NamedTuple):
    """What surrounds the text of an assistant's turn."""

    reasoning: ReasoningMarkers | None
    answer_start: str  # Comes before the text of an answer, and not before calls.
    answer_end: str  # All that follows that text, through the end of the turn.

    @property
    def answer_markers(self) -> AnswerMarkers | None:
        has_end_tag = has_letters(first_tag(self.answer_end))
        end = self.answer_end[:MAX_MARKER_CHARACTERS] if has_end_tag else ""
        if self.answer_start:
            return AnswerMarkers((self.answer_start,), end)
        # One tag is the stop token. With more, the first may close what the prompt has opened.
        pieces = list(filter(str.strip, split_pieces(end)))
        return AnswerMarkers((), end) if len(pieces) > 1 and is_tag(pieces[0]) else None

    def find_output(self, prompt: str, turn: str) -> str:
        """The part of a rendered turn that a model would write, less any empty reasoning."""
        header = prompt
        markers = tuple(self.reasoning or ())
        for marker in filter(None, (self.answer_start.strip(), *reversed(markers))):
            if header.rstrip().endswith(marker):
                header = header.rstrip().removesuffix(marker)
        shared = header if turn.startswith(header) else common_prefix(header, turn)
        output = turn.removeprefix(shared)
        # Some templates write instructions before the generation prompt, and nowhere else.
        last = "".join(split_pieces(header.removeprefix(shared).strip())[-1:])
        if is_tag(last) and last in output.partition("probe")[0]:
            output = output.partition(last)[2]
        if self.reasoning:
            rest = output.lstrip().removeprefix(self.reasoning.start).lstrip()
            if rest.startswith(self.reasoning.end):
                return rest.removeprefix(self.reasoning.end)
        return output


def derive_turn_format(prober: Prober) -> TurnFormat:
    """Derive the format of a turn without calls. Raises NoFormat if the template has none."""
    prompt = prober.render()
    head, found, answer_end = prober.render([make_answer(CONTENT)]).partition(CONTENT)
    if not found:
        raise NoFormat("the chat template leaves out what the assistant says")
    reasoning = _derive_reasoning(prober) or detect_markers(prober.source)
    if reasoning is None:
        reasoning = _find_opened_reasoning(prober)
    answer_start = TurnFormat(reasoning, "", "").find_output(prompt, head)
    if not answer_start.strip() and reasoning:  # The prompt may open the answer itself.
        answer_start = _find_opened_answer(prober, reasoning, head)
    if not has_letters(answer_start):
        answer_start = ""
    if max(map(len, (answer_start, *(reasoning or ())))) > MAX_MARKER_CHARACTERS:
        raise NoFormat(f"the chat template has a marker of over {MAX_MARKER_CHARACTERS} characters")
    return TurnFormat(reasoning, answer_start.lstrip(), answer_end)


def _derive_reasoning(prober: Prober) -> ReasoningMarkers | None:
    """The markers around the reasoning of a message, if the template renders it."""
    with_answer = prober.try_render([make_answer(CONTENT, _REASONING)], **THINKING_ON)
    call_turns = make_call_turns([_CALL], reasoning=_REASONING)
    with_call = prober.try_render(call_turns, make_tools([_CALL]), **THINKING_ON)
    head, found, _ = (with_answer if _REASONING in with_answer else with_call).partition(_REASONING)
    if not found:
        return None

    prompt = prober.try_render(**THINKING_ON)
    plain_head = prober.try_render([make_answer(CONTENT)], **THINKING_ON).partition(CONTENT)[0]
    # What all of these begin with is the turn's header, in which there is no start marker.
    others = (head, plain_head, _render_earlier_head(prober), prober.try_render(**THINKING_OFF))
    # One that differs from the start has a switch such as /nothink after the user's text.
    header = common_markers(
        prompt, *(text for text in others if common_prefix(text, prompt).strip())
    )
    answer_head = plain_head.removeprefix(header).strip()

    before_answer = _find_between(with_answer, _REASONING, CONTENT)
    before_call = _find_between(with_call, _REASONING, _CALL.name)
    start = head.removeprefix(header).strip() or prompt.removeprefix(header).strip()
    if not start and before_answer and plain_head.rstrip().endswith(before_answer):
        start = split_pieces(head.strip())[-1] if head.strip() else ""  # Every turn has reasoning.
    end = before_answer or first_tag(before_call)
    if before_answer.removesuffix(answer_head) not in ("", before_answer):
        end = before_answer.removesuffix(answer_head).strip()
    elif before_answer and before_call:
        end = common_markers(before_answer, before_call).strip() or before_answer
    return ReasoningMarkers(start, end) if has_letters(start) and has_letters(end) else None


def _find_opened_reasoning(prober: Prober) -> ReasoningMarkers | None:
    """A tag that ends the generation prompt and whose closing tag is in the template's source."""
    prompt = prober.try_render(**THINKING_ON)
    start = "".join(split_pieces(prompt.strip())[-1:])
    if not is_tag(start):
        return None
    closing_tags = (start[0] + "/" + start[1:], start.replace("|", "|/", 1))
    end = next((tag for tag in closing_tags if tag != start and tag in prober.source), None)
    # If an earlier answer comes within the tags, they surround the whole turn.
    is_around_answer = _render_earlier_head(prober).rstrip().endswith(start)
    return ReasoningMarkers(start, end) if end and not is_around_answer else None


def _find_opened_answer(prober: Prober, reasoning: ReasoningMarkers, plain_head: str) -> str:
    """What comes between the reasoning and the answer, if an answer alone has that too."""
    turn = prober.try_render([make_answer(CONTENT, _REASONING)], **THINKING_ON)
    start = _find_between(turn, _REASONING, CONTENT).partition(reasoning.end)[2]
    return start if plain_head.rstrip().endswith(start.strip()) else ""


def _render_earlier_head(prober: Prober) -> str:
    """What comes before the text of an earlier answer, whose reasoning most templates drop."""
    turns = [make_answer(CONTENT), _NEXT_QUESTION]
    return prober.try_render(turns, **THINKING_ON).partition(CONTENT)[0]


def _find_between(text: str, first: str, second: str) -> str:
    """The text between two probes without its white space, or "" if either is missing."""
    between, found, _ = text.partition(first)[2].partition(second)
    return between.strip() if found else ""
