"""`stoker run-batch` on pooling models."""

import pytest

from tests.batch.batches import request_line, results, run, start
from tests.support.faults import slow_steps, slow_steps_env
from tests.support.server import CHAT, Server, wait_until
from tests.support.tiny_pooling import tiny_pooling_model

EMBEDDINGS = "/v1/embeddings"
TEXTS = [f"the fire {i}" for i in range(1000)]
PAIRS = {"queries": "steam", "documents": TEXTS[:3]}
RANKING = {"query": "steam", "documents": TEXTS[:3], "top_n": 2}


def without_ids(body):
    return {key: value for key, value in body.items() if key not in ("id", "created")}


def test_a_killed_run_resumes_and_every_line_has_the_bits_of_one_request(tmp_path, monkeypatch):
    model = tiny_pooling_model(tmp_path / "model", "bert_embed")
    lines = [request_line(text, EMBEDDINGS, input=text) for text in TEXTS]
    lines += [
        request_line("all", EMBEDDINGS, input=TEXTS),
        request_line("binary", EMBEDDINGS, input="a", encoding_format="bytes"),
        request_line("long", EMBEDDINGS, input=["a", "fire " * 1000]),
        request_line("chat", CHAT, messages=[{"role": "user", "content": "a"}]),
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    out = tmp_path / "out"
    for name, value in slow_steps_env().items():
        monkeypatch.setenv(name, value)
    with slow_steps(), start(model, tmp_path) as process:
        wait_until(lambda: out.exists() and out.read_bytes().count(b"\n") > 20)
        process.kill()
    kept = out.read_bytes().splitlines()[:-1]

    status, log = run(model, tmp_path)

    assert (status, "lines were done before" in log) == (0, True), log
    assert len(kept) < len(TEXTS)
    assert set(kept) <= set(out.read_bytes().splitlines())
    *singles, together, binary, long, chat = results(out)
    assert [each["custom_id"] for each in singles] == TEXTS
    vectors = [each["response"]["body"]["data"][0]["embedding"] for each in singles]
    assert vectors == [each["embedding"] for each in together["response"]["body"]["data"]]
    assert "must be float or base64" in binary["error"]["message"]
    assert "input[1] is too long" in long["error"]["message"]
    assert "It serves /v1/embeddings" in chat["error"]["message"]


@pytest.mark.full
def test_each_route_gives_the_servers_body_and_other_pooling_supersedes_it(tmp_path):
    model = tiny_pooling_model(tmp_path / "model", "bert_rerank")
    bodies = {"/score": PAIRS, "/v1/score": PAIRS, "/classify": {"input": TEXTS[:3]}}
    bodies |= dict.fromkeys(["/rerank", "/v1/rerank", "/v2/rerank"], RANKING)
    bodies["/pooling"] = {"input": "coal", "encoding_format": "base64"}
    lines = [request_line(path, path, **body) for path, body in bodies.items()]
    (tmp_path / "in").write_text("\n".join(lines))
    with Server(model) as server:
        expected = [without_ids(server.ask(path, body)) for path, body in bodies.items()]

    status, log = run(model, tmp_path, "--served-model-name", "m")

    assert status == 0, log
    assert [without_ids(each["response"]["body"]) for each in results(tmp_path / "out")] == expected

    status, log = run(model, tmp_path, "--pooler-config", '{"use_activation": false}')

    assert (status, "7 earlier results are of other weights or flags" in log) == (0, True), log
