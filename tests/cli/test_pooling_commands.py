"""The commands that are clients of a server, against a real one of a pooling model."""

import json

import pytest

from stoker.cli.main import main
from tests.support.server import Server
from tests.support.tiny_pooling import tiny_pooling_model

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with Server(tiny_pooling_model(tmp_path_factory.mktemp("embed"), "bert_embed")) as running:
        yield running


def test_chat_says_why_it_cannot_answer(embedder, capsys):
    assert main(["chat", "--url", embedder.url, "-q", "hello"]) == 1

    assert "pooling model for the task embed. It serves /v1/embeddings" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--backend openai-embeddings",
        '--backend vllm-pooling --extra-body {"encoding_format":"bytes"}',
        "--backend vllm-rerank --dataset-name random-rerank --no-reranker",
    ],
)
def test_bench_serve_finds_the_model_and_counts_its_tokens(embedder, tmp_path, flags):
    load = "--num-prompts 4 --random-batch-size 4 --random-input-len 20 --save-result"
    path = tmp_path / "result.json"
    target = ["--base-url", embedder.url, "--result-filename", str(path)]

    assert main(["bench", "serve", *target, *load.split(), *flags.split()]) == 0

    result = json.loads(path.read_text())
    assert (result["completed"], result["total_input_tokens"]) == (1, 80)
