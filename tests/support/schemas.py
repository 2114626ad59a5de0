"""Random JSON schemas and values, and random walks through a schema's grammar.

Only a few keys are used, so that keywords interact.
"""

import json
from functools import cache

from llguidance import LLMatcher, LLTokenizer

from stoker.ipc.engine_messages import Grammar
from stoker.structured_output.translate import to_lark

KEYS = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, -1, 2.5, 6, "", "a", "ab", "b", "abc"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^[ab]*$", "^(?!a$).", "c|^$"]
_END = b"\xff"  # This byte never occurs in UTF-8.


def random_value(rng, depth=2):
    kind = rng.randrange(3) if depth else 0
    if kind == 1:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 2:
        return {key: random_value(rng, depth - 1) for key in KEYS if rng.random() < 0.5}
    return rng.choice(SCALARS)


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def member():
        return {"$ref": "#"} if rng.random() < 0.1 else inner()

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    sizes = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = [
        ("type", lambda: rng.choice(TYPES)),
        ("type", lambda: rng.sample(TYPES, 2)),
        ("enum", lambda: [random_value(rng, rng.randrange(2)) for _ in range(3)]),
        ("const", lambda: rng.choice(SCALARS)),
        (rng.choice(sizes), lambda: rng.randrange(3)),
        (rng.choice(bounds), lambda: rng.choice([0, 1, 2.5])),
        ("multipleOf", lambda: rng.choice([2, 3, 0.5])),
        ("pattern", lambda: rng.choice(PATTERNS)),
        ("required", keys),
        ("uniqueItems", lambda: True),
        ("dependentRequired", lambda: {rng.choice(KEYS): keys()}),
    ]
    if depth:
        makers += [(keyword, several) for keyword in ("allOf", "anyOf", "oneOf", "prefixItems")]
        makers += [(keyword, inner) for keyword in ("not", "if", "propertyNames", "contains")]
        makers += [(keyword, member) for keyword in ("items", "additionalProperties")]
        makers += [("properties", lambda: {key: member() for key in keys()})] * 2
        makers += [
            ("patternProperties", lambda: {each: member() for each in rng.sample(PATTERNS, 2)}),
            ("dependentSchemas", lambda: {rng.choice(KEYS): inner()}),
            ("unevaluatedProperties", inner),
        ]
    schema = {keyword: make() for keyword, make in rng.sample(makers, rng.randint(1, 3))}
    return schema | {"then": inner(), "else": inner()} if "if" in schema else schema


class _ByteTokenizer:
    """A tokenizer with one token for each byte."""

    tokens = [bytes([byte]) for byte in range(256)] + [_END + b"end"]
    eos_token_id, bos_token_id, special_token_ids, is_tokenizer_wrapper = 256, None, [256], True

    def __call__(self, text):
        return list(text.encode() if isinstance(text, str) else text)


@cache
def _tokenizer():
    return LLTokenizer(_ByteTokenizer())


def schema_matcher(schema):
    """Compile a schema into a matcher over single bytes."""
    lark = to_lark(Grammar("json", json.dumps(schema), ""))
    matcher = LLMatcher(_tokenizer(), lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, value):
    copy, text = matcher.deep_copy(), json.dumps(value, ensure_ascii=False, separators=",:")
    return copy.consume_tokens(list(text.encode())) and copy.is_accepting()


def random_text(matcher, rng, limit=2000):
    """Sample a text of the grammar, favouring tokens that close a value. None if it is too long."""
    copy, text = matcher.deep_copy(), bytearray()
    while len(text) < limit:
        mask = copy.compute_logit_bias()
        assert not copy.is_error(), copy.get_error()
        allowed = [token for token in range(257) if mask[token]]
        closers = [token for token in (*b'",]}', 256) if mask[token]]
        token = rng.choice(closers if closers and rng.random() < 0.5 else allowed)
        if token == 256:
            return text.decode()
        copy.consume_token(token)
        text.append(token)
    return None
