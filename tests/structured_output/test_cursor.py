"""What each kind of constraint allows, and where it begins."""

import json

import pytest

from stoker.engine.structured_output import DEFAULT_WHITESPACE_PATTERN
from stoker.ipc.engine_messages import Grammar, ReasoningConfig, StructuredOutputSpec, Vocabulary
from stoker.structured_output.compiler import Compiler
from stoker.structured_output.cursor import Cursor
from stoker.structured_output.protocol import Unusable
from stoker.text.tokenizer import Tokenizer
from tests.support.tiny import make_tokenizer, write_tokenizer

PAIR = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
YES = Grammar("choice", '["yes"]', "")
MARKERS = [("<think>", "</think>"), ("<|start|>", "<s>")]  # As text, and as special tokens.


class Model:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        ends = [self.tokenizer.encode(end, special=False)[-1] for end in ("</s>", "<|end|>")]
        self.vocabulary = Vocabulary(str(folder), tuple(ends))
        self.compiler = Compiler(self.vocabulary)

    def after(self, text, *rules, **more):
        """The cursor after a text, or None if a mask stood in its way."""
        cursor = Cursor(self.compiler, StructuredOutputSpec(self.vocabulary, *rules, **more))
        for token in self.compiler.spell(text.encode()):
            if token not in self.allowed(cursor):
                return None
            cursor.push(token)
        return cursor

    def allowed(self, cursor):
        bits = int.from_bytes(cursor.mask().bits, "little") or -1
        return {token for token in range(self.tokenizer.size + 64) if bits >> token & 1}

    def accepts(self, text, *rules, **more):
        cursor = self.after(text, *rules, **more)
        return cursor is not None and self.allowed(cursor) >= set(self.vocabulary.eos_token_ids)


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(folder, byte_level=request.param == "bytes")
    return Model(folder)


def schema(value, whitespace=DEFAULT_WHITESPACE_PATTERN, **more):
    return Grammar("json", json.dumps(value), whitespace, **more)


def lark(text):
    return Grammar("grammar", text, DEFAULT_WHITESPACE_PATTERN)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (schema(PAIR), ['{"a":1}', '{\n  "a": -20,\n  "b": []\n}'], ["{}", '{"a":"1"}', '{"a":1']),
        (schema(PAIR), [], ['{"a":  1}', '{\n\n"a":1}', '{"a":1} ', "{\n" + " " * 25 + '"a":1}']),
        (schema(PAIR, ""), ['{"a":1}'], ['{"a": 1}']),
        (schema(PAIR, r"[\t]?"), ['{"a":\t1}', '{"a":1}'], ['{"a": 1}', '{"a":\t\t1}']),
        (schema(PAIR, closed_objects=True), ['{"a":1}'], ['{"a":1,"b":2}']),
        (schema(True), ["null", '"é"'], ["nothing"]),
        (schema({"propertyNames": {"type": "string"}, "uniqueItems": False}), ["[1,1]"], []),
        (schema({"const": {"format": "path"}}), ['{"format":"path"}'], ["{}"]),
        (schema({"type": "string", "format": "date"}), ['"2024-02-29"'], ['"2024-13-01"']),
        (Grammar("regex", r"\d+/\w\n?", ""), ["12/é", "1/a\n"], ["1/", "\u0661/a"]),
        (Grammar("regex", "^a|b$", ""), ["a", "b"], ["ab"]),
        (Grammar("regex", "", ""), [""], ["a"]),
        (
            Grammar("choice", json.dumps(["", 'a"\\\n', "🙂\x7f"]), ""),
            ["", 'a"\\\n', "🙂\x7f"],
            ["a"],
        ),
        (lark('root ::= "a" [0-9]+'), ["a12"], ["a"]),
        (lark('start: <|start|> "%json" // %json'), ["<|start|>%json"], ["%json"]),
        (lark(f'start: /"/ %json {json.dumps(PAIR)} "!"'), ['"{"a": 1}!'], ['"{"a":  1}!']),
    ],
)
def test_a_constraint_accepts_its_language(model, grammar, good, bad):
    assert [text for text in good + bad if model.accepts(text, grammar)] == good


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"type": "string", "pattern": "("}, "regex"),
        ({"properties": {"a": 5}}, "schema must be"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "nothing can match"),
        (json.loads('{"items":' * 65 + "{}" + "}" * 65), "more than 64 deep"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, value, reason):
    for grammar in (schema(value), lark(f"start: %json {json.dumps(value)}")):
        with pytest.raises(Unusable, match=reason):
            model.after("", grammar).mask()


def test_only_a_finished_answer_is_complete(model):
    grammar = Grammar("regex", "ab?", "")
    assert [model.after(t, grammar).mask().complete for t in ("", "a", "ab")] == [
        False,
        False,
        True,
    ]
    assert max(model.allowed(model.after('"', schema(True)))) < model.tokenizer.size


def test_a_vocabulary_that_fills_its_last_word_can_be_complete(tmp_path):
    """llguidance then adds a word to each mask."""
    size = make_tokenizer(byte_level=True).get_vocab_size()
    write_tokenizer(tmp_path, special=[f"<|{i}|>" for i in range(-size % 32)])
    model = Model(tmp_path)
    assert model.tokenizer.size % 32 == 0
    assert model.after("yes", YES).mask().complete


def test_a_stop_id_is_offered_only_after_a_whole_match(model):
    (stop,), grammar = model.compiler.spell(b"!"), Grammar("regex", "ab?", "")
    cursors = [model.after(text, grammar, stop_ids=(stop,)) for text in ("", "a", "ab")]
    assert [stop in model.allowed(cursor) for cursor in cursors] == [False, True, True]
    assert [cursor.mask().unfinished for cursor in cursors] == [True, False, False]
    assert [cursor.mask().complete for cursor in cursors] == [False, False, True]


@pytest.mark.parametrize(("opening", "closing"), MARKERS)
@pytest.mark.parametrize("budget", [None, 1])
def test_a_grammar_is_unfinished_during_reasoning(model, opening, closing, budget):
    rules = (Grammar("regex", "(yes)?", ""), ReasoningConfig(opening, closing, False))
    texts = ("", opening, f"{opening}1", f"{opening}1{closing}")
    masks = [model.after(text, *rules, budget=budget).mask() for text in texts]
    assert [mask.unfinished for mask in masks] == [False, True, True, False]
    assert not model.after(f"{opening}1", None, rules[1], budget=budget).mask().unfinished


@pytest.mark.parametrize(("opening", "closing"), MARKERS)
def test_a_grammar_starts_after_reasoning(model, opening, closing):
    inside, before = (
        ReasoningConfig(opening, closing, True),
        ReasoningConfig(opening, closing, False),
    )
    assert model.accepts(f"no </ é{closing}yes", YES, inside)
    assert model.accepts(f"{opening}no{closing}yes", YES, before)
    assert model.accepts("yes", YES, before)
    for text in ("yes", f"{closing}no", closing):
        assert not model.accepts(text, YES, inside)
    for text in ("no", f"{opening}yes", f"y{opening}{closing}yes"):
        assert not model.accepts(text, YES, before)


def test_an_answer_may_begin_as_the_opening_does(model):
    grammar, thinking = Grammar("regex", "<[a-z]>", ""), ReasoningConfig(*MARKERS[0], False)
    assert model.accepts("<t>", grammar, thinking)
    assert model.accepts("<think>hm</think><t>", grammar, thinking)


def test_no_token_runs_from_reasoning_into_the_answer(model):
    (token,) = model.compiler.spell(b" world")
    assert token in model.allowed(model.after("a", YES, ReasoningConfig("<", "#", True)))
    assert token not in model.allowed(model.after("a", YES, ReasoningConfig("<", "wor", True)))


@pytest.mark.parametrize(("opening", "closing"), MARKERS)
@pytest.mark.parametrize("grammar", [None, YES])
def test_a_budget_forces_the_closing(model, grammar, opening, closing):
    rules = (grammar, ReasoningConfig(opening, closing, False))
    assert model.accepts(f"{opening}12{closing}yes", *rules, budget=2)
    assert model.accepts(f"{opening}{closing}yes", *rules, budget=0)
    assert model.accepts(f"{opening}1{closing}yes", *rules, budget=20)
    assert model.accepts("yes", *rules, budget=0)
    assert model.after(f"{opening}123", *rules, budget=2) is None


def test_a_budget_alone_masks_nothing_until_it_is_spent(model):
    assert model.after("123", None, ReasoningConfig(*MARKERS[0], True), budget=4).mask().bits == b""
