"""Formats `--help` from the tables of flags and environment variables."""

import json
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from stoker.args import arg_types
from stoker.args.base import Flag
from stoker.args.envs import ENV_VARS
from stoker.args.error_text import excerpt, join_with_or
from stoker.args.flags import FLAGS, GROUPS
from stoker.config import Config, ModelConfig
from stoker.errors import UsageError

_TOPICS = {**GROUPS, "environment": ENV_VARS}
_COMMON_FLAGS = (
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
_HELP_COLUMN = 34
_DEFAULTS = Config(model=ModelConfig(name=""))


def find_help_topic(argv: Sequence[str]) -> str | None:
    """Return the TOPIC of `--help=TOPIC`, "" for a bare `--help`, or None without either."""
    for word in argv:
        name, _, topic = word.partition("=")
        if name in ("-h", "--help"):
            return topic
    return None


def format_serve_help(topic: str) -> str:
    """Format the short help, one group of flags, or the flags that mention a word."""
    word = _normalize(topic)
    if not word:
        return _format_short_help()
    if word in _TOPICS:
        return _format_section(word, _TOPICS[word])
    sections = [
        _format_section(title, found)
        for title, flags in _TOPICS.items()
        if (found := [flag for flag in flags if word == "all" or _mentions(flag, word)])
    ]
    if not sections:
        raise UsageError(
            f"No flag mentions {excerpt(topic)}.",
            f"Try --help= with {join_with_or(['all', *_TOPICS])}.",
        )
    return "\n\n".join(sections)


def format_command_help(description: str, flags: Iterable[Flag]) -> str:
    """Format the help of a command that adds `flags` to those of `stoker serve`."""
    return f"{description}\n\n{_format_section('flags', flags)}"


def _format_short_help() -> str:
    by_name = {flag.name: flag for flag in FLAGS}
    return "\n".join(
        [
            "Usage: stoker serve MODEL [flags]",
            "",
            "Serves MODEL, a model id or a directory, over the OpenAI API. Flags are vLLM's.",
            "",
            _format_section("common", (by_name[name] for name in _COMMON_FLAGS)),
            "",
            "More:",
            _format_row("--help=GROUP", ", ".join(_TOPICS)),
            _format_row("--help=WORD", "Flags that mention a word"),
            _format_row("--help=all", "Everything"),
        ]
    )


def _normalize(text: str) -> str:
    return text.lower().replace("_", "-")


def _mentions(flag: Flag, word: str) -> bool:
    return word in _normalize(" ".join((*flag.names, flag.help)))


def _format_section(title: str, flags: Iterable[Flag]) -> str:
    return "\n".join(
        [
            f"{title.capitalize()}:",
            *(_format_row(_format_usage(f), _format_description(f)) for f in flags),
        ]
    )


def _format_row(left: str, right: str) -> str:
    """Format two columns. The right one wraps, and starts a new line if the left is too wide."""
    width = min(max(shutil.get_terminal_size((100, 24)).columns, 70), 110)
    lines = textwrap.wrap(right, width - _HELP_COLUMN, break_on_hyphens=False)
    head = f"  {left}  ".ljust(_HELP_COLUMN)
    first = [head + lines.pop(0)] if len(head) == _HELP_COLUMN else [head.rstrip()]
    return "\n".join(first + [" " * _HELP_COLUMN + line for line in lines])


def _format_usage(flag: Flag) -> str:
    """Format a flag's names and the value that it takes."""
    arg_type = flag.arg_type
    if not flag.name.startswith("-"):
        return f"{flag.name}={arg_type.metavar or '1'}" if flag.config_path else flag.name
    names = ", ".join(flag.names)
    if arg_type is arg_types.SWITCH and _default_value(flag):
        return f"--[no-]{names[2:]}"
    if arg_type.arity == "switch" or flag.ignore_reason or flag.is_refused:
        return names
    return (
        f"{names} {arg_type.metavar} ..."
        if arg_type.arity == "many"
        else f"{names} {arg_type.metavar}"
    )


def _format_description(flag: Flag) -> str:
    """Format a flag's help text with its default, or say that it is ignored or refused."""
    if flag.allowed_values is not None:
        allowed = [
            str(value) for value in flag.allowed_values if not isinstance(value, bool | dict)
        ]
        condition = f" unless {join_with_or(allowed)}" if allowed else ""
        return f"Refused{condition}. {flag.help}"
    if flag.ignore_reason:
        return f"Ignored: {flag.ignore_reason}"
    default = _default_value(flag)
    if isinstance(default, bool):
        default = "on" if default and flag.arg_type is arg_types.SWITCH else None
    elif isinstance(default, tuple) and default:
        default = json.dumps(default)
    return f"{flag.help} (default: {default})" if default else flag.help


def _default_value(flag: Flag) -> Any:
    value: Any = _DEFAULTS
    for field in flag.config_path.split("."):
        value = getattr(value, field, None)
    return value
