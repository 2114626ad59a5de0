"""The tokens that each kind of grammar allows, with and without reasoning."""

import json

import pytest

from stoker.engine.structured_output import DEFAULT_WHITESPACE_PATTERN
from stoker.ipc.engine_messages import Grammar, ReasoningConfig, StructuredOutputSpec, Vocabulary
from stoker.structured_output.compiler import GrammarCompiler
from stoker.structured_output.grammar_state import GrammarState
from stoker.structured_output.protocol import GrammarError
from stoker.text.tokenizer import Tokenizer
from tests.support.tiny import make_tokenizer, write_tokenizer

PAIR = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
YES = Grammar("choice", '["yes"]', "")
# As text, as special tokens, and as both.
MARKERS = [("<think>", "</think>"), ("<|start|>", "<s>"), ("<|start|>a<s>", "<s>b<|start|>")]


class GrammarTester:
    """Runs grammars over texts with one tokenizer."""

    def __init__(self, directory):
        self.tokenizer = Tokenizer(directory)
        eos_token_ids = [
            self.tokenizer.encode(end, special=False)[-1] for end in ("</s>", "<|end|>")
        ]
        self.vocabulary = Vocabulary(str(directory), tuple(eos_token_ids))
        self.compiler = GrammarCompiler(self.vocabulary)

    def state_after(self, text, *spec_args, **spec_fields):
        """Return the grammar state after a text, or None if a bitmask forbids one of its tokens."""
        state = GrammarState(
            self.compiler, StructuredOutputSpec(self.vocabulary, *spec_args, **spec_fields)
        )
        for token in self.compiler.tokenize(text.encode()):
            if token not in self.allowed_tokens(state):
                return None
            state.accept_token(token)
        return state

    def allowed_tokens(self, state):
        bits = int.from_bytes(state.next_bitmask().bits, "little") or -1
        return {token for token in range(self.tokenizer.vocab_size + 64) if bits >> token & 1}

    def accepts(self, text, *spec_args, **spec_fields):
        state = self.state_after(text, *spec_args, **spec_fields)
        return state is not None and self.allowed_tokens(state) >= set(
            self.vocabulary.eos_token_ids
        )


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def tester(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(directory, byte_level=request.param == "bytes")
    return GrammarTester(directory)


def schema_grammar(value, whitespace=DEFAULT_WHITESPACE_PATTERN, **spec_fields):
    return Grammar("json", json.dumps(value), whitespace, **spec_fields)


def source_grammar(text):
    return Grammar("grammar", text, DEFAULT_WHITESPACE_PATTERN)


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (
            schema_grammar(PAIR),
            ['{"a":1}', '{\n  "a": -20,\n  "b": []\n}'],
            ["{}", '{"a":"1"}', '{"a":1'],
        ),
        (
            schema_grammar(PAIR),
            [],
            ['{"a":  1}', '{\n\n"a":1}', '{"a":1} ', "{\n" + " " * 25 + '"a":1}'],
        ),
        (schema_grammar(PAIR, ""), ['{"a":1}'], ['{"a": 1}']),
        (schema_grammar(PAIR, r"[\t]?"), ['{"a":\t1}', '{"a":1}'], ['{"a": 1}', '{"a":\t\t1}']),
        (schema_grammar(PAIR, disable_additional_properties=True), ['{"a":1}'], ['{"a":1,"b":2}']),
        (schema_grammar(True), ["null", '"é"'], ["nothing"]),
        (
            schema_grammar({"propertyNames": {"type": "string"}, "uniqueItems": False}),
            ["[1,1]"],
            [],
        ),
        (schema_grammar({"const": {"format": "path"}}), ['{"format":"path"}'], ["{}"]),
        (schema_grammar({"type": "string", "format": "date"}), ['"2024-02-29"'], ['"2024-13-01"']),
        (Grammar("regex", r"\d+/\w\n?", ""), ["12/é", "1/a\n"], ["1/", "\u0661/a"]),
        (Grammar("regex", "^a|b$", ""), ["a", "b"], ["ab"]),
        (Grammar("regex", "", ""), [""], ["a"]),
        (
            Grammar("choice", json.dumps(["", 'a"\\\n', "🙂\x7f"]), ""),
            ["", 'a"\\\n', "🙂\x7f"],
            ["a"],
        ),
        (source_grammar('root ::= "a" [0-9]+'), ["a12"], ["a"]),
        (source_grammar('start: <|start|> "%json" // %json'), ["<|start|>%json"], ["%json"]),
        (
            source_grammar(f'start: /"/ %json {json.dumps(PAIR)} "!"'),
            ['"{"a": 1}!'],
            ['"{"a":  1}!'],
        ),
    ],
)
def test_a_constraint_accepts_its_language(tester, grammar, good, bad):
    assert [text for text in good + bad if tester.accepts(text, grammar)] == good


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
def test_what_cannot_be_enforced_is_refused(tester, value, reason):
    for grammar in (schema_grammar(value), source_grammar(f"start: %json {json.dumps(value)}")):
        with pytest.raises(GrammarError, match=reason):
            tester.state_after("", grammar).next_bitmask()


def test_only_a_finished_answer_must_stop(tester):
    grammar = Grammar("regex", "ab?", "")
    assert [tester.state_after(t, grammar).next_bitmask().must_stop for t in ("", "a", "ab")] == [
        False,
        False,
        True,
    ]
    assert (
        max(tester.allowed_tokens(tester.state_after('"', schema_grammar(True))))
        < tester.tokenizer.vocab_size
    )


def test_a_grammar_can_stop_when_the_vocabulary_fills_the_bitmask(tmp_path):
    """With a multiple of 32 tokens, llguidance adds a 32-bit word to each bitmask."""
    size = make_tokenizer(byte_level=True).get_vocab_size()
    write_tokenizer(tmp_path, special=[f"<|{i}|>" for i in range(-size % 32)])
    tester = GrammarTester(tmp_path)
    assert tester.tokenizer.vocab_size % 32 == 0
    assert tester.state_after("yes", YES).next_bitmask().must_stop


def test_a_stop_id_is_offered_only_after_a_whole_match(tester):
    (stop,), grammar = tester.compiler.tokenize(b"!"), Grammar("regex", "ab?", "")
    states = [tester.state_after(text, grammar, stop_token_ids=(stop,)) for text in ("", "a", "ab")]
    assert [stop in tester.allowed_tokens(state) for state in states] == [False, True, True]
    assert [state.next_bitmask().is_unfinished for state in states] == [True, False, False]
    assert [state.next_bitmask().must_stop for state in states] == [False, False, True]


@pytest.mark.parametrize(("start_marker", "end_marker"), MARKERS)
@pytest.mark.parametrize("budget", [None, 1])
def test_a_grammar_is_unfinished_during_reasoning(tester, start_marker, end_marker, budget):
    spec_args = (Grammar("regex", "(yes)?", ""), ReasoningConfig(start_marker, end_marker, False))
    texts = ("", start_marker, f"{start_marker}1", f"{start_marker}1{end_marker}")
    masks = [
        tester.state_after(text, *spec_args, thinking_token_budget=budget).next_bitmask()
        for text in texts
    ]
    assert [mask.is_unfinished for mask in masks] == [False, True, True, False]
    assert (
        not tester.state_after(f"{start_marker}1", None, spec_args[1], thinking_token_budget=budget)
        .next_bitmask()
        .is_unfinished
    )


@pytest.mark.parametrize(("start_marker", "end_marker"), MARKERS)
def test_a_grammar_starts_after_reasoning(tester, start_marker, end_marker):
    inside, before = (
        ReasoningConfig(start_marker, end_marker, True),
        ReasoningConfig(start_marker, end_marker, False),
    )
    assert tester.accepts(f"no </ é{end_marker}yes", YES, inside)
    assert tester.accepts(f"{start_marker}no{end_marker}yes", YES, before)
    assert tester.accepts("yes", YES, before)
    for text in ("yes", f"{end_marker}no", end_marker):
        assert not tester.accepts(text, YES, inside)
    for text in ("no", f"{start_marker}yes", f"y{start_marker}{end_marker}yes"):
        assert not tester.accepts(text, YES, before)


def test_an_answer_may_begin_like_the_start_marker(tester):
    grammar, reasoning = Grammar("regex", "<[a-z]>", ""), ReasoningConfig(*MARKERS[0], False)
    assert tester.accepts("<t>", grammar, reasoning)
    assert tester.accepts("<think>hm</think><t>", grammar, reasoning)


def test_no_token_runs_from_reasoning_into_the_answer(tester):
    (token,) = tester.compiler.tokenize(b" world")
    assert token in tester.allowed_tokens(
        tester.state_after("a", YES, ReasoningConfig("<", "#", True))
    )
    assert token not in tester.allowed_tokens(
        tester.state_after("a", YES, ReasoningConfig("<", "wor", True))
    )


@pytest.mark.parametrize(("start_marker", "end_marker"), MARKERS)
@pytest.mark.parametrize("grammar", [None, YES])
def test_a_budget_forces_the_end_marker(tester, grammar, start_marker, end_marker):
    spec_args = (grammar, ReasoningConfig(start_marker, end_marker, False))
    assert tester.accepts(f"{start_marker}12{end_marker}yes", *spec_args, thinking_token_budget=2)
    assert tester.accepts(f"{start_marker}{end_marker}yes", *spec_args, thinking_token_budget=0)
    assert tester.accepts(f"{start_marker}1{end_marker}yes", *spec_args, thinking_token_budget=20)
    assert tester.accepts("yes", *spec_args, thinking_token_budget=0)
    assert tester.state_after(f"{start_marker}123", *spec_args, thinking_token_budget=2) is None


def test_a_budget_alone_masks_nothing_until_it_is_spent(tester):
    assert (
        tester.state_after("123", None, ReasoningConfig(*MARKERS[0], True), thinking_token_budget=4)
        .next_bitmask()
        .bits
        == b""
    )
