"""Truncation and bad words, under each way in which a tokenizer marks the start of a text."""

import pytest
from tokenizers import normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from stoker.config import Config, ModelConfig
from stoker.engine.generation_config import GenerationDefaults
from stoker.engine.input_processor import InputProcessor, SeedGenerator
from stoker.engine.request import GenerationRequest, ProcessedRequest, SamplingFields
from stoker.ipc.model_info import ModelInfo
from stoker.multimodal.inputs import ImageToken, MultiModalPrompt, ProcessedItem
from stoker.text.tokenizer import Tokenizer
from tests.support.tiny import VOCAB, write_tokenizer

TEXT = "the fire and the coal and what you steam from this train"


def load_tokenizer(directory, byte_level=True, template="<s> $A", **parts):
    """A tiny tokenizer that wraps each text as `template` says, with some `parts` replaced."""
    inner = write_tokenizer(directory, byte_level, special=["[gMASK]", "<sop>"])
    special = [(name, inner.token_to_id(name)) for name in template.split() if name != "$A"]
    inner.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)
    for name, part in parts.items():
        setattr(inner, name, part)
    inner.save(str(directory / "tokenizer.json"))
    return Tokenizer(directory)


def process(tokenizer, prompt, special=True, **fields) -> ProcessedRequest:
    config = Config(model=ModelConfig(name="m"))
    model_info = ModelInfo(64, VOCAB, VOCAB)
    input_processor = InputProcessor(
        config, model_info, tokenizer, GenerationDefaults(), SeedGenerator(0, 0)
    )
    request = GenerationRequest(
        prompts=[prompt], sampling_fields=SamplingFields(**fields), add_special_tokens=special
    )
    return input_processor.process(request)


TEMPLATES = ["<s> $A </s>", "$A", "<s> $A", "[gMASK] <sop> $A", "$A </s>"]


# 100 repeats overflow the context, and 3000 also fill several of the tokenizer's windows.
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("template", "repeats"),
    [
        *((template, 100) for template in TEMPLATES),
        (TEMPLATES[0], 3000),
        *(pytest.param(template, 3000, marks=pytest.mark.full) for template in TEMPLATES[1:]),
    ],
)
def test_a_text_is_truncated_as_in_transformers(tmp_path, template, repeats, side):
    tokenizer = load_tokenizer(tmp_path, template=template)
    hf_tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), truncation_side=side
    )
    for text in (TEXT, " ".join([TEXT] * repeats)):
        for count in (2, 3, 8, 63):
            request = process(tokenizer, text, truncate_prompt_tokens=count, truncation_side=side)
            assert request.prompts == [
                hf_tokenizer(text, truncation=True, max_length=count).input_ids
            ]


@pytest.mark.parametrize("repeats", [1, 100, pytest.param(3000, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("template", "head", "kept"),
    [
        ("<s> $A", "<s><|start|>", "<s>"),
        ("<s> $A", "<s>one</s><s>", "<s>"),
        ("$A", "<s><|start|>", "<s>"),
        ("$A", "[gMASK]<sop><|start|>", "[gMASK]<sop>"),
        ("<s> $A", "<|start|>", ""),
        ("$A", "<s>user<|end|><s>", ""),  # It begins each turn, as in ChatML.
    ],
)
def test_a_start_token_that_a_template_wrote_is_kept(tmp_path, template, head, kept, repeats):
    tokenizer = load_tokenizer(tmp_path, template=template)
    text = head + TEXT * repeats
    start, whole = (tokenizer.encode(each, special=False) for each in (kept, text))
    request = process(tokenizer, text, special=False, truncate_prompt_tokens=6)
    assert request.prompts == [start + whole[len(start) - 6 :]]


def test_token_ids_are_cut_as_they_are_given(tmp_path):
    tokenizer = load_tokenizer(tmp_path)
    ids = tokenizer.encode(TEXT, special=True)
    assert process(tokenizer, ids, truncate_prompt_tokens=4).prompts == [ids[-4:]]


def test_an_image_keeps_its_tokens_after_the_start_token(tmp_path):
    tokenizer = load_tokenizer(tmp_path)
    start, image, a, b = tokenizer.encode("<s><sop>12", special=False)
    items = [ProcessedItem(b"", {}, (3,))]
    prompt = MultiModalPrompt(f"<s>{TEXT}<sop>12", ImageToken("<sop>", image), items)
    request = process(tokenizer, prompt, special=False, truncate_prompt_tokens=6)
    assert request.prompts == [[start, image, image, image, a, b]]
    assert [(item.start, item.stop) for item in request.mm_items[0]] == [(1, 4)]
    request = process(tokenizer, prompt, special=False, truncate_prompt_tokens=5)
    assert (request.prompts, request.mm_items) == ([[start, a, b]], [[]])


def test_an_item_may_have_ordinary_tokens_between_its_placeholders(tmp_path):
    tokenizer = load_tokenizer(tmp_path)
    image, a, b = tokenizer.encode("<sop>12", special=False)
    items = [None, ProcessedItem(b"", {}, (2, 1))]  # The user typed the first image token.
    prompt = MultiModalPrompt("1<sop>2<sop>12<sop>1", ImageToken("<sop>", image), items)
    request = process(tokenizer, prompt, special=False, truncate_prompt_tokens=8)
    assert request.prompts == [[image, b, image, image, a, b, image, a]]
    ((item,),) = request.mm_items
    assert (item.placeholder_runs, item.num_embeds) == ([range(2, 4), range(6, 7)], 3)


PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
TOKENIZER_KINDS = {
    "bytes": {},
    "bytes after a space": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "metaspace": {"byte_level": False},
    "prepend": {"byte_level": False, "normalizer": PREPEND, "pre_tokenizer": None},
}


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
@pytest.mark.parametrize("word", ["hello", " hello", "hello world", "coal", "茶", "\n", "42"])
def test_a_bad_word_is_banned_with_and_without_a_space(tmp_path, kind, word):
    tokenizer = load_tokenizer(tmp_path, **TOKENIZER_KINDS[kind])
    banned = process(tokenizer, "a", bad_words=[word]).sampling_per_prompt[0].bad_words_token_ids
    before = tokenizer.encode("(", special=False)
    for spelling in (word.strip(), f" {word.strip()}") if word.strip() else (word,):
        assert tuple(tokenizer.encode(f"({spelling}", special=False)[len(before) :]) in banned
