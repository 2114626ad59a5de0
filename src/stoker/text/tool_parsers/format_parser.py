"""Makes the tool parser of a `CallFormat`."""

from stoker.text.tool_parsers.call_format import CallFormat, JsonObject, NameAndJson, NameAndPairs
from stoker.text.tool_parsers.format_base import FormatToolParser
from stoker.text.tool_parsers.format_json import JsonObjectParser, NameAndJsonParser
from stoker.text.tool_parsers.format_pairs import NameAndPairsParser

_BASES: dict[type, type[FormatToolParser]] = {
    JsonObject: JsonObjectParser,
    NameAndJson: NameAndJsonParser,
    NameAndPairs: NameAndPairsParser,
}


def make_tool_parser(call_format: CallFormat) -> type[FormatToolParser]:
    """A parser class for this format, to be used as those in `TOOL_PARSERS` are."""
    base = _BASES[type(call_format.body)]
    return type(base.__name__, (base,), {"call_format": call_format, "body": call_format.body})
