"""A whole output: calls with the slips that models make, and calls beside reasoning."""

import json
import random
import re
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.errors import GenerationFailed
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.events import Arguments, CallStart, Content, Finish, Reasoning
from stoker.text.output import OutputParser
from stoker.text.tool_parsers import FORMATS
from stoker.text.tool_parsers.loose_json import repair
from stoker.text.tool_parsers.tool import Call, Tool

STRING = {"type": "string"}
JAR = {"properties": {"fruit": STRING, "shelf": STRING, "sizes": {"type": "array"}}}
TOOLS = {"jar": Tool("jar", JAR), "free": Tool("free", {})}
BROKEN = "an error"


class Read(NamedTuple):
    reasoning: str
    content: str
    calls: list
    reason: str


def read_pieces(name, pieces, finish, thinking, split):
    parser = OutputParser(thinking, FORMATS[name].factory(TOOLS), split=split, parallel=True)
    try:
        events = [event for piece in pieces for event in parser.push(piece)]
        events += parser.push("", finish)
    except GenerationFailed:
        return BROKEN
    calls = []
    for event in events:
        if isinstance(event, CallStart):
            assert event.index == len(calls)
            calls.append([event.name, ""])
        elif isinstance(event, Arguments):
            calls[event.index][1] += event.text
    if finish.reason == "stop":
        calls = [Call(called, json.loads(arguments)) for called, arguments in calls]
    texts = ("".join(e.text for e in events if isinstance(e, k)) for k in (Reasoning, Content))
    return Read(*texts, calls, events[-1].reason)


def read(name, text, reason="stop", stop=None, thinking=None, split=True):
    """What the text gives, having checked that a stream of its characters gives the same."""
    whole = read_pieces(name, [text], Finish(reason, stop), thinking, split)
    assert read_pieces(name, text, Finish(reason, stop), thinking, split) == whole, text
    return whole


def hermes(arguments, rest="}"):
    return f'<tool_call>\n{{"name": "jar", "arguments": {arguments}{rest}\n</tool_call>'


def qwen(body, end="\n</function>\n</tool_call>"):
    return f"<tool_call>\n<function=jar>\n{body}{end}"


def glm(body, end="</tool_call>"):
    return f"<tool_call>jar{body}{end}"


FIG, BOTH = {"fruit": "fig"}, {"fruit": "fig", "shelf": "top"}
Q_FIG, Q_TOP = "<parameter=fruit>\nfig\n</parameter>", "<parameter=shelf>\ntop\n</parameter>"
G_FIG = "<arg_key>fruit</arg_key><arg_value>fig</arg_value>"
G_TOP = "<arg_key>shelf</arg_key><arg_value>top</arg_value>"
SLIPS = {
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
        (hermes(r'{"fruit": "C:\temp\data"}'), BROKEN),
        (hermes(r'{"fruit": "\frac{\pi}{2}"}'), BROKEN),
        ('<tool_call>{"name": "jar"}\n{"fruit": "fig"}</tool_call>', BROKEN),
        (hermes('{"fruit": "fig"}{"shelf": "top"}'), BROKEN),
        (hermes('{"fruit": "a "b" c"}'), BROKEN),
        (hermes('{"fruit": "fig" "shelf": "top"}'), BROKEN),
        (hermes('{"fruit": fig}'), BROKEN),
        (hermes('{"fruit": "fig', ""), BROKEN),
        (hermes('{"fruit": "fig",', ""), BROKEN),
        (hermes('{"fruit": "fig"}', ', "shelf": "top"}'), BROKEN),
        (hermes('{"fruit": "fig"}', '}, "shelf": "top"}'), BROKEN),
        (hermes('{"sizes": [NaN]}'), BROKEN),
        (hermes('{"sizes": [1e999]}'), BROKEN),
        (hermes('["fig"]'), BROKEN),
        (hermes('"fig"'), BROKEN),
        (hermes('{"sizes": ' + "[" * 300 + "]" * 300 + "}"), BROKEN),
        ('<tool_call>{"name": "jar"', BROKEN),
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
        (qwen(f"{Q_FIG}\n{Q_FIG.replace('fig', 'plum')}"), BROKEN),
        (qwen("<parameter=fruit>fig<parameter=shelf>top</parameter>"), BOTH),
        (qwen("<parameter=fruit>\nfig\n<parameter=shelf\ntop\n</parameter>"), BOTH),
        (qwen(f"{Q_FIG[:-1]}\n{Q_TOP[:-1]}"), BOTH),
        (qwen(f"{Q_FIG},\n{Q_TOP}"), BROKEN),
        (qwen(f"<parameter=fruit>\nfig\n</fruit>\n{Q_TOP}"), BROKEN),
        (qwen(f'{Q_FIG}\n<parameter name="shelf">\ntop\n</parameter>'), BROKEN),
        (qwen(f"{Q_FIG}\ntop\n</parameter>"), BROKEN),
        (qwen("<parameter=fruit>\nfig\n<parameter=other>\ntop\n</parameter>"), BROKEN),
        (qwen("fig\n</parameter>"), BROKEN),
        (qwen("<parameter=fruit>\nfig", ""), BROKEN),
    ],
    "glm45": [
        (glm(G_FIG.replace("<arg_value>", "")), FIG),
        (glm(G_FIG.replace("</arg_key>", "")), FIG),
        (glm(G_FIG.replace("</arg_value>", "") + G_TOP), BOTH),
        (glm(G_FIG.replace("</arg_value>", "")), FIG),
        (glm(G_FIG, ""), FIG),
        (glm(G_FIG + "</arg_value>" + G_TOP), BOTH),
        (glm(G_FIG + G_TOP.replace("<arg_key>", "")), BROKEN),
        (glm("<arg_key>fruit</arg_key>" + G_TOP), BROKEN),
        (glm(G_FIG.replace("</arg_value>", "") + G_TOP.replace("<arg_value>", "")), BOTH),
        (glm(G_FIG + "<arg_value>top</arg_value>"), BROKEN),
        (glm(G_FIG.replace("</arg_value>", "</arg_key>") + G_TOP), BROKEN),
    ],
    "mistral": [
        ('[TOOL_CALLS]jar[ARGS]{"fruit": "a\nb"', {"fruit": "a\nb"}),
        ('[TOOL_CALLS]jar[ARGS]{"fruit": "fig"}, "shelf": "top"}', BROKEN),
        ('[TOOL_CALLS]jar[ARGS]{}{"fruit": "fig"}', BROKEN),
    ],
    "deepseek_v3": [(FORMATS["deepseek_v3"].write([Call("jar", FIG)]).replace("json", ""), FIG)],
    "pythonic": [
        ('[jar(fruit="fig" shelf="top")]', BROKEN),
        ("[jar(sizes=[1, x])]", BROKEN),
        ('[jar(fruit="a\nb")]', {"fruit": "a\nb"}),
        ('[jar(fruit="fig", "top")]', BROKEN),
        ('[jar(fruit="fig", fruit="plum")]', BROKEN),
        ('[jar(fruit=, shelf="top")]', BROKEN),
    ],
}


@pytest.mark.parametrize(
    ("name", "text", "arguments"), [(name, *case) for name in SLIPS for case in SLIPS[name]]
)
def test_a_slip_with_one_reading_is_repaired_and_any_other_is_an_error(name, text, arguments):
    repaired = Read("", "", [Call("jar", arguments)], "tool_calls")
    assert read(name, text) == (BROKEN if arguments is BROKEN else repaired)


@pytest.mark.parametrize("name", FORMATS)
def test_a_value_may_hold_the_format_s_own_tags(name):
    write = FORMATS[name].write
    values = [
        "<job><parameter>depth</parameter></job>",
        "<function><parameter>depth</parameter></function>",
        "<a>\n<parameter name='x'>\n1\n</parameter>",
        "Put </arg_value> or </parameter> last, and </tool_call> after it.",
        "Begin with <tool_call>, <arg_key>, <arg_value> or <parameter=shelf> there.",
        "End with </parameter></function></tool_call> or </arg_value></tool_call> always.",
        "Not </parameter\nnor </parameter",
        write([Call("jar", BOTH)]),
        "So:\n" + write([Call("jar", BOTH), Call("free", {"a": "b"})]) + "\nSee?",
    ]
    for value in values:
        for arguments in ({"fruit": value}, {"fruit": value, "shelf": "top"}):
            calls = [Call("jar", arguments), Call("free", {})]
            assert read(name, write(calls)) == Read("", "", calls, "tool_calls"), value


@pytest.mark.parametrize("name", FORMATS)
def test_a_tool_that_was_not_offered_is_not_called(name):
    text = FORMATS[name].write([Call("other", FIG)])
    assert read(name, text) == Read("", text, [], "stop")
    if not FORMATS[name].bare:
        mixed = read(name, FORMATS[name].write([Call("other", FIG), Call("jar", FIG)]))
        assert "other" in mixed.content
        assert mixed.calls == [Call("jar", FIG)]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "hermes"])
def test_text_around_calls_is_content(name):
    one = FORMATS[name].write(calls := [Call("jar", FIG)])
    mention = "I use <function=jar> for that."
    said = read(name, f"{mention}{one}\nAnd:{one}\nDone.")
    assert said == Read("", f"{mention}\nAnd:\nDone.", calls * 2, "tool_calls")


@pytest.mark.parametrize("lost", ["\n</parameter>", "\n</function>", "\n</tool_call>"])
def test_text_may_follow_a_call_that_lost_a_tag(lost):
    said = read("qwen3_coder", qwen(Q_FIG).replace(lost, "") + "\nDone.")
    assert said == Read("", "\nDone.", [Call("jar", FIG)], "tool_calls")


def test_a_tool_without_parameters_needs_no_braces():
    text = FORMATS["deepseek_v31"].write(calls := [Call("free", {})])
    assert read("deepseek_v31", text.replace("{}", "")).calls == calls


_TAG = re.compile(r"</?[^<>\n]+>|\[[A-Z_]+\]|```(?:json)?")


@pytest.mark.parametrize("name", FORMATS)
def test_with_one_tag_dropped_or_doubled_no_call_has_other_arguments(name):
    calls = [Call("jar", BOTH | {"sizes": [1]}), Call("jar", {"shelf": "low"})]
    text = FORMATS[name].write(calls)
    for tag in _TAG.finditer(text):
        for replacement in ("", tag[0] * 2, f"{tag[0]}\n{tag[0]}"):
            damaged = text[: tag.start()] + replacement + text[tag.end() :]
            result = read(name, damaged.replace("\n\n", "\n"))
            assert result is BROKEN or all(call in calls for call in result.calls), damaged


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_ends_as_a_success_is_an_object_for_an_offered_tool(name):
    draw, write, outcomes = random.Random(0), FORMATS[name].write, set()
    text = write([Call("jar", BOTH | {"sizes": [1, {"a": None}]}), Call("free", {"a": 1})])
    units = re.compile(rf"{_TAG.pattern}|[][{{}}(),\"']")
    nested = [write([Call("jar", FIG)]), write([Call("other", FIG)]), "</think>"]
    for _ in range(300):
        damaged = text
        for _ in range(draw.randint(1, 3)):
            unit = draw.choice(list(units.finditer(damaged)))
            other = draw.choice([*units.findall(text), *nested])
            replacement = draw.choice(["", unit[0] * 2, unit[0] + other, other + unit[0]])
            damaged = damaged[: unit.start()] + replacement + damaged[unit.end() :]
        thinking = draw.choice([None, None, ReasoningConfig("<think>", "</think>", True)])
        result = read(name, damaged, thinking=thinking)
        outcomes.add(BROKEN if result is BROKEN else result.reason)
        if result is not BROKEN:
            assert all(c.name in TOOLS and isinstance(c.arguments, dict) for c in result.calls)
            assert (result.reason == "tool_calls") == bool(result.calls)
    assert outcomes == {BROKEN, "stop", "tool_calls"}


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_a_limit_cuts_is_not_completed(name):
    text = FORMATS[name].write([Call("jar", BOTH)])
    for length in range(text.index("fig"), text.index("top") + 3):
        cut = read(name, text[:length], "length")
        assert cut.reason == "length"
        [(_, arguments)] = cut.calls
        assert not arguments.endswith("}"), text[:length]
        assert read(name, text[:length], stop="Observation:") is BROKEN


def test_a_closing_tag_as_the_stop_string_ends_its_call():
    assert read("glm45", glm(G_FIG, ""), stop="</tool_call>").calls == [Call("jar", FIG)]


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
    assert repair(text) == text


CALL = hermes('{"fruit": "fig"}')
MADE = [Call("jar", FIG)]


@pytest.mark.parametrize(
    ("opened", "text", "reasoning", "content", "calls"),
    [
        (True, "\n<think>a </b</think>\nc</think>", "a </b", "\nc</think>", []),
        (True, " a</think>b", " a", "b", []),
        (True, "a</thi", "a</thi", "", []),
        (False, "<think></think>", "", "", []),
        (False, " <thin air</think>", "", " <thin air</think>", []),
        (True, "No <tool_call> here.\n</think>\n\nb", "No <tool_call> here.\n", "\n\nb", []),
        (False, f"<think>Or {CALL}? No.</think>b", f"Or {CALL}? No.", "b", []),
        (True, f"Or {CALL}\n</think>\nb", f"Or {CALL}\n", "\nb", []),
        (True, f"So {CALL}</think>\n{CALL}", f"So {CALL}", "", MADE),
        (True, f"So {CALL}\n</think>\n", "So ", "", MADE),
        (True, f"So {CALL}", "So ", "", MADE),
        (True, f"Or {CALL} Yes: {CALL}{CALL}", f"Or {CALL} Yes: ", "", MADE * 2),
        (True, f"So {CALL[:-20]}</think>b", f"So {CALL[:-20]}", "b", []),
    ],
)
def test_a_call_within_reasoning_counts_only_if_the_output_ends_there(
    opened, text, reasoning, content, calls
):
    thinking = ReasoningConfig("<think>", "</think>", opened)
    reason = "tool_calls" if calls else "stop"
    assert read("hermes", text, thinking=thinking) == Read(reasoning, content, calls, reason)

    unsplit = read("hermes", text, thinking=thinking, split=False)
    assert (unsplit.reasoning, unsplit.calls) == ("", calls)
    assert unsplit.content == text or calls


def test_a_call_within_reasoning_that_a_limit_cuts_is_reasoning():
    thinking = ReasoningConfig("<think>", "</think>", True)
    assert read("hermes", f"Or {CALL}", "length", thinking=thinking) == (
        f"Or {CALL}",
        "",
        [],
        "length",
    )
