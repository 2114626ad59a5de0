"""Chat templates, rendered in a sandbox with the helpers that transformers gives them."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser

from stoker.checkpoint.files import read_json_object, read_model_text
from stoker.errors import CheckpointError, UsageError
from stoker.text.render_budget import BudgetedSandbox, RenderBudget, current_budget

Message = dict[str, Any]

_NAMES = ("default", "tool_use")  # Of a checkpoint's templates, those that a request can reach.
_JSON_ENTRY = re.compile(r'"chat_template"\s*:')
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
    def __init__(
        self, source: str, variables: Mapping[str, str], for_tools: "ChatTemplate | None" = None
    ) -> None:
        self.source = source
        self.for_tools = for_tools  # The checkpoint's `tool_use` template, if it has one.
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
    sources = _given_sources(source) if source else _own_sources(folder)
    tool_use = sources.get("tool_use")
    if not (default := sources.get("default") or tool_use):
        return None
    try:
        for_tools = ChatTemplate(tool_use, variables) if tool_use else None
        return ChatTemplate(default, variables, for_tools)
    except TemplateFailed as error:
        raise CheckpointError(
            f"The chat template is not valid Jinja: {error}.",
            "Pass a working one with --chat-template.",
        ) from None


def _given_sources(text: str) -> dict[str, str]:
    """Jinja, or JSON that holds it: a chat_template.json, a tokenizer_config.json or a string."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _JSON_ENTRY.search(text):  # It would pass as Jinja, with the JSON in every prompt.
            raise UsageError(f"--chat-template is not valid JSON: {error}.") from None
        return {"default": text}
    sources = _named(value.get("chat_template") if isinstance(value, dict) else value)
    if not sources:
        raise UsageError(
            "--chat-template is JSON with no template in it.",
            'Give Jinja, or JSON that has it under "chat_template".',
        )
    return sources


def _own_sources(folder: Path) -> dict[str, str]:
    """By name. As in transformers, Jinja files win over what the JSON files hold."""
    paths = {name: folder / "additional_chat_templates" / f"{name}.jinja" for name in _NAMES}
    if (main := folder / "chat_template.jinja").exists():
        paths["default"] = main
    files = {name: read_model_text(path) for name, path in paths.items() if path.exists()}
    if "default" not in files:
        for name in ("chat_template.json", "tokenizer_config.json"):
            files = (
                _named(read_json_object(folder / name, optional=True).get("chat_template")) | files
            )
    return files


def _named(value: object) -> dict[str, str]:
    """A `chat_template` entry is one template, a list of named ones, or a mapping of them."""
    if isinstance(value, list):
        value = {str(t.get("name")): t.get("template") for t in value if isinstance(t, dict)}
    named = value if isinstance(value, dict) else {"default": value}
    return {name: text for name in _NAMES if isinstance(text := named.get(name), str) and text}
