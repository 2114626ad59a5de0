"""vLLM's spelling rules: from the words of a command line to flags and their text.

argparse is not used because it has no dotted keys, and its errors repeat the words that it did
not understand, API keys included.
"""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stoker.cli.flags import FLAGS
from stoker.cli.kinds import TRUTH
from stoker.cli.rows import Flag
from stoker.cli.wording import alternatives, excerpt, name_in, suggestion
from stoker.errors import UsageError
from stoker.setting_checks import KeyPath

# Word processors turn "--" into a long dash. Such a word is a mistyped flag, not a value.
_FLAG_LIKE = re.compile(r"--|-(?!inf$|nan$)[^\W\d]|[\u2010-\u2015\u2212]")
_WORD = re.compile(r"(?P<name>[^.=]*)(?:\.(?P<key>[^=]*))?(?:=(?P<value>.*))?", re.DOTALL)
_SHORT_WITH_NUMBER = re.compile(r"^(-[A-Za-z]{1,3})(\d+)$")


class Spelling(NamedTuple):
    flag: Flag
    negated: bool = False
    key: str | None = None  # What follows the first dot.


class Given(NamedTuple):
    """One mention of a flag. Its words are still text, so it must never be printed whole."""

    flag: Flag
    words: tuple[str, ...]
    key: str | None = None
    place: str = ""  # The file and line; empty for the command line.
    key_places: Mapping[KeyPath, str] = {}  # The same for the keys inside its value.


_SPELLINGS = {name: Spelling(flag) for flag in FLAGS for name in flag.names} | {
    f"--no-{flag.name[2:]}": Spelling(flag, negated=True)
    for flag in FLAGS
    if flag.kind.takes == "switch"
}


def look_up(typed: str, key: str | None) -> Spelling:
    name = typed.replace("_", "-")
    found = _SPELLINGS.get(name) or _by_prefix(name)
    if key is not None and not found.flag.kind.json:
        raise UsageError(f"{found.flag.name} takes no dotted keys.")
    return found._replace(key=key)


def _by_prefix(name: str) -> Spelling:
    longer = [known for known in _SPELLINGS if len(name) > 2 and known.startswith(name)]
    if not longer or not name.startswith("--"):
        raise _unknown(name)
    if len({_SPELLINGS[known] for known in longer}) > 1:
        some = longer if len(longer) <= 6 else [*longer[:5], f"{len(longer) - 5} others"]
        raise UsageError(f"{name} could be {alternatives(some)}.")
    return _SPELLINGS[longer[0]]


def _unknown(name: str) -> UsageError:
    shown = name_in(name)
    if shown in _SPELLINGS:
        return UsageError(f"{shown} is joined to its value.", "Give the two apart.")
    nearest = suggestion(f"--{re.sub(r'^[^a-z]+', '', shown.lower())}", _SPELLINGS)
    return UsageError(f"Unknown flag {shown}.{nearest}", "`stoker serve --help=all` lists them.")


def switch_words(spelling: Spelling, word: str = "true") -> tuple[str, ...]:
    """The value of a switch, turned over if it was spelled --no-x."""
    if spelling.negated and word.lower() in TRUTH:
        return (str(not TRUTH[word.lower()]),)
    return (word,)


def split(argv: Sequence[str]) -> tuple[str | None, list[Given]]:
    """The bare model, if there is one, and the flags in order."""
    words = deque(argv)
    model: str | None = None
    mentions: list[Given] = []
    flags_ended = False
    while words:
        word = words.popleft()
        previous = mentions[-1].flag if mentions else None
        if word == "--" and not flags_ended:
            flags_ended = True
        elif _FLAG_LIKE.match(word) and not flags_ended:
            spelling, attached = _read_flag(word, previous)
            mentions.append(Given(spelling.flag, _take(spelling, attached, words), spelling.key))
        elif model is None:
            model = word
        else:
            raise _stray(word, mentions)
    return model, mentions


def _read_flag(word: str, previous: Flag | None) -> tuple[Spelling, str | None]:
    parts = _WORD.fullmatch(_SHORT_WITH_NUMBER.sub(r"\1=\2", word))
    assert parts  # Every part of the pattern is optional.
    try:
        return look_up(parts["name"], parts["key"]), parts["value"]
    except UsageError:
        # The word may be one more key, unless it plainly resembles a flag.
        if previous and previous.kind.secret and not suggestion(name_in(word), _SPELLINGS, 0.8):
            raise UsageError(
                f"What follows {previous.name} and its value is not a known flag.",
                f"Write a value that starts with a dash as {previous.name}=VALUE.",
            ) from None
        raise


def _take(spelling: Spelling, attached: str | None, words: deque[str]) -> tuple[str, ...]:
    flag = spelling.flag
    if flag.kind.takes == "switch":
        # Earlier releases of vLLM took a value after some switches.
        if attached is None and words and words[0].lower() in ("true", "false"):
            attached = words.popleft()
        return switch_words(spelling, "true" if attached is None else attached)
    if attached is not None:
        return (attached,)
    if words and words[0] == "=":  # Or `--api-key = KEY` would make "=" a valid key.
        raise UsageError(f"Write {flag.name}=VALUE with no spaces around the sign.")
    taken: list[str] = []
    while words and not _FLAG_LIKE.match(words[0]) and (flag.kind.takes == "many" or not taken):
        taken.append(words.popleft())
    if not taken and flag.kind.takes != "optional":
        raise UsageError(
            f"{flag.name} needs a value: {flag.name} {flag.kind.metavar}.",
            f"Write one that starts with a dash as {flag.name}=VALUE." if words else "",
        )
    return tuple(taken)


def _stray(word: str, mentions: list[Given]) -> UsageError:
    if not mentions:
        return UsageError("More than one model is named.", "Put quotes around a path with spaces.")
    flag = mentions[-1].flag
    shown = "" if flag.kind.secret else f" {excerpt(word.partition('=')[0])}"
    return UsageError(
        f"Unexpected word{shown} after {flag.name}.",
        "It takes no value." if flag.kind.takes == "switch" else "Quote a value that has spaces.",
    )
