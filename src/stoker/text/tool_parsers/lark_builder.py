"""Builds grammars for tool calls in llguidance's Lark syntax."""

import json
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import NoReturn

from stoker.errors import RequestError
from stoker.ipc.engine_messages import SCHEMA_OWNER_KEYWORD, UNQUOTED_KEYWORD
from stoker.text.lark_literals import literal
from stoker.text.tool_parsers.schemas import ANY_STRING, COMBINATORS, Schema, enum_values, get_list
from stoker.text.tool_parsers.signatures import Parameter
from stoker.text.tool_parsers.tool import Tool, to_json

MAX_CHARACTERS = 1_000_000
# A limit on the schema nodes read to list unquoted strings' values and the options of unions.
MAX_ALTERNATIVES = 100_000

_STRING_CONSTRAINTS = {"pattern", "format", "minLength", "maxLength", "enum", "const", "not"}

# JSON is laid out as chat templates write it. Given free white space, a weak model may write
# nothing else.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LarkBuilder:
    """Collects the rules of one grammar, within limits on its size.

    Most methods return a Lark expression, and add the rules that it needs.
    """

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self.tag_ids = tag_ids
        longest_first = sorted(tag_ids, key=len, reverse=True)
        self._tags = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: dict[str, str] = {}  # Each rule's name, by its definition.
        self._num_characters = 0
        self._num_alternatives = 0
        self._cache: dict[Hashable, str] = {}  # Expressions that were costly to build.

    def source(self, start: str) -> str:
        """The text of the whole grammar, with `start` as its start rule."""
        rules = (name + definition for definition, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def text(self, text: str) -> str:
        """Exactly this text. A tag that is one token is named by id: no string matches it."""
        pieces = filter(None, self._tags.split(text))
        return " ".join(
            f"<[{self.tag_ids[piece]}]>" if piece in self.tag_ids else literal(piece)
            for piece in pieces
        )

    def one_of(self, options: Iterable[str]) -> str:
        """Any one of these expressions."""
        return self._add_rule(f": {' | '.join(options)}")

    def until(self, tag: str) -> str:
        """Any text, and then the tag."""
        head = self._tags.split(tag)[0]  # What comes before the first token that is named by id.
        if head == tag:
            return self._add_rule(f"[suffix={literal(tag)}]: /(?s:.*)/")
        text = f"{self.text_without(tag)}?"
        if head:  # The lexer never backtracks, so this must end the text's own lexeme.
            text = self._add_rule(f": {text} {literal(head)}", "TEXT")
        return f"{text} {self.text(tag.removeprefix(head))}"

    def text_without(self, tag: str) -> str:
        """Any non-empty text that does not contain the tag."""
        escaped = _escape_for_lark(re.escape(tag))
        return self._add_rule(f": /(?s:.+)/ & ~/(?s:.*){escaped}(?s:.*)/", "TEXT")

    def text_or_calls(self, calls: str, start_tag: str, other_tag_ids: Iterable[int]) -> str:
        """Any text, which from a `start_tag` on must match `calls`.

        `calls` begins with that tag. The text may contain the special tokens `other_tag_ids`.
        """
        text = f"{self.text_without(start_tag)}?"
        tags = " | ".join(f"<[{tag}]>" for tag in other_tag_ids)
        before = f"({text} ({tags}))* " if tags else ""
        if start_tag in self.tag_ids:
            return f"{before}{text} ({calls})?"
        # The lexer never backtracks, so the start tag must end the text's own lexeme.
        quoted = literal(start_tag).removesuffix('"')
        assert calls.startswith(quoted), calls
        return before + self.one_of(
            [text, f'{self.until(start_tag)} "{calls.removeprefix(quoted)}']
        )

    def text_except(self, pattern: str) -> str:
        """Any text, possibly none, that does not begin with a match of the pattern."""
        escaped = _escape_for_lark(pattern)
        return self._add_rule(f": /(?s:.+)/ & ~/(?s:{escaped})(?s:.*)/", "TEXT") + "?"

    def json(self, schema: Schema) -> str:
        """JSON that matches the schema."""
        return self._add_rule(f": %json {json.dumps(schema)}")

    def arguments(self, tool: Tool) -> str:
        """The JSON object of a tool's arguments."""
        # A model that is forced to call could otherwise invent arguments without end.
        no_extra_keys = {"additionalProperties": False} if declares_all_arguments(tool) else {}
        return self._tool_json(tool, no_extra_keys | tool.parameters | {"type": "object"})

    def argument(self, tool: Tool, parameter: Parameter) -> str:
        """One argument's value, as JSON."""
        argument_schema = parameter.schema
        if not isinstance(argument_schema, dict):
            return self._tool_json(tool, {})
        cache_key = (tool.name, json.dumps(tool.resolver.fragment(argument_schema).schema))
        if cache_key not in self._cache:
            self._cache[cache_key] = self._tool_json(
                tool, self._make_standalone(tool, argument_schema), parameter.key
            )
        return self._cache[cache_key]

    def strict_string(self, tool: Tool, parameter: Parameter, suffix: str) -> str | None:
        """An unquoted string and the suffix. None unless a strict tool restricts that string."""
        if not tool.strict or not parameter.types <= {"string", ANY_STRING, "null"}:
            return None
        argument_schema = parameter.schema
        cache_key = (tool.name, json.dumps(tool.resolver.fragment(argument_schema).schema), suffix)
        if cache_key not in self._cache:
            parts = list(tool.resolver.parts(argument_schema))
            self.count_alternatives(len(parts))
            if all(map(_STRING_CONSTRAINTS.isdisjoint, parts)):
                return None
            annotations = {
                UNQUOTED_KEYWORD: True,
                SCHEMA_OWNER_KEYWORD: _describe_owner(tool, parameter.key),
            }
            schema = json.dumps(self._make_standalone(tool, argument_schema) | annotations)
            value = self._add_rule(f": %json {schema}", "TEXT")
            head = self._tags.split(suffix)[0]
            if head == suffix:
                self._cache[cache_key] = self._add_rule(f"[suffix={literal(suffix)}]: {value}")
            else:
                if head:
                    value = self._add_rule(f": {value} {literal(head)}", "TEXT")
                self._cache[cache_key] = f"{value} {self.text(suffix.removeprefix(head))}"
        return self._cache[cache_key]

    def enum_value(self, tool: Tool, parameter: Parameter, suffix: str) -> str:
        """One of an argument's enum or const values, with strings unquoted, and the suffix."""
        parts = list(tool.resolver.parts(parameter.schema))
        num_children = sum(len(get_list(part, each)) for part in parts for each in COMBINATORS)
        self.count_alternatives(len(parts) + num_children)
        parts = [part for part in parts if enum_values(part)]
        is_nullable = "null" in parameter.types
        cache_key = (suffix, is_nullable, *map(id, parts))
        if cache_key not in self._cache:
            values = [value for part in parts for value in enum_values(part)]
            if is_nullable:
                values.append(None)
            self.count_alternatives(len(values))
            texts = (value if isinstance(value, str) else to_json(value) for value in values)
            self._cache[cache_key] = self.one_of(self.text(text + suffix) for text in texts)
        return self._cache[cache_key]

    def count_alternatives(self, count: int) -> None:
        """Add to the work done for this grammar. Raises RequestError past the limit."""
        self._num_alternatives += count
        if self._num_alternatives > MAX_ALTERNATIVES:
            _raise_too_large(f"{MAX_ALTERNATIVES:,} alternatives")

    def _make_standalone(self, tool: Tool, argument: object) -> Schema:
        """One argument's schema, with only the definitions that it refers to, directly or not."""
        own = tool.resolver.fragment(argument)
        definitions = {}
        size = 0
        targets = list(own.targets.items())
        for name, target in targets:
            if name not in definitions:
                fragment = tool.resolver.fragment(target)
                size += fragment.characters
                self._check_size(size)
                definitions[name] = fragment.schema
                targets += fragment.targets.items()
        schema: Schema = own.schema
        return schema | {"$defs": definitions} if definitions else schema

    def _tool_json(self, tool: Tool, schema: Schema, key: str | None = None) -> str:
        """JSON for a schema of this tool. Malformed keywords are ignored unless it is strict."""
        if not tool.strict:
            return self.json(schema | {"x-guidance": _JSON_LAYOUT | {"lenient": True}})
        return self.json(
            schema | {"x-guidance": _JSON_LAYOUT, SCHEMA_OWNER_KEYWORD: _describe_owner(tool, key)}
        )

    def _add_rule(self, definition: str, prefix: str = "rule") -> str:
        """Add a rule, unless the grammar already has its definition, and return its name."""
        if definition not in self._rules:
            self._check_size(len(definition))
            self._num_characters += len(definition)
            self._rules[definition] = f"{prefix}_{len(self._rules)}"
        return self._rules[definition]

    def _check_size(self, added: int) -> None:
        if self._num_characters + added > MAX_CHARACTERS:
            _raise_too_large(f"{MAX_CHARACTERS:,} characters")


def _escape_for_lark(pattern: str) -> str:
    """A pattern from `re.escape` as it goes between slashes, and on one line."""
    return pattern.replace("/", r"\/").replace("\\\n", r"\n").replace("\\\r", r"\r")


def _describe_owner(tool: Tool, key: str | None) -> str:
    """How error messages name a tool's schema, or the schema of one of its parameters."""
    what = "parameters" if key is None else f"parameter {literal(key)}"
    return f"the {what} of {literal(tool.name)}"


def _raise_too_large(limit: str) -> NoReturn:
    raise RequestError(
        f"The grammar for these tools has more than {limit}.",
        "Send fewer tools, or name one in tool_choice.",
        param="tools",
    )


def declares_all_arguments(tool: Tool) -> bool:
    """Whether `properties` declares every argument that the tool's schema allows or requires."""
    schema = tool.parameters
    others = ("$ref", "anyOf", "oneOf", "allOf", "patternProperties", "additionalProperties")
    required = schema.get("required")
    declares_required = not isinstance(required, list) or all(
        str(key) in tool.properties for key in required
    )
    return declares_required and not any(schema.get(key, False) is not False for key in others)
