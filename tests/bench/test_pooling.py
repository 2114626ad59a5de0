"""`stoker bench serve` with the backends that embed and rerank, against a scripted server."""

import json
import re

import pytest

from stoker.errors import UsageError
from tests.bench.mock_server import Response
from tests.bench.test_command import SAVE, saved

RERANK = "--backend vllm-rerank --dataset-name random-rerank"


def embed(body, limit=None):
    """A word is a token, and a text gains a BOS."""
    texts = body["input"] if isinstance(body["input"], list) else [body["input"]]
    lengths = [min(1 + len(text.split()), limit or 10**6) for text in texts]
    reply = {
        "data": [{"embedding": [0.5]} for _ in texts],
        "usage": {"prompt_tokens": sum(lengths)},
    }
    return Response([json.dumps(reply).encode()])


def rerank(body):
    return Response([json.dumps({"results": [{"index": 0}]}).encode()])


def test_embeddings_are_sent_in_batches_and_reported_as_in_vllm(bench, server, capsys):
    server.respond = embed

    bench(f"--backend openai-embeddings --num-prompts 7 --random-batch-size 3 {SAVE}")

    result, (out, err) = saved(), capsys.readouterr()
    assert {request.path for request in server.received} == {"/v1/embeddings"}
    assert [len(body.pop("input")) for body in server.bodies] == [3, 3, 1]
    assert server.bodies[0] == {"model": "tiny", "truncate_prompt_tokens": -1}
    assert (result["completed"], result["total_input_sequences"]) == (3, 7)
    assert result["input_lens"] == [24, 24, 8]
    assert result["input_sequence_throughput"] == 7 / result["duration"]
    assert not [key for key in result if re.search("output|ttft|itl|generated", key)]
    assert re.findall(r"^(.+):", out, re.MULTILINE) == [
        "Successful requests",
        "Failed requests",
        "Maximum request concurrency",
        "Benchmark duration (s)",
        "Total input tokens",
        "Request throughput (req/s)",
        "Input throughput (inputs/s)",
        "Total token throughput (tok/s)",
        "Mean E2EL (ms)",
        "Median E2EL (ms)",
        "P99 E2EL (ms)",
    ]
    assert "The server counted" not in err


def test_truncation_by_the_server_is_reported(bench, server, capsys):
    server.respond = lambda body: embed(body, limit=4)

    bench("--backend vllm-pooling")

    assert "16 prompt tokens where the tokenizer gave 32. It truncates" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "num_documents", "num_words", "input_lens"),
    [("", [3, 2], (6, 8), [48, 32]), ("--no-reranker", [2, 2], (15, 15), [48, 48])],
)
def test_a_rerank_request_has_the_asked_length(
    bench, server, flags, num_documents, num_words, input_lens
):
    server.respond = rerank
    load = "--num-prompts 5 --random-batch-size 3 --random-input-len 16"

    bench(f"{RERANK} {load} {flags} --ready-check-timeout-sec 30 {SAVE}")

    probe, *bodies = server.bodies
    assert (probe["query"], probe["documents"]) == ("Hello", ["Hello"])
    assert [len(body["documents"]) for body in bodies] == num_documents
    assert (len(bodies[0]["query"].split()), len(bodies[0]["documents"][0].split())) == num_words
    assert saved()["input_lens"] == input_lens


def test_too_short_a_pair_is_refused(bench):
    with pytest.raises(UsageError, match="can leave a query or a document empty"):
        bench(f"{RERANK} --random-input-len 4")


def test_a_reply_without_results_is_a_failure(bench, server):
    broken = [Response([b'{"data": [{"embe']), Response([b"{}"]), Response([b"{"], ends=False)]
    server.respond = lambda body: broken.pop() if broken else embed(body)

    bench(f"--backend openai-embeddings {SAVE}")

    assert (saved()["failed"], saved()["total_input_sequences"]) == (3, 1)
    assert "held no embeddings or scores" in saved()["errors"][1]
