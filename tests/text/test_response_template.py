"""A tokenizer's response_template, against transformers' parser of it."""

import json
from contextlib import suppress

import pytest
from transformers.utils.chat_parsing import parse_response

from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.derive import CHAT_TEMPLATE, RESPONSE_TEMPLATE, FormatFinder
from stoker.text.derive.probes import NoFormat, Prober
from stoker.text.events import Content, Finish, Reasoning, ToolCallArguments, ToolCallStart
from stoker.text.output_parser import OutputParser
from stoker.text.template import ChatTemplate
from stoker.text.tool_parsers.tool import Tool
from tests.support.call_templates import TEMPLATES, make_template

TYPES = {"s": "string", "n": "integer", "a": "array"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = {"f": Tool("f", SCHEMA), "g": Tool("g", {})}
DEFINITIONS = [
    {"type": "function", "function": {"name": name, "parameters": tool.parameters}}
    for name, tool in TOOLS.items()
]
NO_CALLS = make_template("")
THINKING = {"open": "<hm>", "close_pattern": r"</hm>\s*"}
CONTENT = {"close": "<|stop|>"}
JSON_VALUE = {"name": "json", "args": {"allow_non_json": True}}
ARGUMENTS = '{"s": "a \\"b\\"", "n": 1, "a": [true, null]}'


def as_call(name="{name}", arguments="{content}"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def make_entry(calls, thinking=THINKING, content=CONTENT):
    fields = {"thinking": thinking, "content": content, "tool_calls": calls}
    return {"defaults": {"role": "assistant"}, "start_anchor": "<|turn|>", "fields": fields}


def make_tags(pattern, **arguments):
    return make_entry(
        {
            "open_pattern": r"<act>\s*<fn=(?P<name>[^>\n]+)>",
            "close": "</act>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": pattern, **arguments},
            "transform": as_call(),
        }
    )


NAMED = {"repeats": True, "content": "json", "transform": as_call()}
OBJECT = {
    "open": ["<act>", "<call>"],
    "close": "</act>",
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}
CASES = {
    "object": (
        make_entry(OBJECT),
        f'<hm>Why?</hm>\nSo:<act>\n{{"name": "f", "arguments": {ARGUMENTS}}}\n</act>',
        '<call>{"arguments": {}, "name": "g"}</act>\n<act>{"name": "g", "arguments": {}}</act>',
        "Just <act text",
    ),
    "list": (
        make_entry(
            {
                "open": "<do>",
                "close": "</do>",
                "content": "json",
                "transform_each": True,
                "transform": as_call("{tool}", "{with}"),
            },
            content={"open": "<say>\n", "close_pattern": r"\n?</say>"},
        ),
        f'<do>[{{"i": 0, "tool": "f", "with": {ARGUMENTS}}},{{"tool": "g", "with": {{}}}}]</do>',
        "<hm>Why?</hm><say>\nA < b\n</say>",
    ),
    "nested": (
        make_entry(OBJECT | {"transform": as_call("{content.call.id}", "{content.call.args}")}),
        f'<act>{{"call": {{"id": "f", "args": {ARGUMENTS}}}}}</act>',
    ),
    "channels": (
        make_entry(
            NAMED
            | {
                "open_pattern": r"<\|lane\|>work for=(?P<name>\w+).*?<\|text\|>",
                "close": "<|wait|>",
            },
            {"open": "<|lane|>muse<|text|>", "close": "<|next|>"},
            {"open": "<|lane|>say<|text|>", "close": ["<|next|>", "<|stop|>"]},
        ),
        f"<|lane|>muse<|text|>Why?<|next|><|turn|><|lane|>work for=f <|as|>json<|text|>{ARGUMENTS}",
        "<|lane|>muse<|text|>Why?<|next|><|turn|><|lane|>say<|text|>Because.",
    ),
    "name_in_json": (
        make_entry(
            NAMED
            | {
                "open_pattern": r'\{"name":\s*"(?P<name>[^"]+)",\s*"with":\s*',
                "close_pattern": r"\}<\|stop\|>\s*",
            }
        ),
        f'{{"name": "f", "with": {ARGUMENTS}}}<|stop|>',
        '{"name": "Ada"}',
    ),
    "dialect": (
        make_entry(
            NAMED
            | {
                "open_pattern": r"<\|do\|>run:(?P<name>\w+)",
                "close": "<|od|>",
                "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
            }
        ),
        '<|do|>run:f{s:<q> a "b", c:d <q>,a:[{k:<q>v<q>},2.5],n:1}<|od|><|do|>run:g{}<|od|>',
    ),
    "tags": (
        make_tags(r"<arg=(?P<key>\w+)>\s*(?P<value>.*?)\s*</arg>", value_parser=JSON_VALUE),
        "So:<act>\n<fn=f>\n<arg=s>\n a <b>\nc \n</arg>\n"
        "<arg=n>1</arg><arg=a>[1]</arg>\n</fn>\n</act>",
        "<act><fn=g></fn></act><act><fn=f><arg=n>2</arg></act>",
    ),
    "typed_tags": (
        make_tags(
            r'<arg key="(?P<key>[^"]+)" raw="(?P<raw>yes|no)">(?P<value>.*?)</arg>',
            value_parser={"name": "json"},
            value_parser_by={"group": "raw", "parsers": {"yes": {"args": {"strip": False}}}},
        ),
        '<act><fn=g><arg key="x" raw="yes"> 1</arg>\n<arg key="y" raw="no">1</arg></act>',
    ),
    "lines": (
        make_entry(
            NAMED
            | {"open_pattern": r"<act (?P<name>\w+)>\n", "close": "</act>", "content": "kv-lines"}
        ),
        "<act f>\ns: a: b\nn: 1\na: [1, 2]\n</act><act g>\n</act>",
    ),
    "python": (
        make_entry(
            {
                "open": "<|do|>",
                "close": "<|od|>",
                "content": "python-call-list",
                "transform_each": True,
                "transform": as_call("{name}", "{arguments}"),
            }
        ),
        "So:<|do|>[f(s='it\\'s\\n', n=\"1\", a=[True, {'k': null}]), g()]<|od|>",
    ),
}


def make_finder(entry, template=NO_CALLS):
    return FormatFinder(Prober(ChatTemplate(template, {}), {}, False), entry)


def parse(finder, pieces):
    """Parse an output into a message like those of transformers."""
    markers = finder.find_markers()
    parser = OutputParser(
        ReasoningConfig(*markers.reasoning, False),
        finder.find_calls().parser.make_factory(TOOLS),
        split=True,
        parallel=True,
        answer_markers=markers.answer,
    )
    events = [event for piece in pieces for event in parser.push(piece)]
    events += parser.push("", Finish("stop", None))
    calls = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append([event.name, ""])
        elif isinstance(event, ToolCallArguments):
            calls[-1][1] += event.text
    message = {
        "role": "assistant",
        "thinking": "".join(e.text for e in events if isinstance(e, Reasoning)).strip(),
        "content": "".join(e.text for e in events if isinstance(e, Content)).strip(),
        "tool_calls": [as_call(name, json.loads(arguments)) for name, arguments in calls],
    }
    return {key: value for key, value in message.items() if value}


@pytest.mark.parametrize("case", CASES)
def test_outputs_parse_as_in_transformers(case):
    entry, *outputs = CASES[case]
    finder = make_finder(entry)
    with suppress(NoFormat):
        finder.find_calls()
    assert finder.response_template_failure is None
    assert finder.find_calls().source == RESPONSE_TEMPLATE
    for output in outputs:
        expected = parse_response(output, entry, prefix="", tools=DEFINITIONS)
        assert parse(finder, [output]) == parse(finder, output) == expected
    assert "tool_calls" in parse(finder, outputs[:1])


def test_it_comes_before_the_chat_template():
    finder = make_finder(make_entry(OBJECT), TEMPLATES["xml"])
    assert "tool_calls" in parse(finder, [CASES["object"][1]])
    assert finder.find_markers().reasoning == ("<hm>", "</hm>")


def test_a_chat_template_of_the_same_format_gives_the_white_space():
    finder = make_finder(CASES["tags"][0], TEMPLATES["padded_xml"])
    message = parse(finder, ["<act>\n<fn=f>\n<arg=s>\n  indented\n</arg>\n</fn>\n</act>"])
    assert message["tool_calls"] == [as_call("f", {"s": "  indented"})]


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("text", "malformed"),
        (make_entry(OBJECT) | {"version": 2}, "version 2"),
        (make_entry(OBJECT | {"colour": "red"}), "malformed"),
        (make_entry(OBJECT | {"transform": {"function": {}}}), "transform"),
        (make_entry(NAMED | {"open_pattern": "<act>(?P<name>"}), "cannot follow"),
        (make_entry(NAMED | {"open_pattern": "((a{999}){999}){999}(?P<name>x)"}), "cannot follow"),
        (make_entry(NAMED | {"open": "<act>"}), "not in their open_pattern"),
        (make_tags("(?P<value>.*?)=(?P<key>.*);"), "a key and then a value"),
    ],
)
def test_one_that_cannot_be_followed_gives_way_to_the_chat_template(entry, reason):
    finder = make_finder(entry, TEMPLATES["xml"])
    assert finder.find_calls().source == CHAT_TEMPLATE
    assert reason in finder.response_template_failure
