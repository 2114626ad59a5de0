"""Tool parsers, which extract tool calls from a model's output.

`abstract_tool_parser` has the base class, and the `*_parsers` modules have one subclass for each
syntax. The `format_*` modules parse any syntax that a `CallFormat` describes, and `formats` has
those with a name. To add a parser, register it here and add its name to `ToolParserName`.
"""

from stoker.config import ToolParserName
from stoker.text.tool_parsers import formats
from stoker.text.tool_parsers.abstract_tool_parser import ToolParser
from stoker.text.tool_parsers.format_parser import make_tool_parser
from stoker.text.tool_parsers.json_parsers import (
    DeepSeekV3ToolParser,
    DeepSeekV31ToolParser,
    Glm4ToolParser,
    HermesToolParser,
    Llama3JsonToolParser,
    MistralToolParser,
)
from stoker.text.tool_parsers.xml_parsers import Glm45ToolParser, Qwen3CoderToolParser

# By their names in --tool-call-parser, in the order of detection: templates for glm45 and
# qwen3_coder also contain the <tool_call> tag of hermes.
TOOL_PARSERS: dict[ToolParserName, type[ToolParser]] = {
    "glm45": Glm45ToolParser,
    "seed_oss": make_tool_parser(formats.SEED_OSS, "<seed:tool_call>"),
    "qwen3_coder": Qwen3CoderToolParser,
    "granite": make_tool_parser(formats.GRANITE, "<|start_of_role|>", "<|tool_call|>"),
    "hermes": HermesToolParser,
    "mistral": MistralToolParser,
    "deepseek_v3": DeepSeekV3ToolParser,
    "deepseek_v31": DeepSeekV31ToolParser,
    "deepseek_v32": make_tool_parser(formats.DEEPSEEK_V32, formats.DSML, "function_calls>"),
    "deepseek_v4": make_tool_parser(formats.DEEPSEEK_V4, formats.DSML, "tool_calls>"),
    "gemma4": make_tool_parser(formats.GEMMA4, "<|tool_call>"),
    "internlm": make_tool_parser(formats.INTERNLM, "<|action_start|>", "<|plugin|>"),
    "kimi_k2": make_tool_parser(formats.KIMI_K2, "<|tool_calls_section_begin|>"),
    "minimax_m2": make_tool_parser(formats.MINIMAX_M2, "<minimax:tool_call>"),
    "glm4": Glm4ToolParser,
    "lfm2": make_tool_parser(formats.LFM2, "<|im_start|>", "List of tools: "),
    "olmo3": make_tool_parser(formats.OLMO3, "<|im_start|>", "<function_calls>"),
    "phi4_mini_json": make_tool_parser(formats.PHI4_MINI_JSON, "functools["),
    "llama4_pythonic": make_tool_parser(
        formats.LLAMA4_PYTHONIC, "<|header_start|>", "[func_name1("
    ),
    "pythonic": make_tool_parser(formats.PYTHONIC, "[func_name1("),
    "llama3_json": Llama3JsonToolParser,
}


def detect_tool_parser(template: str) -> ToolParserName | None:
    """The name of the tool parser that suits a chat template's source, or None if none does."""
    for name, parser in TOOL_PARSERS.items():
        if all(marker in template for marker in parser.template_markers):
            return name
    return None
