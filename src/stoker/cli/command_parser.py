"""Argument parsing for the commands that do not take the flags of `stoker serve`."""

import argparse
import os
import re
from typing import NoReturn
from urllib.parse import urlsplit

from stoker.errors import UsageError


class CommandParser(argparse.ArgumentParser):
    """An ArgumentParser that takes underscores for dashes and never prints a secret."""

    def parse(
        self, argv: list[str], stray_remedy: str, hints: dict[str, str] | None = None
    ) -> argparse.Namespace:
        """Parse a command line, or raise UsageError.

        `stray_remedy` ends the error about an argument without a flag, and `hints` has the remedies
        for some unknown flags.
        """
        args, rest = self.parse_own_flags(argv)
        # Only the names of flags are repeated: a stray argument may be an API key.
        if unknown := [word.partition("=")[0] for word in rest if word.startswith("--")]:
            hints = hints or {}
            hint = next((hints[name] for name in unknown if name in hints), self._see_help)
            raise UsageError(f"`{self.prog}` does not support {', '.join(unknown)}.", hint)
        if rest:
            raise UsageError("An argument belongs to no flag.", stray_remedy)
        return args

    def parse_own_flags(self, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
        """Parse the flags that this parser has, and return the other words in their order."""
        words = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), w) for w in argv]
        return self.parse_known_args(words)

    def error(self, message: str) -> NoReturn:
        # argparse quotes an ambiguous --flag=value whole, and the value may be a header's.
        message = re.sub(r"(?s)^(ambiguous option: [^=]*)=.*( could match)", r"\1\2", message)
        raise UsageError(f"{message[0].upper()}{message[1:]}.", self._see_help)

    @property
    def _see_help(self) -> str:
        return f"See `{self.prog} --help`."


def check_server_url(url: str, flag: str, invalid_remedy: str, password_remedy: str) -> None:
    """Refuse an invalid server URL. No message repeats it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError("The server's address is not valid.", invalid_remedy)
    if parts.username is not None:
        raise UsageError(f"{flag} holds a user name or password.", password_remedy)


def read_api_key(flag_value: str | None = None) -> str:
    """Return the key from `--api-key` or OPENAI_API_KEY, or "" if there is none."""
    key = (flag_value or os.environ.get("OPENAI_API_KEY", "")).strip()
    if not key.isprintable():
        name = "--api-key" if flag_value else "OPENAI_API_KEY"
        raise UsageError(f"{name} holds a line break or another control character.")
    return key
