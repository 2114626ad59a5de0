"""What operators' tools read: metrics, probes, headers, JSON logs, and the files Stoker writes.

The files in `released/` were written by Stoker 0.1.0.
"""

import json
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.server import COMPLETIONS, JSON, STOKER, Server, clean_environment, wait_until
from tests.surface.pinned import ADVICE, assert_facts_hold, assert_pinned, json_facts

RELEASED = Path(__file__).with_name("released")
BODY = {"prompt": list(range(40)), "max_tokens": 2, "temperature": 0, "ignore_eos": True}
# Labels whose values follow the machine or the settings.
FREE_LABELS = {"pid", "version", "model_name", "kv_cache_memory_bytes"}
BENCH_FLAGS = [
    *("--num-prompts", 2, "--random-input-len", 8, "--random-output-len", 4),
    *("--max-concurrency", 1, "--save-result", "--save-detailed", "--goodput", "ttft:500"),
]


def run_stoker(*words):
    """The standard output of a command that must succeed."""
    command = [*STOKER, *map(str, words)]
    result = subprocess.run(command, env=clean_environment(), capture_output=True, text=True)
    assert result.returncode == 0, f"{result.stderr}\n{ADVICE}"
    return result.stdout


def read_json(path):
    return json.loads(path.read_text())


def probe(server):
    return server.get("/health").status, server.get("/ready").status


def kill_worker_in_a_step(server, incidents):
    """Return the incident. A kill may fall between two steps, and is then tried again."""
    for attempt in range(15):
        worker = server.worker
        prompts = [[attempt, index] * 120 for index in range(16)]
        connection, response = server.open_stream(prompts, max_tokens=2)
        response.readline()
        time.sleep(0.005)  # The worker sends its outputs between two steps.
        with server.recovering():
            worker.kill()
        response.read()
        connection.close()
        incident = wait_until(partial(read_incident, incidents, attempt))
        if incident["failure"]["in_flight"]:
            return incident
    pytest.fail(f"No incident lists the positions in flight. {ADVICE}")


def read_incident(directory, index):
    """The incident of that index, or None until its file is whole."""
    with suppress(IndexError, json.JSONDecodeError):
        return read_json(sorted(directory.glob("incident-*.json"))[index])
    return None


@pytest.fixture(scope="module")
def observed(tiny, tmp_path_factory):
    """What one server shows as it serves, loses a worker, and drains."""
    directory = tmp_path_factory.mktemp("operations")
    seen = SimpleNamespace(store=directory / "store")
    flags = [
        *("--max-model-len", 256, "--num-gpu-blocks-override", 64, "--spec-method", "ngram"),
        *("--kv-store", seen.store, "--kv-offloading-size", 0.01, "--log-format", "json"),
        *("--enable-request-id-headers", "--scheduling-policy", "priority"),
    ]
    with Server(tiny(), *flags, env={"XDG_STATE_HOME": str(directory)}) as server:
        seen.serving = probe(server)
        seen.named = server.post(COMPLETIONS, BODY, headers=JSON | {"X-Request-Id": "mine"})
        seen.priorities = [
            server.post(COMPLETIONS, BODY, headers=JSON | {"X-Vllm-Priority": value}).status
            for value in ("3", "first")
        ]
        server.post(COMPLETIONS, BODY | {"top_p": 7})
        wait_until(lambda: server.ask(COMPLETIONS, BODY) and any(seen.store.glob("*/*/*.kv")))
        seen.ledger = read_json(wait_until(lambda: [*seen.store.glob("*/writers/*.json")])[0])

        result = directory / "bench.json"
        target = ["--base-url", server.url, "--tokenizer", tiny(), "--result-filename", result]
        run_stoker("bench", "serve", *target, *BENCH_FLAGS)
        seen.bench = read_json(result)

        seen.incident = kill_worker_in_a_step(server, directory / "stoker" / "incidents")
        wait_until(lambda: "stoker_store_used_bytes{" in server.get("/metrics").text)
        seen.metrics = server.get("/metrics").text

        # A request to a stopped worker keeps the server draining.
        worker = server.worker
        worker.suspend()
        connection, _ = server.open_stream([1], max_tokens=1)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.get("/health").status != 200)
        seen.draining, seen.refused = probe(server), server.post(COMPLETIONS, BODY)
        worker.resume()
        connection.close()
        seen.exit_status = server.process.wait(60)
        seen.log = [json.loads(line) for line in server.log.splitlines()]
    return seen


def metric_facts(text):
    facts = set()
    for family in text_string_to_metric_families(text):
        name = f"{family.name}_total" if family.type == "counter" else family.name
        facts.add((name, family.type))
        for sample in family.samples:
            for label, value in sample.labels.items():
                if label == "le":
                    facts.add((f"{name} buckets", value))
                elif label in FREE_LABELS or (label == "tier" and value != "memory"):
                    facts.add((name, label))
                else:
                    facts.add((name, f"{label}={value.replace(' ', '%20')}"))
    return facts


def test_metrics(observed):
    assert_pinned("metrics", "metrics", metric_facts(observed.metrics))


def test_probes_and_draining(observed):
    assert (observed.serving, observed.draining) == ((200, 200), (503, 503)), ADVICE
    assert observed.refused.status == 503, ADVICE
    assert observed.refused.headers.get("Retry-After", "").isdigit(), ADVICE
    assert_pinned("replies", "unavailable", json_facts(observed.refused.json))
    assert observed.exit_status == 0, ADVICE


def test_request_headers(observed):
    assert observed.named.headers["X-Request-Id"] == "mine", ADVICE
    assert observed.named.json["id"] == "cmpl-mine", ADVICE
    assert observed.priorities == [200, 400], ADVICE


def test_json_logs(observed):
    for line in observed.log:
        assert line.keys() >= {"time", "level", "logger", "pid", "message"}, ADVICE
    assert_pinned("files", "log", json_facts(observed.log))


def test_an_incident_file_has_the_keys_of_a_released_one(observed):
    released = read_json(RELEASED / "incident.json")
    assert_facts_hold(json_facts(released), json_facts(observed.incident))
    for key in ("role", "kind"):
        assert observed.incident["failure"][key] == released["failure"][key], ADVICE


def test_a_bench_result_has_the_keys_of_a_released_one(observed):
    assert_facts_hold(json_facts(read_json(RELEASED / "bench.json")), json_facts(observed.bench))


def test_the_json_of_check_has_the_keys_of_a_released_one(tiny):
    report = json.loads(run_stoker("check", tiny(), "--json", "--port", 0))
    assert_facts_hold(json_facts(read_json(RELEASED / "check.json")), json_facts(report))


def test_a_ledger(observed):
    assert_pinned("files", "ledger", json_facts(observed.ledger))


@pytest.mark.parametrize("verb", ["show", "verify", "prune"])
def test_the_json_of_store(observed, verb):
    report = json.loads(run_stoker("store", verb, observed.store, "--json"))
    assert_pinned("files", f"store {verb}", json_facts(report))


def test_the_output_of_run_batch(tiny, tmp_path):
    requests, results = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    line = {"custom_id": "a", "method": "POST", "url": COMPLETIONS}
    bodies = [{"prompt": "Coal is", "max_tokens": 1}, {"prompt": "Coal is", "top_p": 7}]
    requests.write_text("".join(json.dumps(line | {"body": body}) + "\n" for body in bodies))
    greedy = ["--override-generation-config", '{"temperature": 0}']  # A sampled token may be EOS.
    flags = ["--model", tiny(), "--max-model-len", 64, *greedy]
    run_stoker("run-batch", "-i", requests, "-o", results, *flags)
    written = [json.loads(line) for line in results.read_text().splitlines()]
    assert_pinned("files", "run-batch", json_facts(written))
    # A resumed run finds its results by this digest of the request. That of the weights follows it.
    assert written[0]["id"].rpartition("-")[0] == "stoker-2-1-07b99e186f3a373cb5f35aa6", ADVICE
