"""Each `text_offset` is the index of the character that holds its token's first byte."""

import random

import pytest
from tokenizers import normalizers, processors

from stoker.api.openai.text_offsets import TextOffsets
from stoker.text.tokenizer import Tokenizer
from tests.support.server import COMPLETIONS
from tests.support.tiny import write_tokenizer

TEXT = "é茶 the 🙂 fire"
OFFSETS = [0, 0, 1, 1, 1, 2, 6, 7, 7, 7, 7, 8]  # A token for each byte, but for the two words.


def ids_of(server, text):
    return server.ask("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]


def offsets_of(server, prompt, **fields):
    """Return the text and its offsets, having checked that a stream gives the same."""
    body = {"prompt": prompt, "logprobs": 0, "max_tokens": 30, "seed": 0} | fields
    (whole,) = server.ask(COMPLETIONS, body)["choices"]
    parts = [chunk["choices"][0] for chunk in server.ask(COMPLETIONS, body | {"stream": True})]
    for key, values in whole["logprobs"].items():
        assert [value for part in parts for value in part["logprobs"][key]] == values
    return whole["text"], whole["logprobs"]["text_offset"]


def test_an_echoed_prompt(server):
    echo = {"echo": True, "max_tokens": 0}
    assert offsets_of(server, TEXT, **echo) == (TEXT, [0, *OFFSETS])
    assert offsets_of(server, TEXT, **echo, return_tokens_as_token_ids=True)[1] == [0, *OFFSETS]
    assert offsets_of(server, TEXT, **echo, add_special_tokens=False) == (TEXT, OFFSETS)
    assert offsets_of(server, "1</s>2", **echo) == ("1</s>2", [0, 0, 1, 5])
    assert offsets_of(server, ids_of(server, "<s>é1"), **echo) == ("<s>é1", [0, 3, 3, 4])
    cut = offsets_of(server, TEXT, **echo, truncate_prompt_tokens=6)
    assert cut == ("🙂 fire", [0, 0, 0, 0, 0, 1])


def test_an_output_after_its_echo(server):
    assert offsets_of(server, "a", guided_choice=[TEXT]) == (TEXT, [*OFFSETS, 13])
    assert offsets_of(server, "é", guided_choice=["茶1"], echo=True) == (
        "é茶1",
        [0, 0, 0, 1, 1, 1, 2, 3],
    )


@pytest.mark.parametrize(
    ("skip", "expected"), [(True, ("12", [0, 1, 1, 2])), (False, ("1<s>2", [0, 1, 4, 5]))]
)
def test_a_special_token_in_the_output(server, skip, expected):
    grammar = 'start: "1" <s> "2"'
    assert offsets_of(server, "a", guided_grammar=grammar, skip_special_tokens=skip) == expected


def test_the_tokens_of_a_stop_string_are_at_the_end(server):
    coal = {"logit_bias": {ids_of(server, " coal")[0]: 100}}
    assert offsets_of(server, "a", **coal, stop="al coal co") == (" co", [0, 3, 3])
    assert offsets_of(server, "a", **coal, stop="al coal!", max_tokens=3)[1] == [0, 5, 10]


@pytest.mark.parametrize("byte_level", [True, False])
def test_broken_characters_do_not_shift_later_tokens(tmp_path, byte_level):
    write_tokenizer(tmp_path, byte_level)
    tokenizer, rng = Tokenizer(tmp_path), random.Random(0)
    pool = tokenizer.encode("é茶🙂 fire1<s>", special=False)
    for _ in range(200):
        ids = [*tokenizer.encode("1", special=False), *rng.choices(pool, k=12)]
        offsets = list(map(TextOffsets(tokenizer, (), skip_special=False).push, ids))
        text = tokenizer.decode(ids)
        assert offsets == sorted(offsets)
        for token, offset in zip(ids[1:], offsets[1:], strict=True):
            if tokenizer.token_bytes(token).isascii():
                assert text.startswith(tokenizer.token_bytes(token).decode(), offset)


def test_a_prompt_s_offsets_follow_the_text_as_it_was_given(tmp_path):
    inner = write_tokenizer(tmp_path)
    inner.normalizer = normalizers.NFC()
    inner.post_processor = processors.ByteLevel(trim_offsets=True)
    inner.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).offsets("e\u03011  fire", special=True) == [0, 0, 2, 3, 4]
    write_tokenizer(tmp_path, byte_level=False)
    assert Tokenizer(tmp_path).offsets("the fire", special=True) == [0, 0, 3]
