"""The formats of tool calls that are data, with the variants that their models also write."""

from msgspec.structs import replace

from stoker.text.tool_parsers.call_format import (
    ALL_TYPES,
    CallFormat,
    JsonObject,
    NameAndJson,
    NameAndPairs,
    PythonCall,
    ValueMarkers,
)

_STRINGS = frozenset({"string"})
_OTHER_TYPES = ALL_TYPES - _STRINGS

_GEMMA_QUOTE = '<|"|>'
GEMMA4 = CallFormat(
    call_start="<|tool_call>call:",
    other_call_starts=("<|tool_call>:",),
    body=NameAndPairs(
        name_end="{",
        other_name_ends=("(",),
        values=(
            ValueMarkers(f":{_GEMMA_QUOTE}", _GEMMA_QUOTE, _STRINGS),
            ValueMarkers(":", "", _OTHER_TYPES),
        ),
        other_spellings=(
            (_GEMMA_QUOTE, ValueMarkers(f"{_GEMMA_QUOTE}:{_GEMMA_QUOTE}", _GEMMA_QUOTE, _STRINGS)),
            (_GEMMA_QUOTE, ValueMarkers(f"{_GEMMA_QUOTE}:", "", _OTHER_TYPES)),
        ),
        separator=",",
        nested_quotes=(_GEMMA_QUOTE, _GEMMA_QUOTE),
        sorts_keys=True,
    ),
    call_end="}<tool_call|>",
    other_call_ends=(")<tool_call|>", "<tool_call|>"),
    separator="",
    turn_end="<|tool_response>",
)

DSML = "\uff5cDSML\uff5c"  # One token, with full-width bars, which begins each of DeepSeek's tags.


def _make_dsml_format(section: str, *other_sections: str) -> CallFormat:
    """DeepSeek's markup, whose versions differ in the tag around all calls."""
    key_start = f'\n<{DSML}parameter name="'
    value_end = f"</{DSML}parameter>"
    call_start = f'\n<{DSML}invoke name="'
    return CallFormat(
        section_start=f"\n\n<{DSML}{section}>",
        call_start=call_start,
        other_starts=tuple(f"<{DSML}{other}>{call_start}" for other in other_sections),
        body=NameAndPairs(
            name_end='">',
            key_start=key_start,
            values=(
                ValueMarkers('" string="true">', value_end, _STRINGS),
                ValueMarkers('" string="false">', value_end, _OTHER_TYPES),
            ),
            other_spellings=((key_start, ValueMarkers('">', value_end)),),
        ),
        call_end=f"\n</{DSML}invoke>",
        other_call_ends=(f"\n</{DSML}{section}>",),
        separator="",
        section_end=f"\n</{DSML}{section}>",
    )


DEEPSEEK_V32 = _make_dsml_format("function_calls")
DEEPSEEK_V4 = _make_dsml_format("tool_calls", "toolcalls", "tool")

KIMI_K2 = CallFormat(
    section_start="<|tool_calls_section_begin|>",
    call_start="<|tool_call_begin|>functions.",
    other_call_starts=("<|tool_call_begin|>",),
    body=NameAndJson(name_end=":{index}<|tool_call_argument_begin|>"),
    call_end="<|tool_call_end|>",
    separator="",
    section_end="<|tool_calls_section_end|>",
    call_ids="named",
)

MINIMAX_M2 = CallFormat(
    section_start="\n<minimax:tool_call>",
    call_start='\n<invoke name="',
    other_call_starts=("\n<invoke name='", "\n<invoke name="),
    body=NameAndPairs(
        name_end='">',
        other_name_ends=("'>", ">"),
        key_start='\n<parameter name="',
        values=(ValueMarkers('">', "</parameter>"),),
        other_spellings=(
            ("\n<parameter name='", ValueMarkers("'>", "</parameter>")),
            ("\n<parameter name=", ValueMarkers(">", "</parameter>")),
        ),
    ),
    call_end="\n</invoke>",
    separator="",
    section_end="\n</minimax:tool_call>",
)

SEED_OSS = CallFormat(
    call_start="\n<seed:tool_call>\n<function=",
    body=NameAndPairs(
        name_end=">",
        key_start="\n<parameter=",
        values=(ValueMarkers(">", "</parameter>"),),
    ),
    call_end="\n</function>\n</seed:tool_call>",
    separator="",
)

INTERNLM = CallFormat(
    call_start="<|action_start|><|plugin|>\n",
    body=JsonObject(
        layout='{"name": "{name}", "parameters": {arguments}}',
        name_key="name",
        arguments_key="parameters",
    ),
    call_end="<|action_end|>",
    separator="",
)

_JSON_LIST = CallFormat(
    body=JsonObject(
        layout='{"name": "{name}", "arguments": {arguments}}',
        name_key="name",
        arguments_key="arguments",
    ),
    separator=", ",
    section_end="]",
)
GRANITE = replace(
    _JSON_LIST,
    section_start="<|tool_call|>[",
    other_starts=("<|tool_call|>", "<tool_call>[", "<tool_call>"),
)
PHI4_MINI_JSON = replace(
    _JSON_LIST,
    section_start="functools[",
    other_starts=("<|tool_call|>[",),
    turn_end="<|/tool_call|>",
)

PYTHONIC = CallFormat(
    section_start="[",
    other_starts=("<|python_start|>[", "<|python_tag|>["),
    body=PythonCall(),
    separator=", ",
    section_end="]",
    turn_end="<|python_end|>",
)
# Llama 4 also writes its list after some text.
LLAMA4_PYTHONIC = replace(PYTHONIC, other_starts=(*PYTHONIC.other_starts, "["))
LFM2 = CallFormat(
    section_start="<|tool_call_start|>[",
    body=PythonCall(),
    separator=", ",
    section_end="]<|tool_call_end|>",
)
OLMO3 = CallFormat(
    section_start="<function_calls>",
    body=PythonCall(),
    separator="\n",
    section_end="</function_calls>",
)
