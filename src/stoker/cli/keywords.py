"""The Python API's keyword arguments. They are flags, and go through the same table."""

import argparse
import dataclasses
import json
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from stoker.cli.flags import CONFIG, FLAGS
from stoker.cli.kinds import COMMA_LIST
from stoker.cli.resolve import resolve_mentions
from stoker.cli.rows import BadValue, Flag
from stoker.cli.spelling import Given
from stoker.cli.wording import name_in, suggestion
from stoker.config import Config
from stoker.errors import UsageError


def _keyword(name: str) -> str:
    return name.removeprefix("--").replace("-", "_")


KEYWORDS = {_keyword(name): flag for flag in FLAGS for name in flag.names if name[:2] == "--"}
# Programs that add the engine's flags to their own have these of their own.
_FRONT_PREFIXES = (
    *("--chat-template", "--response-role", "--ssl-", "--h11-", "--grpc", "--fingerprint-"),
    *("--tokens-only", "--log-error-stack"),
)
ENGINE_FLAGS = [
    flag
    for flag in FLAGS
    if not (
        flag.sets.startswith("http.") or flag.name.startswith(_FRONT_PREFIXES) or flag is CONFIG
    )
    or flag.name == "--served-model-name"
]


def resolve_keywords(
    values: Mapping[str, Any], environ: Mapping[str, str]
) -> tuple[Config, list[str]]:
    """The Config and the lines to log about it. None leaves a default in place."""
    mentions = []
    for name, value in values.items():
        flag = look_up_keyword(name)
        # Programs pass these off as a matter of course, which is not worth a notice.
        idle = value is False and (flag.notice or flag.kind.takes != "switch")
        if value is not None and not idle:
            mentions.append(Given(flag, _words(name, flag, value)))
    return resolve_mentions(None, mentions, environ, expect_model_flag=True)


def look_up_keyword(name: str) -> Flag:
    if name not in KEYWORDS:
        raise UsageError(
            f"Unknown keyword {name_in(name)}.{suggestion(name, KEYWORDS)}",
            "The keywords are the flags of `stoker serve`, with underscores.",
        )
    return KEYWORDS[name]


def as_keywords(message: str) -> str:
    """A message about flags, as it reads to one who passed keywords."""

    def respell(match: re.Match[str]) -> str:
        return _keyword(match[0]) if _keyword(match[0]) in KEYWORDS else match[0]

    return re.sub(r"(?<![\w/-])--[a-z][a-z0-9-]*", respell, message)


def add_engine_flags(parser: Any) -> None:
    """To an argparse parser or group. A flag that is not given is None."""
    for flag in ENGINE_FLAGS:
        options: dict[str, Any] = {"type": partial(_typed, flag), "metavar": flag.kind.metavar}
        if flag.kind.takes == "switch":
            options = {"action": argparse.BooleanOptionalAction}
        elif flag.kind.takes != "one":
            options["nargs"] = "+" if flag.kind.takes == "many" else "?"
        shown = not flag.notice and flag.only is None
        parser.add_argument(*flag.names, help=flag.help if shown else argparse.SUPPRESS, **options)


def _typed(flag: Flag, text: str) -> object:
    """Programs compute with the numbers. All is checked later, when it comes back as a keyword."""
    try:
        value = flag.kind.read(text)
    except BadValue:
        return text
    return value if type(value) in (int, float) and not flag.kind.json else text


def _words(name: str, flag: Flag, value: Any) -> tuple[str, ...]:
    if callable(value):
        raise UsageError(f"{name} cannot be a function or a class.", "Pass a plain value.")
    if flag.kind.json and not isinstance(value, str):
        return (json.dumps(value, default=_jsonable),)
    if not isinstance(value, list | tuple | set):
        return (_word(value),)
    if flag.kind.takes == "many" or (flag.only is not None and not value):
        return tuple(map(_word, value))
    if flag.kind is COMMA_LIST:
        return (",".join(map(_word, value)),)
    raise UsageError(f"{name} takes one value, not a list.")


def _word(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    # A dtype is often given as torch's own.
    return str(value).removeprefix("torch.") if type(value).__module__ == "torch" else str(value)


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else _word(value)
