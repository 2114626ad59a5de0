"""References in tools' schemas: what they mean, and that no small schema buys large work."""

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
from stoker.text.events import Arguments
from stoker.text.tool_parsers import FORMATS
from stoker.text.tool_parsers.lark import Lark
from stoker.text.tool_parsers.tool import Call, Tool
from tests.support.tiny import make_tokenizer

KEYED = ["qwen3_coder", "glm45", "pythonic"]


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def many(argument, count=200, **definitions):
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


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("case", COSTLY)
def test_a_small_schema_costs_little(name, case):
    assert len(json.dumps(COSTLY[case], separators=(",", ":"))) < 20_000
    kind, tools = FORMATS[name], {"f": Tool("f", COSTLY[case])}
    output = kind.write([Call("f", dict.fromkeys(tools["f"].properties, "x"))])
    began = time.thread_time()
    with suppress(RequestError):
        kind.grammar(Lark({}), list(tools.values()), parallel=True)
    assert kind.factory(tools)().push(output, True)
    assert time.thread_time() - began < 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_choice_s_work_does_not_grow_with_the_tools(name):
    def calls_made(count):
        names = [f"tool_{i}" for i in range(count)]
        make = FORMATS[name].factory({each: Tool(each, {}) for each in names})
        output, calls = FORMATS[name].write([Call("tool_1", {"a": 1})] * 3), []
        sys.setprofile(lambda *_: calls.append(None))
        try:
            parser = make()
            for character in output:
                parser.push(character, False)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_made(2000) < 1.1 * calls_made(2)


@pytest.mark.parametrize("name", KEYED)
def test_a_grammar_grows_with_its_schema_and_not_with_its_square(name):
    model = {"type": "object", "properties": {"a": {"type": "string", "description": "x" * 99}}}

    def size(count):
        models = {f"{i}": model | {"maxProperties": i + 1} for i in range(count)}
        lark, tool = Lark({}), Tool("f", many(ref, count, **models), strict=True)
        return len(lark.source(FORMATS[name].grammar(lark, [tool], parallel=True)))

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


@pytest.mark.parametrize("name", KEYED)
def test_an_argument_is_held_to_what_it_refers_to(name):
    kind, lark, tokenizer = FORMATS[name], Lark({}), make_tokenizer(True)
    grammar = lark.source(kind.grammar(lark, [Tool("f", REFERRING, strict=True)], parallel=False))
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("</s>"))
    begun = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    assert not begun.is_error(), begun.get_error()

    def allows(**arguments):
        text, matcher = kind.write([Call("f", arguments)]).replace("'", '"'), begun.deep_copy()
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


@pytest.mark.parametrize(("name", "as_tokens"), [("qwen3_coder", 0), ("glm45", 0), ("glm45", 1)])
def test_a_strict_string_without_quotes_is_held_to_its_schema(name, as_tokens):
    kind, tokenizer = FORMATS[name], make_tokenizer(True)
    tags = list(kind.tags) * as_tokens
    tokenizer.add_special_tokens(tags)
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("</s>"))
    for schema, good, bad in STRINGS:
        parameters = {"properties": {"a": schema}, "$defs": {"unit": {"enum": ["C", "F"]}}}
        lark = Lark({tag: tokenizer.token_to_id(tag) for tag in tags})
        source = lark.source(kind.grammar(lark, [Tool("f", parameters, strict=True)], False))
        begun = llguidance.LLMatcher(vocabulary, to_lark(Grammar("grammar", source, "")))
        for value in good + bad:
            text, matcher = kind.write([Call("f", {"a": value})]), begun.deep_copy()
            ids = tokenizer.encode(text, add_special_tokens=False).ids
            taken = matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()
            assert taken == (value in good), (schema, value)


NUMBER = {"type": "integer"}
SHARED = {"kind": STRING | {"enum": ["add", "drop"]}, "id": NUMBER, "name": STRING}


def option(tag, required, **properties):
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


@pytest.mark.parametrize("name", KEYED)
@pytest.mark.parametrize("case", UNIONS)
def test_a_union_of_arguments_allows_what_jsonschema_does(name, case):
    kind, lark, tokenizer = FORMATS[name], Lark({}), make_tokenizer(True)
    tool = Tool("f", UNIONS[case], strict=True)
    source = lark.source(kind.grammar(lark, [tool], parallel=False))
    vocabulary = llguidance.LLTokenizer(tokenizer.to_str(), eos_token=tokenizer.token_to_id("</s>"))
    begun = llguidance.LLMatcher(vocabulary, to_lark(Grammar("grammar", source, "")))
    validator, verdicts = jsonschema.Draft202012Validator(UNIONS[case]), set()
    for values in itertools.product([None, "add", "drop"], [None, 1, 7], [None, "12"]):
        arguments = {key: value for key, value in zip(SHARED, values, strict=True) if value}
        text, matcher = kind.write([Call("f", arguments)]).replace("'", '"'), begun.deep_copy()
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        taken = matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()
        assert taken == validator.is_valid(arguments), arguments
        verdicts.add(taken)
        if taken:
            events = kind.factory({"f": tool})().push(text, True)
            read = "".join(event.text for event in events if isinstance(event, Arguments))
            assert json.loads(read) == arguments
    assert verdicts == {True, False}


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
def test_a_listed_string_may_have_any_control_character(name):
    kind, lark = FORMATS[name], Lark({})
    values = [f"a{chr(point)}" for point in (*range(32), 127)]
    tool = Tool("f", {"properties": {"a": {"enum": values}}})
    source = lark.source(kind.grammar(lark, [tool], parallel=False))
    assert llguidance.LLMatcher.validate_grammar(source) == ""
