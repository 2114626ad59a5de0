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

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # Templates read any of these.

_TEMPLATE_NAMES = (
    "default",
    "tool_use",
)  # The named templates of a checkpoint that requests can use.
_JSON_ENTRY = re.compile(r'"chat_template"\s*:')
_SURROGATE = re.compile("[\ud800-\udfff]")


def without_surrogates(text: str) -> str:
    """Replace lone surrogates, which UTF-8 cannot encode, with U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)


class TemplateFailed(Exception):
    """A chat template could not be compiled, or raised an error for a conversation."""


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


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


_JINJA = BudgetedSandbox(
    trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
)
_JINJA.filters["tojson"] = _tojson
_JINJA.globals["raise_exception"] = _raise_exception
_JINJA.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    """A compiled Jinja chat template. `variables` are given to every rendering."""

    def __init__(
        self,
        source: str,
        variables: Mapping[str, str],
        tool_use_template: "ChatTemplate | None" = None,
    ) -> None:
        self.source = source
        # The checkpoint's `tool_use` template, if it has one.
        self.tool_use_template = tool_use_template
        self._variables = dict(variables)
        try:
            self._template = _JINJA.compile_template(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateFailed(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise TemplateFailed("it is nested too deeply") from None

    def render(
        self, messages: Sequence[Message], /, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """Render the messages as they are, within a `RenderBudget`. Raises TemplateFailed."""
        context = self._variables | {"tools": None, "documents": None} | variables
        context |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        try:
            size = len(json.dumps(context, ensure_ascii=False, separators=(",", ":"), default=str))
            budget = RenderBudget(size)
            current_budget.set(budget)
            # Earlier tool calls' arguments are JSON within JSON, and can hold lone surrogates.
            return without_surrogates(budget.join(self._template.generate(context)))
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateFailed(str(error) or type(error).__name__) from None


def load_template(
    directory: Path, variables: Mapping[str, str], source: str | None = None
) -> ChatTemplate | None:
    """Compile `source` (--chat-template) if given, or else the model's template, if it has one."""
    sources = _parse_flag_templates(source) if source else _read_model_templates(directory)
    tool_use = sources.get("tool_use")
    if not (default := sources.get("default") or tool_use):
        return None
    try:
        tool_use_template = ChatTemplate(tool_use, variables) if tool_use else None
        return ChatTemplate(default, variables, tool_use_template)
    except TemplateFailed as error:
        if source:
            raise UsageError(f"--chat-template is not valid Jinja: {error}.") from None
        raise CheckpointError(
            f"The chat template is not valid Jinja: {error}.",
            "Pass a working one with --chat-template.",
        ) from None


def _parse_flag_templates(text: str) -> dict[str, str]:
    """The templates in --chat-template, by name.

    It is Jinja, or JSON that holds it: a chat_template.json, a tokenizer_config.json or a string.
    """
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _JSON_ENTRY.search(text):  # It would pass as Jinja, with the JSON in every prompt.
            raise UsageError(f"--chat-template is not valid JSON: {error}.") from None
        return {"default": text}
    sources = _parse_template_entry(
        value.get("chat_template") if isinstance(value, dict) else value
    )
    if not sources:
        raise UsageError(
            "--chat-template is JSON with no template in it.",
            'Give Jinja, or JSON that has it under "chat_template".',
        )
    return sources


def _read_model_templates(directory: Path) -> dict[str, str]:
    """The model's templates, by name. As in transformers, Jinja files override JSON files."""
    paths = {
        name: directory / "additional_chat_templates" / f"{name}.jinja" for name in _TEMPLATE_NAMES
    }
    if (main := directory / "chat_template.jinja").exists():
        paths["default"] = main
    files = {name: read_model_text(path) for name, path in paths.items() if path.exists()}
    if "default" not in files:
        for name in ("chat_template.json", "tokenizer_config.json"):
            files = (
                _parse_template_entry(
                    read_json_object(directory / name, optional=True).get("chat_template")
                )
                | files
            )
    return files or _read_built_in_templates(directory)


def _read_built_in_templates(directory: Path) -> dict[str, str]:
    """Stoker's own chat template for the model's type, if that type is published without one."""
    model_type = read_json_object(directory / "config.json", optional=True).get("model_type")
    for path in Path(__file__).with_name("templates").glob("*.jinja"):
        if path.stem == model_type:
            return {"default": path.read_text(encoding="utf-8")}
    return {}


def _parse_template_entry(value: object) -> dict[str, str]:
    """The templates in a `chat_template` entry, which is one, a list of named ones or a mapping."""
    if isinstance(value, list):
        value = {str(t.get("name")): t.get("template") for t in value if isinstance(t, dict)}
    named = value if isinstance(value, dict) else {"default": value}
    return {
        name: text for name in _TEMPLATE_NAMES if isinstance(text := named.get(name), str) and text
    }
