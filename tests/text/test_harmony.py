"""The Harmony format without a server: its parser, stop strings, and the prompts of histories."""

import json
import random

import pytest

from stoker.config import ChatConfig
from stoker.engine.chat.renderer import ChatRenderer, Conversation
from stoker.errors import GenerationFailed, RequestError, UsageError
from stoker.text.events import Content, Finish, Reasoning, ToolCallArguments, ToolCallStart
from stoker.text.harmony.parser import (
    HarmonyContinuationParser,
    HarmonyOutputParser,
    HarmonyParser,
    HarmonySegmenter,
)
from stoker.text.stop_strings import StopStringMatcher
from stoker.text.template import ChatTemplate
from stoker.text.tool_parsers.tool import Tool
from tests.support.harmony import TAGS, TEMPLATE, turn
from tests.text.test_tool_parsers import count_work

TOOLS = {name: Tool(name, {}) for name in ("f", "f_2", "my tool")}
ARGUMENTS = '{"a": "<|end|>"}'
CALL = ("", "", [("f", ARGUMENTS)])
NEXT = "<|end|><|start|>assistant"
CALL_HEADERS = [
    "<|channel|>commentary to=functions.f <|constrain|>json",
    "<|channel|>commentary to=functions.f<|constrain|>json",
    "<|channel|>commentary to=functions.f json",
    "<|channel|>commentary to=functions.f",
    " to=functions.f<|channel|>commentary json",
    " to=functions.f<|channel|>commentary <|constrain|>json",
    "<|channel|>analysis to=functions.f code",
    "<|channel|>commentary to=f",
    "<|channel|>commentary functions.f",
    "<|channel|>commentary to=functions.fjson",
    "<|channel|>commentary to=functions.f<|channel|>commentary",
    " to=functions.f<|channel|>commentary to=functions.f <|constrain|>json",
]
# Each output, with its reasoning, its content and its calls.
SAMPLES = {
    turn(("analysis", "Hm."), ("final", " a < b\n")): ("Hm.", " a < b\n", []),
    turn(("final", "Hi")) + "<|return|>": ("", "Hi", []),
    turn(("final <|constrain|>json", "{}")): ("", "{}", []),
    turn(("analysis", "a"), ("commentary", "b"), ("analysis", "c"), ("final", "d")): (
        ("a\nc", "b\nd", [])
    ),
    turn(("analysis", "a"), ("commentary", "b"), ("commentary to=functions.f_2", "{}")): (
        ("a", "b", [("f_2", "{}")])
    ),
    turn(("commentary to=functions.my tool json", "{'a': 1,}")): (
        ("", "", [("my tool", '{"a": 1}')])
    ),
    turn(("commentary to=functions.f", "")): ("", "", [("f", "{}")]),
    "<|start|>assistant" + turn(("final", "Hi")): ("", "Hi", []),
    **{f"{header}<|message|>{ARGUMENTS}<|call|>": CALL for header in CALL_HEADERS},
    # Recipients that are not among the tools.
    turn(("analysis to=browser.search code", "{}")): ("{}", "", []),
    turn(("commentary to=functions.g json", "{}")): ("", "{}", []),
    turn(("final", "Hi")) + "<|end|><|start|>user<|message|>Bye": ("Bye", "Hi", []),
    # Malformed headers.
    "Hi there": ("", "Hi there", []),
    "assistant here": ("", "assistant here", []),
    "<|channel|>final Hi there": ("", "Hi there", []),
    "<|channel|>final" + "Hi " * 120: ("", "Hi " * 120, []),
    f"<|channel|>analysis Hm.{NEXT} Hi": ("Hm.", "Hi", []),
    turn(("", "a"), ("comment?", "b")): ("", "a\nb", []),
    "<|channel|>analysis<|message|>a<|channel|>final<|message|>b<|message|>": ("a", "b", []),
    turn(("analysis", "a")) + "<|end|>assistant" + turn(("final", "b")): ("a", "b", []),
    turn(("analysis", "a<|end|>b<|end|>"), ("final", "c")): ("ab", "c", []),
    f"<|channel|>commentary to=functions.f json{ARGUMENTS}": CALL,
}


def parse(*pieces, reason="stop", parser=HarmonyParser):
    output_parser = HarmonyOutputParser(None, parser.make_factory(TOOLS), split=True, parallel=True)
    events = [event for piece in pieces for event in output_parser.push(piece)]
    events += output_parser.push("", Finish(reason, None))
    calls = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append([event.name, ""])
        elif isinstance(event, ToolCallArguments):
            calls[event.index][1] += event.text
    texts = ("".join(e.text for e in events if isinstance(e, k)) for k in (Reasoning, Content))
    return (*texts, list(map(tuple, calls)))


def split_into_tokens(text):
    """Characters, but for the tags, which are one token each."""
    tokens = []
    while text:
        tokens.append(next((tag for tag in TAGS if text.startswith(tag)), text[0]))
        text = text.removeprefix(tokens[-1])
    return tokens


@pytest.mark.parametrize("text", SAMPLES, ids=range(len(SAMPLES)))
def test_an_output_parses_the_same_whole_and_streamed(text):
    assert parse(text) == parse(*text) == SAMPLES[text]


@pytest.mark.parametrize("text", [text for text in SAMPLES if "<|message|>" in text], ids=len)
def test_a_truncated_output_gives_a_prefix_and_nothing_of_a_header(text):
    reasoning, content, calls = SAMPLES[text]
    tokens = split_into_tokens(text)
    for count in range(len(tokens)):
        cut = parse(*tokens[:count], reason="length")
        assert reasoning.startswith(cut[0]), tokens[:count]
        assert content.startswith(cut[1]), tokens[:count]
        assert [name for name, _ in cut[2]] in ([], [name for name, _ in calls])


def test_damaged_output_leaks_no_tag_and_parses_the_same_streamed():
    def try_parse(*pieces):
        try:
            return parse(*pieces)
        except GenerationFailed:
            return "", "", None

    rng = random.Random(0)
    for _ in range(400):
        tokens = split_into_tokens(rng.choice(list(SAMPLES)))[:80]
        for _ in range(3):
            at = rng.randrange(len(tokens) + 1)
            tokens[at : at + rng.randrange(3)] = rng.choices([*TAGS, " ", "{", "to="], k=1)
        reasoning, content, calls = try_parse("".join(tokens))
        assert try_parse(*"".join(tokens)) == (reasoning, content, calls)
        assert "<|" not in reasoning + content


def test_a_continued_answer_begins_without_a_header():
    assert parse(" to=5", parser=HarmonyContinuationParser) == ("", " to=5", [])


def test_unreadable_arguments_are_an_error():
    with pytest.raises(GenerationFailed, match="call of f whose arguments cannot be read"):
        parse(turn(("commentary to=functions.f", '{"a": b}')))


@pytest.mark.parametrize(
    ("start", "unit"),
    [("", "<|channel|>"), ("<|channel|>", "to= "), ("", " "), ("", turn(("final", "a<")) + NEXT)],
)
def test_work_is_linear_in_the_output(start, unit):
    short, long = (count_work(parse, start + unit * (n // len(unit))) for n in (600, 2400))
    assert long < 6 * short


@pytest.mark.parametrize("stop", ["a", "l", "<", "<|end|>", "=", "final"])
def test_a_stop_string_matches_only_in_content(stop):
    before = turn(("analysis", stop), ("commentary to=functions.f", "{}"), ("final", "1"))
    matcher = StopStringMatcher([stop, "3"], False, None, HarmonySegmenter("header"))
    text = ""
    for token in split_into_tokens(before + "234"):
        text += matcher.push(token) if matcher.matched is None else ""
    assert (text, matcher.matched) == (before + "2", "3")


def make_renderer(source=TEMPLATE, **flags):
    return ChatRenderer(ChatConfig(**flags), None, ChatTemplate(source, {}))


def render(*messages, **fields):
    """The prompt's messages after the first, each without its start and end tags."""
    text = make_renderer().render(Conversation(messages=list(messages), **fields))
    text = text.replace("<|end|>", "").replace("<|call|>", "")
    return text.replace("<|message|>", ": ").replace("<|channel|>", " in ").split("<|start|>")[2:]


def say(role, content, *call_ids, **more):
    """A message that calls the tool with the name of each id's first letter."""
    calls = [{"id": id, "function": {"name": id[0], "arguments": "{}"}} for id in call_ids]
    return {"role": role, "content": content, "tool_calls": calls or None} | more


def result(call_id):
    return say("tool", call_id, tool_call_id=call_id)


def rendered_call(name):
    return f"assistant to=functions.{name} in commentary json: {{}}"


def rendered_result(name, text):
    return f"functions.{name} to=assistant in commentary: {json.dumps(text)}"


USER = say("user", "Hi")


def test_the_format_is_detected_unless_a_flag_names_another():
    assert make_renderer().uses_harmony
    assert not make_renderer(tool_call_parser="hermes").uses_harmony
    plain = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert not make_renderer(plain).uses_harmony
    assert make_renderer(plain, tool_call_parser="openai").uses_harmony
    assert make_renderer(plain, reasoning_parser="openai_gptoss").uses_harmony
    with pytest.raises(UsageError, match="hermes does not work with --reasoning-parser"):
        make_renderer(tool_call_parser="hermes", reasoning_parser="openai_gptoss")


def test_every_instruction_is_rendered_where_it_was_given():
    messages = (say("system", "a"), say("developer", "b"), USER, say("developer", "c"))
    assert render(*messages) == [
        "developer: # Instructions\n\na\n\nb",
        "user: Hi",
        "developer: # Instructions\n\nc",
        "assistant",
    ]


def test_each_call_is_followed_by_its_own_result():
    calls = say("assistant", "Looking.", "f1", "g1", "f2", reasoning_content="Hm.")
    expected = [
        *("user: Hi", "assistant in analysis: Hm.", "assistant in commentary: Looking."),
        *(rendered_call("f"), rendered_result("f", "f1")),
        *(rendered_call("g"), rendered_result("g", "g1")),
        *(rendered_call("f"), rendered_result("f", "f2")),
    ]
    history = (USER, calls, result("g1"), result("f2"), result("f1"))
    assert render(*history) == [*expected, "assistant"]

    expected.remove("assistant in analysis: Hm.")
    answer = say("assistant", "Done.", reasoning="So.")
    assert render(*history, answer, USER) == [
        *expected,
        *("assistant in final: Done.", "user: Hi", "assistant"),
    ]


def test_a_result_that_comes_late_or_has_no_call_is_kept():
    history = (result("x"), say("assistant", "", "f1", "g1"), result("g1"), USER, result("f1"))
    assert render(USER, *history)[1:-1] == [
        rendered_result("tool", "x"),
        *(rendered_call("f"), rendered_call("g"), rendered_result("g", "g1")),
        *("user: Hi", rendered_result("f", "f1")),
    ]


def test_an_unparsed_output_can_be_sent_back():
    output = say("assistant", turn(("analysis", "Hm."), ("final", "Yes.")))
    assert render(USER, output, USER)[1:3] == ["assistant in final: Yes.", "user: Hi"]


def test_only_an_answer_can_be_continued():
    prefill = say("assistant", "It is")
    assert render(USER, prefill, continue_final_message=True)[-1] == "assistant in final: It is"
    with pytest.raises(RequestError, match="continue_final_message continues only"):
        render(USER, say("assistant", "It is", "f1"), continue_final_message=True)


def test_tools_that_the_template_fails_on_are_rendered():
    properties = {"a": {"enum": [1, None], "default": None}, "b": True, "c": {"anyOf": [{}]}}
    functions = [
        {"name": "bare"},
        {"name": "odd", "description": None, "parameters": {"properties": [1]}},
        {"name": "f", "description": "F", "parameters": {"properties": properties, "required": 1}},
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    assert render(USER, tools=tools)[0] == "developer: \nbare: \nodd: \nf: F a?=null b? c?"


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "medium"),
        ({"reasoning_effort": "high"}, "high"),
        ({"reasoning_effort": "max"}, "high"),
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "none"}, "low"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "low"),
    ],
)
def test_the_effort_is_one_that_the_model_knows(fields, effort):
    assert f"Reasoning: {effort}<" in make_renderer().render(
        Conversation(messages=[USER], **fields)
    )
