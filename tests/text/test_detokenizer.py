"""Incremental detokenization gives the text that decoding all the tokens at once gives."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.text.detokenizer import Detokenizer
from stoker.text.tokenizer import Tokenizer
from tests.support.tiny import VOCAB, WORDS, write_tokenizer

TEXTS = st.lists(st.sampled_from([*WORDS, " ", " ", "\n", "茶", "🙂", "é", "\ufffd", "</s>"])).map(
    "".join
)
IDS = st.lists(st.integers(0, VOCAB - 1))


@pytest.fixture(scope="module")
def make_tokenizers(tmp_path_factory):
    """A function that gives Stoker's tokenizer and the library's, for the same files."""

    @cache
    def make(byte_level):
        directory = tmp_path_factory.mktemp("tokenizer")
        theirs = write_tokenizer(directory, byte_level)
        return Tokenizer(directory), theirs

    return make


def streamed(tokenizer, prompt, ids, skip=False):
    detokenizer = Detokenizer(tokenizer, prompt, skip)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@given(text=TEXTS, byte_level=st.booleans(), skip=st.booleans(), data=st.data())
def test_a_text_cut_anywhere_continues_where_the_prompt_ends(
    make_tokenizers, text, byte_level, skip, data
):
    ours, theirs = make_tokenizers(byte_level)
    ids = ours.encode(text, special=True)
    cut = data.draw(st.integers(0, len(ids)))
    whole = theirs.decode(ids, skip_special_tokens=skip)
    before = "".join(streamed(ours, [], ids[:cut], skip)[:-1])

    assert ours.decode(ids, skip_special=skip) == whole
    assert before + "".join(streamed(ours, ids[:cut], ids[cut:], skip)) == whole


@given(ids=IDS, skip=st.booleans())
def test_any_ids_decode_as_the_library_decodes_them(make_tokenizers, ids, skip):
    ours, theirs = make_tokenizers(True)
    assert "".join(streamed(ours, [], ids, skip)) == theirs.decode(ids, skip_special_tokens=skip)


@given(ids=IDS)
def test_any_sentencepiece_ids_stream_as_they_decode(make_tokenizers, ids):
    ours, _ = make_tokenizers(False)
    assert "".join(streamed(ours, [], ids)) == ours.decode(ids)


@pytest.mark.parametrize("byte_level", [True, False])
def test_a_character_waits_for_its_last_byte(make_tokenizers, byte_level):
    ours, _ = make_tokenizers(byte_level)
    a, *tea = ours.encode("!茶", special=False)[-4:]
    assert streamed(ours, [a], tea + tea[:2]) == ["", "", "茶", "", "", "\ufffd"]
    assert streamed(ours, [a, *tea[:2]], [a]) == ["!", ""]  # The prompt's fragment does not leak.
