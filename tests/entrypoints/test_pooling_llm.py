"""The Python API on pooling models, compared bit for bit with the server."""

import asyncio
from contextlib import suppress

import numpy as np
import pytest
import torch

from stoker import LLM, AsyncLLM, PoolingParams, SamplingParams, StokerError
from stoker.config import PoolerConfig
from tests.support.faults import fault_hooks_env
from tests.support.hooks import sitecustomize as marks
from tests.support.server import Server
from tests.support.tiny_pooling import MAX_SEQ_LENGTH, QUERY_PROMPT, tiny_pooling_model

TEXTS = [f"the fire {i} {'coal ' * (i % 7)}" for i in range(200)]  # They run in several parts.
LONG = "fire " * 1000


@pytest.fixture(scope="module")
def embedder_dir(tmp_path_factory):
    return tiny_pooling_model(tmp_path_factory.mktemp("embed"), "bert_embed", is_matryoshka=True)


@pytest.fixture(scope="module")
def embedder(embedder_dir):
    with LLM(embedder_dir, runner="pooling", max_num_seqs=16) as running:
        yield running


def embed(llm, prompts, **keywords):
    return [each.outputs.embedding for each in llm.embed(prompts, use_tqdm=False, **keywords)]


def scores(outputs):
    return [each.outputs.score for each in outputs]


def as_float32(data, key):
    return np.array([each[key] for each in data], np.float32).tolist()


def test_embeddings_and_scores_equal_the_servers(embedder, embedder_dir):
    with Server(embedder_dir) as server:
        vectors = server.ask("/v1/embeddings", {"input": TEXTS})["data"]
        one_query = server.ask("/score", {"queries": "steam", "documents": TEXTS})["data"]
        pairs = server.ask("/score", {"queries": TEXTS[::-1], "documents": TEXTS})["data"]

    assert embed(embedder, TEXTS) == as_float32(vectors, "embedding")
    assert scores(embedder.score("steam", TEXTS)) == as_float32(one_query, "score")
    assert scores(embedder.score(TEXTS[::-1], TEXTS)) == as_float32(pairs, "score")


def test_every_form_of_a_prompt_gives_the_same_embedding(embedder):
    (first,) = embedder.embed("the fire")
    ids = first.prompt_token_ids
    forms = [{"prompt": "the fire", "cache_salt": "a"}, {"prompt_token_ids": ids}, np.array(ids)]

    assert embed(embedder, forms) + embed(embedder, ids) == [first.outputs.embedding] * 4
    assert (first.finished, first.outputs.hidden_size, embedder.embed([])) == (True, 64, [])


def test_each_prompt_may_have_its_own_params(embedder):
    params = [
        PoolingParams(),
        PoolingParams(dimensions=8),
        PoolingParams(normalize=False),
        PoolingParams(prompt_name="query"),
    ]

    plain, cut, raw, query = embed(embedder, ["fire"] * 4, pooling_params=params)

    assert np.allclose(cut, plain[:8] / np.linalg.norm(plain[:8]), atol=1e-6)
    assert np.allclose(plain, raw / np.linalg.norm(raw), atol=1e-6)
    assert raw != plain
    assert [query] == embed(embedder, QUERY_PROMPT + "fire")


def test_encode_gives_tensors(embedder):
    (vector,) = embedder.encode("the fire")
    (tokens,) = embedder.encode("the fire", pooling_task="token_embed")

    assert vector.outputs.data.dtype == torch.float32
    assert [vector.outputs.data.tolist()] == embed(embedder, "the fire")
    assert tokens.outputs.data.shape == (len(tokens.prompt_token_ids), 64)
    assert embedder.supported_tasks == ("embed", "token_embed")


def test_a_long_prompt_is_refused_by_its_index_before_any_runs_or_is_cut(embedder):
    with pytest.raises(
        ValueError, match=rf"prompts\[200\] is too long.*{MAX_SEQ_LENGTH}"
    ) as raised:
        embedder.embed([*TEXTS, LONG])
    assert raised.value.outputs == [None] * 201

    for keywords in {"truncate_prompt_tokens": -1}, {"tokenization_kwargs": {"truncation": True}}:
        assert len(embedder.embed(LONG, **keywords)[0].prompt_token_ids) == MAX_SEQ_LENGTH


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a"), "generates no text. Call LLM.embed or LLM.score or"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "generates no text"),
        (lambda llm: llm.classify("a"), "cannot classify. Call embed or score or encode"),
        (lambda llm: llm.encode("a", pooling_task="classify"), "Its tasks are embed"),
        (lambda llm: llm.encode("a", SamplingParams()), "Expected PoolingParams"),
        (
            lambda llm: llm.embed("a", pooling_params=PoolingParams(task="classify")),
            "runs the task",
        ),
        (lambda llm: llm.embed(["a"], pooling_params=[None, None]), "pooling_params has 2"),
        (lambda llm: llm.embed(["a", None]), "Prompt 1: "),
        (lambda llm: llm.embed({"prompt": "a", "multi_modal_data": {"image": 1}}), "multi_modal"),
        (lambda llm: llm.score(["a", "b"], ["c"]), "2 queries and 1 documents"),
        (lambda llm: llm.score("a", [*TEXTS, LONG]), r"data_2\[200\] is too long"),
        (lambda llm: llm.score("a", ["b", [5, 6]]), r"data_2\[1\] is not one"),
        (lambda llm: PoolingParams(step_tag_id=0), "step_tag_id is not supported"),
    ],
)
def test_a_mistake_is_named(embedder, call, message):
    with pytest.raises(ValueError, match=message):
        call(embedder)


def test_ctrl_c_keeps_the_finished_outputs_and_the_engine(embedder):
    class InterruptingBar:
        def __init__(self, **options):
            self.count = 0

        def update(self, count):
            self.count += count
            if self.count == 70:
                raise KeyboardInterrupt

        def close(self):
            pass

    with pytest.raises(KeyboardInterrupt) as raised:
        embedder.embed(TEXTS, use_tqdm=InterruptingBar)

    outputs = raised.value.outputs
    assert [each.outputs.embedding for each in outputs[:70]] == embed(embedder, TEXTS[:70])
    assert outputs[70:] == [None] * 130


def test_one_call_may_have_more_prompts_than_a_request(embedder):
    assert embed(embedder, ["a", "b"] * 1100) == embed(embedder, ["a", "b"]) * 1100


@pytest.mark.full
@pytest.mark.parametrize("name", ["bert_rerank", "qwen3_rerank"])
def test_a_cross_encoder_scores_as_the_server_does(tmp_path, name):
    model = tiny_pooling_model(tmp_path / "model", name)
    template = "{{ messages[1].content }} the {{ messages[0].content }} steam"
    body = {"queries": "steam", "documents": TEXTS[:70], "use_activation": False}
    with Server(model) as server:
        expected = as_float32(server.ask("/score", body)["data"], "score")

    with LLM(model, pooler_config=PoolerConfig(use_activation=False)) as llm:
        assert scores(llm.score("steam", TEXTS[:70])) == expected
        (templated,) = llm.score("coal", "fire", chat_template=template)
        (written_out,) = llm.classify("fire the coal steam")

    assert [templated.outputs.score] == written_out.outputs.probs


@pytest.mark.full
def test_a_classifier_gives_the_servers_probabilities(tmp_path):
    model = tiny_pooling_model(tmp_path, "distilbert_classify")
    with Server(model) as server:
        expected = as_float32(server.ask("/classify", {"input": TEXTS})["data"], "probs")

    with LLM(model, task="classify") as llm:
        assert [each.outputs.probs for each in llm.classify(TEXTS)] == expected
        with pytest.raises(ValueError, match=r"cannot score\. Call classify or encode"):
            llm.score("a", "b")


@pytest.mark.full
def test_a_prompt_that_crashes_workers_is_named_and_earlier_outputs_are_kept(
    embedder_dir, monkeypatch
):
    for name, value in fault_hooks_env().items():
        monkeypatch.setenv(name, value)
    prompts = [[5, 6]] * 66 + [[marks.RAISE]]

    with LLM(embedder_dir) as llm:
        with pytest.raises(StokerError, match="Counting from prompt 64: Input 2 ") as raised:
            llm.embed(prompts)
        assert raised.value.outputs[63].outputs == llm.embed([5, 6])[0].outputs


@pytest.mark.full
def test_async_encode_yields_one_output_or_none_if_aborted(embedder, embedder_dir):
    async def collect(engine, text, request_id):
        return [each async for each in engine.encode(text, PoolingParams(), request_id)]

    async def main(engine):
        aborted = asyncio.create_task(collect(engine, "a", "aborted"))
        cancelled = asyncio.create_task(collect(engine, "a", "cancelled"))
        await asyncio.sleep(0)
        await engine.abort("aborted")
        cancelled.cancel()
        with suppress(asyncio.CancelledError):
            await cancelled
        assert await aborted == []
        with pytest.raises(ValueError, match="is too long"):
            await collect(engine, LONG, "long")
        return await asyncio.gather(*(collect(engine, text, text) for text in TEXTS))

    with AsyncLLM(embedder_dir) as engine:
        outputs = [output for (output,) in asyncio.run(main(engine))]

    assert [each.request_id for each in outputs] == TEXTS
    assert [each.outputs.data.tolist() for each in outputs] == embed(embedder, TEXTS)
