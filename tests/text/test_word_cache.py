"""The word cache and the pair template give the ids of the tokenizers library."""

import random
import sys

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from stoker.text.pairs import PairTemplate, cut_longest_first
from stoker.text.word_cache import WordCache, is_wordwise

SPECIAL = ["[UNK]", "[CLS]", "[SEP]"]
LETTERS = "abeiAEİßσςΣé\u0301\u0327\u0307中文한ᄒ1.,~'#[]😀"
WHITESPACE = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace()]
INVISIBLE = "\x00\x7f\u200b\u200d\u00ad\ufeff\ufffd"
FRAGMENTS = [*LETTERS * 3, *" " * 30, *"\n" * 5, *WHITESPACE, *INVISIBLE, *SPECIAL]
FRAGMENTS += ["<mask>", "Whole", "whole", "ab" * 20, "a" * 101]


def make_tokenizer(normalizer=None):
    pieces = [*SPECIAL, *LETTERS, *(f"##{letter}" for letter in LETTERS), "ab", "##ab", "bei"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens([*SPECIAL, AddedToken("<mask>", lstrip=True, rstrip=True)])
    tokenizer.add_tokens([AddedToken("whole", single_word=True, normalized=True)])
    return tokenizer


@pytest.mark.parametrize(
    "normalizer",
    [
        None,
        normalizers.BertNormalizer(),
        normalizers.BertNormalizer(lowercase=False, strip_accents=True),
        normalizers.BertNormalizer(clean_text=False, handle_chinese_chars=False, lowercase=False),
        normalizers.Sequence([normalizers.Lowercase(), normalizers.BertNormalizer()]),
    ],
)
def test_random_texts_get_the_librarys_ids_within_the_bound(normalizer):
    tokenizer = make_tokenizer(normalizer)
    assert is_wordwise(tokenizer)
    cache = WordCache(tokenizer, max_words=200)
    rng = random.Random(0)
    for _ in range(1500):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(30)))
        expected = tokenizer.encode(text, add_special_tokens=False).ids
        assert cache.encode(text) == expected, ascii(text)
        assert cache.encode(text) == expected, ascii(text)
        assert len(cache) <= 200


def test_a_word_of_many_tokens_is_not_kept():
    cache = WordCache(make_tokenizer(normalizers.BertNormalizer()))
    assert len(cache.encode("中文" * 10 + " ab")) == 21
    assert len(cache) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["a b"]),
        lambda tokenizer: tokenizer.add_tokens(["中文"]),  # The normalizer puts spaces in it.
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Replace("a b", "e")),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Metaspace()),
        lambda tokenizer: setattr(tokenizer, "model", models.BPE()),
    ],
)
def test_a_tokenizer_that_can_see_across_a_space_is_not_cached(change):
    tokenizer = make_tokenizer(normalizers.BertNormalizer())
    change(tokenizer)
    assert not is_wordwise(tokenizer)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "post_processor",
    [
        processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1)),
        processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1)),
        processors.TemplateProcessing(
            "[CLS] $A", "[CLS] $A [SEP] [SEP]:1 $B:1", [("[CLS]", 1), ("[SEP]", 2)]
        ),
        None,
    ],
)
def test_pairs_are_joined_and_cut_as_by_the_library(post_processor, side):
    tokenizer = make_tokenizer()
    tokenizer.post_processor = post_processor
    template = PairTemplate.from_tokenizer(tokenizer)
    rng = random.Random(0)
    for _ in range(500):
        texts = [" ".join(rng.choices("abei", k=rng.randrange(14))) for _ in range(2)]
        tokenizer.no_truncation()
        first, second = (tokenizer.encode(text, add_special_tokens=False).ids for text in texts)
        room = rng.randrange(2, 20)
        tokenizer.enable_truncation(room + template.num_special_tokens, direction=side)
        expected = tokenizer.encode(*texts)

        first, second = cut_longest_first(first, second, room, side)
        ids = template.join(first, second)
        start = template.find_second_segment(first)

        assert ids == expected.ids, (texts, room)
        assert [int(start is not None and i >= start) for i in range(len(ids))] == expected.type_ids
