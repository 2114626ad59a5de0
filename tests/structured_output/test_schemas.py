"""JSON schemas as grammars, and output validation, with `jsonschema` as the reference."""

import datetime
import decimal
import itertools
import json
import random
import re
import socket
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from stoker.structured_output.protocol import GrammarError
from stoker.structured_output.schema import patterns
from stoker.structured_output.schema.automata import build_automaton
from stoker.structured_output.schema.rewrite import rewrite
from stoker.structured_output.schema.validation import validate
from tests.support.schemas import (
    SCALARS,
    accepts,
    random_schema,
    random_text,
    random_value,
    schema_matcher,
)

DRAFT_3, DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (3, 4, 7))
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
INT64, DOUBLE = 2**63 - 1, 1.7976931348623157e308
ABC = {"type": "object", "properties": dict.fromkeys("abc", INTEGER)}
SUBSETS = [dict.fromkeys(keys, 1) for keys in ("", "a", "b", "c", "ab", "ac", "bc", "abc", "abcd")]


def string_matching(pattern):
    return {"type": "string", "pattern": pattern}


def tagged(tag, key):
    return {
        "type": "object",
        "properties": {"tag": {"const": tag}, key: INTEGER},
        "required": [key],
    }


def is_valid(schema, value):
    return jsonschema.validators.validator_for(schema)(schema).is_valid(value)


def passes_validation(schema, value):
    try:
        validate(json.dumps(schema), json.dumps(value))
    except GrammarError:
        return False
    return True


def sample_texts(schema, count=20):
    matcher, rng = schema_matcher(schema), random.Random(0)
    texts = [each for _ in range(count) if (each := random_text(matcher, rng))]
    assert len(texts) > count / 2
    return texts


EXACT = {
    "tags with defaults": (
        {"oneOf": [tagged("x", "a"), tagged("y", "b")]},
        [*SUBSETS, {"tag": "x", "a": 1}, {"tag": "y", "a": 1}, {"tag": "y", "b": 1}],
    ),
    "one of two keys": (ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, SUBSETS),
    "ranges that overlap": (
        INTEGER | {"oneOf": [{"maximum": 5}, {"minimum": 3}]},
        list(range(9)),
    ),
    "lists of two types": (
        {"oneOf": [{"type": "array", "items": each} for each in (INTEGER, STRING)]},
        [[], [1], ["a", "b"], [1, "a"]],
    ),
    "enumerated keys": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
        [*SUBSETS, {"a": "1"}],
    ),
    "keys with a pattern": (
        {"properties": {"b": STRING}, "propertyNames": {"pattern": "^[a-c]+$", "maxLength": 2}},
        [{"ab": 1}, {"abc": 1}, {"d": 1}, {"b": 1}, {"b": "", "c": 1}],
    ),
    "patterns that overlap": (
        {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}, "additionalProperties": False},
        [{key: value} for key in ("a", "b", "ab", "c") for value in (1, 2, "x")],
    ),
    "zod's optional": ({"anyOf": [{"not": {}}, STRING]}, ["a", 1, None]),
    "excluded words": (STRING | {"not": {"enum": ["no", "none"]}}, ["", "n", "no", "non", "none"]),
    "excluded numbers": (INTEGER | {"not": {"enum": [0, 2]}}, [-1, 0, 1, 2, 3]),
    "excluded keys": (ABC | {"not": {"required": ["a", "b"]}}, SUBSETS),
    "a condition": (
        ABC | {"if": {"required": ["a"]}, "then": {"required": ["b"]}, "else": {"required": ["c"]}},
        SUBSETS,
    ),
    "dependent keys": (ABC | {"dependentRequired": {"a": ["b"], "b": ["c"]}}, SUBSETS),
    "dependencies": (
        ABC | {"$schema": DRAFT_7, "dependencies": {"a": ["b"], "c": {"maxProperties": 1}}},
        SUBSETS,
    ),
    "counted keys": (ABC | {"minProperties": 2, "maxProperties": 3}, SUBSETS),
    "unevaluated keys": ({"allOf": [ABC], "unevaluatedProperties": False}, SUBSETS),
    "a set": (
        {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 1},
        [[], ["b"], ["c", "a"], ["a", "a"], ["b", "c", "a"]],
    ),
    "a needed item": ({"type": "array", "contains": {"const": 1}}, [[], [0], [1], [0, 0, 1, 0]]),
    "int64": (
        INTEGER | {"minimum": -INT64 - 1, "maximum": INT64},
        [0, -(10**18), 2 * 10**18, INT64, INT64 + 1, -(10**19)],
    ),
    "a control character": (
        string_matching(r"^[^\0/]{1,3}$"),
        ["", "a", "a\0", "a/", "é\n", "abcd"],
    ),
    "zod's email": (
        string_matching(
            r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z]+\.)+[a-z]{2,}$"
        ),
        ["a.b@c.de", ".a@c.de", "a..b@c.de", "a@c"],
    ),
    "a password": (
        string_matching(r"^(?=.*[0-9])(?=.*[a-z])[0-9a-z]{3,}$"),
        ["a1b", "abc", "123", "a1"],
    ),
    "anchors in options": (string_matching(r"^a|(b$|^c)"), ["ax", "xa", "xb", "bx", "cx", "xc"]),
    "either case": (string_matching(r"(?i)^[a-c]x$"), ["aX", "Bx", "dx"]),
    "a recursive reference beside keywords": (
        {"type": "object", "properties": {"a": {"$ref": "#", "required": ["b"]}, "b": INTEGER}},
        [{}, {"a": {}}, {"a": {"b": 1}}, {"a": {"a": {}, "b": 1}}],
    ),
    "draft 4": (
        {
            "$schema": DRAFT_4,
            "type": "array",
            "items": [{"$ref": "#positive"}],
            "additionalItems": False,
            "definitions": {
                "a": INTEGER | {"id": "#positive", "minimum": 0, "exclusiveMinimum": True}
            },
        },
        [[], [0], [1], [1, 1]],
    ),
    "draft 3": (
        {"$schema": DRAFT_3, "properties": {"a": {"type": "any", "required": True}}},
        SUBSETS,
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_grammar_alone_enforces(name):
    schema, values = EXACT[name]
    matcher, expected = schema_matcher(schema), [is_valid(schema, value) for value in values]
    assert set(expected) == {True, False}
    assert [accepts(matcher, value) for value in values] == expected
    assert [passes_validation(schema, value) for value in values] == expected
    for each in sample_texts(schema):
        assert is_valid(schema, json.loads(each)), each


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"oneOf": [{"type": "number"}, INTEGER]}, 1.5, 1),
        ({"contains": INTEGER, "maxContains": 1}, [1, "a"], [1, 2]),
        (string_matching(r"^(.)\1$"), "aa", "ab"),
        (string_matching(r"^a(?!b).$"), "ac", "ab"),
        (INTEGER | {"minimum": 0, "maximum": 2**64 - 1}, 2**64 - 1, 2**64),
        ({"type": "number", "minimum": -DOUBLE, "maximum": DOUBLE}, -1.5e300, 10**309),
        ({"const": 2**53 + 1}, 2**53 + 1, 2**53),
    ],
)
def test_what_a_grammar_cannot_express_is_left_to_output_validation(schema, good, bad):
    matcher = schema_matcher(schema)
    assert [accepts(matcher, good), accepts(matcher, bad)] == [True, True]
    assert [passes_validation(schema, good), passes_validation(schema, bad)] == [True, False]
    assert [is_valid(schema, good), is_valid(schema, bad)] == [True, False]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (string_matching(r"^\p{Lu}\p{L}+$"), "Émile", "émile"),
        (string_matching(r"^(?<digit>\d)\u{1F600}\cJ[^]\z"), "1😀\n\n", "1😀\n"),
        (string_matching(r"^[[:upper:]][[:alpha:][:digit:]_-]+$"), "Ab-1", "u]a1_-]"),
        (string_matching(r"^(?i)yes$"), "Yes", "no"),
        (string_matching(r"^[\w-.]+$"), "a-b.c", "a/b"),
        (string_matching(r"^[ab]+(?<=a+)$"), "ba", "c"),
        (
            {"patternProperties": {r"^\p{L}$": True}, "additionalProperties": False},
            {"é": 1},
            {"1": 1},
        ),
        (ABC | {"required": None, "items": None, "enum": None}, {"a": 1}, {"a": None}),
        ({"const": {"items": None}, "minLength": None}, {"items": None}, {}),
        ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (ABC | {"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"type": "number", "multipleOf": 0.01}, 19.99, 19.999),
    ],
)
def test_what_jsonschema_would_misread_is_read_as_it_was_meant(schema, good, bad):
    matcher = schema_matcher(schema)
    assert [accepts(matcher, good), accepts(matcher, bad)] == [True, False]
    assert [passes_validation(schema, good), passes_validation(schema, bad)] == [True, False]


def test_a_format_that_is_not_known_is_an_annotation():
    assert accepts(schema_matcher(STRING | {"format": "uri-reference"}), "../a b")
    dates = schema_matcher(STRING | {"format": "date"})
    days = ["2024-02-29", "2000-02-29", "2023-02-29", "1900-02-29", "2023-04-31", "0000-01-01"]
    assert [accepts(dates, day) for day in days] == [True, True, False, False, False, False]


def test_keys_keep_the_order_in_which_they_are_declared():
    schema = {"if": {"required": ["c"]}, "then": {"properties": {"b": INTEGER}}} | ABC
    matcher = schema_matcher(schema)
    assert accepts(matcher, {"a": 1, "b": 1, "c": 1})
    assert not accepts(matcher, {"b": 1, "a": 1, "c": 1})


class Disc(pydantic.BaseModel):
    shape: Literal["disc"] = "disc"
    radius: int = 1


class Square(pydantic.BaseModel):
    shape: Literal["square"] = "square"
    inside: "Square | None" = None


class Everything(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    item: Annotated[Disc | Square, pydantic.Field(discriminator="shape")]
    stock: dict[Literal["pears", "plums"], int]
    by_id: dict[uuid.UUID, bool]
    flags: set[Literal["r", "w", "x"]]
    pair: tuple[int, bool]
    price: Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)] | None = None
    day: datetime.date
    key: pydantic.UUID4
    big: int = pydantic.Field(ge=-INT64 - 1, le=INT64)


def test_pydantic_parses_what_the_grammar_of_its_schema_allows():
    schema = Everything.model_json_schema()
    price = schema["properties"]["price"]["anyOf"]
    price.remove({"type": "number"})  # pydantic's schema does not limit a number's digits.
    for each in sample_texts(schema, 10):
        assert is_valid(schema, json.loads(each)), each
        Everything.model_validate(json.loads(each) | {"price": None})


def test_rewriting_keeps_valid_values_and_validation_agrees_with_jsonschema():
    rng = random.Random(0)
    values = SCALARS + [random_value(rng) for _ in range(25)]
    texts = wrong = 0
    for _ in range(200):
        schema = random_schema(rng, 2)
        validator = jsonschema.Draft202012Validator(schema)
        good = [value for value in values if validator.is_valid(value)]
        assert [value for value in values if passes_validation(schema, value)] == good
        try:
            plain = jsonschema.Draft202012Validator(rewrite(schema))
        except GrammarError:
            assert not good, schema
            continue
        assert all(map(plain.is_valid, good)), schema
        if each := random_text(schema_matcher(schema), rng, 100):
            texts += 1
            if not validator.is_valid(json.loads(each)):
                wrong += 1
    assert texts > 120
    assert wrong < texts / 20


def test_an_automaton_classifies_strings_as_re_does():
    given = [r"^(ab|a)*c?$", "bb", r"^[^a]{1,3}$", r"c$|^$"]
    classifier = build_automaton(tuple(patterns.read(each).required[0] for each in given))
    regexes = {
        outcome: re.compile(classifier.to_regex([outcome])) for outcome in classifier.outcomes
    }
    rng = random.Random(0)
    for _ in range(500):
        string = "".join(rng.choices("abc(é", k=rng.randrange(6)))
        expected = {number for number, each in enumerate(given) if re.search(each, string)}
        assert [key for key, regex in regexes.items() if regex.fullmatch(string)] == [expected]


@pytest.mark.parametrize(
    ("inner", "message"),
    [
        ({"type": "text"}, 'at #/properties/a~1b/type, "text" is not one of null, boolean'),
        (string_matching("("), 'at #/properties/a~1b/pattern, the regex "(" cannot be read'),
        ({"anyOf": [STRING, 5]}, "at #/properties/a~1b/anyOf/1, a schema must be an object"),
        ({"minLength": -1}, "at #/properties/a~1b/minLength, the value must be a whole number"),
        ({"required": "a"}, "at #/properties/a~1b/required, the value must be a list of strings"),
        ({"$ref": "#/no"}, 'at #/properties/a~1b/$ref, the reference "#/no" leads nowhere'),
        (INTEGER | {"minimum": 2, "maximum": 1}, "at #/properties/a~1b, nothing can match"),
        ({"not": {}}, "at #/properties/a~1b, nothing can match"),
    ],
)
def test_a_schema_error_has_a_json_pointer_and_lenient_mode_ignores_it(inner, message):
    schema = {"type": "object", "properties": {"a/b": inner}, "required": ["a/b"]}
    with pytest.raises(GrammarError, match=re.escape(message)):
        rewrite(schema)
    assert sample_texts(schema | {"x-guidance": {"lenient": True}}, 3)


def test_a_violation_points_into_the_value_and_the_schema():
    schema = {"properties": {"a": {"items": {"$ref": "#/$defs/set"}}}}
    schema["$defs"] = {"set": {"uniqueItems": True}}
    with pytest.raises(GrammarError, match=r"the value at #/a/1 breaks #/\$defs/set/uniqueItems"):
        validate(json.dumps(schema), '{"a": [[], [1, 1]]}')
    for broken in ('{"a": [', "NaN", ""):
        with pytest.raises(GrammarError, match="is not complete JSON"):
            validate("{}", broken)


def test_a_deep_value_of_a_recursive_union_is_checked():
    """`jsonschema` alone would visit the innermost value 3**20 times."""
    union = {"anyOf": [*({"$ref": f"#/$defs/{name}"} for name in "abc"), INTEGER]}
    options = {
        name: {"type": "object", "properties": {"inner": union, "tag": {"const": name}}}
        for name in "abc"
    }
    good, bad = 1, "1"
    for _ in range(20):
        good, bad = ({"inner": each, "tag": "c"} for each in (good, bad))
    assert [passes_validation(union | {"$defs": options}, each) for each in (good, bad)] == [
        True,
        False,
    ]


def test_items_are_equal_as_in_json():
    values = [1, 1.0, True, "1", None, [], {}, [1], [True], {"a": 1, "b": 0}, {"b": 0, "a": 1.0}]
    schema = {"uniqueItems": True}
    for pair in itertools.product(values, repeat=2):
        assert passes_validation(schema, list(pair)) == is_valid(schema, list(pair)), pair
    assert passes_validation(schema, [{"a": number} for number in range(20_000)])


def test_no_reference_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/a.json"}
        with pytest.raises(GrammarError, match="is not fetched"):
            rewrite(schema)
        assert not passes_validation(schema, 1)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert accepts(schema_matcher({"$ref": DRAFT_7}), {"type": "string"})
