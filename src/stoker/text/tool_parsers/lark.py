"""Writing a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import NoReturn

from stoker.errors import RequestError
from stoker.ipc.engine_messages import SCHEMA_OWNER_KEYWORD, UNQUOTED_KEYWORD
from stoker.text.literals import literal
from stoker.text.tool_parsers.schemas import ANY_STRING, COMBINING, Schema, listed, values_of
from stoker.text.tool_parsers.signatures import Parameter
from stoker.text.tool_parsers.tool import Tool, to_json

MAX_CHARACTERS = 1_000_000
# Those read to list the values of arguments that are bare strings, and the options of unions.
MAX_ALTERNATIVES = 100_000

_RESTRICTING = {"pattern", "format", "minLength", "maxLength", "enum", "const", "not"}

# As templates write JSON. Free white space lets a weak model write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self.tag_ids = tag_ids
        self._tags = re.compile(f"({'|'.join(map(re.escape, tag_ids)) or '(?!)'})")
        self._rules: dict[str, str] = {}
        self._size = self._alternatives = 0
        self._known: dict[Hashable, str] = {}  # Expressions that were costly to make.

    def source(self, start: str) -> str:
        rules = (name + definition for definition, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def text(self, text: str) -> str:
        """A tag that is one token is named by its id, since no string matches such a token."""
        pieces = filter(None, self._tags.split(text))
        return " ".join(
            f"<[{self.tag_ids[p]}]>" if p in self.tag_ids else literal(p) for p in pieces
        )

    def either(self, options: Iterable[str]) -> str:
        return self._rule(f": {' | '.join(options)}")

    def until(self, tag: str) -> str:
        """Any text, and then the tag."""
        if tag not in self.tag_ids:
            return self._rule(f"[suffix={literal(tag)}]: /(?s:.*)/")
        return f"{self._without(tag)}? {self.text(tag)}"

    def text_or(self, calls: str, opener: str, other_tags: Iterable[int]) -> str:
        """Any text, which from an `opener` on must be `calls`. Those start with the opener."""
        text = f"{self._without(opener)}?"
        tags = " | ".join(f"<[{tag}]>" for tag in other_tags)
        before = f"({text} ({tags}))* " if tags else ""
        if opener in self.tag_ids:
            return f"{before}{text} ({calls})?"
        # The lexer never goes back, so the opener must end the text's own lexeme.
        quoted = literal(opener).removesuffix('"')
        assert calls.startswith(quoted), calls
        return before + self.either([text, f'{self.until(opener)} "{calls.removeprefix(quoted)}'])

    def text_except(self, pattern: str) -> str:
        """Any text, possibly none, that does not begin with a match of the pattern."""
        escaped = pattern.replace("/", r"\/")
        return self._rule(f": /(?s:.+)/ & ~/(?s:{escaped})(?s:.*)/", "TEXT") + "?"

    def json(self, schema: Schema) -> str:
        return self._rule(f": %json {json.dumps(schema)}")

    def arguments(self, tool: Tool) -> str:
        # A model that is forced to call would otherwise be free to invent arguments for ever.
        closed = {"additionalProperties": False} if lists_arguments(tool) else {}
        return self._of(tool, closed | tool.parameters | {"type": "object"})

    def argument(self, tool: Tool, parameter: Parameter) -> str:
        given = parameter.schema
        if not isinstance(given, dict):
            return self._of(tool, {})
        known = (tool.name, json.dumps(tool.references.fragment(given).schema))
        if known not in self._known:
            self._known[known] = self._of(tool, self._standalone(tool, given), parameter.key)
        return self._known[known]

    def strict_string(self, tool: Tool, parameter: Parameter, suffix: str) -> str | None:
        """A string without quotes and then the suffix, if a strict tool restricts that string."""
        if not tool.strict or not parameter.types <= {"string", ANY_STRING, "null"}:
            return None
        given = parameter.schema
        known = (tool.name, json.dumps(tool.references.fragment(given).schema), suffix)
        if known not in self._known:
            parts = list(tool.references.parts(given))
            self.count_alternatives(len(parts))
            if all(map(_RESTRICTING.isdisjoint, parts)):
                return None
            marks = {UNQUOTED_KEYWORD: True, SCHEMA_OWNER_KEYWORD: _owner(tool, parameter.key)}
            schema = json.dumps(self._standalone(tool, given) | marks)
            value = self._rule(f": %json {schema}", "TEXT")
            if suffix in self.tag_ids:
                self._known[known] = f"{value} {self.text(suffix)}"
            else:
                self._known[known] = self._rule(f"[suffix={literal(suffix)}]: {value}")
        return self._known[known]

    def listed_value(self, tool: Tool, parameter: Parameter, suffix: str) -> str:
        """One of the values that an argument's schema lists, with no quotes around a string."""
        parts = list(tool.references.parts(parameter.schema))
        links = sum(len(listed(part, each)) for part in parts for each in COMBINING)
        self.count_alternatives(len(parts) + links)
        parts, nullable = [part for part in parts if values_of(part)], "null" in parameter.types
        known = (suffix, nullable, *map(id, parts))
        if known not in self._known:
            values = [value for part in parts for value in values_of(part)]
            if nullable:
                values.append(None)
            self.count_alternatives(len(values))
            texts = (value if isinstance(value, str) else to_json(value) for value in values)
            self._known[known] = self.either(self.text(text + suffix) for text in texts)
        return self._known[known]

    def count_alternatives(self, count: int) -> None:
        self._alternatives += count
        if self._alternatives > MAX_ALTERNATIVES:
            _too_large(f"{MAX_ALTERNATIVES:,} alternatives")

    def _standalone(self, tool: Tool, argument: object) -> Schema:
        """One argument's schema, with only the definitions that it leads to."""
        own = tool.references.fragment(argument)
        definitions, size, targets = {}, 0, list(own.targets.items())
        for name, target in targets:
            if name not in definitions:
                fragment = tool.references.fragment(target)
                size += fragment.characters
                self._check_size(size)
                definitions[name] = fragment.schema
                targets += fragment.targets.items()
        schema: Schema = own.schema
        return schema | {"$defs": definitions} if definitions else schema

    def _without(self, tag: str) -> str:
        escaped = re.escape(tag).replace("/", r"\/")
        return self._rule(f": /(?s:.+)/ & ~/(?s:.*){escaped}(?s:.*)/", "TEXT")

    def _of(self, tool: Tool, schema: Schema, key: str | None = None) -> str:
        """Unless the tool is strict, a keyword that is malformed is passed over."""
        if not tool.strict:
            return self.json(schema | {"x-guidance": _LAYOUT | {"lenient": True}})
        return self.json(schema | {"x-guidance": _LAYOUT, SCHEMA_OWNER_KEYWORD: _owner(tool, key)})

    def _rule(self, definition: str, stem: str = "rule") -> str:
        if definition not in self._rules:
            self._check_size(len(definition))
            self._size += len(definition)
            self._rules[definition] = f"{stem}_{len(self._rules)}"
        return self._rules[definition]

    def _check_size(self, added: int) -> None:
        if self._size + added > MAX_CHARACTERS:
            _too_large(f"{MAX_CHARACTERS:,} characters")


def _owner(tool: Tool, key: str | None) -> str:
    what = "parameters" if key is None else f"parameter {literal(key)}"
    return f"the {what} of {literal(tool.name)}"


def _too_large(limit: str) -> NoReturn:
    raise RequestError(
        f"The grammar for these tools has more than {limit}.",
        "Send fewer tools, or name one in tool_choice.",
        param="tools",
    )


def lists_arguments(tool: Tool) -> bool:
    """Whether `properties` has all the arguments that the schema speaks of."""
    schema = tool.parameters
    others = ("$ref", "anyOf", "oneOf", "allOf", "patternProperties", "additionalProperties")
    required = schema.get("required")
    named = not isinstance(required, list) or all(str(key) in tool.properties for key in required)
    return named and not any(schema.get(key, False) is not False for key in others)
