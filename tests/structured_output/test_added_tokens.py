"""Grammars whose text contains an added token, or that the tokenizer would normalize."""

import json
import random
import re

import pytest
from tokenizers import AddedToken, normalizers

from stoker.ipc.engine_messages import Grammar, ReasoningConfig
from tests.structured_output.test_grammar_state import GrammarTester, schema_grammar, source_grammar
from tests.support.tiny import write_tokenizer

TAGS = ["<think>", "</think>", "<b>"]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tester(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    special = ["[INST]", AddedToken("<|user|>", lstrip=True, rstrip=True)]
    tokenizer = write_tokenizer(directory, request.param == "bytes", special)
    tokenizer.add_tokens(TAGS)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(directory / "tokenizer.json"))
    return GrammarTester(directory)


def sample(tester, grammar, rng):
    """Return the text that a client would get from a model that samples uniformly."""
    state, text = tester.state_after("", grammar), b""
    while not state.next_bitmask().must_stop:
        token = rng.choice(
            sorted(tester.allowed_tokens(state) - set(tester.vocabulary.eos_token_ids))
        )
        state.accept_token(token)
        text += (
            b"" if token in tester.tokenizer.special_ids else tester.tokenizer.token_bytes(token)
        )
    return text.decode()


TEXTS = ["<think>", "a</s>", "<b><b>", "x <|user|> y", "[INST]é", "<|end|>", "e\u0301", "a▁茶<s>茶"]
KINDS = {
    "regex": lambda texts: Grammar("regex", "|".join(map(re.escape, texts)), ""),
    "choice": lambda texts: Grammar("choice", json.dumps(texts), ""),
    "json": lambda texts: schema_grammar({"enum": texts}),
    "gbnf": lambda texts: source_grammar("root ::= " + " | ".join(map(json.dumps, texts))),
    "lark": lambda texts: source_grammar("start: " + " | ".join(map(json.dumps, texts))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_constraint_gives_the_text(tester, kind):
    rng = random.Random(0)
    for texts in [*([text] for text in TEXTS), *[TEXTS] * 12]:
        text = sample(tester, KINDS[kind](texts), rng)
        assert (json.loads(text) if kind == "json" else text) in texts


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar("regex", "<think>[a-z]{3}</think>[0-9]", ""), "<think>[a-z]{3}</think>[0-9]"),
        (Grammar("regex", r"[<]thin(k)\x3e<b>[],]{1,2}", ""), "<think><b>[],]{1,2}"),
        (source_grammar('root ::= "<" "b>" root? "</" "think>"'), "(<b>)+(</think>)+"),
        (source_grammar('start: <|start|> "<b>" <think> "<think>1"'), "<b><think><think>1"),
    ],
)
def test_a_tag_may_span_grammar_parts_or_follow_a_token(tester, grammar, pattern):
    for seed in range(8):
        assert re.fullmatch(pattern, sample(tester, grammar, random.Random(seed)))


def test_a_tag_that_is_not_special_may_be_its_own_token(tester):
    think, _, bold = (tester.compiler.tokenize(tag.encode())[0] for tag in TAGS)
    assert tester.allowed_tokens(tester.state_after("", Grammar("regex", "<think>1", ""))) == {
        think
    }
    either = Grammar("regex", "(<think>|<b>|a)1", "")
    assert tester.allowed_tokens(tester.state_after("", either)) >= {think, bold}
    assert not tester.allowed_tokens(tester.state_after("a", either)) & {think, bold}
    assert tester.accepts("<b>1", either)
    assert tester.accepts(
        "<think>a</think><b>1", either, ReasoningConfig("<think>", "</think>", False)
    )


def test_a_tag_that_a_grammar_names_by_id_is_not_text_there(tester):
    (think,) = tester.compiler.tokenize(b"<think>")
    grammar = source_grammar(f'start: "(" /[^)]*/ ")" <[{think}]> // <think>')
    assert think not in tester.allowed_tokens(tester.state_after("(", grammar))
    assert tester.accepts("(a)<think>", grammar)
