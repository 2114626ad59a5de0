"""What the commands that talk to a server share: argparse, made to repeat no secret."""

import argparse
import os
import re
from typing import NoReturn
from urllib.parse import urlsplit

from stoker.errors import UsageError


class Parser(argparse.ArgumentParser):
    def read(
        self, argv: list[str], stray: str, hints: dict[str, str] | None = None
    ) -> argparse.Namespace:
        """`stray` is the remedy for a word without a flag, and `hints` for some unknown flags."""
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), w) for w in argv]
        args, rest = self.parse_known_args(words)
        # Only the names of flags are repeated: a stray word may be a key.
        if unknown := [word.partition("=")[0] for word in rest if word.startswith("--")]:
            hint = next(filter(None, map((hints or {}).get, unknown)), self._see_help)
            raise UsageError(f"`{self.prog}` does not support {', '.join(unknown)}.", hint)
        if rest:
            raise UsageError("An argument belongs to no flag.", stray)
        return args

    def error(self, message: str) -> NoReturn:
        # argparse quotes an ambiguous --flag=value whole, and the value may be a header's.
        message = re.sub(r"(?s)^(ambiguous option: [^=]*)=.*( could match)", r"\1\2", message)
        raise UsageError(f"{message[0].upper()}{message[1:]}.", self._see_help)

    @property
    def _see_help(self) -> str:
        return f"See `{self.prog} --help`."


def check_address(url: str, flag: str, usage: str, keys: str) -> None:
    """No message repeats the address, which may hold a password."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("The server's address is not valid.", usage)
    if parts.username is not None:
        raise UsageError(f"{flag} holds a user name or password.", keys)


def api_key(given: str | None = None) -> str:
    key = (given or os.environ.get("OPENAI_API_KEY", "")).strip()
    if not key.isprintable():
        name = "--api-key" if given else "OPENAI_API_KEY"
        raise UsageError(f"{name} holds a line break or another control character.")
    return key
