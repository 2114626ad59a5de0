"""A pooling model's prompts have transformers' token ids, and bad requests are refused by name."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer

from stoker.config import ChatConfig, Config, ModelConfig
from stoker.engine.chat.renderer import Conversation
from stoker.engine.context import load_chat_renderer
from stoker.engine.generation_config import GenerationDefaults
from stoker.engine.input_processor import InputProcessor, SeedGenerator
from stoker.engine.pooling.processor import PoolingProcessor
from stoker.engine.pooling.request import PoolingFields, PoolingRequest, ScoreFields, ScoreRequest
from stoker.errors import RequestError
from stoker.ipc.model_info import ModelInfo, PoolingInfo
from stoker.text.tokenizer import Tokenizer
from tests.support.tiny_pooling import tiny_pooling_model

MAX_LEN = 48
PROSE = "The quick brown fox jumps over the lazy dog, and then it sleeps. "
HUGE = PROSE * 2500  # It is tokenized in windows, and only as far as needed.
TEXTS = [
    "",
    " \n\t",
    "\u200b",
    "Ünïcödé ΣΑΣ İ",
    "中文 한국어 😀",
    "a [SEP] b",
    PROSE,
    PROSE * 9,
    HUGE,
]
PROMPTS = {"prompts": {"query": "query: ", "document": "passage: "}}
CLASSIFIER = {"tasks": ("classify",), "output_size": 1}
QWEN3_TEMPLATE = (Path(__file__).parents[2] / "examples" / "qwen3_reranker.jinja").read_text()
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}"
)
QWEN3_ENDING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

their_tokenizer = cache(AutoTokenizer.from_pretrained)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_pooling_model(tmp_path_factory.mktemp("bert"), "bert_rerank")


@pytest.fixture(scope="module")
def decoder(tiny):
    return tiny("qwen3")


def make_processor(directory, template=None, max_len=MAX_LEN, **info):
    config = Config(model=ModelConfig(name="m"), chat=ChatConfig(chat_template=template))
    tokenizer = Tokenizer(directory)
    defaults = {"tasks": ("embed", "token_embed"), "output_size": 32, "is_encoder": True}
    model_info = ModelInfo(
        max_model_len=max_len,
        input_vocab_size=tokenizer.vocab_size,
        output_vocab_size=0,
        pooling=PoolingInfo(**defaults | info),
    )
    input_processor = InputProcessor(
        config, model_info, tokenizer, GenerationDefaults(), SeedGenerator(0, 0)
    )
    renderer = load_chat_renderer(config.chat, str(directory), tokenizer, generates=False)
    return PoolingProcessor(config, input_processor, tokenizer, renderer)


def process(processor, *inputs, **fields):
    return processor.process(PoolingRequest(inputs=inputs, fields=PoolingFields(**fields)))


def pair(processor, queries, documents, **fields):
    request = ScoreRequest(queries=queries, documents=documents, fields=ScoreFields(**fields))
    return processor.process_scores(request)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("length", [-1, 9])
def test_texts_are_cut_as_by_transformers(bert, side, length):
    theirs = their_tokenizer(bert, truncation_side=side)
    expected = theirs(TEXTS, truncation=True, max_length=MAX_LEN if length == -1 else length)
    fields = {"truncate_prompt_tokens": length, "truncation_side": side}
    assert process(make_processor(bert), *TEXTS, **fields).prompts == expected.input_ids


@pytest.mark.parametrize("side", ["left", "right"])
def test_pairs_have_the_ids_and_token_types_of_transformers(bert, side):
    pairs = [(query, document) for query in TEXTS[:-1] for document in TEXTS[:-1]]
    sparse = ("the fox" + " " * 2000) * 70  # The library is very slow to cut two long texts.
    pairs += [(PROSE * 2, sparse), (sparse, PROSE * 2)]
    queries, documents = map(list, zip(*pairs, strict=True))
    theirs = their_tokenizer(bert, truncation_side=side)
    expected = theirs(queries, documents, truncation=True, max_length=MAX_LEN)

    processor = make_processor(bert, num_token_types=2, **CLASSIFIER)
    ours = pair(processor, queries, documents, truncate_prompt_tokens=-1, truncation_side=side)

    assert ours.prompts == expected.input_ids
    starts = [each.second_segment_start for each in ours.pooling_per_prompt]
    assert starts == [types.index(1) for types in expected.token_type_ids]


def test_each_text_of_a_pair_can_have_its_own_limit(bert):
    theirs = their_tokenizer(bert)
    ids = theirs(HUGE[:500], add_special_tokens=False).input_ids
    limits = {"max_tokens_per_query": 3, "max_tokens_per_doc": 20}
    ours = pair(make_processor(bert, **CLASSIFIER), [PROSE], [HUGE], **limits)
    separator = theirs.sep_token_id
    assert ours.prompts == [[theirs.cls_token_id, *ids[:3], separator, *ids[:20], separator]]


def test_a_tokenizer_files_own_padding_and_truncation_do_not_apply(bert, tmp_path):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    backend = tokenizers.Tokenizer.from_file(str(bert / "tokenizer.json"))
    backend.enable_truncation(6)
    backend.enable_padding(length=6)
    backend.save(str(tmp_path / "tokenizer.json"))
    texts = ["a", "a b c d e f g h"]
    assert (
        process(make_processor(tmp_path), *texts).prompts == their_tokenizer(bert)(texts).input_ids
    )


@pytest.mark.full
def test_a_checkpoint_with_only_vocab_txt_is_tokenized_the_same(bert, tmp_path):
    vocabulary = their_tokenizer(bert).get_vocab()
    (tmp_path / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    expected = their_tokenizer(tmp_path)(TEXTS, truncation=True, max_length=MAX_LEN).input_ids
    assert process(make_processor(tmp_path), *TEXTS, truncate_prompt_tokens=-1).prompts == expected


def test_a_prompt_is_put_first_and_may_be_left_out_of_the_pooling(bert):
    theirs = their_tokenizer(bert)
    processor = make_processor(
        bert, default_prompt_name="document", include_prompt=False, **PROMPTS
    )
    for name, prompt in (None, "passage: "), ("query", "query: "), ("", ""):
        ours = process(processor, "a fox", prompt_name=name)
        num_excluded = len(theirs(prompt).input_ids) - 1 if prompt else 0
        assert ours.prompts == [theirs(prompt + "a fox").input_ids]
        assert ours.pooling_per_prompt[0].num_excluded_tokens == num_excluded
    scored = pair(processor, ["a"], ["b"], prompt_name="query")
    assert scored.prompts == theirs(["query: a", "passage: b"]).input_ids


def test_lowercasing_leaves_special_tokens_whole(decoder):
    processor = make_processor(decoder, do_lower_case=True)
    expected = their_tokenizer(decoder)("the fox<|end|>").input_ids
    assert process(processor, "The FOX<|end|>").prompts == [expected]


def test_a_conversation_is_rendered_and_a_cut_keeps_the_templates_ending(decoder):
    def user(text):
        return [{"role": "user", "content": text}]

    theirs = their_tokenizer(decoder)
    processor = make_processor(decoder, max_len=200)
    short, long = (
        Conversation(messages=user(text), add_generation_prompt=False) for text in ("Hello", HUGE)
    )
    whole, cut = process(processor, short, long, truncate_prompt_tokens=-1).prompts
    assert whole == theirs.apply_chat_template(user("Hello")).input_ids
    ending = theirs.apply_chat_template(user("?"), tokenize=False).rpartition("?")[2]
    assert (len(cut), theirs.decode(cut).endswith(ending)) == (200, True)


def test_a_model_that_takes_messages_gets_a_text_as_one(decoder):
    messages = [{"role": "system", "content": "query: "}, {"role": "user", "content": "a"}]
    processor = make_processor(decoder, uses_chat_template=True, **PROMPTS)
    expected = their_tokenizer(decoder).apply_chat_template(messages).input_ids
    assert process(processor, "a", prompt_name="query").prompts == [expected]


def test_the_example_template_writes_qwen3_rerankers_prompt_and_a_cut_keeps_its_ending(decoder):
    theirs = their_tokenizer(decoder)
    processor = make_processor(decoder, QWEN3_TEMPLATE, max_len=400, **CLASSIFIER)
    fields = {"instruction": "Find it", "truncate_prompt_tokens": -1}

    whole, cut = pair(processor, ["Who?"], ["A fox.", HUGE], **fields).prompts

    prompt = QWEN3_PROMPT.format("Find it", "Who?", "A fox.")
    assert whole == theirs(prompt + QWEN3_ENDING).input_ids
    start = theirs(QWEN3_PROMPT.format("Find it", "Who?", PROSE * 50)).input_ids
    ending = theirs(QWEN3_ENDING, add_special_tokens=False).input_ids
    assert cut == start[: 400 - len(ending)] + ending


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("is_query_long", [False, True])
def test_a_cut_takes_from_the_longer_text_inside_a_template(decoder, side, is_query_long):
    theirs = their_tokenizer(decoder)
    processor = make_processor(decoder, QWEN3_TEMPLATE, max_len=400, **CLASSIFIER)
    texts = ["<" + PROSE * 50 + ">", "A fox."]
    query, document = texts if is_query_long else texts[::-1]
    fields = {"instruction": "Find it", "truncate_prompt_tokens": -1, "truncation_side": side}

    (ids,) = pair(processor, [query], [document], **fields).prompts

    template = QWEN3_PROMPT.format("Find it", *(["@", "A fox."][:: 1 if is_query_long else -1]))
    before, after = (template + QWEN3_ENDING).split("@")
    text = theirs.decode(ids)
    kept = text.partition(before)[2].removesuffix(after)
    assert 397 <= len(ids) <= 400
    assert text.endswith(before + kept + after)
    assert texts[0].startswith(kept) if side == "right" else texts[0].endswith(kept)


def test_max_tokens_per_doc_applies_after_any_amount_of_whitespace(bert):
    processor = make_processor(bert, **CLASSIFIER)
    found = pair(processor, ["a"], [" " * 100_000 + "b c d e"], max_tokens_per_doc=1)
    assert found.prompts == [their_tokenizer(bert)("a", "b").input_ids]


def test_a_rerankers_chat_template_is_not_taken_for_a_score_template(decoder):
    processor = make_processor(decoder, concatenates_pairs=True, **CLASSIFIER)
    assert pair(processor, ["th"], ["e fox"]).prompts == [
        their_tokenizer(decoder)("the fox").input_ids
    ]


def test_a_template_that_drops_the_document_is_refused(decoder):
    processor = make_processor(decoder, "{{ messages[0].content }}", **CLASSIFIER)
    with pytest.raises(RequestError, match="leaves out the query or the document"):
        pair(processor, ["a"], ["b"])


def test_a_template_is_not_given_a_long_query_for_many_documents(decoder):
    processor = make_processor(decoder, QWEN3_TEMPLATE, **CLASSIFIER)
    with pytest.raises(RequestError, match="repeated template input"):
        pair(processor, [PROSE * 100], [""] * 2000, truncate_prompt_tokens=-1)


@pytest.mark.parametrize(
    ("inputs", "fields", "message"),
    [
        ([], {}, "input is empty"),
        (["a"] * 2049, {}, r"2,049 inputs, and the limit is 2,048\. Send input\[2048\]"),
        (["a", "a " * 47], {}, r"input\[1\] is too long: it makes 49 tokens, .* is 48 tokens"),
        (["a", "a", HUGE], {}, r"input\[2\] is too long: it makes at least \d+ tokens"),
        ([[1] * 49], {}, r"input\[0\] is too long"),
        (["a" * 4_000_001], {"truncate_prompt_tokens": -1}, r"input\[0\] has 4,000,001 characters"),
        ([[1], []], {}, r"input\[1\] has no tokens"),
        ([[1], [10**6]], {}, r"input\[1\] holds the token id 1000000.*check_embedding_ctx_length"),
        ([[-1]], {}, "out of vocabulary"),
        (["a"], {"truncate_prompt_tokens": 49}, "at most 48"),
        (["a"], {"truncate_prompt_tokens": 2}, "leaves no room for text"),
        (["a"], {"dimensions": 16}, "dimensions must be 32"),
        (["a"], {"dimensions": 33}, "at most 32"),
        (["a"], {"prompt_name": "title"}, "no prompt named 'title'. It has query, document"),
        ([[1]], {"prompt_name": "query"}, "applies only to a text"),
        (["a"], {"cache_salt": ""}, "cache_salt must have"),
        (["a"], {"priority": 2**63}, "priority must be"),
        ([Conversation(messages=[{"role": "user", "content": "a"}])], {}, "no chat template"),
    ],
)
def test_a_bad_request_is_refused_by_name(bert, inputs, fields, message):
    with pytest.raises(RequestError, match=message):
        process(make_processor(bert, **PROMPTS), *inputs, **fields)


@pytest.mark.parametrize(
    ("queries", "documents", "fields", "message"),
    [
        (["a", "b"], ["c"] * 3, {}, "queries has 2 texts, and documents has 3"),
        (["a " * 23], ["b", "b " * 23], {}, r"documents\[1\] is too long: it makes 49 tokens"),
        (["a", "a " * 60], ["b", "b"], {}, r"queries\[1\] is too long"),
        (["a"], ["b"], {"instruction": "Find it"}, "instruction needs"),
        (["a"], ["b"], {"max_tokens_per_doc": -1}, "max_tokens_per_doc must be"),
        (["a"], ["b"], {"dimensions": 1}, "does not apply to the task classify"),
    ],
)
def test_a_bad_request_for_scores_is_refused_by_name(bert, queries, documents, fields, message):
    with pytest.raises(RequestError, match=message):
        pair(make_processor(bert, **CLASSIFIER), queries, documents, **fields)


def test_only_the_listed_matryoshka_dimensions_and_the_full_size_are_taken(bert):
    processor = make_processor(bert, matryoshka_dimensions=(8, 16))
    for size in 8, 32:
        assert process(processor, "a", dimensions=size).pooling_per_prompt[0].dimensions == size
    with pytest.raises(RequestError, match="one of 8, 16, not 12"):
        process(processor, "a", dimensions=12)
