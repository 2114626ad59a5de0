"""Loading a tokenizer: as its file says, as transformers does, or from another format."""

import base64
import json
import shutil

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from stoker.errors import CheckpointError
from stoker.text.tokenizer import Tokenizer
from tests.support.server import CHAT, Server
from tests.support.tiny import TEMPLATE, WORDS, make_tokenizer, write_json

PIECES = [*WORDS[:8], " ", "  ", "\n", "1", "23", "茶", "é", "<s>", "</s>", "<tag▁Ġ>", "Ġé"]
TEXTS = st.lists(st.sampled_from(PIECES)).map("".join)


def legacy_llama(directory):
    """Llama 2's file puts a space after each special token. transformers 5 does not."""
    tokenizer = make_tokenizer(byte_level=False)
    steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = tokenizers.normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = None
    tokenizer.add_special_tokens(["<tag▁Ġ>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    write_json(directory / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})


def split_special(directory):
    tokenizer = make_tokenizer(byte_level=True)
    tokenizer.add_tokens(["<tag▁Ġ>"])
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}
    write_json(directory / "tokenizer_config.json", settings)


@pytest.fixture(
    scope="module",
    params=[pytest.param("SmolLM2", marks=pytest.mark.full), legacy_llama, split_special],
)
def hf_tokenizers(request, tmp_path_factory):
    """Stoker's tokenizer in the mode hf and transformers', where that departs from the file."""
    if request.param == "SmolLM2":
        directory = request.getfixturevalue("real_model")
    else:
        request.param(directory := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(directory, mode="hf"), transformers.AutoTokenizer.from_pretrained(directory)


def test_the_default_follows_the_file_where_transformers_does_not(hf_tokenizers):
    ours, theirs = hf_tokenizers
    text = f"{WORDS[0]}</s>{WORDS[1]}   1"
    file = tokenizers.Tokenizer.from_file(str(ours.directory / "tokenizer.json"))
    assert Tokenizer(ours.directory).encode(text, special=True) == file.encode(text).ids
    assert ours.encode(text, special=True) == theirs.encode(text) != file.encode(text).ids


@given(text=TEXTS, special=st.booleans(), skip=st.booleans())
def test_the_mode_hf_encodes_and_decodes_as_transformers_does(hf_tokenizers, text, special, skip):
    ours, theirs = hf_tokenizers
    ids = ours.encode(text, special=special)
    assert ids == theirs.encode(text, add_special_tokens=special)
    assert ours.decode(ids, skip_special=skip) == theirs.decode(ids, skip_special_tokens=skip)
    assert ours.special_tokens_map == theirs.special_tokens_map


def test_the_mode_hf_holds_for_a_text_that_is_tokenized_in_windows(hf_tokenizers):
    ours, theirs = hf_tokenizers
    text = "".join(PIECES) * 3000
    assert ours.encode(text, special=True) == theirs.encode(text)


def test_added_runs_of_spaces_decode_as_spaces(tmp_path):
    theirs = make_tokenizer(byte_level=False)
    theirs.add_tokens([tokenizers.AddedToken("▁▁▁▁", normalized=False)])  # As Gemma has them.
    theirs.save(str(tmp_path / "tokenizer.json"))
    ids = [theirs.token_to_id(name) for name in ("a", "▁▁▁▁", "b")]
    assert Tokenizer(tmp_path).decode(ids) == theirs.decode(ids) == "a    b"


def write_tekken(directory):
    """Special tokens come first, and the ranks follow them."""
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
    ranked = [bytes([byte]) for byte in range(256)] + [b"te", b"tea", b" tea"]
    tekken = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+",
            "default_vocab_size": 10 + len(ranked),
            "default_num_special_tokens": 10,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for rank, token in enumerate(ranked)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(special)
        ],
    }
    write_json(directory / "tekken.json", tekken)


@pytest.mark.parametrize(
    "settings",
    [None, pytest.param({"tokenizer_class": "LlamaTokenizerFast"}, marks=pytest.mark.full)],
)
def test_a_tekken_vocabulary_is_converted(tiny, tmp_path, settings):
    shutil.copy(tiny("mistral") / "config.json", tmp_path)
    write_tekken(tmp_path)
    if settings:
        write_json(tmp_path / "tokenizer_config.json", settings)
    ours = Tokenizer(tmp_path)
    ids = ours.encode("[INST]tea tea![/INST]", special=True)
    assert ids == [1, 3, 10 + 257, 10 + 258, 10 + ord("!"), 4]
    assert ours.decode(ids, skip_special=True) == "tea tea!"
    assert (ours.eos_token_id, ours.special_tokens_map["bos_token"], ours.vocab_size) == (
        2,
        "<s>",
        269,
    )


def test_what_transformers_cannot_load_is_named(tmp_path):
    (tmp_path / "tekken.json").write_text(json.dumps({"vocab": []}))
    with pytest.raises(CheckpointError, match=r"cannot load the tokenizer.*KeyError: 'config'"):
        Tokenizer(tmp_path)


@pytest.mark.full
def test_a_server_in_the_mode_hf_gives_every_route_the_ids_of_transformers(tiny, tmp_path):
    directory = shutil.copytree(tiny("mistral"), tmp_path / "model")
    legacy_llama(directory)
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE}
    write_json(directory / "tokenizer_config.json", settings)
    (tokenizer_dir := tmp_path / "tokenizer").mkdir()
    for path in directory.glob("tokenizer*"):  # Beside a Mistral's config, the class is overruled.
        shutil.move(path, tokenizer_dir)
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer_dir)
    text = f"{WORDS[0]}</s>{WORDS[1]}"
    messages = [{"role": "user", "content": text}]
    ids = theirs.encode(text)
    chat_ids = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert ids != Tokenizer(tokenizer_dir).encode(text, special=True)

    flags = ("--tokenizer", tokenizer_dir, "--tokenizer-mode", "hf", "--max-model-len", 256)
    with Server(directory, *flags) as server:
        assert server.ask("/tokenize", {"prompt": text})["tokens"] == ids
        assert server.ask("/detokenize", {"tokens": ids})["prompt"] == theirs.decode(ids)
        assert server.complete(text, seed=1, logprobs=1) == server.complete(ids, seed=1, logprobs=1)
        body = {"messages": messages, "return_token_ids": True, "max_tokens": 20}
        reply = server.ask(CHAT, body | {"structured_outputs": {"choice": ["yes"]}})
        assert reply["prompt_token_ids"] == chat_ids
        assert reply["choices"][0]["message"]["content"] == "yes"
        assert "froze" not in server.log
