"""Telling a model's reasoning from its answer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from stoker.config import ReasoningFormat
from stoker.text.scanner import Reading, Scanner

OPENING, CLOSING = "<think>", "</think>"


class ReasoningStyle(NamedTuple):
    switches: tuple[str, ...] = ()  # Template variables that turn reasoning off.
    interruptions: tuple[str, ...] = ()  # Tags that end it, and belong to the answer.

    def follows(self, prompt: str, variables: Mapping[str, Any], continued: str | None) -> bool:
        """Whether the output begins with reasoning. `continued` is what it goes on from."""
        if continued:
            return continued.rfind(OPENING) > continued.rfind(CLOSING)
        if (end := prompt.rstrip()).endswith((OPENING, CLOSING)):
            return end.endswith(OPENING)
        switches = [variables[name] for name in self.switches if variables.get(name) is not None]
        return not switches or any(switches)


STYLES: dict[ReasoningFormat, ReasoningStyle] = {
    "deepseek_r1": ReasoningStyle(),
    "qwen3": ReasoningStyle(("enable_thinking",), ("<tool_call>",)),
    "glm45": ReasoningStyle(("enable_thinking", "thinking"), ("<tool_call>",)),
}


class ReasoningParser:
    def __init__(self, interruptions: tuple[str, ...]) -> None:
        self.inside = True
        self._text = Scanner()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._reading = self._read(interruptions)

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """What this text adds to the reasoning, and to the answer."""
        self._text.feed(text, last)
        next(self._reading, None)
        added = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return added

    def _read(self, interruptions: tuple[str, ...]) -> Reading[None]:
        space = yield from self._text.space()
        if not (yield from self._text.take(OPENING)):
            self._reasoning.append(space)
        tag = yield from self._text.until((CLOSING, *interruptions), self._reasoning.append)
        self.inside = False
        if tag != CLOSING:
            self._answer.append(tag)
        yield from self._text.until((), self._answer.append)
