"""Makes the tool parser of a `CallFormat`."""

from stoker.text.tool_parsers.call_format import (
    CallFormat,
    JsonObject,
    NameAndJson,
    NameAndPairs,
    PythonCall,
)
from stoker.text.tool_parsers.format_base import FormatToolParser
from stoker.text.tool_parsers.format_json import JsonObjectParser, NameAndJsonParser
from stoker.text.tool_parsers.format_pairs import NameAndPairsParser
from stoker.text.tool_parsers.format_python import PythonCallParser

_BASES: dict[type, type[FormatToolParser]] = {
    JsonObject: JsonObjectParser,
    NameAndJson: NameAndJsonParser,
    NameAndPairs: NameAndPairsParser,
    PythonCall: PythonCallParser,
}


def make_tool_parser(call_format: CallFormat, *template_markers: str) -> type[FormatToolParser]:
    """A parser class for this format, which a template with all of these markers selects."""
    base = _BASES[type(call_format.body)]
    attributes = {
        "call_format": call_format,
        "body": call_format.body,
        "template_markers": template_markers,
    }
    return type(base.__name__, (base,), attributes)
