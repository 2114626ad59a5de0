"""Decoders that pool, native and on the Transformers backend, against transformers."""

import json
import shlex

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer

from stoker.errors import CheckpointError, UsageError
from tests.support import tiny as tiny_models
from tests.support import traced
from tests.support.oracle import load_model, random_ids
from tests.support.pooling_models import LoadedModel, assert_close, set_up
from tests.support.quantizers import write_twins
from tests.support.server import Server
from tests.support.tiny_pooling import (
    FALSE_TOKEN,
    RERANKER_OVERRIDES,
    TRUE_TOKEN,
    tiny_pooling_model,
    write_modules,
)

SEQUENCES = [random_ids(70, 0, below=250), [5], random_ids(19, 1, below=250)]
FLOAT32 = "--dtype float32 --max-model-len 128"
BACKENDS = ["--model-impl vllm", "--model-impl transformers"]


@torch.inference_mode()
def run(model):
    return [model(torch.tensor([ids]), use_cache=False)[0][0] for ids in SEQUENCES]


def overriding(overrides):
    return f"--hf-overrides {shlex.quote(json.dumps(overrides))}"


def embed_last_tokens(base_model):
    return [each[-1] / each[-1].norm() for each in run(base_model)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_base_model_under_a_causal_name_embeds(tmp_path, backend, is_tied):
    directory = tiny_pooling_model(tmp_path, "qwen3_embed", tie_word_embeddings=is_tied)
    expected = embed_last_tokens(transformers.AutoModel.from_pretrained(directory))
    assert_close(LoadedModel(directory, backend).pool(SEQUENCES), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["qwen3_rerank", "llama_classify", "qwen2_ner"])
def test_a_score_head_is_that_of_transformers(tmp_path, name, backend):
    directory = tiny_pooling_model(tmp_path, name)
    actual = LoadedModel(directory, backend).pool(SEQUENCES, use_activation=False)
    assert_close(actual, run(load_model(directory)))


# The last two scale their hidden states before the LM head, or pass them through more layers.
SLOW_FAMILIES = [*tiny_models.FAMILIES, *traced.FAMILIES, "minicpm3", "modernbert-decoder"]
QUICK_FAMILIES = ["gemma3", "gpt2", "minicpm3"]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(family, marks=() if family in QUICK_FAMILIES else pytest.mark.full)
        for family in SLOW_FAMILIES
    ],
)
def test_any_decoder_converts_to_an_embedder(tiny, family):
    model = LoadedModel(tiny(family), f"{FLOAT32} --convert embed")
    reference = load_model(tiny(family))
    base_model = getattr(reference, "model", reference.base_model)  # Llama 4's prefix is wrong.
    assert_close(model.pool(SEQUENCES), embed_last_tokens(base_model))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("head", ["tied", "untied", "tied but stored"])
def test_the_original_reranker_scores_by_two_tokens(tmp_path, head, backend):
    directory = tiny_models.write_checkpoint(tmp_path, "qwen3", tie_word_embeddings=head == "tied")
    logits = [each[-1] for each in run(load_model(directory))]
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    ids = [tokenizer.token_to_id(token) for token in (FALSE_TOKEN, TRUE_TOKEN)]
    overrides = RERANKER_OVERRIDES | {"tie_word_embeddings": head != "untied"}

    model = LoadedModel(directory, f"{FLOAT32} {backend} {overriding(overrides)}")

    assert_close(model.pool(SEQUENCES), [each[ids].softmax(-1)[1:] for each in logits])


def test_vllm_s_overrides_replace_a_reranker_s_own_modules(tmp_path):
    directory = tiny_pooling_model(tmp_path, "qwen3_original_rerank")
    expected = LoadedModel(directory)
    write_modules(directory, "mean_tokens")
    settings = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Identity"}
    settings |= {"prompts": {"query": "Find it"}, "default_prompt_name": "query"}
    tiny_models.write_json(directory / "config_sentence_transformers.json", settings)

    model = LoadedModel(directory)

    assert model.info == expected.info
    assert_close(model.pool(SEQUENCES), expected.pool(SEQUENCES), tolerance=0)


@pytest.mark.full
def test_parallel_ranks_on_the_transformers_backend_score_by_tokens(tmp_path):
    directory = tiny_pooling_model(tmp_path, "qwen3_original_rerank")
    expected = LoadedModel(directory).pool(SEQUENCES)
    with Server(directory, "--model-impl", "transformers", "-tp", 2, "-pp", 2) as server:
        reply = server.ask("/classify", {"input": SEQUENCES})
    assert_close([np.float32(each["probs"]) for each in reply["data"]], expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_quantized_checkpoint_pools_like_its_dequantized_weights(tiny, tmp_path, backend):
    flags = f"{FLOAT32} {backend} {overriding(RERANKER_OVERRIDES)}"
    quantized, floats = (
        LoadedModel(directory, flags).pool(SEQUENCES)
        for directory in write_twins(tiny("qwen3"), tmp_path, "fp8-block")
    )
    assert_close(quantized, floats)


def test_each_token_may_be_a_label(tiny):
    ids = [300, 7, 41]
    overrides = {"classifier_from_token": ids, "method": "no_post_processing"}
    model = LoadedModel(tiny(), f"{FLOAT32} {overriding(overrides)}")
    expected = [each[-1, ids].softmax(-1) for each in run(load_model(tiny()))]
    assert_close(model.pool(SEQUENCES), expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"is_causal": False}, "both directions, since is_causal is false"),
        ({"use_bidirectional_attention": True}, "both directions"),
        ({"architectures": ["LlamaBidirectionalModel"]}, "both directions"),
        ({"auto_map": {"AutoModel": "modeling.LlamaModel"}}, "runs no code"),
        ({"classifier_from_token": ["n", "y"]}, "needs a method"),
        (RERANKER_OVERRIDES | {"classifier_from_token": ["y"]}, "false token and then the true"),
        (RERANKER_OVERRIDES | {"classifier_from_token": ["n", "yep"]}, "'yep', which is not one"),
        (RERANKER_OVERRIDES | {"classifier_from_token": [0, 9999]}, "out of vocabulary"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tiny, overrides, message):
    with pytest.raises((CheckpointError, UsageError), match=message):
        set_up(tiny(), f"--runner pooling {overriding(overrides)}")


def test_a_classifier_needs_its_head(tiny):
    with pytest.raises(CheckpointError, match=r"missing:\s+score\.weight"):
        LoadedModel(tiny(), "--convert classify")


def test_only_a_flag_or_the_checkpoint_makes_a_decoder_pool(tiny, tmp_path):
    assert set_up(tiny()).model_info.pooling is None
    with pytest.raises(UsageError, match="pass --runner pooling"):
        set_up(tiny(), "--pooler-config.pooling_type MEAN")
    directory = tiny_pooling_model(tmp_path, "qwen3_embed")
    setup = set_up(directory)
    assert (setup.model_info.pooling.tasks[0], setup.config.speculative) == ("embed", None)
    assert set_up(directory, "--runner generate").model_info.pooling is None


def test_the_pooling_is_in_the_fingerprint_but_not_in_the_keys_of_kv_blocks(tmp_path):
    directory = tiny_pooling_model(tmp_path, "qwen3_embed")
    last, mean = (
        LoadedModel(directory, f"--pooler-config.pooling_type {each}").identity
        for each in ("LAST", "MEAN")
    )
    assert last.store == mean.store
    assert last.fingerprint != mean.fingerprint
    assert last.model != mean.model
