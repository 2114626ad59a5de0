"""Pooling models behind a real server: no batch, crash or parallel layout changes a bit."""

import base64
import json
import random
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache

import pytest

from stoker.config import PoolerConfig
from stoker.ipc.engine_messages import ResolvedPooling
from tests.support.faults import HARMLESS_TOKEN_IDS, fault_hooks_env, slow_steps
from tests.support.hooks import sitecustomize as marks
from tests.support.in_process import load_engine_core, make_pooling_request, run_requests
from tests.support.metrics import Scrape
from tests.support.server import JSON, Server, in_parallel, wait_until
from tests.support.tiny_pooling import tiny_pooling_model

EMBEDDINGS = "/v1/embeddings"
# Steps of at most 200 tokens, so that TEXTS take more than a hundred of them.
FLAGS = ["--max-model-len", 64, "--max-num-batched-tokens", 200]


def random_texts(count):
    """Token ids of every length, of which a third begin alike."""
    rng = random.Random(0)
    texts = [rng.choices(HARMLESS_TOKEN_IDS, k=rng.randint(1, 64)) for _ in range(count)]
    for text in texts[::3]:
        text[: len(text) // 2] = range(len(text) // 2)
    return texts


TEXTS = random_texts(1000)


def embed(server, texts, **fields):
    """The bytes of each text's vector."""
    reply = server.ask(EMBEDDINGS, {"input": texts, "encoding_format": "base64"} | fields)
    return [base64.b64decode(each["embedding"]) for each in reply["data"]]


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return cache(lambda name: tiny_pooling_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module", params=["bert_embed", "qwen3_embed"])
def served(request, model_dir):
    with Server(model_dir(request.param), *FLAGS, env=fault_hooks_env()) as server:
        yield server


@pytest.fixture(scope="module")
def alone(served):
    """The vectors of TEXTS, each from a step of its own, and with no prefix cache hit."""
    return [embed(served, [text], cache_salt=str(i))[0] for i, text in enumerate(TEXTS)]


def test_random_batches_change_no_bit(served, alone):
    rng = random.Random(1)
    order = rng.sample(range(len(TEXTS)), len(TEXTS))
    edges = sorted(rng.sample(range(1, len(TEXTS)), 30))
    batches = [order[i:j] for i, j in zip([0, *edges], [*edges, len(TEXTS)], strict=True)]

    results = in_parallel(lambda batch: embed(served, [TEXTS[i] for i in batch]), batches)

    assert results == [[alone[i] for i in batch] for batch in batches]
    assert len(set(alone)) == len(set(map(tuple, TEXTS)))


def test_a_query_passes_a_bulk_request_which_then_survives_a_killed_worker(served, alone):
    before = Scrape(served)
    with ThreadPoolExecutor() as pool:
        with slow_steps():
            bulk = pool.submit(embed, served, TEXTS, cache_salt="bulk")
            wait_until(lambda: Scrape(served).since(before)("vllm:prompt_tokens_total"))
            assert embed(served, TEXTS[:1]) == alone[:1]
            assert Scrape(served)("vllm:num_requests_waiting")
            wait_until(lambda: Scrape(served)("vllm:num_requests_running"))
            served.kill_worker()
        assert bulk.result() == alone

    counts = Scrape(served).since(before)
    assert counts("stoker_requests_resumed_total") > 0
    assert counts("vllm:prompt_tokens_total") == sum(map(len, TEXTS)) + len(TEXTS[0])
    assert counts("vllm:generation_tokens_total") == 0


def test_a_poison_text_fails_its_own_request_and_no_other(served, alone):
    poisoned = [*TEXTS[100:110], [1, marks.RAISE, 2], *TEXTS[110:120]]
    bodies = [TEXTS[:40], poisoned, TEXTS[40:80]]

    first, failed, last = in_parallel(
        lambda texts: served.post(EMBEDDINGS, {"input": texts, "encoding_format": "base64"}), bodies
    )

    assert (failed.status, "killed the model's worker" in failed.text) == (500, True)
    vectors = [each["embedding"] for each in first.json["data"] + last.json["data"]]
    assert list(map(base64.b64decode, vectors)) == alone[:80]
    assert served.post(EMBEDDINGS, {"input": poisoned}).status == 400


def test_a_client_that_leaves_takes_its_texts_along(served, alone):
    before = Scrape(served)
    with slow_steps():
        with closing(served.connect()) as connection:
            body = json.dumps({"input": TEXTS, "cache_salt": "left"})
            connection.request("POST", EMBEDDINGS, body, JSON)
            wait_until(lambda: Scrape(served).since(before)("vllm:prompt_tokens_total"))
        wait_until(lambda: not Scrape(served)("vllm:num_requests_waiting"))

    assert embed(served, TEXTS[:100]) == alone[:100]
    assert Scrape(served).since(before)("vllm:prompt_tokens_total") < sum(map(len, TEXTS))


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "flag", "pooling_type"),
    [
        ("bert_embed", "--data-parallel-size", "MEAN"),
        ("qwen3_embed", "--data-parallel-size", "LAST"),
        ("qwen3_embed", "--pipeline-parallel-size", "LAST"),
        ("qwen3_embed", "--pipeline-parallel-size", "MEAN"),
        ("qwen3_embed", "--tensor-parallel-size", "LAST"),
        ("qwen3_embed", "--tensor-parallel-size", "MEAN"),
    ],
)
def test_several_ranks_give_the_vectors_of_one(model_dir, name, flag, pooling_type):
    texts = TEXTS[:60]
    core = load_engine_core(
        model_dir(name), max_len=64, dtype="float32", pooler=PoolerConfig(pooling_type=pooling_type)
    )
    pooling = ResolvedPooling(task="embed")
    requests = [make_pooling_request(i, text, pooling) for i, text in enumerate(texts)]
    expected = [output.pooling_output.data for (output,) in run_requests(core, *requests)]

    flags = ["--dtype", "float32", "--pooler-config", json.dumps({"pooling_type": pooling_type})]
    with Server(model_dir(name), *FLAGS, *flags, flag, 2) as server:
        together = embed(server, texts)
        assert [embed(server, [text])[0] for text in texts] == together

    if flag == "--tensor-parallel-size":  # Its ranks add in another order.
        for ours, theirs in zip(together, expected, strict=True):
            assert list(array("f", ours)) == pytest.approx(list(array("f", theirs)), abs=1e-5)
    else:
        assert together == expected
