"""Chat templates, rendered in a sandbox with the helpers that transformers gives them."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser

from stoker.checkpoint.files import read_model_text, read_object
from stoker.errors import CheckpointError
from stoker.text.render_budget import BudgetedSandbox, RenderBudget, current_budget

Message = dict[str, Any]

_SURROGATE = re.compile("[\ud800-\udfff]")


def without_surrogates(text: str) -> str:
    return _SURROGATE.sub("\ufffd", text)


class TemplateFailed(Exception):
    """A template could not be compiled, or objected to a conversation."""


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's turns for training, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Jinja's own filter escapes HTML and sorts keys, and models were trained on neither.
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return current_budget.get().join(encoder.iterencode(value))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_JINJA = BudgetedSandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
)
_JINJA.filters["tojson"] = _tojson
_JINJA.globals["raise_exception"] = _refuse
_JINJA.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self.source = source
        self._variables = dict(variables)
        try:
            self._template = _JINJA.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateFailed(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise TemplateFailed("it is nested too deeply") from None

    def render(
        self, messages: Sequence[Message], /, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        context = self._variables | {"tools": None, "documents": None} | variables
        context |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            size = len(json.dumps(context, ensure_ascii=False, separators=(",", ":"), default=str))
            current_budget.set(budget := RenderBudget(size))
            # Arguments of earlier tool calls are JSON within JSON, and can hide half an emoji.
            return without_surrogates(budget.join(self._template.generate(context)))
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateFailed(str(error) or type(error).__name__) from None


def load_template(
    folder: Path, variables: Mapping[str, str], source: str | None = None
) -> ChatTemplate | None:
    """The operator's template if there is one, or else the model's own."""
    source = source or _find_source(folder)
    try:
        return ChatTemplate(source, variables) if source else None
    except TemplateFailed as error:
        raise CheckpointError(
            f"The chat template is not valid Jinja: {error}.",
            "Pass a working one with --chat-template.",
        ) from None


def _find_source(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_model_text(path)
    for name in ("chat_template.json", "tokenizer_config.json"):
        source = read_object(folder / name, optional=True).get("chat_template")
        if isinstance(source, list):
            source = next((t["template"] for t in source if t.get("name") == "default"), None)
        if isinstance(source, str):
            return source
    return None
