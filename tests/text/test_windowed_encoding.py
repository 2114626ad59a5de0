"""A long text gets the ids that the tokenizers library gives it in one call."""

import random
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from stoker.text import tokenizer as ours
from stoker.text.windowed_encoding import WINDOW_CHARACTERS, encode_in_windows
from tests.support.tiny import make_tokenizer, write_tokenizer

PROSE = (Path(__file__).parents[2] / "LICENSE").read_text()
RUNS = ["a", " ", "\n", "12", "7", "😀", "ab", "=", "e\u0301", "</s>", " the", "漢"]


def awkward_text(seed):
    """Prose, and runs whose tokens depend on where the run began."""
    rng = random.Random(seed)
    pieces = []
    for _ in range(4):
        start = rng.randrange(len(PROSE))
        pieces.append(PROSE[start : start + rng.randrange(2000)])
        pieces.append(rng.choice(RUNS) * rng.randrange(2000))
        pieces.append("".join(rng.choices("0123456789", k=rng.randrange(2000))))
    return "".join(pieces)


def trained(normalizer=None, pre_tokenizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    texts = [
        text[at : at + 40] for text in map(awkward_text, range(9)) for at in range(0, 9000, 40)
    ]
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=600, show_progress=False))
    return tokenizer


STYLES = {
    "bytes": lambda: make_tokenizer(byte_level=True),
    "metaspace": lambda: make_tokenizer(byte_level=False),
    "one word with a prefix": lambda: trained(normalizers.Prepend("▁")),
    "digits in threes": lambda: trained(
        normalizers.NFC(), pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s+(?!\S)|."), "isolated")
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_windows_join_to_the_ids_of_the_whole_text(style):
    tokenizer = STYLES[style]()
    num_joins = 0
    for text in map(awkward_text, range(12)):
        parts = list(encode_in_windows(tokenizer, text, size=2048))
        whole = tokenizer.encode(text, add_special_tokens=False).ids
        assert [token for part in parts for token in part] == whole
        num_joins += len(parts) - 1
    assert num_joins >= 24


@pytest.mark.parametrize("special", [False, True])
def test_a_long_text_has_the_special_tokens_of_a_short_one(tmp_path, special):
    library = write_tokenizer(tmp_path)
    text = PROSE * 13
    parts = list(ours.Tokenizer(tmp_path).encode_in_parts(text, special=special))
    whole = library.encode(text, add_special_tokens=special).ids
    assert [token for part in parts for token in part] == whole
    assert max(map(len, parts)) < len(whole) / 3


def test_a_tail_has_the_tokens_asked_for_and_under_a_window_more(tmp_path):
    library = write_tokenizer(tmp_path)
    text = "7" * 500_000 + PROSE * 5
    tokenizer = ours.Tokenizer(tmp_path)
    for count in (10, 100_000):
        found = len(library.encode(tokenizer.tail(text, count)).ids)
        assert count < found < count + 1.1 * WINDOW_CHARACTERS
    assert tokenizer.tail(PROSE, 100_000) == PROSE
