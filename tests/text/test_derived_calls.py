"""Tool parsers that are derived from a chat template: what they read, refuse and constrain."""

import json
import random
from functools import cache

import msgspec
import pytest

from benchmarks.templates import judge
from stoker.config import ChatConfig
from stoker.errors import GenerationFailed
from stoker.ipc.engine_messages import Grammar, StructuredOutputSpec, Vocabulary
from stoker.structured_output.compiler import GrammarCompiler
from stoker.structured_output.grammar_state import GrammarState
from stoker.text.conversation import TemplateAdapter
from stoker.text.derive import FormatFinder
from stoker.text.derive.probes import NoFormat, Prober
from stoker.text.events import Content, Finish, ToolCallArguments, ToolCallStart
from stoker.text.output_parser import OutputParser
from stoker.text.template import ChatTemplate
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.tool import Tool, ToolCall
from tests.support.call_templates import (
    SPECIAL_TOKENS,
    TEMPLATES,
    each_call,
    each_pair,
    make_template,
)
from tests.support.tiny import write_tokenizer
from tests.text.test_tool_parsers import count_work

STRING = {"type": "string"}
PROPERTIES = {
    "n": {"type": "integer", "minimum": 0, "maximum": 99},
    "t": STRING,
    "b": {"type": "boolean"},
    "e": {"enum": ["m", "1", None]},
    "a": {"type": "array", "items": {"enum": ["m", "1"]}, "maxItems": 2},
    "p": {"type": "string", "pattern": "^[ab]{2}$"},
}
TOOLS = {
    "f": Tool("f", {"type": "object", "properties": PROPERTIES, "required": ["n"]}, strict=True),
    "f_2": Tool("f_2", {"type": "object", "properties": {}}),
}
CALLS = [ToolCall("f", {"n": 1, "t": "long text", "b": True, "a": ["m"]}), ToolCall("f_2", {})]
MALFORMED = "an error"
# One template for each kind of parser is in `make test`, and the rest are in the full tests.
QUICK = ("object_list", "channels", "token_within_tags", "json_dialect", "python_raw")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in TEMPLATES]


def find_calls(source):
    return FormatFinder(Prober(ChatTemplate(source, {}), {}, False)).find_calls().parser


@cache
def derive(name):
    return find_calls(TEMPLATES[name])


def list_calls(name):
    return CALLS if derive(name).call_format.separator is not None else CALLS[:1]


def parse(name, *pieces, reason="stop"):
    """The content, and each call's name and the text of its arguments."""
    parser = OutputParser(None, derive(name).make_factory(TOOLS), split=True, parallel=True)
    try:
        events = [event for piece in pieces for event in parser.push(piece)]
        events += parser.push("", Finish(reason, None))
    except GenerationFailed:
        return MALFORMED
    calls = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append([event.name, ""])
        elif isinstance(event, ToolCallArguments):
            calls[event.index][1] += event.text
    return "".join(event.text for event in events if isinstance(event, Content)), calls


def parse_calls(name, text):
    parsed = parse(name, text)
    assert parse(name, *text) == parsed
    if parsed == MALFORMED:
        return parsed
    return parsed[0].strip(), [ToolCall(called, json.loads(each)) for called, each in parsed[1]]


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_transformers_renders_parses_back(name):
    verdict, detail = judge(TEMPLATES[name], num_turns=3, seed=1)
    assert verdict == "round-trips", detail


def test_the_benchmark_notices_a_parser_that_is_wrong(monkeypatch):
    monkeypatch.setattr("stoker.text.derive.check_calls", lambda *arguments: None)
    monkeypatch.setattr(
        "stoker.text.tool_parsers.format_pairs.literal_to_json",
        lambda text, types: json.dumps(text),
    )
    assert judge(TEMPLATES["xml"], num_turns=5, seed=1)[0] == "wrong"


@pytest.mark.parametrize(
    ("calls", "reason"),
    [
        ("", "does not render tool calls"),
        ("{{ raise_exception('No calls') }}", "fails with 'No calls'"),
        (each_call("<act>{{ f.name }}</act>"), "does not render tool calls"),
        (each_call("<act>" + each_pair("{{ v }};") + "{{ f.name }}</act>"), "not in that order"),
        (each_call("<act>{{ f.name }}" + each_pair("<k>{{ k }}<v>{{ v | e }}</v>")), "escapes"),
        # These two differ only for the probes of the check.
        (each_call("<act>{{ f | tojson | replace('true', '1') }}</act>"), "typed arguments"),
        (each_call("<act>{{ f | tojson if loop.index < 3 }}</act>"), "several calls"),
        (each_call("<act>" + "word " * 60 + "{{ f | tojson }}"), "over 256 characters"),
        ("{{ '{\"a\": ' * 20000 }}", "over 8,000 characters"),
        (
            "{% set r = range(99999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}",
            "work",
        ),
    ],
)
def test_a_template_that_does_not_parse_back_is_refused(calls, reason):
    with pytest.raises(NoFormat, match=reason):
        find_calls(make_template(calls))


@pytest.mark.parametrize("name", NAMES)
def test_a_truncated_output_parses_alike_in_any_split_and_loses_no_text(name):
    text = derive(name).format_calls(list_calls(name))
    assert parse_calls(name, text) == ("", list_calls(name))
    arguments = parse(name, text)[1][0][1]
    for length in range(0, len(text), 2):
        cut = text[:length]
        whole = parse(name, cut, reason="length")
        assert parse(name, *cut, reason="length") == whole
        content, calls = whole
        if not calls:
            assert content == cut
        elif length <= text.index("text") + 4:
            assert arguments.startswith(calls[0][1])


@pytest.mark.parametrize("name", NAMES)
def test_damaged_output_parses_the_same_streamed_as_whole(name):
    rng = random.Random(0)
    source = "Hi. " + derive(name).format_calls(CALLS)
    for _ in range(40):
        text = source[rng.choice([0, 4]) :]
        for _ in range(2):
            at, other = rng.randrange(len(text) + 1), rng.randrange(len(source))
            inserted = source[other : other + rng.randrange(12)]
            text = text[:at] + inserted + text[at + rng.randrange(4) :]
        assert parse(name, *text) == parse(name, text), text


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_of_an_unknown_tool_is_content(name):
    text = derive(name).format_calls([ToolCall("f_3", {"n": 1})])
    assert parse(name, text) == (text, [])


@pytest.mark.parametrize("name", NAMES)
def test_work_is_linear_in_the_output(name):
    text = derive(name).format_calls([ToolCall("f", {"t": "~"})])
    head, tail = text.split("~")
    for start, unit in [
        (head, tail[:-2] + "x"),
        (head, " \n"),
        ("", head[: len(head) // 2]),
        ("", text),
    ]:
        short, long = (
            count_work(lambda *p: parse(name, *p), start + unit * (n // len(unit)))
            for n in (300, 1200)
        )
        assert long < 6 * short


XML = '<acts>\n<act name="f">\n<arg name="t">x</arg>\n<arg name="n">1</arg>\n</act>\n</acts>'
OBJECT = '<act>\n{"name": "f", "arguments": {"t": "x", "n": 1}}\n</act>'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", XML.replace("\n", "")),
        ("xml", XML.removeprefix("<acts>")),
        ("xml", XML.removesuffix("</acts>")),
        ("xml", XML.replace("x</arg>", "x")),
        ("xml", XML.replace("1</arg>", "1")),
        ("object", OBJECT.replace('"', "'").removesuffix("</act>")),
        ("object", '<act>{"arguments": {"t": "x", "n": 1,}, "name": "f"}}</act>'),
        ("channels", '<|lane|>work for=tools.f <|as|>json<|text|>{"t": "x", "n": 1}'),
        ("short_ids", '[DO]f[WITH]{"t": "x", "n": 1}'),
        ("python", "<|do|>[f(t='x', n='1')]"),
        ("python_unquoted", '[f(t="x", n=1)]'),
    ],
)
def test_a_models_variations_are_read(name, text):
    assert parse_calls(name, text) == ("", [ToolCall("f", {"t": "x", "n": 1})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("xml", XML.replace('"n"', '"t"')),
        ("xml", XML[: XML.index("x<") + 1]),
        ("object", OBJECT.replace('"x",', '"x"}},')),
        ("name_and_json", '<|one|>fn.f:0<|args|>{"t": "x"}, "n": 1}<|done|>'),
        ("python", "<|do|>[f(t='x', 1)]"),
        ("json_dialect", "<|do|>run:f{a:[<q>m<q>}<|od|>"),
    ],
)
def test_an_ambiguous_call_is_an_error(name, text):
    assert parse_calls(name, text) == MALFORMED


def test_a_long_string_is_streamed_before_it_ends():
    parser = derive("xml")(TOOLS)
    events = parser.extract_tool_calls_streaming(XML[: XML.index("x<")] + "so far", False)
    assert "".join(event.text for event in events[1:]) == '{"t": "so far'


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "id_for_name",
            'functions.f:0<|args|>{"n": 1}<|done|><|stop|><|turn|>tool:functions.f:0ok',
        ),
        ("short_ids", '[ID]NINE[WITH]{"n": 1}<|stop|><|turn|>tool:NINEok'),
        ("text_arguments", '<act=f>{"n": 1}</act><|stop|><|turn|>tool:call_1ok'),
    ],
)
def test_earlier_calls_get_the_ids_and_arguments_that_the_template_takes(name, expected):
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"n":1}'}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "ok"},
    ]
    adapter = TemplateAdapter(ChatTemplate(TEMPLATES[name], {}), "auto", ChatConfig())
    expected = expected.replace("NINE", adapter.tool_parser.make_call_id("call_1"))
    assert expected in adapter.render(messages, {})


class Checked(msgspec.Struct, forbid_unknown_fields=True):
    n: int
    t: str = ""
    b: bool = False
    e: str | None = None
    a: list[str] = []
    p: str = "ab"


@pytest.fixture(scope="module", params=[(), SPECIAL_TOKENS], ids=["text", "special"])
def compiler(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(directory, special=request.param)
    vocabulary = Vocabulary(str(directory), (Tokenizer(directory).eos_token_id,))
    return GrammarCompiler(vocabulary), vocabulary


def make_state(compiler, name, build, *arguments):
    compiler, vocabulary = compiler
    lark = LarkBuilder(compiler.tokenizer.tag_ids(derive(name).tags))
    source = lark.source(build(lark, list(TOOLS.values()), *arguments))
    return GrammarState(compiler, StructuredOutputSpec(vocabulary, Grammar("grammar", source, "")))


def list_allowed(state):
    bits = int.from_bytes(state.next_bitmask().bits, "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


def accepts(compiler, state, text):
    state = state.clone()
    for token in compiler[0].tokenize(text.encode()):
        if not int.from_bytes(state.next_bitmask().bits, "little") >> token & 1:
            return False
        state.accept_token(token)
    return not state.next_bitmask().is_unfinished


@pytest.mark.parametrize("name", NAMES)
def test_what_a_grammar_allows_parses_as_valid_calls(compiler, name):
    tokenizer = compiler[0].tokenizer
    initial = make_state(compiler, name, derive(name).build_grammar, True)
    value_ends = [value.end for value in getattr(derive(name).body, "values", ())]
    rng = random.Random(0)
    for _ in range(4):
        state, ids, planned = initial.clone(), [], []
        while (allowed := list_allowed(state)) != [tokenizer.eos_token_id]:
            if len(allowed) > 150 and not planned and rng.random() < 0.5:
                end = rng.choice([*value_ends, '"']).replace("{key}", "t")
                planned = compiler[0].tokenize(end.encode())
            token = planned.pop(0) if planned else None
            if token not in allowed:
                token, planned = rng.choice(allowed), []
            if token == tokenizer.eos_token_id:
                break
            state.accept_token(token)
            ids.append(token)
            assert len(ids) < 2000, tokenizer.decode(ids[:200])
        content, calls = parse(name, tokenizer.decode(ids))
        assert (content, bool(calls)) == ("", True), tokenizer.decode(ids)
        for called, arguments in calls:
            checked = msgspec.json.decode(arguments, type=Checked if called == "f" else dict)
            if called == "f":
                assert checked.e in ("m", "1", None)
                assert set(checked.p) <= {"a", "b"}


@pytest.mark.parametrize("name", NAMES)
def test_grammars_allow_good_calls_and_no_others(compiler, name):
    parser = derive(name)
    good = [ToolCall("f", {"n": 2, "b": True}), ToolCall("f_2", {})][: len(list_calls(name))]
    one, several = parser.format_calls(good[:1]), parser.format_calls(good)
    bad = parser.format_calls([ToolCall("f", {"n": 100})])
    single = make_state(compiler, name, parser.build_grammar, False)
    assert accepts(compiler, single, one)
    assert accepts(compiler, single, several) == (len(good) == 1)
    assert not accepts(compiler, single, "Hi")

    auto = make_state(compiler, name, parser.build_auto_grammar, True, [])
    for text in ("", 'a < b [é] {"name": "Ada"} to=x f', several):
        assert accepts(compiler, auto, text), text
    assert not accepts(compiler, auto, bad)
