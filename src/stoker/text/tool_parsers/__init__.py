"""Tool parsers, which extract tool calls from a model's output.

`abstract_tool_parser` has the base class, and the `*_parsers` modules and `pythonic_parser` have
one subclass for each syntax. The `format_*` modules parse any syntax that a `CallFormat` describes.
To add a parser, register it here and add its name to `ToolParserName`.
"""

from stoker.config import ToolParserName
from stoker.text.tool_parsers.abstract_tool_parser import ToolParser
from stoker.text.tool_parsers.json_parsers import (
    DeepSeekV3ToolParser,
    DeepSeekV31ToolParser,
    Glm4ToolParser,
    HermesToolParser,
    Llama3JsonToolParser,
    MistralToolParser,
)
from stoker.text.tool_parsers.pythonic_parser import PythonicToolParser
from stoker.text.tool_parsers.xml_parsers import Glm45ToolParser, Qwen3CoderToolParser

# By their names in --tool-call-parser, in the order of detection: templates for glm45 and
# qwen3_coder also contain the <tool_call> tag of hermes.
TOOL_PARSERS: dict[ToolParserName, type[ToolParser]] = {
    "glm45": Glm45ToolParser,
    "qwen3_coder": Qwen3CoderToolParser,
    "hermes": HermesToolParser,
    "mistral": MistralToolParser,
    "deepseek_v3": DeepSeekV3ToolParser,
    "deepseek_v31": DeepSeekV31ToolParser,
    "glm4": Glm4ToolParser,
    "pythonic": PythonicToolParser,
    "llama3_json": Llama3JsonToolParser,
}


def detect_tool_parser(template: str) -> ToolParserName | None:
    """The name of the tool parser that suits a chat template's source, or None if none does."""
    for name, parser in TOOL_PARSERS.items():
        if all(marker in template for marker in parser.template_markers):
            return name
    return None
