"""Trained encoders, from text to result, against sentence-transformers and transformers."""

import numpy as np
import pytest
import torch

from stoker import LLM, PoolingParams
from tests.support.pooling_texts import PASSAGES, TEXTS
from tests.support.real_models import find_real_model

pytestmark = pytest.mark.full

TOLERANCE = 1e-4
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
OPTIONS = {"use_tqdm": False, "truncate_prompt_tokens": -1}


def embed(directory, texts, **keywords):
    with LLM(directory, **keywords) as llm:
        return np.array([each.outputs.embedding for each in llm.embed(texts, **OPTIONS)])


def embedding_error(name):
    from sentence_transformers import SentenceTransformer

    directory = find_real_model(name)
    expected = SentenceTransformer(str(directory), device="cpu").encode(TEXTS, batch_size=1)
    return abs(embed(directory, TEXTS) - expected).max()


def reranking_error(name):
    from sentence_transformers import CrossEncoder

    directory = find_real_model(name)
    # transformers takes an empty second text for none at all.
    documents = [text for text in TEXTS if text] * 2
    queries = ["Where is Berlin?"] * (len(documents) // 2) + TEXTS[::-1][: len(documents) // 2]
    pairs = list(zip(queries, documents, strict=True))
    expected = CrossEncoder(str(directory), device="cpu").predict(pairs, batch_size=1)
    with LLM(directory) as llm:
        scores = [each.outputs.score for each in llm.score(queries, documents, **OPTIONS)]
    return abs(scores - expected).max()


@torch.inference_mode()
def transformers_error(name, auto_class, task):
    """The largest error in the logits, or in a base model's hidden states."""
    import transformers

    directory = find_real_model(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = getattr(transformers, auto_class).from_pretrained(directory)
    params = PoolingParams(use_activation=False)
    with LLM(directory, max_model_len=512) as llm:
        outputs = llm.encode(TEXTS, params, pooling_task=task, **OPTIONS)
    errors = []
    for text, output in zip(TEXTS, outputs, strict=True):
        inputs = tokenizer([text], truncation=True, max_length=512, return_tensors="pt")
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        errors.append(abs(np.asarray(output.outputs.data) - model(**inputs)[0][0].numpy()).max())
    return max(errors)


def test_embeddings_are_those_of_sentence_transformers():
    assert embedding_error(MINILM) < TOLERANCE


def test_scores_are_those_of_a_cross_encoder():
    assert reranking_error("cross-encoder/ms-marco-MiniLM-L6-v2") < TOLERANCE


def test_classes_are_those_of_transformers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    assert transformers_error(name, "AutoModelForSequenceClassification", "classify") < TOLERANCE


def test_int8_embeddings_stay_close_to_float32():
    directory = find_real_model(MINILM)
    floats, integers = (embed(directory, PASSAGES, quantization=each) for each in (None, "w8a8"))
    assert (floats * integers).sum(axis=1).mean() >= 0.999
