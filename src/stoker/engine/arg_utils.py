"""`EngineArgs`: an engine's settings as one object, for programs that build them in advance."""

import argparse
import dataclasses
from typing import Any, Self, TypeVar

from stoker.args.keywords import ENGINE_FLAGS, KEYWORDS, add_engine_flags, look_up_keyword
from stoker.engine.model_config import ModelConfig
from stoker.errors import ExplainsMissingAttributes, as_invalid_argument

__all__ = ["AsyncEngineArgs", "EngineArgs"]

P = TypeVar("P")


class _EngineArgsMethods(ExplainsMissingAttributes):
    """The methods of `EngineArgs`, whose fields are generated from the flag table."""

    def __init__(self, model: Any = None, **keywords: Any) -> None:
        with as_invalid_argument():
            for name in keywords:
                look_up_keyword(name)
        vars(self).update(keywords, model=model)

    def __repr__(self) -> str:
        arguments = [
            f"{name}={'<secret>' if KEYWORDS[name].arg_type.is_secret else repr(value)}"
            for name, value in self.keywords().items()
            if value is not None
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def keywords(self) -> dict[str, Any]:
        """The fields that were set, as keyword arguments for `LLM`."""
        return {name: value for name, value in vars(self).items() if name in KEYWORDS}

    def create_model_config(self) -> ModelConfig:
        """The names of the model and its tokenizer. Only a running engine knows the rest."""
        keywords = self.keywords()
        return ModelConfig(keywords["model"], keywords.get("tokenizer") or keywords["model"])

    @staticmethod
    def add_cli_args(parser: P) -> P:
        """Add the engine's flags to a program's own argument parser."""
        add_engine_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Take the engine's flags from parsed arguments, and ignore the program's own."""
        given = vars(args).items()
        return cls(**{name: value for name, value in given if KEYWORDS.get(name) in ENGINE_FLAGS})


# Each keyword is a dataclass field, because programs call dataclasses.asdict and replace on it.
_EngineArgsFields: Any = dataclasses.make_dataclass(
    "_EngineArgsFields",
    [(name, Any, None) for name in KEYWORDS],
    bases=(_EngineArgsMethods,),
    init=False,
    repr=False,
)


class EngineArgs(_EngineArgsFields):  # type: ignore[misc]
    """The keyword arguments of `LLM`, as a dataclass. None means the default."""


class AsyncEngineArgs(EngineArgs):
    """The same as `EngineArgs`, under the name that vLLM uses for `AsyncLLM`."""
