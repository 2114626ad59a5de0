"""The ways in which models write tool calls."""

from stoker.config import ToolParserName
from stoker.text.tool_parsers.format import CallFormat
from stoker.text.tool_parsers.json_formats import (
    DeepSeekV3,
    DeepSeekV31,
    Glm4,
    Hermes,
    Llama3,
    Mistral,
)
from stoker.text.tool_parsers.keyed_formats import Pythonic
from stoker.text.tool_parsers.tagged_formats import Glm45, Qwen3Coder

# In the order in which templates are tried: the first two also have the third's tag.
FORMATS: dict[ToolParserName, type[CallFormat]] = {
    "glm45": Glm45,
    "qwen3_coder": Qwen3Coder,
    "hermes": Hermes,
    "mistral": Mistral,
    "deepseek_v3": DeepSeekV3,
    "deepseek_v31": DeepSeekV31,
    "glm4": Glm4,
    "pythonic": Pythonic,
    "llama3_json": Llama3,
}


def format_of(template: str) -> ToolParserName | None:
    shown = (name for name, kind in FORMATS.items() if all(s in template for s in kind.signs))
    return next(shown, None)
