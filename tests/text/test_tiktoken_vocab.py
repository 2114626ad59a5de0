"""Kimi's tokenizer, built from a tiktoken vocabulary, is compared with tiktoken."""

import base64
import json

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from stoker.errors import CheckpointError
from stoker.text.byte_level import BYTE_OF
from stoker.text.tiktoken_vocab import SPLIT_PATTERN
from stoker.text.tokenizer import Tokenizer
from tests.support.tiny import write_json

LISTED = {0: ("[BOS]", True), 1: ("[EOS]", True), 11: ("<|tool_calls_section_begin|>", False)}
PIECES = [
    "the",
    " Steam",
    "ENGINE",
    "'LL",
    "茶叶",
    "かな",
    "é",
    "\u0301",
    "1234",
    "aaa",
    "🙂",
    "+=",
]
PIECES += [" ", "   ", "\n", "\r\n", "\t", "\u00a0", *(text for text, _ in LISTED.values())]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(st.characters(max_codepoint=0x24F))).map("".join)


@pytest.fixture(scope="module")
def ranks(real_model):
    """A trained vocabulary: the real model's, with every single byte and no special token."""
    description = json.loads((real_model / "tokenizer.json").read_text())
    merges = description["model"]["merges"]
    merged = ["".join(each.split(" ") if isinstance(each, str) else each) for each in merges]
    tokens = dict.fromkeys(bytes(map(BYTE_OF.get, token)) for token in [*BYTE_OF, *merged])
    return {token: rank for rank, token in enumerate(tokens)}


def write_vocabulary(directory, ranks, newline="\n"):
    lines = [f"{base64.b64encode(token).decode()} {rank}" for token, rank in ranks.items()]
    (directory / "tiktoken.model").write_text(newline.join([*lines, "", ""]))
    added = {
        len(ranks) + offset: {"content": text, "special": is_special}
        for offset, (text, is_special) in LISTED.items()
    }
    settings = {"tokenizer_class": "TikTokenTokenizer", "eos_token": "[EOS]"}
    write_json(directory / "tokenizer_config.json", settings | {"added_tokens_decoder": added})
    return directory


def test_the_ids_are_those_of_tiktoken(ranks, tmp_path):
    tokenizer = Tokenizer(write_vocabulary(tmp_path, ranks, newline="\r\n"))
    special = {text: len(ranks) + offset for offset, (text, _) in LISTED.items()}
    encoding = tiktoken.Encoding(
        "test", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )

    @given(TEXTS)
    def check(text):
        ids = tokenizer.encode(text, special=True)
        assert ids == encoding.encode(text, allowed_special="all")
        assert tokenizer.decode(ids) == text

    check()
    assert (tokenizer.vocab_size, tokenizer.eos_token_id) == (len(ranks) + 256, len(ranks) + 1)
    kept = tokenizer.decode([*special.values(), len(ranks) + 5], skip_special=True)
    assert kept == "<|tool_calls_section_begin|>"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "<html>Not found</html>", "Line 1 of"),
        (lambda text: text.partition("\n")[2], "lacks some ranks"),
    ],
)
def test_a_damaged_vocabulary_is_refused(tmp_path, damage, message):
    write_vocabulary(tmp_path, {bytes([byte]): byte for byte in range(256)})
    path = tmp_path / "tiktoken.model"
    path.write_text(damage(path.read_text()))
    with pytest.raises(CheckpointError, match=message):
        Tokenizer(tmp_path)


def test_a_vocabulary_that_is_cut_between_lines_is_refused(ranks, tmp_path):
    path = write_vocabulary(tmp_path, ranks) / "tiktoken.model"
    path.write_text("\n".join(path.read_text().splitlines()[:1000]))
    with pytest.raises(CheckpointError, match="cut short"):
        Tokenizer(tmp_path)
