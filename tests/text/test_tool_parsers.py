"""Each tool parser: streaming, round trips, linear time, detection and its grammar."""

import json
import random
import re
import sys
from typing import Literal

import llguidance
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.text.events import Content, ToolCallArguments, ToolCallEnd, ToolCallStart
from stoker.text.scanner import Scanner
from stoker.text.tool_parsers import TOOL_PARSERS, detect_tool_parser
from stoker.text.tool_parsers.json_parsers import HermesListToolParser
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.tool import Tool, ToolCall
from tests.support.tiny import make_tokenizer

PARSERS = TOOL_PARSERS | {"hermes_list": HermesListToolParser}
PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
    "a": {"type": "array", "items": {"$ref": "#/$defs/unit"}},
}
SCHEMA = {"properties": PROPERTIES, "required": ["n"], "$defs": {"unit": {"enum": ["m", "1"]}}}
TOOLS = {"f": Tool("f", SCHEMA), "f_2": Tool("f_2", {})}
F = ("f", '{"s": "a\\"}<b", "n": 1}')
F2 = ("f_2", "{}")
F_JSON = r'{"name": "f", "arguments": {"s": "a\"}<b", "n": 1}}'
GLM = (
    '<arg_key>s</arg_key>~<arg_value>a"}<b</arg_value>~<arg_key>n</arg_key><arg_value>1</arg_value>'
)
QWEN = '<function=f>\n<parameter=s>\na"}<b\n</parameter>\n<parameter=n>1</parameter>\n</function>'
SEED = '<function=f>\n<parameter=s>a"}<b</parameter>\n<parameter=n>1</parameter>\n</function>'
ITSELF = object()  # The content is the whole output.
DSML = (
    '<~invoke name="f">\n<~parameter name="s" string="true">a"}<b</~parameter>\n'
    '<~parameter name="n" string="false">1</~parameter>\n</~invoke>'
)
DSML_F2 = '<~invoke name="f_2">\n\n</~invoke>'
MINIMAX = (
    '<invoke name="f">\n<parameter name="s">a"}<b</parameter>\n<parameter name="n">1</parameter>\n'
    "</invoke>"
)
VALUE_ENDS = {
    "glm45": "</arg_value>",
    "qwen3_coder": "</parameter>",
    "minimax_m2": "</parameter>",
    "seed_oss": "</parameter>",
    "deepseek_v32": "</｜DSML｜parameter>",
    "deepseek_v4": "</｜DSML｜parameter>",
    "gemma4": '<|"|>',
}


def dsml(section, *calls):
    return "\n".join([f"<~{section}>", *calls, f"</~{section}>"]).replace("~", "｜DSML｜")


def gemma(*calls):
    return "".join(f"<|tool_call>{call}<tool_call|>" for call in calls).replace("~", '<|"|>')


def kimi(*calls, gap=""):
    tags = ("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>")
    texts = (gap.join([tags[0], name, tags[1], arguments, tags[2]]) for name, arguments in calls)
    return gap.join(["<|tool_calls_section_begin|>", *texts, "<|tool_calls_section_end|>"])


def with_arguments(**arguments):
    return [("f", json.dumps(arguments, ensure_ascii=False))]


def deepseek(text):
    """Replace short tags, such as <call>, with DeepSeek's."""
    for short, words in {
        "calls": "calls▁begin",
        "call": "call▁begin",
        "sep": "sep",
        "/call": "call▁end",
        "/calls": "calls▁end",
    }.items():
        text = text.replace(f"<{short}>", f"<｜tool▁{words}｜>")
    return text


# The output, its content and its calls.
SAMPLES = {
    "hermes": [
        (f"Hm.\n<tool_call>\n{F_JSON}\n</tool_call>\nSo.", "Hm.\n\nSo.", [F]),
        (f'\n<tool_call>{F_JSON}</tool_call>\n<tool_call>{{"name": "f_2"}}', "", [F, F2]),
        (f'<tool_call>[{F_JSON}, {{"name": "f_2", "arguments": {{}}}}]</tool_call>', "", [F, F2]),
        ('<tool_call>{"arguments": {"a": []}, "id": 1, "name": "f"}', "", [("f", '{"a": []}')]),
        (r'<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}', "", [("f", '{"n": 1}')]),
        ('<tool_call>{"name": "f_2", "arguments": null}</tool_call>', "", [F2]),
        (f"<tool_call>{F_JSON[:-1]}</tool_call><tool_call>{F_JSON}", "", [F, F]),
        ("<tool_call>[]</tool_call>No.", "No.", []),
        ('Write <tool_call> or <tool_call>{"a": 1}</tool_call> <tool', ITSELF, []),
    ],
    "llama3_json": [
        (F_JSON.replace("arguments", "parameters") + '; {"name": "f_2"}', "", [F, F2]),
        ('<|python_tag|>{"type": "function", ' + F_JSON[1:], "", [F]),
        (' {"name": "Ada", "age": 36}', ITSELF, []),
        (f"Like {F_JSON}", ITSELF, []),
    ],
    "mistral": [
        (f'Hm.[TOOL_CALLS] [{F_JSON}, {{"name": "f_2", "arguments": {{}}}}]', "Hm.", [F, F2]),
        (f"[TOOL_CALLS]f[ARGS]{F[1]}[TOOL_CALLS]f_2{{}}", "", [F, F2]),
        ("[TOOL_CALLS]f_2[CALL_ID]abcdefghi[ARGS]{}", "", [F2]),
        ("[TOOL] [TOOL_CALLS] is a tag", ITSELF, []),
    ],
    "glm4": [
        (f"f\n{F[1]}<|assistant|>f_2\n{{}}", "", [F, F2]),
        ("\nHm.<|assistant|>f_2 \n{}", "\nHm.", [F2]),
        ("f\nis a letter", ITSELF, []),
        ("g\n{}", ITSELF, []),
    ],
    "deepseek_v3": [
        (
            deepseek(
                f"Hm.<calls><call>function<sep>f\n```json\n{F[1]}\n```</call>\n<call>function<sep>f_2\n```json\n{{}}\n```</call></calls>"
            ),
            "Hm.",
            [F, F2],
        ),
        (deepseek("<calls> is a tag"), ITSELF, []),
    ],
    "deepseek_v31": [
        (
            deepseek(f"Hm.<calls><call>f<sep>{F[1]}</call><call>f_2<sep>{{}}</call></calls>"),
            "Hm.",
            [F, F2],
        ),
        (deepseek("<calls><call>g<sep>{}</call></calls>"), ITSELF, []),
    ],
    "glm45": [
        ("Hm.<tool_call>f\n" + GLM.replace("~", "\n") + "\n</tool_call>", "Hm.", [F]),
        (f"<tool_call>f{GLM.replace('~', '')}</tool_call><tool_call>f_2</tool_call>", "", [F, F2]),
        (
            "<tool_call>f<arg_key>o</arg_key><arg_value>1</arg_value></tool_call>",
            "",
            [("f", '{"o": "1"}')],
        ),
        (
            "<tool_call>f_2<arg_key>x</arg_key><arg_value>NaN</arg_value></tool_call>",
            "",
            [("f_2", '{"x": "NaN"}')],
        ),
        ("<tool_call> is a tag", ITSELF, []),
    ],
    "qwen3_coder": [
        (f"Hm.<tool_call>\n{QWEN}\n</tool_call>\n<function=f_2></function>", "Hm.", [F, F2]),
        (
            "<function=f>\n<parameter=b>\nTrue\n</function>\n</tool_call>",
            "",
            [("f", '{"b": true}')],
        ),
        (
            "<function=f><parameter=s>\n\n 1\n\n</parameter></function>",
            "",
            [("f", r'{"s": "\n 1\n"}')],
        ),
        (
            "<function=f>\n<parameter=s>\nsee <parameter=x y\n</parameter>\n</function>",
            "",
            with_arguments(s="see <parameter=x y"),
        ),
        ("<function=main> <tool_call>x", ITSELF, []),
    ],
    "pythonic": [
        ("[f(s='a\"}<b', n=1), f_2()]", "", [F, F2]),
        ('[f(s="""a"}<b""", n = 1,),]', "", [F]),
        (
            "<|python_start|>[f(a=[true, None, (1,)])]<|python_end|>",
            "",
            [("f", '{"a": [true, null, [1]]}')],
        ),
        (r"[f(s='\d\ud83d', n=x + 1)]", "", [("f", '{"s": "\\\\d\ufffd", "n": "x + 1"}')]),
        ("[f(x) for x in y]", ITSELF, []),
        ("[1, 2]", ITSELF, []),
        ("Like [f(n=1)]", ITSELF, []),
    ],
    "llama4_pythonic": [
        ('Hm.[f(s="a"}<b", n="1"), f_2()]', "Hm.", [F, F2]),
        ("""[f(a="['m', "it's"]", b="True")]""", "", with_arguments(a=["m", "it's"], b=True)),
        ('[f(s="print("a", end="")")]', "", with_arguments(s='print("a", end="")')),
        ("See [1] and [f(x) for x in y]", ITSELF, []),
    ],
    "lfm2": [
        ("<|tool_call_start|>[f(s='a\"}<b', n=01), f_2()]<|tool_call_end|>So.", "So.", [F, F2]),
        (r"<|tool_call_start|>[f(s='a\n\'b\1')]", "", with_arguments(s="a\n'b\\1")),
        (r"<|tool_call_start|>[f(s='C:\new')]", "", with_arguments(s="C:\\new")),
        (r"<|tool_call_start|>[f(s='Q:\nWhy')]", "", with_arguments(s="Q:\nWhy")),
        ("<|tool_call_start|>[f(s='sed '1,9p' f')]", "", with_arguments(s="sed '1,9p' f")),
        ("<|tool_call_start|>[f(s='p(\"\\n\")\nx')]", "", with_arguments(s='p("\\n")\nx')),
        ("<|tool_call_start|>[f(from=1, s=2)]", "", with_arguments(**{"from": 1, "s": "2"})),
        ("[f(n=1)]", ITSELF, []),
    ],
    "olmo3": [
        ("Hm.<function_calls>f(s='a\"}<b', n=1)\nf_2()\n</function_calls>", "Hm.", [F, F2]),
        ("<function_calls>f(b=true, o=null)</function_calls>", "", with_arguments(b=True, o=None)),
        ("<function_calls>g()</function_calls>", ITSELF, []),
    ],
    "gemma4": [
        ("Hm." + gemma('call:f{s:~a"}<b~,n:1}', "call:f_2{}"), "Hm.", [F, F2]),
        (gemma(':f{~s~:~a"}<b~, ~n~: 1}', "call:f_2()") + "<|tool_response>", "", [F, F2]),
        (gemma('call:f(s:"a\\"}<b",n:~1~)'), "", [F]),
        (
            gemma("call:f{a:[~m~,{k:None}],b:true}"),
            "",
            with_arguments(a=["m", {"k": None}], b=True),
        ),
        (
            gemma("call:f{s:New York,n:1", "call:f{s:007}"),
            "",
            with_arguments(s="New York", n=1) + with_arguments(s="007"),
        ),
        (gemma("call:g{}"), ITSELF, []),
    ],
    "deepseek_v32": [
        ("Hm." + dsml("function_calls", DSML, DSML_F2), "Hm.", [F, F2]),
        (DSML.replace(' string="false"', "").replace("~", "｜DSML｜"), "", [F]),
        (dsml("function_calls", DSML.removesuffix("\n</~invoke>")), "", [F]),
        (
            dsml(
                "function_calls",
                f'<~invoke name="f"><~parameter name="arguments" string="false">{F[1]}'
                "</~parameter></~invoke>",
            ),
            "",
            [F],
        ),
    ],
    "deepseek_v4": [
        ("\n\n" + dsml("tool_calls", DSML, DSML_F2), "", [F, F2]),
        (dsml("tool_calls", DSML).replace("tool_calls", "toolcalls", 1), "", [F]),
    ],
    "kimi_k2": [
        ("Hm." + kimi(("functions.f:3", F[1]), ("functions.f_2:4", "{}")), "Hm.", [F, F2]),
        (kimi(("f:0", F[1]), ("f_2:1", ""), gap=" "), "", [F, F2]),
        (kimi(("functions.f:0", F[1])).replace("<|tool_call_end|>", ""), "", [F]),
        (kimi(("functions.g:0", "{}")), ITSELF, []),
    ],
    "minimax_m2": [
        (
            f'Hm.<minimax:tool_call>\n{MINIMAX}\n<invoke name="f_2">\n</invoke>\n'
            "</minimax:tool_call>",
            "Hm.",
            [F, F2],
        ),
        (
            MINIMAX.replace('="', "='").replace('">', "'>") + "<invoke name=f_2></invoke>",
            "",
            [F, F2],
        ),
        ("<minimax:tool_call>" + MINIMAX.replace('="', "=").replace('">', ">"), "", [F]),
        ('<invoke name="g"></invoke>', ITSELF, []),
    ],
    "seed_oss": [
        (f"Hm.<seed:tool_call>\n{SEED}\n</seed:tool_call>", "Hm.", [F]),
        ("<seed:tool_call><function=f_2></function></seed:tool_call>\n" * 2, "", [F2, F2]),
    ],
    "internlm": [
        (f"Hm.<|action_start|><|plugin|>\n{F_JSON}<|action_end|>", "Hm.", [F]),
        ('<|action_start|> <|plugin|>{"name": "f_2", "parameters": {}}<|action_end|>', "", [F2]),
    ],
    "granite": [
        (f'<|tool_call|>[{F_JSON}, {{"name": "f_2", "arguments": {{}}}}]', "", [F, F2]),
        (f"Hm.<tool_call> [\n  {F_JSON}\n]", "Hm.", [F]),
        (f"<|tool_call|>{F_JSON}", "", [F]),
        (f"[{F_JSON}]", ITSELF, []),
    ],
    "phi4_mini_json": [
        (f'functools[{F_JSON}, {{"name": "f_2", "parameters": {{}}}}]', "", [F, F2]),
        (f"Hm.<|tool_call|>[{F_JSON}]<|/tool_call|>", "Hm.", [F]),
        ("import functools[0]", ITSELF, []),
    ],
}


class Checked(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments that SCHEMA allows."""

    n: int | float
    s: str = ""
    b: bool = False
    o: Literal["m", "1"] | None = None
    a: list[Literal["m", "1"]] = []


def list_special_tokens(parser_class):
    """The parts of a parser's markers that a model's tokenizer may have as special tokens."""
    pattern = r"｜DSML｜|<(?!/?｜DSML)[^<>\s]+>|\[[A-Z_]+\]"
    return list(dict.fromkeys(re.findall(pattern, " ".join(parser_class.tags))))


def extract(name, *pieces):
    """Parse the pieces. Returns the content, each call's name and arguments, and how many ended."""
    parser = PARSERS[name](TOOLS)
    events = [
        e for piece in pieces for e in parser.extract_tool_calls_streaming(piece, False)
    ] + parser.extract_tool_calls_streaming("", True)
    calls = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append((event.name, []))
        if isinstance(event, ToolCallArguments):
            calls[-1][1].append(event.text)
        assert isinstance(event, Content) or event.index == len(calls) - 1
    content = "".join(event.text for event in events if isinstance(event, Content))
    ended = sum(isinstance(event, ToolCallEnd) for event in events)
    return content, [(called, "".join(texts)) for called, texts in calls], ended


def assert_splits_change_nothing(parse, text):
    for length in range(len(text) + 1):
        cut = text[:length]
        whole = parse(cut)
        assert parse(*cut) == whole
        assert parse(cut, text[length:]) == parse(text)


@pytest.mark.parametrize("name", SAMPLES)
def test_samples_parse_the_same_however_they_are_split_or_truncated(name):
    for text, content, calls in SAMPLES[name]:
        assert extract(name, text) == (text if content is ITSELF else content, calls, len(calls))
        assert_splits_change_nothing(lambda *pieces: extract(name, *pieces), text)


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_output_parses_the_same_streamed_as_whole(name):
    rng = random.Random(0)
    source = "".join(text for text, _, _ in SAMPLES[name])
    for _ in range(150):
        text = rng.choice(SAMPLES[name])[0]
        for _ in range(2):
            at = rng.randrange(len(text) + 1)
            other = rng.randrange(len(source))
            text = (
                text[:at] + source[other : other + rng.randrange(9)] + text[at + rng.randrange(4) :]
            )
        assert extract(name, *text) == extract(name, text)


@pytest.mark.parametrize("name", PARSERS)
@settings(max_examples=25)
@given(s=st.text(), n=st.integers(), b=st.booleans(), o=st.sampled_from([None, "1"]))
def test_formatted_calls_parse_back_to_the_same_calls(name, s, n, b, o):
    calls = [ToolCall("f", {"s": s, "n": n, "b": b, "o": o, "a": ["m"]}), ToolCall("f_2", {})]
    content, found, ended = extract(name, PARSERS[name].format_calls(calls))
    assert (content, [(called, json.loads(a)) for called, a in found], ended) == ("", calls, 2)


@pytest.mark.parametrize("name", PARSERS)
def test_a_truncated_call_keeps_its_beginning_and_has_no_end(name):
    text = PARSERS[name].format_calls([ToolCall("f", {"n": 1, "s": "long"})])
    content, [(called, arguments)], ended = extract(name, text[: text.index("long") + 2])
    assert (content, called, ended) == ("", "f", 0)
    assert arguments.startswith('{"n": 1, "s": ')


def count_work(parse, text):
    """Count interpreter events and buffered characters, which unlike time do not vary."""
    done = 0

    def count(frame, event, value):
        nonlocal done
        done += 1
        if event == "return" and frame.f_code is Scanner.feed.__code__:
            done += len(frame.f_locals["self"]._text)

    sys.setprofile(count)
    try:
        parse(*(text[at : at + 3] for at in range(0, len(text), 3)))
    finally:
        sys.setprofile(None)
    return done


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_work_is_linear_in_the_output(name):
    text = PARSERS[name].format_calls([ToolCall("f", {"s": "~"})])
    head = text[: text.index("~")]
    start_tag = "".join(PARSERS[name].start_tags[:1])
    for start, unit in [
        (head, 'a\\"<'),
        (head + '"', "[{"),
        ("", start_tag),
        (start_tag, " \n"),
        ("", text),
        (head, head),
    ]:
        short, long = (
            count_work(lambda *p: extract(name, *p), start + unit * (200 // len(unit) + 1) * n)
            for n in (1, 4)
        )
        assert long < 6 * short


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", PARSERS)
def test_what_a_grammar_allows_parses_as_valid_calls(name, special):
    parser_class = PARSERS[name]
    tokenizer = make_tokenizer(True)
    rng = random.Random(0)
    tags = list_special_tokens(parser_class) if special else []
    tokenizer.add_special_tokens(tags)
    lark = LarkBuilder({tag: tokenizer.token_to_id(tag) for tag in tags})
    grammar = lark.source(parser_class.build_grammar(lark, list(TOOLS.values()), parallel=True))
    end = tokenizer.token_to_id("</s>")
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=end)
    initial_matcher = llguidance.LLMatcher(vocabulary, grammar)
    assert not initial_matcher.is_error(), initial_matcher.get_error()

    if not (special and name == "mistral"):  # With [ARGS], it is the other spelling.
        calls = [ToolCall("f", {"n": 2, "b": True}), ToolCall("f_2", {})]
        matcher = initial_matcher.deep_copy()
        written = tokenizer.encode(parser_class.format_calls(calls), add_special_tokens=False).ids
        assert matcher.consume_tokens(written), matcher.get_error()
        assert matcher.is_accepting()
    value_end = VALUE_ENDS.get(name, '"')
    for _ in range(12):
        matcher, ids = initial_matcher.deep_copy(), []
        while not matcher.is_stopped():
            allowed = [token for token, ok in enumerate(matcher.compute_logit_bias()) if ok]
            leave = len(allowed) > 150 and rng.random() < 0.3
            step = (
                tokenizer.encode(value_end, add_special_tokens=False).ids
                if leave
                else [rng.choice(allowed)]
            )
            ids += step[: matcher.try_consume_tokens(step)]
            if step == [end]:
                break
            assert len(ids) < 2000, tokenizer.decode(ids[:200])
        text = tokenizer.decode([token for token in ids if token != end], skip_special_tokens=False)
        content, calls, ended = extract(name, text)
        assert (content, ended > 0, ended) == ("", True, len(calls)), text
        for called, arguments in calls:
            msgspec.json.decode(arguments, type=Checked if called == "f" else dict)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("<tool_call>{{ name }}<arg_key>", "glm45"),
        ("<tool_call><function={{ name }}><parameter=", "qwen3_coder"),
        ("<tool_call>{{ call | tojson }}", "hermes"),
        ("[TOOL_CALLS]", "mistral"),
        (deepseek("<calls><call>function<sep>{{ name }}\n```json"), "deepseek_v3"),
        (deepseek("<calls><call>{{ name }}<sep>"), "deepseek_v31"),
        ("<|assistant|>{{ m.metadata }}<|observation|>", "glm4"),
        ("<|start_header_id|>ipython [func_name1(a=1)]", "pythonic"),
        ("<|start_header_id|>ipython", "llama3_json"),
        ("<|header_start|>ipython [func_name1(a=1)]", "llama4_pythonic"),
        ("<|start_of_role|>respond with <|tool_call|>", "granite"),
        ("<|start_of_role|><tool_call>", "hermes"),
        (gemma("call:"), "gemma4"),
        (dsml("function_calls") + "{{ m.tool_calls }}", "deepseek_v32"),
        (dsml("tool_calls"), "deepseek_v4"),
        (kimi(), "kimi_k2"),
        ("<minimax:tool_call>", "minimax_m2"),
        ("<|im_start|>List of tools: [", "lfm2"),
        ("<|im_start|><function_calls>", "olmo3"),
        ("<seed:tool_call><function=f><parameter=", "seed_oss"),
        ("<|action_start|><|plugin|>", "internlm"),
        ("functools[", "phi4_mini_json"),
        ("{{ m.content }}", None),
    ],
)
def test_the_tool_parser_is_detected_from_the_chat_template(template, name):
    assert detect_tool_parser(template) == name


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("name", PARSERS)
def test_text_is_free_until_a_call_begins(name, special):
    parser_class = PARSERS[name]
    tokenizer = make_tokenizer(True)
    tags = [tag for tag in list_special_tokens(parser_class) if special and tag != "[ARGS]"]
    tokenizer.add_special_tokens([*tags, "</think>"])
    lark = LarkBuilder({tag: tokenizer.token_to_id(tag) for tag in tags})
    start = parser_class.build_auto_grammar(
        lark, list(TOOLS.values()), True, [tokenizer.token_to_id("</think>")]
    )
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("</s>"))

    def allows(text):
        matcher = llguidance.LLMatcher(vocabulary, lark.source(start), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    good = parser_class.format_calls([ToolCall("f", {"n": 2, "b": True}), ToolCall("f_2", {})])
    bad = parser_class.format_calls([ToolCall("f", {"n": "two", "b": True})])
    if (
        parser_class.allows_untagged_calls
    ):  # A call begins the output, or follows a start tag that is one token.
        for text in ("a < b [é]", '{"name": "Ada"}', "[1, 2]", "fine\nthen"):
            assert allows(text)
        assert allows("Like " + bad) == (name != "llama4_pythonic")  # Its calls may follow text.
        for before in ["", "Hm." + parser_class.start_tags[0]] if special else [""]:
            assert allows(before + good)
            assert not allows(before + bad)
        assert not allows("\n" + bad)
        return
    for text in ("", "a < b [é] <tool\n", "hm</think>so "):
        assert allows(text)
        assert allows(text + good)
        assert not allows(text + bad)
        assert not allows(text + parser_class.format_calls([ToolCall("unknown", {})]))
