"""`stoker bench serve` from its flags to its table and result file."""

import json
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from stoker import progress
from stoker.bench import serve
from stoker.cli.bench import main, parse_benchmark_config
from stoker.errors import StokerError, UsageError
from tests.bench.conftest import Bench
from tests.bench.mock_server import DONE, MockServer, Response, event, token

Capture = pytest.CaptureFixture[str]

SAVE = "--save-result --save-detailed --result-filename out.json"
KEYS = """date endpoint_type backend label model_id tokenizer_id num_prompts request_rate burstiness
max_concurrency duration completed failed total_input_tokens total_output_tokens request_throughput
request_goodput output_throughput total_token_throughput max_output_tokens_per_s
max_concurrent_requests rtfx latencies queue_times stoker_format_version"""


def saved() -> Any:
    return json.loads(Path("out.json").read_text())


def test_a_run_prints_the_table_and_saves_the_file(bench: Bench, capsys: Capture) -> None:
    status = bench(
        "--model org/glm --save_result --result_dir=a_b/c --metadata tp=2 --num-warmups 2 "
        "--percentile-metrics ttft --metric-percentiles 90,99 --request-rate inf"
    )

    (path,) = Path("a_b/c").iterdir()
    result = json.loads(path.read_text())
    out, err = capsys.readouterr()
    assert status == 0
    assert re.fullmatch(r"openai-infqps-concurrency1-glm-\d{8}-\d{6}\.json", path.name)
    ttft = {f"{name}_ttft_ms" for name in ("mean", "median", "std", "p90", "p99")}
    assert set(result) == {*KEYS.split(), *ttft, "tp"}
    assert (result["stoker_format_version"], result["request_rate"], result["tp"]) == (
        1,
        "inf",
        "2",
    )
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (32, 12)
    assert result["output_throughput"] == 12 / result["duration"]
    assert out.startswith("============ Serving Benchmark Result ============\n")
    assert re.search(rf"P90 TTFT \(ms\): +{result['p90_ttft_ms']:.2f} *\n", out)
    assert "Requests: 4/4 done, 0 failed" in err
    assert "\x1b" not in out + err


def test_requests_hold_what_was_asked_and_no_temperature(bench: Bench, server: MockServer) -> None:
    extra = """--extra-body '{"top_k": 5, "cache_salt": "a_b"}'"""

    bench(f"--top-p 0.5 --top-k 4 {extra} --request-id-prefix r- --model a --served-model-name b")

    path, headers, body = server.received[1]
    assert (path, headers["X-Request-Id"]) == ("/v1/completions", "r-1")
    assert len(body.pop("prompt").split()) == 7
    assert body == {
        "model": "b",
        "max_tokens": 3,
        "stream": True,
        "stream_options": {"include_usage": True},
        "repetition_penalty": 1.0,
        "logprobs": None,
        "ignore_eos": True,
        "top_p": 0.5,
        "top_k": 5,
        "cache_salt": "a_b",
    }


def test_chat_uses_its_own_route_and_adapters_take_turns(bench: Bench, server: MockServer) -> None:
    bench(f"--backend openai-chat --lora-modules x y --lora-assignment round-robin {SAVE}")

    assert {request.path for request in server.received} == {"/v1/chat/completions"}
    assert [body["model"] for body in server.bodies] == ["x", "y", "x", "y"]
    assert saved()["generated_texts"] == [" w1 w1 w1"] * 4


def test_failed_streams_are_counted_and_explained(
    bench: Bench, server: MockServer, capsys: Capture
) -> None:
    died = Response([token(), event({"error": {"message": "died"}}), DONE])
    server.play(died, Response([token()], ends=False), died)

    assert bench(SAVE) == 0

    result, err = saved(), capsys.readouterr().err
    assert (result["completed"], result["failed"], result["total_input_tokens"]) == (1, 3, 8)
    assert result["output_lens"] == [0, 0, 0, 3]
    assert [bool(error) for error in result["errors"]] == [True, True, True, False]
    assert "3 of 4 requests failed:\n     2 x Error event: died\n     1 x The connection" in err


def test_without_usage_the_text_is_counted(
    bench: Bench, server: MockServer, capsys: Capture
) -> None:
    server.respond = lambda body: Response([token(" w1 w2 w3"), token(" w4", "stop"), DONE])

    bench(SAVE)

    assert (saved()["input_lens"], saved()["output_lens"]) == ([8] * 4, [4] * 4)
    assert "4 responses gave no usage" in capsys.readouterr().err


def test_a_refused_key_fails_the_run_and_is_never_shown(
    bench: Bench, server: MockServer, capsys: Capture, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("OPENAI_API_KEY", "sk-swordfish\n")
    server.respond = lambda body: Response([b'{"error": "Bad key sk-swordfish of red"}'], 401)

    with pytest.raises(StokerError, match="No request succeeded"):
        bench(f"{SAVE} --header X-Team=red")

    headers = server.received[0].headers
    assert (headers["Authorization"], headers["X-Team"]) == ("Bearer sk-swordfish", "red")
    assert saved()["errors"] == ["HTTP 401: Bad key <secret> of <secret>"] * 4
    assert "swordfish" not in "".join(capsys.readouterr()) + Path("out.json").read_text()


def test_results_are_appended_as_lines(bench: Bench) -> None:
    for label in "ab":
        bench(f"--append-result --result-filename all.json --label {label}")

    lines = Path("all.json").read_text().split("\n")
    assert [json.loads(line)["label"] for line in lines] == ["a", "b"]


def test_a_bad_result_path_is_found_before_the_run(bench: Bench, server: MockServer) -> None:
    Path("out.json").mkdir()

    with pytest.raises(StokerError, match="Cannot write the result file"):
        bench(SAVE)

    assert not server.received


@pytest.mark.parametrize("flags", ["", "--model m", "--ready-check-timeout-sec 0.4"])
def test_an_unreachable_server_is_named(bench: Bench, flags: str) -> None:
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"

        with pytest.raises(StokerError, match=f"Cannot reach a server at {url}.*refused"):
            bench(f"--base-url {url} {flags}")


def test_the_ready_check_waits_for_a_completion(
    bench: Bench, server: MockServer, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(serve, "RETRY_SECONDS", 0)
    server.play(Response([], 503), Response([], 503))

    bench(f"--ready-check-timeout-sec 30 {SAVE}")

    assert (len(server.received), saved()["failed"]) == (7, 0)


def test_a_server_without_a_listing_needs_the_model(bench: Bench, server: MockServer) -> None:
    server.listing = lambda: Response([], 404)

    with pytest.raises(StokerError, match=r"HTTP 404.*--model"):
        bench("")
    assert bench("--model m") == 0


def test_the_tokenizer_is_found_through_the_models_root(
    server: MockServer, words: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    tried = []

    def find(name: str) -> Path:
        tried.append(name)
        if name != "org/real":
            raise StokerError("No such model.")
        return words

    monkeypatch.setattr("stoker.bench.datasets.sampling.find_tokenizer", find)
    server.listing = lambda: Response([b'{"data": [{"id": "alias", "root": "org/real"}]}'])

    main(shlex.split(f"--base-url {server.url} --num-prompts 1 {SAVE}"))

    assert tried == ["alias", "org/real"]
    assert (server.bodies[0]["model"], saved()["tokenizer_id"]) == ("alias", "org/real")


def test_a_stall_shows_in_a_pipe(
    bench: Bench, server: MockServer, capsys: Capture, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(progress, "PIPE_INTERVAL_SECONDS", 0.01)
    server.play(Response([0.2, token(), DONE]))

    bench("")

    assert "Requests: 0/4 done" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "url"),
    [
        ("", "http://127.0.0.1:8000/v1/completions"),
        ("--host ::1 --port 9 --backend vllm", "http://[::1]:9/v1/completions"),
        ("--base-url https://h/p/v1/ --backend openai-chat", "https://h/p/v1/chat/completions"),
        ("--base-url h:1 --endpoint api/completions", "http://h:1/api/completions"),
        ("--base-url h:1/v1 --backend openai-embeddings", "http://h:1/v1/embeddings"),
        ("--base-url h:1/v1 --backend vllm-pooling", "http://h:1/pooling"),
    ],
)
def test_addresses(flags: str, url: str) -> None:
    assert parse_benchmark_config(flags.split()).endpoint.url == url


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend openai-audio", "'openai-audio' is not supported"),
        ("--backend vllm-rerank", "need each other"),
        ("--endpoint /v1/embeddings", "Use --backend openai-embeddings"),
        ("--backend openai-embeddings --endpoint /v2/rerank", "Use --backend vllm-rerank"),
        ("--backend openai-embeddings --goodput ttft:5", "has no ttft"),
        ("--backend openai-embeddings-chat --random-batch-size 2", "sends one prompt"),
        ("--backend vllm-rerank --dataset-name random-rerank --no-reranker", "2 or more"),
        ("--dataset-name hf", "'hf' is not supported"),
        ("--profile", "does not support --profile"),
        ("--dataset-name sharegpt", "needs --dataset-path"),
        ("--dataset-path a.json", "reads no --dataset-path"),
        ("--backend openai-chat --endpoint /v1/completions", "does not match the route"),
        ("--request-rate nan", "--request-rate: expected a number above 0"),
        ("--max-concurrency 0", "--max-concurrency: expected"),
        ("--num-prompts 0", "--num-prompts must be"),
        ("--random-range-ratio 1", "below 1"),
        ("--metric-percentiles 50,101", "from 0 to 100"),
        ("--goodput itl:5", "'itl' is not supported"),
        ("--extra-body [1]", "JSON object"),
        ("--ramp-up-strategy linear", "needs all of"),
        ("--base-url http://h:port", "address is not valid"),
        ("--base-url http://me:swordfish@h", "holds a user name or password"),
        ("--api-key swordfish", "OPENAI_API_KEY"),
        ("--api-key=swordfish", "OPENAI_API_KEY"),
        ("--header Authorization:swordfish==", "Header 1 of --header"),
        ("--he=Key=swordfish", "Ambiguous"),
        ("swordfish", "belongs to no flag"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_repeated(flags: str, message: str) -> None:
    with pytest.raises(UsageError, match=re.escape(message)) as raised:
        parse_benchmark_config(flags.split())

    assert "swordfish" not in str(raised.value)


def test_help_is_grouped_and_light_and_a_run_needs_no_torch() -> None:
    script = """
import contextlib, sys
from stoker.cli.bench import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert not {"aiohttp", "numpy", "rich", "tokenizers", "tqdm"} & set(sys.modules)
import stoker.bench.serve
assert not {"torch", "transformers"} & set(sys.modules)
"""
    out = subprocess.check_output([sys.executable, "-c", script], text=True)

    assert all(f"\n{title}:\n" in out for title in ("target", "load", "data: random", "report"))
