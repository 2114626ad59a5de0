from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.text.detokenizer import Detokenizer, StopStrings
from stoker.text.tokenizer import Tokenizer
from tests.support.tiny import VOCAB, WORDS, write_tokenizer

TEXTS = st.lists(st.sampled_from([*WORDS, " ", " ", "\n", "茶", "🙂", "é", "\ufffd", "</s>"])).map(
    "".join
)
IDS = st.lists(st.integers(0, VOCAB - 1))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Our tokenizer and the library's own."""

    @cache
    def make(byte_level):
        folder = tmp_path_factory.mktemp("tokenizer")
        theirs = write_tokenizer(folder, byte_level)
        return Tokenizer(folder), theirs

    return make


def streamed(tokenizer, prompt, ids, skip=False):
    detokenizer = Detokenizer(tokenizer, prompt, skip)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


@given(text=TEXTS, byte_level=st.booleans(), skip=st.booleans(), data=st.data())
def test_a_text_cut_anywhere_continues_where_the_prompt_ends(pair, text, byte_level, skip, data):
    ours, theirs = pair(byte_level)
    ids = ours.encode(text, special=True)
    cut = data.draw(st.integers(0, len(ids)))
    whole = theirs.decode(ids, skip_special_tokens=skip)
    before = "".join(streamed(ours, [], ids[:cut], skip)[:-1])

    assert ours.decode(ids, skip_special=skip) == whole
    assert before + "".join(streamed(ours, ids[:cut], ids[cut:], skip)) == whole


@given(ids=IDS, skip=st.booleans())
def test_any_ids_decode_as_the_library_decodes_them(pair, ids, skip):
    ours, theirs = pair(True)
    assert "".join(streamed(ours, [], ids, skip)) == theirs.decode(ids, skip_special_tokens=skip)


@given(ids=IDS)
def test_any_sentencepiece_ids_stream_as_they_decode(pair, ids):
    ours, _ = pair(False)
    assert "".join(streamed(ours, [], ids)) == ours.decode(ids)


@pytest.mark.parametrize("byte_level", [True, False])
def test_a_character_waits_for_its_last_byte(pair, byte_level):
    ours, _ = pair(byte_level)
    a, *tea = ours.encode("!茶", special=False)[-4:]
    assert streamed(ours, [a], tea + tea[:2]) == ["", "", "茶", "", "", "\ufffd"]
    assert streamed(ours, [a, *tea[:2]], [a]) == ["!", ""]  # The prompt's fragment does not leak.


@given(
    pieces=st.lists(st.text("ab茶", max_size=4)),
    stops=st.lists(st.text("ab茶", min_size=1, max_size=5), max_size=3),
    keep=st.booleans(),
)
def test_stop_strings_cut_where_the_first_one_ends(pieces, stops, keep):
    text = "".join(pieces)
    ends = [(text.find(s) + len(s), text.find(s), s) for s in stops if s in text]
    end, start, stop = min(ends, default=(len(text), len(text), None))
    matcher, out = StopStrings(stops, keep), ""
    for piece in pieces:
        out += matcher.push(piece)
        if matcher.found:
            break
    assert (out + matcher.flush(), matcher.found) == (text[: end if keep else start], stop)


def test_only_what_could_begin_a_stop_string_is_held_back():
    matcher = StopStrings(["STOP"], False)
    assert [matcher.push(piece) for piece in ("a S", "T", "ILL ", "x")] == ["a ", "", "STILL ", "x"]
