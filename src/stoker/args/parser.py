"""Splits a command line into flags and their unparsed values, by vLLM's spelling rules.

argparse is not used because it has no dotted keys, and its errors repeat the arguments that it did
not understand, API keys included.
"""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from stoker.args.arg_types import BOOLEANS
from stoker.args.base import Flag
from stoker.args.error_text import did_you_mean, excerpt, join_with_or, leading_name
from stoker.args.flags import FLAGS
from stoker.config.validation import KeyPath
from stoker.errors import UsageError

# Word processors turn "--" into a long dash. Such an argument is a mistyped flag, not a value.
_FLAG_LIKE = re.compile(r"--|-(?!inf$|nan$)[^\W\d]|[\u2010-\u2015\u2212]")
_FLAG_PARTS = re.compile(r"(?P<name>[^.=]*)(?:\.(?P<key>[^=]*))?(?:=(?P<value>.*))?", re.DOTALL)
_SHORT_WITH_NUMBER = re.compile(r"^(-[A-Za-z]{1,3})(\d+)$")


class FlagMatch(NamedTuple):
    """The flag that a typed name refers to."""

    flag: Flag
    is_negated: bool = False  # Spelled --no-NAME.
    dotted_key: str | None = None  # What follows the first dot.


class RawArg(NamedTuple):
    """One occurrence of a flag. Never print it whole: its values are plain text, secrets too."""

    flag: Flag
    values: tuple[str, ...]
    dotted_key: str | None = None
    location: str = ""  # The file and line; empty for the command line.
    key_locations: Mapping[KeyPath, str] = {}  # The same for the keys inside its value.


class ParsedArgv(NamedTuple):
    """A command line: the positional model, if there is one, and the flags in order."""

    model: str | None
    args: list[RawArg]


class FlagParser:
    """Recognizes one command's flags, with underscores, unique prefixes and --no- forms."""

    def __init__(self, flags: Iterable[Flag]) -> None:
        self._matches: dict[str, FlagMatch] = {}
        negations: dict[str, FlagMatch] = {}
        for flag in flags:
            self._matches |= dict.fromkeys(flag.names, FlagMatch(flag))
            if flag.arg_type.arity == "switch":
                negations[f"--no-{flag.name[2:]}"] = FlagMatch(flag, is_negated=True)
        self._matches |= negations

    def parse(self, argv: Sequence[str]) -> ParsedArgv:
        remaining = deque(argv)
        model: str | None = None
        args: list[RawArg] = []
        flags_ended = False
        while remaining:
            word = remaining.popleft()
            if word == "--" and not flags_ended:
                flags_ended = True
            elif _FLAG_LIKE.match(word) and not flags_ended:
                match, attached = self._parse_flag(word, args[-1].flag if args else None)
                values = _pop_values(match, attached, remaining)
                args.append(RawArg(match.flag, values, match.dotted_key))
            elif model is None:
                model = word
            else:
                raise _unexpected_argument_error(word, args)
        return ParsedArgv(model, args)

    def find(self, typed_name: str, dotted_key: str | None = None) -> FlagMatch:
        """Look a flag up by its name or a unique prefix. Raises UsageError if there is none."""
        name = typed_name.replace("_", "-")
        match = self._matches.get(name) or self._find_by_prefix(name)
        if dotted_key is not None and not match.flag.arg_type.is_json:
            raise UsageError(f"{match.flag.name} takes no dotted keys.")
        return match._replace(dotted_key=dotted_key)

    def _find_by_prefix(self, prefix: str) -> FlagMatch:
        names = [name for name in self._matches if len(prefix) > 2 and name.startswith(prefix)]
        if not names or not prefix.startswith("--"):
            raise self._unknown_flag_error(prefix)
        if len({self._matches[name] for name in names}) > 1:
            shown = names if len(names) <= 6 else [*names[:5], f"{len(names) - 5} others"]
            raise UsageError(f"{prefix} could be {join_with_or(shown)}.")
        return self._matches[names[0]]

    def _unknown_flag_error(self, name: str) -> UsageError:
        shown = leading_name(name)
        if shown in self._matches:
            return UsageError(f"{shown} is joined to its value.", "Pass them as two arguments.")
        hint = did_you_mean(f"--{re.sub(r'^[^a-z]+', '', shown.lower())}", self._matches)
        return UsageError(f"Unknown flag {shown}.{hint}", "`stoker serve --help=all` lists them.")

    def _parse_flag(self, word: str, previous: Flag | None) -> tuple[FlagMatch, str | None]:
        """Split `--name.key=value` into the flag and the value attached to it."""
        parts = _FLAG_PARTS.fullmatch(_SHORT_WITH_NUMBER.sub(r"\1=\2", word))
        assert parts  # Every part of the pattern is optional.
        try:
            return self.find(parts["name"], parts["key"]), parts["value"]
        except UsageError:
            # After a secret the word may be another one, so it is shown only if it is near a flag.
            resembles_flag = did_you_mean(leading_name(word), self._matches, 0.8)
            if previous and previous.arg_type.is_secret and not resembles_flag:
                raise UsageError(
                    f"What follows {previous.name} and its value is not a known flag.",
                    f"Write a value that starts with a dash as {previous.name}=VALUE.",
                ) from None
            raise


SERVE_PARSER = FlagParser(FLAGS)


def switch_values(match: FlagMatch, text: str) -> tuple[str, ...]:
    """Return the raw value of a switch, inverted if the switch was spelled --no-NAME."""
    if match.is_negated and text.lower() in BOOLEANS:
        return (str(not BOOLEANS[text.lower()]),)
    return (text,)


def _pop_values(match: FlagMatch, attached: str | None, remaining: deque[str]) -> tuple[str, ...]:
    """Return a flag's values: the one attached with `=`, or those that follow in `remaining`."""
    flag = match.flag
    arity = flag.arg_type.arity
    if arity == "switch":
        # Earlier releases of vLLM took a value after some switches.
        if attached is None and remaining and remaining[0].lower() in ("true", "false"):
            attached = remaining.popleft()
        return switch_values(match, "true" if attached is None else attached)
    if attached is not None:
        return (attached,)
    if remaining and remaining[0] == "=":  # Otherwise `--api-key = KEY` would make "=" a valid key.
        raise UsageError(f"Write {flag.name}=VALUE with no spaces around the sign.")
    values: list[str] = []
    while remaining and not _FLAG_LIKE.match(remaining[0]) and (arity == "many" or not values):
        values.append(remaining.popleft())
    if not values and arity != "optional":
        raise UsageError(
            f"{flag.name} needs a value: {flag.name} {flag.arg_type.metavar}.",
            f"Write one that starts with a dash as {flag.name}=VALUE." if remaining else "",
        )
    return tuple(values)


def _unexpected_argument_error(word: str, args: list[RawArg]) -> UsageError:
    if not args:
        return UsageError("More than one model is named.", "Put quotes around a path with spaces.")
    flag = args[-1].flag
    shown = "" if flag.arg_type.is_secret else f" {excerpt(word.partition('=')[0])}"
    return UsageError(
        f"Unexpected argument{shown} after {flag.name}.",
        "It takes no value."
        if flag.arg_type.arity == "switch"
        else "Quote a value that has spaces.",
    )
