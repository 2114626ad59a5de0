"""An engine's settings as one object, for programs that build them before they start it."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, Self, TypeVar

from stoker.cli.keywords import ENGINE_FLAGS, KEYWORDS, add_engine_flags, look_up_keyword
from stoker.offline.params import as_arguments

P = TypeVar("P")


class _Settings:
    def __init__(self, model: Any = None, **keywords: Any) -> None:
        with as_arguments():
            for name in keywords:
                look_up_keyword(name)
        vars(self).update(keywords, model=model)

    def __repr__(self) -> str:
        shown = [
            f"{name}={'<secret>' if KEYWORDS[name].kind.secret else repr(value)}"
            for name, value in self.keywords().items()
            if value is not None
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in KEYWORDS}

    @staticmethod
    def add_cli_args(parser: P) -> P:
        add_engine_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """The program's own flags are passed over."""
        given = vars(args).items()
        return cls(**{name: value for name, value in given if KEYWORDS.get(name) in ENGINE_FLAGS})


# A field for each keyword, since programs call dataclasses.asdict and replace on it.
_Fields: Any = dataclasses.make_dataclass(
    "_Fields", [(name, Any, None) for name in KEYWORDS], bases=(_Settings,), init=False, repr=False
)


class EngineArgs(_Fields):  # type: ignore[misc]
    """The keywords of `LLM`. None leaves a default in place."""


class AsyncEngineArgs(EngineArgs):
    pass


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes --max_model_len for --max-model-len."""

    def _parse_known_args(self, arg_strings: Sequence[str], *rest: Any, **named: Any) -> Any:
        def respell(flag: re.Match[str]) -> str:
            return flag[0] if flag[0] in self._option_string_actions else flag[0].replace("_", "-")

        words = [re.sub(r"^--[\w-]+", respell, word) for word in arg_strings]
        return super()._parse_known_args(words, *rest, **named)
