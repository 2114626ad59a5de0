"""Writing a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping

from stoker.errors import RequestError
from stoker.text.calls.tool import Schema, Tool

MAX_CHARACTERS = 4_000_000

# As templates write JSON. Free white space lets a weak model write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Lark:
    """Each method gives an expression, and adds the rules that it needs."""

    def __init__(self, tag_ids: Mapping[str, int]) -> None:
        self.tag_ids = tag_ids
        self._tags = re.compile(f"({'|'.join(map(re.escape, tag_ids)) or '(?!)'})")
        self._rules: dict[str, str] = {}
        self._size = 0

    def source(self, start: str) -> str:
        rules = (name + definition for definition, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def text(self, text: str) -> str:
        """A tag that is one token is named by its id, since no string matches such a token."""
        pieces = filter(None, self._tags.split(text))
        return " ".join(
            f"<[{self.tag_ids[p]}]>" if p in self.tag_ids else _quoted(p) for p in pieces
        )

    def either(self, options: Iterable[str]) -> str:
        return self._rule(f": {' | '.join(options)}")

    def until(self, tag: str) -> str:
        """Any text, and then the tag."""
        if tag not in self.tag_ids:
            return self._rule(f"[suffix={_quoted(tag)}]: /(?s:.*)/")
        return f"{self._without(tag)}? {self.text(tag)}"

    def text_or(self, calls: str, opener: str, other_tags: Iterable[int]) -> str:
        """Any text, which from an `opener` on must be `calls`. Those start with the opener."""
        text = f"{self._without(opener)}?"
        tags = " | ".join(f"<[{tag}]>" for tag in other_tags)
        before = f"({text} ({tags}))* " if tags else ""
        if opener in self.tag_ids:
            return f"{before}{text} ({calls})?"
        # The lexer never goes back, so the opener must end the text's own lexeme.
        quoted = _quoted(opener).removesuffix('"')
        assert calls.startswith(quoted), calls
        return before + self.either([text, f'{self.until(opener)} "{calls.removeprefix(quoted)}'])

    def json(self, schema: Schema) -> str:
        return self._rule(f": %json {json.dumps(schema)}")

    def arguments(self, tool: Tool) -> str:
        # A model that is forced to call would otherwise be free to invent arguments for ever.
        closed = {"additionalProperties": False} if lists_arguments(tool) else {}
        return self._of(tool, closed | tool.parameters | {"type": "object"})

    def argument(self, tool: Tool, given: object) -> str:
        """One argument's schema, with what it may refer to."""
        schema = given if isinstance(given, dict) else {}
        if '"$ref"' in json.dumps(schema):
            moved = json.dumps(schema | {"$defs": {"root": tool.parameters}})
            schema = json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._of(tool, schema)

    def _without(self, tag: str) -> str:
        escaped = re.escape(tag).replace("/", r"\/")
        return self._rule(f": /(?s:.+)/ & ~/(?s:.*){escaped}(?s:.*)/", "TEXT")

    def _of(self, tool: Tool, schema: Schema) -> str:
        """Unless the tool is strict, a keyword that cannot be enforced is passed over."""
        options = _LAYOUT | dict.fromkeys(("lenient", "coerce_one_of"), not tool.strict)
        return self.json(schema | {"x-guidance": options})

    def _rule(self, definition: str, stem: str = "rule") -> str:
        self._size += len(definition)
        if self._size > MAX_CHARACTERS:
            raise RequestError(
                f"The grammar for these tools has more than {MAX_CHARACTERS:,} characters.",
                "Send fewer tools, or name one in tool_choice.",
                param="tools",
            )
        return self._rules.setdefault(definition, f"{stem}_{len(self._rules)}")


def lists_arguments(tool: Tool) -> bool:
    """Whether `properties` has all the arguments that the schema speaks of."""
    schema = tool.parameters
    others = ("$ref", "anyOf", "oneOf", "allOf", "patternProperties", "additionalProperties")
    required = schema.get("required")
    named = not isinstance(required, list) or all(str(key) in tool.properties for key in required)
    return named and not any(schema.get(key, False) is not False for key in others)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
