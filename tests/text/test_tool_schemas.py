"""Tool schemas: references and unions in grammars, and that a small schema takes little work."""

import gc
import itertools
import json
import sys
import time
from contextlib import suppress

import jsonschema
import llguidance
import pytest

from stoker.errors import RequestError
from stoker.ipc.engine_messages import Grammar
from stoker.structured_output.translate import to_lark
from stoker.text.events import ToolCallArguments
from stoker.text.tool_parsers import TOOL_PARSERS
from stoker.text.tool_parsers.lark_builder import LarkBuilder
from stoker.text.tool_parsers.tool import Tool, ToolCall
from tests.support.tiny import make_tokenizer

KEY_VALUE_PARSERS = ["qwen3_coder", "glm45", "pythonic"]


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def many(argument, count=200, **definitions):
    """A schema with `count` properties, each made by `argument`, and these definitions."""
    return {"properties": {f"{i}": argument(i) for i in range(count)}, "$defs": definitions}


COSTLY = {
    "a cycle with an enum": many(lambda _: ref("a"), a=ref("a") | {"enum": ["x", *range(2000)]}),
    "a branching cycle": many(lambda _: ref("a"), a={"anyOf": [ref("a")] * 400, "const": "x"}),
    "doubling": many(
        lambda _: ref(0), **{f"{i}": {"allOf": [ref(i + 1)] * 2, "const": "x"} for i in range(150)}
    ),
    "one long enum in many": many(
        lambda i: ref("a") | {"const": i}, a={"enum": ["x", *range(2200)]}
    ),
    "many empty parts": many(lambda _: ref("a"), a={"anyOf": [{}] * 4000, "const": "x"}),
    "the root in each": many(lambda i: {"items": {"$ref": "#"}, "maxItems": i}, 400),
    "a long chain in each": many(
        lambda i: ref(0) | {"maxItems": i}, **{f"{i}": {"items": ref(i + 1)} for i in range(290)}
    ),
    "many options of many keys": many(lambda _: {}, 700) | {"oneOf": [{}] * 3000},
    "many options of one large part": {
        "anyOf": [ref("a")] * 500,
        "$defs": {"a": {"allOf": [{}] * 3000}},
    },
    "many options that narrow one long enum": {
        "properties": {"0": {"enum": list(range(2000))}},
        "oneOf": [{"properties": {"0": {}}}] * 400,
    },
}


@pytest.fixture
def no_garbage_collection():
    """A full collection walks all that earlier tests left, which can take over a second."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_garbage_collection")
@pytest.mark.parametrize("name", TOOL_PARSERS)
@pytest.mark.parametrize("case", COSTLY)
def test_a_small_schema_costs_little(name, case):
    assert len(json.dumps(COSTLY[case], separators=(",", ":"))) < 20_000
    parser_class = TOOL_PARSERS[name]
    tools = {"f": Tool("f", COSTLY[case])}
    output = parser_class.format_calls([ToolCall("f", dict.fromkeys(tools["f"].properties, "x"))])
    began = time.thread_time()
    with suppress(RequestError):
        parser_class.build_grammar(LarkBuilder({}), list(tools.values()), parallel=True)
    assert parser_class.make_factory(tools)().extract_tool_calls_streaming(output, True)
    assert time.thread_time() - began < 1


@pytest.mark.parametrize("name", TOOL_PARSERS)
def test_parsing_work_does_not_grow_with_the_number_of_tools(name):
    def calls_made(count):
        names = [f"tool_{i}" for i in range(count)]
        make = TOOL_PARSERS[name].make_factory({each: Tool(each, {}) for each in names})
        output = TOOL_PARSERS[name].format_calls([ToolCall("tool_1", {"a": 1})] * 3)
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            parser = make()
            for character in output:
                parser.extract_tool_calls_streaming(character, False)
        finally:
            sys.setprofile(None)
        return len(calls)

    calls_made(2)  # A format's first use in a process compiles its markers' patterns.
    assert calls_made(2000) < 1.1 * calls_made(2)


@pytest.mark.parametrize("name", KEY_VALUE_PARSERS)
def test_a_grammar_grows_with_its_schema_and_not_with_its_square(name):
    model = {"type": "object", "properties": {"a": {"type": "string", "description": "x" * 99}}}

    def size(count):
        models = {f"{i}": model | {"maxProperties": i + 1} for i in range(count)}
        lark = LarkBuilder({})
        tool = Tool("f", many(ref, count, **models), strict=True)
        return len(lark.source(TOOL_PARSERS[name].build_grammar(lark, [tool], parallel=True)))

    assert size(200) < 11 * size(20)


NODE = {"type": "object", "properties": {"title": {"const": {"$ref": "#"}}, "next": ref("node")}}
REFERRING = {
    "properties": {
        "tree": ref("node") | {"description": "A list."},
        "either": {"anyOf": [{"type": "integer", "maximum": 3}, {"type": "null"}]},
        "indexed": {"$ref": "#/properties/either/anyOf/0"},
        "escaped": {"$ref": "#/$defs/a~1b%20c"},
        "named": {"$id": "Nest", "type": "array", "items": {"$ref": "Nest"}},
        "anchored": {"$ref": "#small"},
        "whole": {"$ref": "#"},
    },
    "additionalProperties": False,
    "type": "object",
    "$defs": {"node": NODE, "a/b c": {"$anchor": "small", "type": "integer", "maximum": 5}},
}


@pytest.mark.parametrize("name", KEY_VALUE_PARSERS)
def test_an_argument_is_constrained_by_the_schema_it_refers_to(name):
    parser_class = TOOL_PARSERS[name]
    lark = LarkBuilder({})
    tokenizer = make_tokenizer(True)
    grammar = lark.source(
        parser_class.build_grammar(lark, [Tool("f", REFERRING, strict=True)], parallel=False)
    )
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("</s>"))
    initial_matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    assert not initial_matcher.is_error(), initial_matcher.get_error()

    def allows(**arguments):
        text = parser_class.format_calls([ToolCall("f", arguments)]).replace("'", '"')
        matcher = initial_matcher.deep_copy()
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    for key, good, bad in [
        ("tree", {"next": {"title": {"$ref": "#"}}}, {"next": {"title": 1}}),
        ("indexed", 3, 4),
        ("escaped", 5, 6),
        ("named", [[], [[]]], [[1]]),
        ("anchored", 5, 6),
        ("whole", {"indexed": 3}, {"indexed": 4}),
    ]:
        assert allows(**{key: good})
        assert not allows(**{key: bad})


STRING = {"type": "string"}
STRINGS = [
    (STRING | {"pattern": r"^[A-Z]{2}/\d+$"}, ["AB/12"], ["", "AB/", "ab/12", "AB/12\n"]),
    (STRING | {"pattern": "b", "maxLength": 3}, ["b", "<b>", "\nb\n"], ["a", "abcd"]),
    (STRING | {"maxLength": 100_000}, ["", "a\n<b>é"], []),
    (STRING | {"minLength": 2, "format": "uri-reference"}, ["ab"], ["", "a"]),
    (STRING | {"format": "date"}, ["2024-02-29"], ["2023-02-29", "tomorrow"]),
    (STRING | {"oneOf": [{"const": "a"}, {"const": "ab"}, {"const": ""}]}, ["", "ab"], ["b"]),
    (STRING | ref("unit"), ["C"], ["K"]),
    ({"type": ["string", "null"], "enum": ["C", "F"]}, ["F"], [None]),
    ({"anyOf": [STRING | {"pattern": "^a$"}, {"type": "null"}]}, ["a", None], ["b"]),
]


@pytest.mark.parametrize(
    ("name", "as_tokens"), [("qwen3_coder", False), ("glm45", False), ("glm45", True)]
)
def test_a_strict_unquoted_string_is_constrained_by_its_schema(name, as_tokens):
    parser_class = TOOL_PARSERS[name]
    tokenizer = make_tokenizer(True)
    tags = list(parser_class.tags) if as_tokens else []
    tokenizer.add_special_tokens(tags)
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("</s>"))
    for schema, good, bad in STRINGS:
        parameters = {"properties": {"a": schema}, "$defs": {"unit": {"enum": ["C", "F"]}}}
        lark = LarkBuilder({tag: tokenizer.token_to_id(tag) for tag in tags})
        source = lark.source(
            parser_class.build_grammar(lark, [Tool("f", parameters, strict=True)], False)
        )
        initial_matcher = llguidance.LLMatcher(vocabulary, to_lark(Grammar("grammar", source, "")))
        for value in good + bad:
            text = parser_class.format_calls([ToolCall("f", {"a": value})])
            matcher = initial_matcher.deep_copy()
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            is_allowed = matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()
            assert is_allowed == (value in good), (schema, value)


NUMBER = {"type": "integer"}
SHARED = {"kind": STRING | {"enum": ["add", "drop"]}, "id": NUMBER, "name": STRING}


def option(tag, required, **properties):
    """One option of a union that is discriminated by its `kind`."""
    properties = {"kind": {"const": tag}} | properties
    return {"type": "object", "properties": properties, "required": ["kind", *required]}


def closed(schema):
    return schema | {"additionalProperties": False}


UNIONS = {
    "one of two keys": closed(
        {"properties": SHARED, "oneOf": [{"required": ["id"]}, {"required": ["name"]}]}
    ),
    "any of two keys": closed(
        {"properties": SHARED, "anyOf": [{"required": ["id"]}, {"required": ["name"]}]}
    ),
    "tagged models": {
        "oneOf": [ref("add"), ref("drop"), {"type": "null"}],
        "$defs": {
            "add": closed(option("add", ["name"], name=STRING)),
            "drop": closed(option("drop", ["id"], id=NUMBER)),
        },
    },
    "options that narrow shared keys": closed(
        {
            "properties": SHARED,
            "oneOf": [option("add", ["name"]), option("drop", ["id"], id={"minimum": 5})],
        }
    ),
    "an option that forbids a key": closed(
        {"properties": SHARED, "anyOf": [option("add", [], id=False), option("drop", ["id"])]}
    ),
    "a union within allOf": {
        "allOf": [
            closed({"properties": SHARED, "required": ["kind"]}),
            {"oneOf": [{"required": ["id"]}, {"required": ["name"]}]},
        ]
    },
}


@pytest.mark.parametrize("name", KEY_VALUE_PARSERS)
@pytest.mark.parametrize("case", UNIONS)
def test_a_union_of_arguments_allows_what_jsonschema_does(name, case):
    parser_class = TOOL_PARSERS[name]
    lark = LarkBuilder({})
    tokenizer = make_tokenizer(True)
    tool = Tool("f", UNIONS[case], strict=True)
    source = lark.source(parser_class.build_grammar(lark, [tool], parallel=False))
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("</s>"))
    initial_matcher = llguidance.LLMatcher(vocabulary, to_lark(Grammar("grammar", source, "")))
    validator = jsonschema.Draft202012Validator(UNIONS[case])
    outcomes = set()
    for values in itertools.product([None, "add", "drop"], [None, 1, 7], [None, "12"]):
        arguments = {key: value for key, value in zip(SHARED, values, strict=True) if value}
        text = parser_class.format_calls([ToolCall("f", arguments)]).replace("'", '"')
        matcher = initial_matcher.deep_copy()
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        is_allowed = matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()
        assert is_allowed == validator.is_valid(arguments), arguments
        outcomes.add(is_allowed)
        if is_allowed:
            events = parser_class.make_factory({"f": tool})().extract_tool_calls_streaming(
                text, True
            )
            parsed = "".join(event.text for event in events if isinstance(event, ToolCallArguments))
            assert json.loads(parsed) == arguments
    assert outcomes == {True, False}


def test_an_argument_has_the_types_of_all_its_declarations():
    narrowed = {"properties": {"a": STRING}, "allOf": [{"properties": {"a": {"minLength": 1}}}]}
    assert "string" in Tool("f", narrowed).types["a"]


def test_types_are_found_through_cycles():
    definitions = {"a": {"anyOf": [ref("b"), {"type": "null"}]}, "b": ref("a") | {"enum": [1.5]}}
    tool = Tool(
        "f", {"properties": {"x": ref("a"), "y": ref("b"), "z": True}, "$defs": definitions}
    )
    assert tool.types == {"x": {"null", "number"}, "y": {"null", "number"}, "z": set()}


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45"])
def test_an_enum_string_may_have_any_control_character(name):
    parser_class = TOOL_PARSERS[name]
    lark = LarkBuilder({})
    values = [f"a{chr(point)}" for point in (*range(32), 127)]
    tool = Tool("f", {"properties": {"a": {"enum": values}}})
    source = lark.source(parser_class.build_grammar(lark, [tool], parallel=False))
    assert llguidance.LLMatcher.validate_grammar(source) == ""
