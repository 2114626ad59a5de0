"""The routes of pooling models, against transformers, sentence-transformers and OpenAI's client."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache

import jsonschema
import numpy as np
import openai
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support.faults import slow_steps, slow_steps_env
from tests.support.metrics import Scrape
from tests.support.server import CHAT, COMPLETIONS, JSON, Server, wait_until
from tests.support.tiny_pooling import tiny_pooling_model
from tests.surface.pinned import assert_pinned, json_facts, read_expected

EMBEDDINGS = "/v1/embeddings"
MAX_LEN = 72
QUERY = "the fox"
TEXTS = ["The quick brown fox.", "", " \n", "中文 😀 ünï", "a lazy dog", "a lazy dog"]
LONG = "the quick brown fox jumps over the lazy dog " * 30
CUT = {"truncate_prompt_tokens": -1}
FLAGS = ["--max-model-len", MAX_LEN, "--dtype", "float32"]


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return cache(lambda name: tiny_pooling_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def embedder(model_dir):
    flags = ["--hf-overrides", '{"is_matryoshka": true}', "--enable-log-requests"]
    flags += ["--max-num-queued-reqs", 2]
    with Server(model_dir("bert_embed"), *FLAGS, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(model_dir):
    with Server(model_dir("bert_rerank"), *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def their_embedder(model_dir):
    model = SentenceTransformer(str(model_dir("bert_embed")), device="cpu")
    model.max_seq_length = MAX_LEN
    return model


def embed(server, texts, **fields):
    reply = server.ask(EMBEDDINGS, {"input": texts} | fields)
    assert [each["index"] for each in reply["data"]] == list(range(len(reply["data"])))
    return np.float32([each["embedding"] for each in reply["data"]])


def score(server, queries, documents, **fields):
    reply = server.ask("/score", {"queries": queries, "documents": documents} | fields)
    return [each["score"] for each in reply["data"]]


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def test_openais_client_gets_the_vectors_of_sentence_transformers(embedder, their_embedder):
    texts = [*TEXTS, LONG]
    reply = embedder.client().embeddings.create(model="m", input=texts, extra_body=CUT)
    vectors = np.float32([each.embedding for each in reply.data])
    assert_close(vectors, their_embedder.encode(texts))
    assert vectors.tobytes() == embed(embedder, texts, **CUT).tobytes()  # Floats lose no bit.
    num_tokens = their_embedder.preprocess(texts)["attention_mask"].sum()
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == num_tokens


def test_texts_and_their_token_ids_give_the_same_bits_in_any_shape_of_request(embedder):
    ids = [embedder.ask("/tokenize", {"prompt": text})["tokens"] for text in TEXTS]
    expected = embed(embedder, TEXTS)
    assert np.array_equal(embed(embedder, ids), expected)
    assert np.array_equal(embed(embedder, ids[0]), expected[:1])
    assert np.array_equal(embed(embedder, TEXTS[0]), expected[:1])
    # This many are tokenized and written in a thread.
    assert np.array_equal(embed(embedder, TEXTS * 341), np.tile(expected, (341, 1)))


def test_dimensions_cut_before_normalizing(embedder):
    raw = embed(embedder, TEXTS, use_activation=False)[:, :8]
    expected = raw / np.linalg.norm(raw, axis=1, keepdims=True)
    assert_close(embed(embedder, TEXTS, dimensions=8, use_activation=True), expected)


def test_binary_formats_hold_the_same_vectors(embedder):
    chunks = [vector.astype(">f2").tobytes() for vector in embed(embedder, TEXTS)]
    body = {"input": TEXTS, "embed_dtype": "float16", "endianness": "big"}
    reply = embedder.ask(EMBEDDINGS, body | {"encoding_format": "base64"})
    assert [base64.b64decode(each["embedding"]) for each in reply["data"]] == chunks

    with closing(embedder.connect()) as connection:
        connection.request(
            "POST", EMBEDDINGS, json.dumps(body | {"encoding_format": "bytes"}), JSON
        )
        response = connection.getresponse()
        content, items = response.read(), json.loads(response.headers["metadata"])["data"]
    assert [content[each["start"] : each["end"]] for each in items] == chunks
    assert items[0]["shape"] == [len(chunks[0]) // 2]


def test_a_token_task_gives_a_row_for_each_token(embedder, their_embedder):
    body = {"input": TEXTS, "task": "token_embed", "use_activation": False}
    expected = their_embedder.encode(TEXTS, output_value="token_embeddings")
    for ours, theirs in zip(embedder.ask("/pooling", body)["data"], expected, strict=True):
        assert_close(ours["data"], theirs)


def test_an_embedding_model_scores_by_cosine(embedder, their_embedder):
    query, *documents = their_embedder.encode([QUERY, *TEXTS], normalize_embeddings=True)
    scores = score(embedder, QUERY, TEXTS, use_activation=False)
    assert_close(scores, np.array(documents) @ query)
    assert score(embedder, [QUERY] * len(TEXTS), TEXTS, use_activation=False) == scores


def test_a_cross_encoder_gives_the_scores_of_sentence_transformers(reranker, model_dir):
    theirs = CrossEncoder(str(model_dir("bert_rerank")), device="cpu", max_length=MAX_LEN)
    pairs = [*((QUERY, text) for text in TEXTS), (QUERY, LONG), (LONG, LONG[:300])]
    queries, documents = zip(*pairs, strict=True)
    scores = score(reranker, queries, documents, **CUT)
    assert_close(scores, theirs.predict(pairs))
    reply = reranker.ask("/v1/score", {"text_1": QUERY, "text_2": TEXTS[0]})
    assert reply["data"][0]["score"] == scores[0]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank", "/invocations"])
def test_reranking_sorts_by_score_and_keeps_the_order_of_ties(reranker, path):
    scores = score(reranker, QUERY, TEXTS)
    expected = [
        {
            "index": i,
            "relevance_score": scores[i],
            "document": {"text": TEXTS[i], "multi_modal": None},
        }
        for i in sorted(range(len(TEXTS)), key=lambda i: -scores[i])
    ]
    assert reranker.ask(path, {"query": QUERY, "documents": TEXTS})["results"] == expected

    # What Cohere's and Jina's clients send.
    body = {"model": "m", "query": QUERY, "documents": [{"text": text} for text in TEXTS]}
    body |= {"top_n": 2, "max_tokens_per_doc": 4096, "return_documents": False}
    results = reranker.ask(path, body)["results"]
    assert results == [
        {key: each[key] for key in ("index", "relevance_score")} for each in expected[:2]
    ]


@pytest.mark.parametrize(
    "name", ["distilbert_classify", pytest.param("bert_ner", marks=pytest.mark.full)]
)
def test_a_classifier_gives_the_probabilities_of_transformers(model_dir, name):
    directory = model_dir(name)
    config = transformers.AutoConfig.from_pretrained(directory)
    model = getattr(transformers, config.architectures[0]).from_pretrained(directory).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    with torch.no_grad():
        logits = [model(tokenizer(text, return_tensors="pt").input_ids).logits[0] for text in TEXTS]

    with Server(directory, *FLAGS) as server:
        pooled = server.ask("/pooling", {"input": TEXTS})["data"]
        classified = server.post("/classify", {"input": TEXTS})
        refused = server.post("/rerank", {"query": "a", "documents": ["b"]})

    for ours, theirs in zip(pooled, logits, strict=True):
        assert_close(ours["data"], theirs.softmax(-1))
    assert (refused.status, "/pooling." in refused.text) == (404, True)
    if name == "bert_ner":
        assert classified.status == 404
        return
    for ours, same, theirs in zip(classified.json["data"], pooled, logits, strict=True):
        assert (ours["probs"], ours["num_classes"]) == (same["data"], config.num_labels)
        assert ours["label"] == config.id2label[theirs.argmax().item()]


@pytest.mark.full
def test_a_decoder_embeds_messages_behind_api_keys_and_several_api_servers(tiny):
    messages = [{"role": "user", "content": "the fox " * 20}]
    flags = ["--runner", "pooling", "--api-key", "a", "b", "--api-server-count", 2]
    with Server(tiny("qwen3"), *flags) as server:
        assert server.post(EMBEDDINGS, {"input": "a"}).status == 401
        headers = JSON | {"x-api-key": "a"}
        body = {"messages": messages, "add_generation_prompt": False}
        ids = server.post("/tokenize", body, headers=headers).json["tokens"]
        bodies = [
            {"input": ids},
            {"messages": messages},
            {"input": messages},
            {"input": [messages]},
        ]
        replies = [server.post(EMBEDDINGS, body, headers=headers).json["data"] for body in bodies]
        other = server.client("b").embeddings.create(model="m", input=ids, encoding_format="float")
        log = server.log
    assert replies == [replies[0]] * 4
    assert other.data[0].embedding == replies[0][0]["embedding"]
    assert not [word for word in ("template", "parser", "sampling", "WARNING") if word in log]


def test_a_route_that_the_model_cannot_serve_says_which_it_can(embedder, reranker, server):
    for served, path, words in (
        (embedder, CHAT, "task embed. It serves /v1/embeddings, /rerank,"),
        (embedder, "/classify", "/v1/score, /pooling."),
        (reranker, COMPLETIONS, "/v1/score, /classify, /pooling."),
        (reranker, "/v1/messages", "It serves /rerank,"),
        (reranker, EMBEDDINGS, "task classify. It serves /rerank,"),
        (server, EMBEDDINGS, "generates text. It serves /v1/chat/completions,"),
        (server, "/v2/rerank", "generates text. It serves /v1/chat/completions,"),
    ):
        response = served.post(path, {})
        assert (response.status, words in response.text) == (404, True), response.text


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (EMBEDDINGS, {}, "input", "input is missing"),
        (EMBEDDINGS, {"input": ["a", LONG]}, "input", "input[1] is too long"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "input", "the limit is 2,048"),
        (EMBEDDINGS, {"input": ["a", 1]}, "input", "$.input[1]"),
        (EMBEDDINGS, {"input": [True]}, "input", "Expected `int`"),
        (EMBEDDINGS, {"input": [[2**70]]}, "input", "out of vocabulary"),
        (EMBEDDINGS, {"input": {"text": "a"}}, "input", "Expected `array`"),
        (EMBEDDINGS, {"input": "a", "messages": []}, "messages", "not both"),
        (EMBEDDINGS, {"input": "a", "normalize": False}, "normalize", "Send use_activation"),
        (EMBEDDINGS, {"input": "a", "padding": "max_length"}, "padding", "never padded"),
        (EMBEDDINGS, {"input": "a", "encoding_format": "int8"}, "encoding_format", "'int8'"),
        ("/pooling", {"input": "a", "task": "classify"}, "task", "are embed, token_embed"),
        ("/score", {"text_1": "a"}, "queries", "Send queries and documents"),
        ("/rerank", {"query": "a", "documents": []}, "documents", "documents is empty"),
        ("/rerank", {"query": "a", "documents": ["b", LONG]}, "documents", "documents[1] is too"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n", ">= 0"),
        ("/invocations", {"prompt": "a"}, "input", "none of input, messages"),
    ],
)
def test_a_bad_body_gets_a_400_that_names_its_field(embedder, path, body, param, words):
    error = embedder.post(path, body).json["error"]
    assert (error["code"], error["param"]) == (400, param)
    assert words in error["message"]


def test_a_token_tasks_reply_is_bounded(embedder):
    size = embed(embedder, "a").shape[1]
    count = 2**23 // size // MAX_LEN + 1
    response = embedder.post("/pooling", {"input": [[1] * MAX_LEN] * count, "task": "token_embed"})
    assert (response.status, "the limit is 8,388,608 values" in response.text) == (400, True)


def test_another_models_name_is_refused(embedder):
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        embedder.client().embeddings.create(model="text-embedding-3-small", input="a")


def test_each_input_is_counted_and_each_request_is_logged(embedder):
    before = Scrape(embedder)
    reply = embedder.post(
        EMBEDDINGS, {"input": TEXTS}, headers=JSON | {"X-Request-Id": "mine"}
    ).json
    num_tokens = reply["usage"]["prompt_tokens"]
    grown = Scrape(embedder).since(before)

    assert grown("vllm:request_success_total", finished_reason="stop") == len(TEXTS)
    assert grown("vllm:e2e_request_latency_seconds_count") == len(TEXTS)
    assert grown("vllm:prompt_tokens_total") == num_tokens
    assert grown("vllm:generation_tokens_total") == 0
    assert grown("http_requests_total", handler=EMBEDDINGS, status="2xx") == 1
    assert reply["id"] == "embd-mine"
    wait_until(lambda: f"embd-mine, {num_tokens} prompt and 0 completion tokens" in embedder.log)
    assert f"embd-mine has {num_tokens} prompt tokens in {len(TEXTS)} inputs" in embedder.log


def test_a_request_counts_once_towards_the_queue_limit_and_leaves_with_its_client(embedder):
    def load():
        return embedder.get("/load").json["server_load"]

    before = Scrape(embedder)
    embedder.worker.suspend()
    try:
        with closing(embedder.connect()) as first, closing(embedder.connect()) as second:
            for connection in first, second:
                connection.request("POST", EMBEDDINGS, json.dumps({"input": TEXTS}), JSON)
            wait_until(lambda: load() == 2)
            refused = embedder.post(EMBEDDINGS, {"input": "a"})
        wait_until(lambda: load() == 0)
    finally:
        embedder.worker.resume()

    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
    grown = Scrape(embedder).since(before)
    assert grown("vllm:request_success_total", finished_reason="abort") == 2 * len(TEXTS)
    assert len(embed(embedder, TEXTS)) == len(TEXTS)


@pytest.mark.full
def test_a_server_that_is_stopped_finishes_its_requests(model_dir):
    flags = [*FLAGS, "--max-num-batched-tokens", MAX_LEN]
    with Server(model_dir("bert_embed"), *flags, env=slow_steps_env()) as server:
        expected = embed(server, [LONG] * 500, **CUT)
        with ThreadPoolExecutor() as pool:
            with slow_steps():
                running = pool.submit(embed, server, [LONG] * 500, **CUT)
                wait_until(lambda: server.get("/load").json["server_load"])
                server.process.terminate()
                wait_until(lambda: server.post(EMBEDDINGS, {"input": "a"}).status == 503)
            assert np.array_equal(running.result(), expected)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (EMBEDDINGS, {"input": "a"}),
        ("/pooling", {"input": "a"}),
        ("/classify", {"input": "a"}),
        ("/score", {"queries": "a", "documents": ["b"]}),
        ("/rerank", {"query": "a", "documents": ["b"]}),
    ],
)
def test_the_documented_fields_and_keys_and_the_openapi_schema(embedder, reranker, path, body):
    server = embedder if path in (EMBEDDINGS, "/pooling") else reranker
    reply = server.ask(path, body)
    assert_pinned("replies", path, json_facts(reply))
    fields = read_expected("fields", path)
    read = {each for each in fields if server.post(path, body | {each[1]: [[0.5]]}).status == 400}
    assert_pinned("fields", path, read)

    document = server.get("/openapi.json").json
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    jsonschema.validate(body, schema | {"components": document["components"]})
    if path != "/pooling":
        assert server.ask("/invocations", body).keys() == reply.keys()
