"""`stoker serve --help`, written from the tables."""

import json
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from stoker.cli import kinds
from stoker.cli.flags import FLAGS, GROUPS
from stoker.cli.rows import Flag
from stoker.cli.variables import VARIABLES
from stoker.cli.wording import alternatives, excerpt
from stoker.config import Config, ModelConfig
from stoker.errors import UsageError

_TOPICS = {**GROUPS, "environment": VARIABLES}
_COMMON = (
    "--host",
    "--port",
    "--api-key",
    "--served-model-name",
    "--max-model-len",
    "--dtype",
    "--kv-cache-memory-bytes",
    "--max-num-seqs",
    "--chat-template",
    "--config",
)
_COLUMN = 34
_DEFAULTS = Config(model=ModelConfig(name=""))


def asked_topic(words: Sequence[str]) -> str | None:
    """None if no help is asked for, and the empty text for the short help."""
    for word in words:
        name, _, topic = word.partition("=")
        if name in ("-h", "--help"):
            return topic
    return None


def serve_help(topic: str) -> str:
    word = _folded(topic)
    if not word:
        return _short_help()
    if word in _TOPICS:
        return _section(word, _TOPICS[word])
    sections = [
        _section(title, found)
        for title, flags in _TOPICS.items()
        if (found := [flag for flag in flags if word == "all" or _mentions(flag, word)])
    ]
    if not sections:
        raise UsageError(
            f"No flag mentions {excerpt(topic)}.",
            f"Try --help= with {alternatives(['all', *_TOPICS])}.",
        )
    return "\n\n".join(sections)


def _short_help() -> str:
    by_name = {flag.name: flag for flag in FLAGS}
    return "\n".join(
        [
            "Usage: stoker serve MODEL [flags]",
            "",
            "Serves MODEL, a hub id or a folder, over the OpenAI API. Flags are vLLM's.",
            "",
            _section("common", (by_name[name] for name in _COMMON)),
            "",
            "More:",
            _row("--help=GROUP", ", ".join(_TOPICS)),
            _row("--help=WORD", "Flags that mention a word"),
            _row("--help=all", "Everything"),
        ]
    )


def _folded(text: str) -> str:
    return text.lower().replace("_", "-")


def _mentions(flag: Flag, word: str) -> bool:
    return word in _folded(" ".join((*flag.names, flag.help)))


def _section(title: str, flags: Iterable[Flag]) -> str:
    return "\n".join([f"{title.capitalize()}:", *(_row(_usage(f), _meaning(f)) for f in flags)])


def _row(left: str, right: str) -> str:
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 70), 110)
    lines = textwrap.wrap(right, width - _COLUMN, break_on_hyphens=False)
    head = f"  {left}  ".ljust(_COLUMN)
    first = [head + lines.pop(0)] if len(head) == _COLUMN else [head.rstrip()]
    return "\n".join(first + [" " * _COLUMN + line for line in lines])


def _usage(flag: Flag) -> str:
    kind = flag.kind
    if not flag.name.startswith("-"):
        return f"{flag.name}={kind.metavar or '1'}" if flag.sets else flag.name
    names = ", ".join(flag.names)
    if kind is kinds.SWITCH and _default(flag):
        return f"--[no-]{names[2:]}"
    if kind.takes == "switch" or flag.notice or flag.only is not None:
        return names
    return f"{names} {kind.metavar}{' ...' if kind.takes == 'many' else ''}"


def _meaning(flag: Flag) -> str:
    if flag.only is not None:
        allowed = [str(value) for value in flag.only if not isinstance(value, bool | dict)]
        return f"Refused{' unless ' + alternatives(allowed) if allowed else ''}. {flag.help}"
    if flag.notice:
        return f"Ignored: {flag.notice}"
    default = _default(flag)
    if isinstance(default, bool):
        default = "on" if default and flag.kind is kinds.SWITCH else None
    elif isinstance(default, tuple) and default:
        default = json.dumps(default)
    return f"{flag.help} (default: {default})" if default else flag.help


def _default(flag: Flag) -> Any:
    value: Any = _DEFAULTS
    for field in flag.sets.split("."):
        value = getattr(value, field, None)
    return value
