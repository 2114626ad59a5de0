"""The output parser: tool calls with the mistakes that models make, and calls in reasoning."""

import json
import random
import re
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.errors import GenerationFailed
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.events import Content, Finish, Reasoning, ToolCallArguments, ToolCallStart
from stoker.text.output_parser import OutputParser
from stoker.text.tool_parsers import TOOL_PARSERS
from stoker.text.tool_parsers.json_repair import repair_json
from stoker.text.tool_parsers.tool import Tool, ToolCall

STRING = {"type": "string"}
JAR = {"properties": {"fruit": STRING, "shelf": STRING, "sizes": {"type": "array"}}}
TOOLS = {"jar": Tool("jar", JAR), "free": Tool("free", {})}
MALFORMED = "an error"


class Parsed(NamedTuple):
    """What an output parses to."""

    reasoning: str
    content: str
    calls: list
    reason: str


def parse_pieces(name, pieces, finish, reasoning_config, split):
    parser = OutputParser(
        reasoning_config, TOOL_PARSERS[name].make_factory(TOOLS), split=split, parallel=True
    )
    try:
        events = [event for piece in pieces for event in parser.push(piece)]
        events += parser.push("", finish)
    except GenerationFailed:
        return MALFORMED
    calls = []
    for event in events:
        if isinstance(event, ToolCallStart):
            assert event.index == len(calls)
            calls.append([event.name, ""])
        elif isinstance(event, ToolCallArguments):
            calls[event.index][1] += event.text
    if finish.reason == "stop":
        calls = [ToolCall(called, json.loads(arguments)) for called, arguments in calls]
    texts = ("".join(e.text for e in events if isinstance(e, k)) for k in (Reasoning, Content))
    return Parsed(*texts, calls, events[-1].reason)


def parse(name, text, reason="stop", stop=None, reasoning_config=None, split=True):
    """Parse the text whole, and check that streaming it by characters gives the same."""
    whole = parse_pieces(name, [text], Finish(reason, stop), reasoning_config, split)
    assert parse_pieces(name, text, Finish(reason, stop), reasoning_config, split) == whole, text
    return whole


def hermes(arguments, rest="}"):
    return f'<tool_call>\n{{"name": "jar", "arguments": {arguments}{rest}\n</tool_call>'


def qwen(body, end="\n</function>\n</tool_call>"):
    return f"<tool_call>\n<function=jar>\n{body}{end}"


def glm(body, end="</tool_call>"):
    return f"<tool_call>jar{body}{end}"


FIG = {"fruit": "fig"}
BOTH = {"fruit": "fig", "shelf": "top"}
Q_FIG = "<parameter=fruit>\nfig\n</parameter>"
Q_TOP = "<parameter=shelf>\ntop\n</parameter>"
G_FIG = "<arg_key>fruit</arg_key><arg_value>fig</arg_value>"
G_TOP = "<arg_key>shelf</arg_key><arg_value>top</arg_value>"
MISTAKES = {
    "hermes": [
        (hermes('{"fruit": "a\nb\tc"}'), {"fruit": "a\nb\tc"}),
        (hermes(r'{"fruit": "\w+ C:\users it\'s"}'), {"fruit": r"\w+ C:\users it's"}),
        (hermes(r'{"fruit": "\ud83d \ud83d\ude42 \ude42"}'), {"fruit": "\ufffd 🙂 \ufffd"}),
        (
            hermes("{'fruit': 'f\"g', 'sizes': [True, None,],}"),
            {"fruit": 'f"g', "sizes": [True, None]},
        ),
        (hermes('{"sizes": [1, [2]', ""), {"sizes": [1, [2]]}),
        (hermes('{"fruit": "fig"}', "}}"), FIG),
        (hermes('{"fruit": "fig"}', ",}"), FIG),
        (hermes(r'"{\"fruit\": \"a\nb\"}"'), {"fruit": "a\nb"}),
        ('<tool_call>{"name": "jar", "fruit": "fig", "shelf": "top"}</tool_call>', BOTH),
        ('<tool_call>{"name": "jar", "args": {"fruit": "fig"}}</tool_call>', FIG),
        ("<tool_call>" + hermes('{"fruit": "fig"}') + "\n</tool_call>", FIG),
        (hermes(r'{"fruit": "C:\Users\tom\new"}'), {"fruit": r"C:\Users\tom\new"}),
        (hermes(r'{"fruit": "a\n\d+\b"}'), {"fruit": "a\n" + r"\d+\b"}),
        (hermes(r'{"fruit": "C:\temp\data"}'), MALFORMED),
        (hermes(r'{"fruit": "\frac{\pi}{2}"}'), MALFORMED),
        ('<tool_call>{"name": "jar"}\n{"fruit": "fig"}</tool_call>', MALFORMED),
        (hermes('{"fruit": "fig"}{"shelf": "top"}'), MALFORMED),
        (hermes('{"fruit": "a "b" c"}'), MALFORMED),
        (hermes('{"fruit": "fig" "shelf": "top"}'), MALFORMED),
        (hermes('{"fruit": fig}'), MALFORMED),
        (hermes('{"fruit": "fig', ""), MALFORMED),
        (hermes('{"fruit": "fig",', ""), MALFORMED),
        (hermes('{"fruit": "fig"}', ', "shelf": "top"}'), MALFORMED),
        (hermes('{"fruit": "fig"}', '}, "shelf": "top"}'), MALFORMED),
        (hermes('{"sizes": [NaN]}'), MALFORMED),
        (hermes('{"sizes": [1e999]}'), MALFORMED),
        (hermes('["fig"]'), MALFORMED),
        (hermes('"fig"'), MALFORMED),
        (hermes('{"sizes": ' + "[" * 300 + "]" * 300 + "}"), MALFORMED),
        ('<tool_call>{"name": "jar"', MALFORMED),
    ],
    "qwen3_coder": [
        (qwen(f"<parameter=fruit>\nfig\n{Q_TOP}"), BOTH),
        (qwen("<parameter=fruit>\nfig"), FIG),
        (qwen(Q_FIG, "\n</tool_call>"), FIG),
        (qwen(Q_FIG, "\n</function>"), FIG),
        (qwen(Q_FIG, ""), FIG),
        (qwen("<parameter=fruit\nfig\n</parameter>"), FIG),
        (qwen(f"{Q_FIG}\n</parameter>\n{Q_TOP}"), BOTH),
        (qwen(f"<parameter=fruit>\n{Q_FIG}"), FIG),
        (qwen(f"{Q_FIG}\n{Q_FIG}"), FIG),
        (qwen("<parameter=sizes>\n['a\nb',]\n</parameter>"), {"sizes": ["a\nb"]}),
        (qwen(f"{Q_FIG}\n{Q_FIG.replace('fig', 'plum')}"), MALFORMED),
        (qwen("<parameter=fruit>fig<parameter=shelf>top</parameter>"), BOTH),
        (qwen("<parameter=fruit>\nfig\n<parameter=shelf\ntop\n</parameter>"), BOTH),
        (qwen(f"{Q_FIG[:-1]}\n{Q_TOP[:-1]}"), BOTH),
        (qwen(f"{Q_FIG},\n{Q_TOP}"), MALFORMED),
        (qwen(f"<parameter=fruit>\nfig\n</fruit>\n{Q_TOP}"), MALFORMED),
        (qwen(f'{Q_FIG}\n<parameter name="shelf">\ntop\n</parameter>'), MALFORMED),
        (qwen(f"{Q_FIG}\ntop\n</parameter>"), MALFORMED),
        (qwen("<parameter=fruit>\nfig\n<parameter=other>\ntop\n</parameter>"), MALFORMED),
        (qwen("fig\n</parameter>"), MALFORMED),
        (qwen("<parameter=fruit>\nfig", ""), MALFORMED),
    ],
    "glm45": [
        (glm(G_FIG.replace("<arg_value>", "")), FIG),
        (glm(G_FIG.replace("</arg_key>", "")), FIG),
        (glm(G_FIG.replace("</arg_value>", "") + G_TOP), BOTH),
        (glm(G_FIG.replace("</arg_value>", "")), FIG),
        (glm(G_FIG, ""), FIG),
        (glm(G_FIG + "</arg_value>" + G_TOP), BOTH),
        (glm(G_FIG + G_TOP.replace("<arg_key>", "")), MALFORMED),
        (glm("<arg_key>fruit</arg_key>" + G_TOP), MALFORMED),
        (glm(G_FIG.replace("</arg_value>", "") + G_TOP.replace("<arg_value>", "")), BOTH),
        (glm(G_FIG + "<arg_value>top</arg_value>"), MALFORMED),
        (glm(G_FIG.replace("</arg_value>", "</arg_key>") + G_TOP), MALFORMED),
    ],
    "mistral": [
        ('[TOOL_CALLS]jar[ARGS]{"fruit": "a\nb"', {"fruit": "a\nb"}),
        ('[TOOL_CALLS]jar[ARGS]{"fruit": "fig"}, "shelf": "top"}', MALFORMED),
        ('[TOOL_CALLS]jar[ARGS]{}{"fruit": "fig"}', MALFORMED),
    ],
    "deepseek_v3": [
        (TOOL_PARSERS["deepseek_v3"].format_calls([ToolCall("jar", FIG)]).replace("json", ""), FIG)
    ],
    "pythonic": [
        ('[jar(fruit="fig" shelf="top")]', MALFORMED),
        ("[jar(sizes=[1, x])]", MALFORMED),
        ('[jar(fruit="a\nb")]', {"fruit": "a\nb"}),
        ('[jar(fruit="fig", "top")]', MALFORMED),
        ('[jar(fruit="fig", fruit="plum")]', MALFORMED),
        ('[jar(fruit=, shelf="top")]', MALFORMED),
    ],
}


@pytest.mark.parametrize(
    ("name", "text", "arguments"), [(name, *case) for name in MISTAKES for case in MISTAKES[name]]
)
def test_an_unambiguous_mistake_is_repaired_and_any_other_is_an_error(name, text, arguments):
    repaired = Parsed("", "", [ToolCall("jar", arguments)], "tool_calls")
    assert parse(name, text) == (MALFORMED if arguments is MALFORMED else repaired)


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_a_value_may_contain_the_tags_of_its_tool_parser(name):
    write = TOOL_PARSERS[name].format_calls
    values = [
        "<job><parameter>depth</parameter></job>",
        "<function><parameter>depth</parameter></function>",
        "<a>\n<parameter name='x'>\n1\n</parameter>",
        "Put </arg_value> or </parameter> last, and </tool_call> after it.",
        "Begin with <tool_call>, <arg_key>, <arg_value> or <parameter=shelf> there.",
        "End with </parameter></function></tool_call> or </arg_value></tool_call> always.",
        "Not </parameter\nnor </parameter",
        write([ToolCall("jar", BOTH)]),
        "So:\n" + write([ToolCall("jar", BOTH), ToolCall("free", {"a": "b"})]) + "\nSee?",
    ]
    for value in values:
        for arguments in ({"fruit": value}, {"fruit": value, "shelf": "top"}):
            calls = [ToolCall("jar", arguments), ToolCall("free", {})]
            assert parse(name, write(calls)) == Parsed("", "", calls, "tool_calls"), value


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_a_tool_that_was_not_offered_is_not_called(name):
    text = TOOL_PARSERS[name].format_calls([ToolCall("other", FIG)])
    assert parse(name, text) == Parsed("", text, [], "stop")
    if not TOOL_PARSERS[name].allows_untagged_calls:
        mixed = parse(
            name, TOOL_PARSERS[name].format_calls([ToolCall("other", FIG), ToolCall("jar", FIG)])
        )
        assert "other" in mixed.content
        assert mixed.calls == [ToolCall("jar", FIG)]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "hermes"])
def test_text_around_calls_is_content(name):
    one = TOOL_PARSERS[name].format_calls(calls := [ToolCall("jar", FIG)])
    mention = "I use <function=jar> for that."
    parsed = parse(name, f"{mention}{one}\nAnd:{one}\nDone.")
    assert parsed == Parsed("", f"{mention}\nAnd:\nDone.", calls * 2, "tool_calls")


@pytest.mark.parametrize("lost", ["\n</parameter>", "\n</function>", "\n</tool_call>"])
def test_text_may_follow_a_call_that_lost_a_tag(lost):
    parsed = parse("qwen3_coder", qwen(Q_FIG).replace(lost, "") + "\nDone.")
    assert parsed == Parsed("", "\nDone.", [ToolCall("jar", FIG)], "tool_calls")


def test_a_tool_without_parameters_needs_no_braces():
    text = TOOL_PARSERS["deepseek_v31"].format_calls(calls := [ToolCall("free", {})])
    assert parse("deepseek_v31", text.replace("{}", "")).calls == calls


_TAG = re.compile(r"</?[^<>\n]+>|\[[A-Z_]+\]|```(?:json)?")


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_with_one_tag_dropped_or_doubled_no_call_has_other_arguments(name):
    calls = [ToolCall("jar", BOTH | {"sizes": [1]}), ToolCall("jar", {"shelf": "low"})]
    text = TOOL_PARSERS[name].format_calls(calls)
    for tag in _TAG.finditer(text):
        for replacement in ("", tag[0] * 2, f"{tag[0]}\n{tag[0]}"):
            damaged = text[: tag.start()] + replacement + text[tag.end() :]
            result = parse(name, damaged.replace("\n\n", "\n"))
            assert result is MALFORMED or all(call in calls for call in result.calls), damaged


@pytest.mark.parametrize("num_outputs", [50, pytest.param(300, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_any_call_parsed_from_damaged_output_is_an_object_for_an_offered_tool(name, num_outputs):
    rng = random.Random(0)
    write = TOOL_PARSERS[name].format_calls
    outcomes = set()
    text = write([ToolCall("jar", BOTH | {"sizes": [1, {"a": None}]}), ToolCall("free", {"a": 1})])
    units = re.compile(rf"{_TAG.pattern}|[][{{}}(),\"']")
    nested = [write([ToolCall("jar", FIG)]), write([ToolCall("other", FIG)]), "</think>"]
    for _ in range(num_outputs):
        damaged = text
        for _ in range(rng.randint(1, 3)):
            unit = rng.choice(list(units.finditer(damaged)))
            other = rng.choice([*units.findall(text), *nested])
            replacement = rng.choice(["", unit[0] * 2, unit[0] + other, other + unit[0]])
            damaged = damaged[: unit.start()] + replacement + damaged[unit.end() :]
        reasoning_config = rng.choice([None, None, ReasoningConfig("<think>", "</think>", True)])
        result = parse(name, damaged, reasoning_config=reasoning_config)
        outcomes.add(MALFORMED if result is MALFORMED else result.reason)
        if result is not MALFORMED:
            assert all(c.name in TOOLS and isinstance(c.arguments, dict) for c in result.calls)
            assert (result.reason == "tool_calls") == bool(result.calls)
    assert outcomes == {MALFORMED, "stop", "tool_calls"}


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_a_call_that_a_limit_cuts_is_not_completed(name):
    text = TOOL_PARSERS[name].format_calls([ToolCall("jar", BOTH)])
    for length in range(text.index("fig"), text.index("top") + 3):
        cut = parse(name, text[:length], "length")
        assert cut.reason == "length"
        [(_, arguments)] = cut.calls
        assert not arguments.endswith("}"), text[:length]
        assert parse(name, text[:length], stop="Observation:") is MALFORMED


def test_a_closing_tag_as_the_stop_string_ends_its_call():
    assert parse("glm45", glm(G_FIG, ""), stop="</tool_call>").calls == [ToolCall("jar", FIG)]


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@settings(max_examples=100)
@given(JSON, st.sampled_from([None, 0, 2]), st.booleans())
def test_valid_json_passes_byte_for_byte(value, indent, ascii_only):
    text = json.dumps(value, indent=indent, ensure_ascii=ascii_only)
    assert repair_json(text) == text


CALL = hermes('{"fruit": "fig"}')
EXPECTED_CALLS = [ToolCall("jar", FIG)]


@pytest.mark.parametrize(
    ("in_reasoning", "text", "reasoning", "content", "calls"),
    [
        (True, "\n<think>a </b</think>\nc</think>", "a </b", "\nc</think>", []),
        (True, " a</think>b", " a", "b", []),
        (True, "a</thi", "a</thi", "", []),
        (False, "<think></think>", "", "", []),
        (False, " <thin air</think>", "", " <thin air</think>", []),
        (True, "No <tool_call> here.\n</think>\n\nb", "No <tool_call> here.\n", "\n\nb", []),
        (False, f"<think>Or {CALL}? No.</think>b", f"Or {CALL}? No.", "b", []),
        (True, f"Or {CALL}\n</think>\nb", f"Or {CALL}\n", "\nb", []),
        (True, f"So {CALL}</think>\n{CALL}", f"So {CALL}", "", EXPECTED_CALLS),
        (True, f"So {CALL}\n</think>\n", "So ", "", EXPECTED_CALLS),
        (True, f"So {CALL}", "So ", "", EXPECTED_CALLS),
        (True, f"Or {CALL} Yes: {CALL}{CALL}", f"Or {CALL} Yes: ", "", EXPECTED_CALLS * 2),
        (True, f"So {CALL[:-20]}</think>b", f"So {CALL[:-20]}", "b", []),
    ],
)
def test_a_call_within_reasoning_counts_only_if_the_output_ends_there(
    in_reasoning, text, reasoning, content, calls
):
    reasoning_config = ReasoningConfig("<think>", "</think>", in_reasoning)
    reason = "tool_calls" if calls else "stop"
    assert parse("hermes", text, reasoning_config=reasoning_config) == Parsed(
        reasoning, content, calls, reason
    )

    unsplit = parse("hermes", text, reasoning_config=reasoning_config, split=False)
    assert (unsplit.reasoning, unsplit.calls) == ("", calls)
    assert unsplit.content == text or calls


def test_a_call_within_reasoning_that_a_limit_cuts_is_reasoning():
    reasoning_config = ReasoningConfig("<think>", "</think>", True)
    assert parse("hermes", f"Or {CALL}", "length", reasoning_config=reasoning_config) == (
        f"Or {CALL}",
        "",
        [],
        "length",
    )
