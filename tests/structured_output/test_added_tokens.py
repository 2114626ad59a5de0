"""A constraint's text may spell an added token, or be text that the tokenizer would normalize."""

import json
import random
import re

import pytest
from tokenizers import AddedToken, normalizers

from stoker.ipc.engine_messages import Grammar, ReasoningConfig
from tests.structured_output.test_cursor import Model, lark, schema
from tests.support.tiny import write_tokenizer

TAGS = ["<think>", "</think>", "<b>"]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    special = ["[INST]", AddedToken("<|user|>", lstrip=True, rstrip=True)]
    tokenizer = write_tokenizer(folder, request.param == "bytes", special)
    tokenizer.add_tokens(TAGS)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(str(folder / "tokenizer.json"))
    return Model(folder)


def sample(model, grammar, rng):
    """The text that a client would get from a model that chooses at random."""
    cursor, text = model.after("", grammar), b""
    while not cursor.mask().complete:
        token = rng.choice(sorted(model.allowed(cursor) - set(model.vocabulary.end_ids)))
        cursor.push(token)
        text += b"" if token in model.tokenizer.special_ids else model.tokenizer.piece(token)
    return text.decode()


TEXTS = ["<think>", "a</s>", "<b><b>", "x <|user|> y", "[INST]é", "<|end|>", "e\u0301", "a▁茶<s>茶"]
KINDS = {
    "regex": lambda texts: Grammar("regex", "|".join(map(re.escape, texts)), ""),
    "choice": lambda texts: Grammar("choice", json.dumps(texts), ""),
    "json": lambda texts: schema({"enum": texts}),
    "gbnf": lambda texts: lark("root ::= " + " | ".join(map(json.dumps, texts))),
    "lark": lambda texts: lark("start: " + " | ".join(map(json.dumps, texts))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_constraint_gives_the_text(model, kind):
    rng = random.Random(0)
    for texts in [*([text] for text in TEXTS), *[TEXTS] * 12]:
        text = sample(model, KINDS[kind](texts), rng)
        assert (json.loads(text) if kind == "json" else text) in texts


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar("regex", "<think>[a-z]{3}</think>[0-9]", ""), "<think>[a-z]{3}</think>[0-9]"),
        (Grammar("regex", r"[<]thin(k)\x3e<b>[],]{1,2}", ""), "<think><b>[],]{1,2}"),
        (lark('root ::= "<" "b>" root? "</" "think>"'), "(<b>)+(</think>)+"),
        (lark('start: <|start|> "<b>" <think> "<think>1"'), "<b><think><think>1"),
    ],
)
def test_a_tag_may_be_put_together_or_stand_beside_a_token(model, grammar, pattern):
    for seed in range(8):
        assert re.fullmatch(pattern, sample(model, grammar, random.Random(seed)))


def test_a_tag_that_is_not_special_may_be_its_own_token(model):
    think, _, bold = (model.compiler.spell(tag.encode())[0] for tag in TAGS)
    assert model.allowed(model.after("", Grammar("regex", "<think>1", ""))) == {think}
    either = Grammar("regex", "(<think>|<b>|a)1", "")
    assert model.allowed(model.after("", either)) >= {think, bold}
    assert not model.allowed(model.after("a", either)) & {think, bold}
    assert model.accepts("<b>1", either)
    assert model.accepts(
        "<think>a</think><b>1", either, ReasoningConfig("<think>", "</think>", False)
    )


def test_a_tag_that_a_grammar_names_by_id_is_not_text_there(model):
    (think,) = model.compiler.spell(b"<think>")
    grammar = lark(f'start: "(" /[^)]*/ ")" <[{think}]> // <think>')
    assert think not in model.allowed(model.after("(", grammar))
    assert model.accepts("(a)<think>", grammar)
