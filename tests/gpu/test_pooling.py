"""Whole pooling models on the GPU's kernels, against the CPU's, which tests/models checks."""

import numpy as np
import pytest

from stoker.ipc.engine_messages import ResolvedPooling
from tests.support import in_process
from tests.support.oracle import random_ids
from tests.support.simulated_gpu import ON_GPU
from tests.support.tiny_pooling import tiny_pooling_model

TEXTS = [random_ids(length, length) for length in ((200, 70, 1, 33) if ON_GPU else (19, 1, 4))]
EMBED = ResolvedPooling(task="embed")
MODELS = {
    "bert_embed": EMBED,
    "bert_rerank": ResolvedPooling(task="classify", second_segment_start=1),
    "bert_ner": ResolvedPooling(task="token_classify"),
    "distilbert_classify": ResolvedPooling(task="classify"),
    "mpnet_embed": EMBED,
    "modernbert_classify": ResolvedPooling(task="classify"),
    "qwen3_embed": ResolvedPooling(task="token_embed"),
    "qwen3_rerank": ResolvedPooling(task="classify"),
}


@pytest.fixture(
    params=[
        pytest.param(name, marks=() if name == "bert_embed" else pytest.mark.full)
        for name in MODELS
    ]
)
def name(request):
    return request.param


def load(model_dir, **options):
    return in_process.load_engine_core(model_dir, max_len=256, seqs=4, blocks=64, **options)


def pool(core, texts, pooling):
    requests = [in_process.make_pooling_request(i, text, pooling) for i, text in enumerate(texts)]
    return [output.pooling_output for (output,) in in_process.run_requests(core, *requests)]


def values_of(results):
    return np.frombuffer(b"".join(result.data for result in results), np.float32)


def test_results_are_those_of_the_cpu(tmp_path, name):
    model_dir = tiny_pooling_model(tmp_path, name)
    expected = pool(load(model_dir, dtype="float32"), TEXTS, MODELS[name])

    results = pool(load(model_dir, dtype="float32", device="cuda", chunk=16), TEXTS, MODELS[name])

    assert [each.shape for each in results] == [each.shape for each in expected]
    assert values_of(results) == pytest.approx(values_of(expected), abs=1e-4)


@pytest.mark.full
@pytest.mark.parametrize(("name", "quantization"), [("bert_rerank", None), ("mpnet_embed", "w8a8")])
def test_a_batch_changes_no_bit_in_invariant_mode(tmp_path, name, quantization):
    model_dir, pooling = tiny_pooling_model(tmp_path, name), MODELS[name]
    dtype = "bfloat16" if ON_GPU else "float16"
    core = load(model_dir, dtype=dtype, device="cuda", invariant=True, quantization=quantization)

    together = pool(core, TEXTS, pooling)

    assert [pool(core, [text], pooling)[0] for text in TEXTS] == together
    expected = pool(load(model_dir, dtype="float32"), TEXTS, pooling)
    assert values_of(together) == pytest.approx(values_of(expected), abs=0.05)
