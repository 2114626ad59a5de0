"""Where a model's words go: a terminal, which they must not drive, or a pipe, as they are."""

import io
import os
import re
import sys
from typing import TextIO

from stoker.logs import printable


class Screen:
    def __init__(self) -> None:
        self.is_terminal = sys.stdout.isatty()
        self._last: bool | None = None  # Whether the reply's last words were reasoning.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")

    def ask(self, prompt: str) -> str:
        if self.is_terminal:
            return input(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()

    def write(self, text: str, reasoning: bool = False) -> None:
        """Reasoning is dimmed in a terminal, and kept out of a pipe."""
        if not text or (reasoning and not self.is_terminal):
            return
        if self.is_terminal:
            text = re.sub(r"[^\n\t]+", lambda run: printable(run[0]), text.replace("\r", ""))
        gap = "\n\n" if self._last and not reasoning else ""
        self._last = reasoning
        print(gap + (_dim(text, sys.stdout) if reasoning else text), end="", flush=True)

    def end_reply(self, always: bool) -> None:
        if always or self._last is not None:
            print(flush=True)
        self._last = None

    def note(self, text: str) -> None:
        print(_dim(printable(text), sys.stderr), file=sys.stderr)


def _dim(text: str, stream: TextIO) -> str:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not stream.isatty()
    return text if plain else f"\x1b[2m{text}\x1b[0m"
