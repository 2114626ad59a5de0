"""A GBNF grammar allows exactly the texts of its language, and each of them can end."""

import json
import random

import pytest

from stoker.structured_output.gbnf import gbnf_to_lark, lexemes
from stoker.structured_output.protocol import GrammarError
from tests.structured_output.test_grammar_state import GrammarTester, source_grammar
from tests.support.gbnf import ALPHABET, random_grammar
from tests.support.tiny import write_tokenizer

JSON = r"""
# Every value takes the white space after it.
root    ::= value
value   ::= (map | list | text | number | "true" | "false" | "null") blank
map     ::=
    "{" blank (
        member ("," blank member)*  # No comma at the end.
    )? "}"
member  ::= text blank ":" blank value
list    ::= "[" blank (value ("," blank value)*)? "]"
text    ::= ["] ([^\x00-\x1f"\\] | "\\" (["\\/bfnrt] | "u" [0-9A-Fa-f]{4}))* ["]
number  ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([Ee] [+-]? [0-9]+)?
blank   ::= ([ \n] blank)?
"""
PROGRAM = r"""
root      ::= statement+
statement ::= ("return" gap sum | name gap "=" gap sum | "if" gap "(" sum ")" statement*) ";"
            | "/*" [^*]* "*/"
sum       ::= sum gap [-+] gap term | term
term      ::= name | [0-9]+ | name? "(" sum ")"
name      ::= [a-z] [a-z0-9]*
gap       ::= " "*
"""
MARKUP = r"""
root    ::= "<a>" content* "</a>"
content ::= [^<]+ | root
"""
WITHOUT_AB = 'root ::= [^a] root | "a" seen | ""\nseen ::= [^ab] root | "a" seen | ""'


@pytest.fixture(scope="module")
def tester(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tokenizer")
    write_tokenizer(directory)
    return GrammarTester(directory)


def language(tester, state, max_length, text=""):
    """Yield the texts over ALPHABET after which the bitmasks let the output end."""
    if not state.next_bitmask().is_unfinished:
        yield text
    for character in ALPHABET if len(text) < max_length else "":
        next_state = state.clone()
        for token in tester.compiler.tokenize(character.encode()):
            if not next_state.next_bitmask().bits[token // 8] >> token % 8 & 1:
                break
            next_state.accept_token(token)
        else:
            yield from language(tester, next_state, max_length, text + character)


@pytest.mark.parametrize(
    ("steps", "seeds"),
    [
        (lexemes.MAX_STEPS, range(30)),
        pytest.param(lexemes.MAX_STEPS, range(30, 120), marks=pytest.mark.full),
        (0, range(120, 140)),
    ],
)
def test_random_grammars_allow_their_languages(tester, monkeypatch, steps, seeds):
    monkeypatch.setattr(lexemes, "MAX_STEPS", steps)
    for seed in seeds:
        text, expected = random_grammar(random.Random(seed), max_length=4)
        try:
            allowed = set(
                language(tester, tester.state_after("", source_grammar(text)), max_length=4)
            )
        except GrammarError:  # This is correct only if nothing matches the grammar.
            allowed = set()
        assert allowed == expected, text


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        # A repetition does not swallow what follows it.
        ('root ::= word "s" "."\nword ::= [a-z]+', ["cats.", "sss."], ["cat.", "s."]),
        ('root ::= [a-z]+ "s" | "(" root ")"', ["(cats)", "((ss))"], ["(cat)", "(s)"]),
        ('root ::= "ab" root "c" | "a" rest\nrest ::= "bd" root?', ["abd", "ababdc"], ["abc"]),
        ('root ::= .* "end"', ["the\nend", "endend"], ["ends"]),
        (
            PROGRAM,
            ["returnx=1;", "return x;", "returnf(1) - 2;", "iffy =if;", "if (a)b=c;/* ; */;"],
            ["return;", "x=1 ;", "if (a)"],
        ),
        (MARKUP, ["<a></a>", "<a>é > <a>b</a> c</a>"], ["<a><a></a>", "<a><</a>"]),
        (WITHOUT_AB, ["", "ba" + " the fire" * 300], ["aab"]),
        # Layout.
        ('root ::= "a"\n    | "b"  # Or\n\n    | "c"', ["a", "b", "c"], ["", "ab"]),
        (
            '\ufeff# c\r\n\r\nroot ::=\r\n "a" |\r\n b\r\nb\r\n ::= "b"\r\n "c"\r\n',
            ["a", "bc"],
            ["b"],
        ),
        ('root ::= | "a" () | b\nb ::=', ["", "a"], ["b"]),
        ('root ::= a "c"\na ::= "a" (= "c")', ["ac"], ["a"]),
        ('root ::= "a"\nroot ::= "b"', ["b"], ["a"]),
        # Names.
        ('start ::= [0-4]\nroot ::= start "-" end\nend ::= [5-9]', ["0-9"], ["0"]),
        (
            'root ::= a-b a_b aB 1.x\na-b ::= "1"\na_b ::= "2"\naB ::= "3"\n1.x ::= "4"',
            ["1234"],
            [],
        ),
        ('root ::= a.a\na ::= "a"', ["a\na", "a茶a"], ["aa"]),
        ('root ::= "\nstart: %json //#"', ["\nstart: %json //#"], [""]),
        # Characters.
        (
            r'root ::= "\x41B\u00e9\U0001F642\ud83d\ude42\t\"\\\[\/\0\x7f"',
            ['ABé🙂🙂\t"\\[/\0\x7f'],
            [],
        ),
        (r"root ::= [-a&&b~~[\]\\^/.\--/-]+", ["-a&b~[]\\^/."], ["c", "0"]),
        (r"root ::= [ぁ-ゟ] [^\x00-\uffff] [^]", ["の🙂\n"], ["のaa", "ア🙂a"]),
        (
            'root ::= "ab"{2} "c"{ 1, 2 } "d"{2,} "e"{0} "f"+?',
            ["ababcdd", "ababccdddff"],
            ["abbcdd"],
        ),
        # Tokens.
        ("root ::= <|start|> !<s>* <s> [a-z]", ["<|start|>1<|start|><s>a"], ["<|start|></s><s>a"]),
        # Lark is not mistaken for GBNF.
        ('?start: "gate " DIGIT\nDIGIT: /[1-9]/', ["gate 1"], ["gate 0"]),
        ('\ufeff// a ::= b\nroot: "::="\n!start: root "!"', ["::=!"], ["::="]),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_grammar_accepts_its_language(tester, grammar, good, bad):
    assert [text for text in good + bad if tester.accepts(text, source_grammar(grammar))] == good


def test_json_agrees_with_the_standard_library(tester):
    rng, outcomes = random.Random(0), set()
    whole = json.dumps({"the é": [0, -1.5e30, {"\n": None}, []], "": "\\"}, indent=1)
    for _ in range(60):
        at = rng.randrange(1, len(whole))
        text = whole[:at] + rng.choice(["", *' 0e",]\\']) + whole[at + rng.randint(0, 1) :]
        try:
            valid = bool(json.loads(text))
        except ValueError:
            valid = False
        assert tester.accepts(text, source_grammar(JSON)) == valid, text
        outcomes.add(valid)
    assert outcomes == {True, False}


def test_a_rule_that_can_never_end_is_never_entered(tester):
    grammar = source_grammar('root ::= "a" | "b" loop | "c" []\nloop ::= "(" loop ")"')
    assert tester.allowed_tokens(tester.state_after("", grammar)) == set(
        tester.compiler.tokenize(b"a")
    )


def test_a_long_chain_of_rules_and_a_long_list_of_words_compile(tester):
    chain = "".join(f'r{i} ::= "a" r{i + 1} | "b"\n' for i in range(1200))
    assert tester.accepts("aab", source_grammar(f'root ::= r0\n{chain}r1200 ::= "c"'))
    words = " | ".join(f'"word{i}"' for i in range(9000))
    assert tester.accepts("(word8999)", source_grammar(f'root ::= {words} | "(" root ")"'))


@pytest.mark.parametrize("grammar", [JSON, PROGRAM, MARKUP, WITHOUT_AB])
def test_free_text_is_left_to_the_lexer(tester, grammar):
    """A wide class in a parser's rule costs an Earley step for every byte of the vocabulary."""
    lines = gbnf_to_lark(grammar, tester.compiler.tokenize, []).splitlines()
    wide = [line for line in lines if "10ffff" in line]
    assert wide
    assert all(line.startswith("LEXEME") for line in wide)


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('a ::= "a"', "no rule `root`"),
        ('root ::= "a"\n  | missing', "line 2, column 5 .* `missing` is not defined"),
        ('root ::= ("a"\nb ::= "b"', "line 1, column 10 .* parenthesis is not closed"),
        ('root ::= ("a)', "literal is not closed"),
        ("root ::= [a-z", "class is not closed"),
        ('root ::= "a")', r"'\)' is not expected"),
        ("root ::= *", r"'\*' is not expected"),
        (r"root ::= [\d]", r"\\d is not an escape"),
        (r'root ::= "\UFFFFFFFF"', "is not a character"),
        ('root ::= "a"{3,2}', "larger bound first"),
        ('root ::= "a"{,2}', "a count must be"),
        ('root ::= "a"{%s}' % ("9" * 5000), "a count is above"),
        ('root[lazy] ::= "a"', "can have no options"),
        ('root ::= Regex("a")', "macro Regex"),
        ("root ::= <digit>", "<digit> is not one token"),
        ("root ::= <[99999]>", "99999"),
        ('root ::= "a" root', "nothing can match"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:24],
)
def test_a_syntax_error_names_its_cause(tester, grammar, reason):
    with pytest.raises(GrammarError, match=reason):
        tester.state_after("", source_grammar(grammar)).next_bitmask()
