"""Lark expressions for the messages that follow a Harmony turn's reasoning."""

from collections.abc import Sequence

from stoker.text.harmony.header import (
    ASSISTANT_START,
    CHANNEL,
    CONSTRAIN,
    END,
    MESSAGE,
    NAMESPACE,
    PromptEnd,
)
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.tool import Tool

# What a model must write to get from the end of its prompt to the channel of a new message.
_MESSAGE_OPENINGS: dict[PromptEnd, str] = {
    "header": "",
    "message": ASSISTANT_START,
    "body": END + ASSISTANT_START,
}


class HarmonyGrammar:
    """Builds expressions that begin where the prompt ends. None includes the turn's end tag."""

    def __init__(self, lark: LarkBuilder, prompt_end: PromptEnd) -> None:
        self._lark = lark
        self._prompt_end = prompt_end
        self._opening = lark.text(_MESSAGE_OPENINGS[prompt_end])
        self._json_type = f"({lark.text(f' {CONSTRAIN}json')} | {lark.text(f'{CONSTRAIN}json')})"

    def answer_header(self, is_json: bool) -> str:
        """What comes before the answer's text. It refers to no rule."""
        if self._prompt_end == "body":
            return ""
        text = self._lark.text
        content_type = f"{self._json_type}?" if is_json else ""
        return f"{self._opening} {text(f'{CHANNEL}final')} {content_type} {text(MESSAGE)}"

    def call(self, tools: Sequence[Tool]) -> str:
        """One call of any of these tools, whose arguments match its schema."""
        return f"{self._opening} {self._call(tools, checks_arguments=True)}"

    def answer_or_call(self, tools: Sequence[Tool], checks_arguments: bool) -> str:
        """Any answer, or a call of one of these tools. Commentary may come before either."""
        lark = self._lark
        body = f"{lark.text_without(END)}?"
        # A model sometimes ends its answer as the earlier ones in its prompt end.
        answer = f"{body} {lark.text(END)}?" if END in lark.tag_ids else body
        endings = [f"{lark.text(f'{CHANNEL}final{MESSAGE}')} {answer}"]
        if tools:
            endings.append(self._call(tools, checks_arguments))
        ending = lark.one_of(endings)
        # Where END is not a token, it has to end the lexeme of the text before it.
        until_end = f"{body} {lark.text(END)}" if END in lark.tag_ids else lark.until(END)
        then_ending = f"{until_end} {lark.text(ASSISTANT_START)} {ending}"
        if self._prompt_end == "body":
            return lark.one_of([body, then_ending])
        preamble = lark.text(f"{CHANNEL}commentary") + " " + lark.text(MESSAGE)
        return f"{self._opening} {lark.one_of([ending, f'{preamble} {then_ending}'])}"

    def _call(self, tools: Sequence[Tool], checks_arguments: bool) -> str:
        lark = self._lark
        channel = lark.text(f"{CHANNEL}commentary")
        header_end = lark.one_of([f'({self._json_type} | " json")? {lark.text(MESSAGE)}'])
        calls = []
        for tool in tools:
            recipient = lark.text(f" to={NAMESPACE}{tool.name}")
            arguments = lark.arguments(tool) if checks_arguments else lark.json({"type": "object"})
            header = f"({channel} {recipient} | {recipient} {channel}) {header_end}"
            calls.append(f"{header} {arguments}")
        return lark.one_of(calls)
