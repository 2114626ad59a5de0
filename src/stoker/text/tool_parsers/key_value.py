"""The base of tool parsers whose arguments are key-value pairs, and the grammar of such pairs."""

from collections.abc import Callable, Mapping

from stoker.text.tool_parsers.abstract_tool_parser import ToolParser, repeat_call
from stoker.text.tool_parsers.lark_builder import LarkBuilder, declares_all_arguments
from stoker.text.tool_parsers.schemas import ANY_STRING
from stoker.text.tool_parsers.signatures import Parameter, list_signatures
from stoker.text.tool_parsers.tool import Tool, to_json

_ANY_KEY = r"/[A-Za-z_][A-Za-z0-9_]*/"


class KeyValueToolParser(ToolParser):
    """A parser that builds the JSON object of arguments from pairs that a model writes in turn."""

    @classmethod
    def make_factory(
        cls, tools: Mapping[str, Tool], num_earlier_calls: int = 0
    ) -> Callable[[], ToolParser]:
        for tool in tools.values():
            _ = tool.types  # Cache the types here, so that the event loop does not compute them.
        return super().make_factory(tools, num_earlier_calls)

    def start_call(self, name: str) -> None:
        super().start_call(name)
        self._keys: set[str] = set()  # Of the call's arguments so far.
        self._separator = ""
        self.emit_arguments("{")

    def emit_key(self, key: str) -> None:
        """Emit an argument's key. The caller emits its value next."""
        self.emit_arguments(f"{self._separator}{to_json(key)}: ")
        self._separator = ", "

    def is_expected_key(self, key: str) -> bool:
        """Whether the tool takes this argument, and the call does not have it yet."""
        is_declared = key in self.tool.properties or not self.tool.properties
        return is_declared and key not in self._keys

    def fit_string_argument(self, key: str, source: str, value: str) -> str:
        """The JSON `value`, or its source as a string if it is a number and the key takes none."""
        takes_only_strings = self.tool.types.get(key, set()) - {ANY_STRING, "null"} == {"string"}
        return to_json(source) if takes_only_strings and value[0] in "-0123456789" else value


def build_arguments_grammar(
    lark: LarkBuilder,
    tool: Tool,
    build_pair: Callable[[Parameter], str],
    separator: str = "",
    sorts_keys: bool = False,
) -> str:
    """A Lark expression for a tool's arguments. Optional ones may be left out.

    `build_pair` gives the expression for one key and its value. The order is the schema's, unless
    `sorts_keys` asks for that of Jinja's `dictsort`.
    """
    pairs: dict[tuple[str | None, int], str] = {}  # Options share most of their parameters.
    options = []
    for parameters in list_signatures(tool, lark.count_alternatives):
        if not tool.properties and not parameters and not declares_all_arguments(tool):
            options.append(f"({repeat_call(build_pair(Parameter(None)), separator, True)})?")
            continue
        if sorts_keys:
            parameters = sorted(parameters, key=lambda parameter: (parameter.key or "").lower())
        # Built from the last parameter back. `after` matches the remaining arguments when another
        # came before them, and `first` matches them when none did, so with no leading separator.
        after = first = '""'
        for parameter in reversed(parameters):
            cache_key = (parameter.key, id(parameter.schema))
            if cache_key not in pairs:
                pairs[cache_key] = build_pair(parameter)
            argument = pairs[cache_key]
            if parameter.required:
                first = lark.one_of([f"{argument} {after}"])
                after = lark.one_of([f"({separator} {argument}) {after}"])
            else:
                first = lark.one_of([f"{argument} {after}", first])
                after = lark.one_of([f"({separator} {argument})? {after}"])
        options.append(first)
    return lark.one_of(dict.fromkeys(options))


def build_key_grammar(lark: LarkBuilder, key: str | None) -> str:
    """A Lark expression for this key, or for any identifier if it is None."""
    return _ANY_KEY if key is None else lark.text(key)


def build_unquoted_value(
    lark: LarkBuilder, tool: Tool, parameter: Parameter, padding: str, end_tag: str
) -> str:
    """A Lark expression for a value and its closing tag, where a string has no quotes."""
    if "string" not in parameter.types:
        return f"{lark.argument(tool, parameter)} {lark.text(padding + end_tag)}"
    if restricted := lark.strict_string(tool, parameter, padding + end_tag):
        return restricted
    if ANY_STRING in parameter.types:
        return lark.until(end_tag)
    return lark.enum_value(tool, parameter, padding + end_tag)
