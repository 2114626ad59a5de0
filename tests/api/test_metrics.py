"""The values in /metrics agree with the requests that clients sent and the replies they got."""

import re
import shutil
import subprocess

import psutil
import pytest

from stoker.engine.metrics import LEGACY_NAMES
from tests.support.faults import (
    HARMLESS_TOKEN_IDS,
    fault_hooks_env,
    marks,
    midstream,
    varied_body,
)
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, JSON, Server, in_parallel, wait_until

MODEL_NAME = 'a "quoted"\\name'
LONG = {"max_tokens": 900, "ignore_eos": True, "allowed_token_ids": HARMLESS_TOKEN_IDS, "seed": 1}
REPEATING = {"max_tokens": 60, "allowed_token_ids": [9], "temperature": 0}


@pytest.fixture(scope="module")
def metrics_server(tiny):
    flags = [
        "--served-model-name",
        MODEL_NAME,
        "--enable-prompt-tokens-details",
        "--stall-timeout",
        2,
    ]
    flags += ["--max-model-len", 1024, "--num-gpu-blocks-override", 65, "--max-num-queued-reqs", 16]
    flags += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']
    with Server(tiny(), *flags, env=fault_hooks_env()) as running:
        yield running


@pytest.fixture
def measure_growth(metrics_server):
    """A function that waits until the server is idle, and gives the growth during the test."""

    def idle():
        wait_until(lambda: metrics_server.get("/load").json == {"server_load": 0})
        wait_until(lambda: metrics_server.get("/ready").status == 200)
        return Scrape(metrics_server)

    before = idle()
    return lambda: idle().since(before)


def test_the_counts_are_those_of_the_replies(metrics_server, measure_growth):
    shared = [token % marks.SEGFAULT for token in random_ids(64, 7)]
    bodies = [varied_body(i, 40) | {"n": 1, "echo": False} for i in range(10)]
    bodies += [bodies[0] | {"prompt": [*shared, i]} for i in range(3)]
    bodies += [bodies[1] | {"stop": ["e", "t"]}, bodies[2] | {"max_tokens": 0, "echo": True}]

    replies = in_parallel(lambda body: metrics_server.ask(COMPLETIONS, body), bodies)

    growth, usages = measure_growth(), [reply["usage"] for reply in replies]
    prompt = sum(usage["prompt_tokens"] for usage in usages)
    generated = sum(usage["completion_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert growth("vllm:prompt_tokens_total", model_name=MODEL_NAME, engine="0") == prompt
    assert growth("vllm:request_prompt_tokens_sum") == prompt
    assert growth("vllm:prefix_cache_queries_total") == prompt
    assert growth("vllm:prefix_cache_hits_total") == cached >= 2 * len(shared)
    assert growth("vllm:prompt_tokens_by_source_total", source="local_compute") == prompt - cached
    assert growth("vllm:generation_tokens_total") == generated
    assert growth("vllm:request_generation_tokens_sum") == generated
    # One request of 40 tokens has a stop string. The worker generates until the abort reaches it.
    assert 0 <= growth("vllm:iteration_tokens_total_sum") - (prompt - cached + generated) < 40
    assert growth("vllm:request_params_max_tokens_sum") == sum(b["max_tokens"] for b in bodies)
    reasons = [reply["choices"][0]["finish_reason"] for reply in replies]
    for reason in ("stop", "length"):
        assert (
            growth("vllm:request_success_total", finished_reason=reason)
            == reasons.count(reason)
            > 0
        )
    assert growth("vllm:request_success_total") == len(bodies)
    assert growth("vllm:time_to_first_token_seconds_bucket", le="+Inf") == len(bodies)
    assert growth("http_requests_total") == len(bodies)
    assert growth("http_requests_total", handler=COMPLETIONS, status="2xx") == len(bodies)

    def seconds(name):
        return growth(f"vllm:{name}_seconds_sum")

    parts = [seconds(f"request_{part}_time") for part in ("queue", "prefill", "decode")]
    assert 0 <= min(parts) < sum(parts) < seconds("e2e_request_latency")
    assert seconds("e2e_request_latency") < growth("http_request_duration_seconds_sum")
    assert seconds("inter_token_latency") == pytest.approx(parts[2])
    assert seconds("request_inference_time") == pytest.approx(sum(parts[1:]))


def test_each_choice_is_a_request_and_draft_tokens_are_counted(metrics_server, measure_growth):
    metrics_server.ask(
        COMPLETIONS, REPEATING | {"prompt": [[9] * 20, [9] * 10], "n": 2, "temperature": 1}
    )

    growth = measure_growth()
    assert growth("vllm:request_success_total") == 4
    assert growth("vllm:prompt_tokens_total") == 60
    computed = growth("vllm:prompt_tokens_by_source_total", source="local_compute")
    assert growth("vllm:iteration_tokens_total_sum") == computed + 4 * 60
    assert (growth("vllm:request_params_n_count"), growth("vllm:request_params_n_sum")) == (2, 4)
    accepted = growth("vllm:spec_decode_num_accepted_tokens_total")
    assert growth("vllm:spec_decode_num_draft_tokens_total") == accepted > 100
    by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    assert growth(by_position, position="0") == growth("vllm:spec_decode_num_drafts_total")
    assert growth("vllm:inter_token_latency_seconds_count") == 4 * 59 - accepted


def test_a_recovery_and_preemptions_count_no_token_twice(metrics_server, measure_growth):
    with midstream(metrics_server, LONG | {"prompt": [[i] * 10 for i in range(3)]}):
        metrics_server.worker.suspend()
    busy = Scrape(metrics_server)
    metrics_server.kill_worker()

    growth = measure_growth()
    assert (growth("vllm:prompt_tokens_total"), growth("vllm:generation_tokens_total")) == (
        30,
        2700,
    )
    assert growth("vllm:time_to_first_token_seconds_count") == 3
    assert growth("vllm:request_num_preemptions_sum") == growth("vllm:num_preemptions_total") > 0
    assert growth("vllm:request_num_preemptions_count") == 3
    assert growth("stoker_worker_restarts_total", reason="killed") == 1
    assert growth("stoker_recovery_seconds_count") == 1
    live = busy("vllm:num_requests_running") + busy("vllm:num_requests_waiting")
    assert growth("stoker_requests_resumed_total") == live > 0
    assert 0 < busy("vllm:kv_cache_usage_perc") <= 1
    after = Scrape(metrics_server)
    assert after("vllm:num_requests_running") == after("vllm:kv_cache_usage_perc") == 0


def test_a_stall_a_poison_request_an_abort_and_a_rejection_are_counted(
    metrics_server, measure_growth
):
    metrics_server.worker.suspend()
    connection, _ = metrics_server.open_stream([1], n=20)
    connections = [connection, *(metrics_server.open_stream([1])[0] for _ in range(15))]
    assert metrics_server.post(COMPLETIONS, {"prompt": [1]}).status == 503
    assert Scrape(metrics_server)("vllm:num_requests_waiting") == 35
    assert metrics_server.get("/load").json == {"server_load": 16}
    for connection in connections:
        connection.close()
    wait_until(lambda: metrics_server.get("/load").json == {"server_load": 0})
    assert metrics_server.post(COMPLETIONS, {"prompt": [1, marks.RAISE]}).status == 500

    growth = measure_growth()
    assert growth("vllm:request_success_total", finished_reason="abort") == 35
    assert growth("vllm:request_success_total", finished_reason="error") == 1
    assert growth("vllm:admission_rejections_total", reason="max_num_queued_reqs") == 1
    assert growth("stoker_worker_stalls_total") == growth("stoker_requests_convicted_total") == 1
    assert growth("stoker_worker_restarts_total", reason="exception") == 2
    assert growth("http_requests_total", status="5xx") == 2
    assert metrics_server.get("/status").json["incidents"][0]["convicted"]


def test_legacy_names_and_the_labels_that_routers_read(metrics_server):
    metrics_server.complete([1, 2], **REPEATING)
    scrape = Scrape(metrics_server)

    def series(name):
        found = [s for s in scrape.samples if s.name.startswith(name)]
        return [(s.name.removeprefix(name), s.labels, s.value) for s in found]

    for new, old in LEGACY_NAMES.items():
        assert series(new) == series(old) != []
    assert scrape("vllm:cache_config_info", block_size="16", num_gpu_blocks="65") == 1
    bounds = [labels["le"] for _, labels, _ in series("vllm:request_prompt_tokens_bucket")]
    assert bounds[:4] + bounds[-2:] == ["1.0", "2.0", "5.0", "10.0", "1000.0", "+Inf"]


def test_a_client_adds_no_label_and_no_long_id(metrics_server, measure_growth):
    assert metrics_server.request("PURGE", "/made-up").status == 404
    refusal = metrics_server.post(
        COMPLETIONS, {"prompt": "a"}, headers=JSON | {"X-Request-Id": "x" * 257}
    )

    assert (refusal.status, "X-Request-Id" in refusal.text) == (400, True)
    assert (
        measure_growth()("http_requests_total", handler="none", method="other", status="4xx") == 1
    )
    assert not re.search("made-up|PURGE", Scrape(metrics_server).text)


def test_every_route_is_labelled_by_its_template(metrics_server, measure_growth):
    for path in ("/v1/responses/resp_a", "/v1/responses/resp_b/", "/v1/responses/render"):
        assert metrics_server.get(path).status == 404

    growth = measure_growth()
    assert growth("http_requests_total", handler="/v1/responses/{response_id}") == 2
    assert growth("http_requests_total", handler="none") == 1


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("vllm:request_sucess_total", {}),
        ("http_request_total", {}),
        ("vllm:request_success_total", {"finish_reason": "stop"}),
        ("vllm:request_success_total", {"finished_reason": "stopped"}),
    ],
)
def test_a_misspelt_series_fails_a_test(metrics_server, name, labels):
    scrape = Scrape(metrics_server)
    for read in (scrape, scrape.since(scrape)):
        with pytest.raises(AssertionError, match="No series"):
            read(name, **labels)


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_promtool_objects_only_to_names_that_are_vllms(metrics_server):
    metrics_server.complete([1, 2], **REPEATING)
    command, text = ["promtool", "check", "metrics"], Scrape(metrics_server).text
    result = subprocess.run(command, input=text, capture_output=True, text=True)

    remarks = (result.stdout + result.stderr).splitlines()
    others = [line for line in remarks if "should not contain ':'" not in line]
    assert [line.split()[0] for line in others] == ["vllm:iteration_tokens_total"]
    assert all(line.startswith("vllm:") for line in remarks)


@pytest.mark.full
def test_process_metrics_cover_every_process_and_no_counter_ever_falls(tiny):
    with Server(tiny()) as server:
        server.complete("a", max_tokens=5, ignore_eos=True)
        processes = [root := psutil.Process(server.process.pid), *root.children(recursive=True)]
        least = sum(sum(process.cpu_times()[:2]) for process in processes)
        before = Scrape(server)
        memory = sum(process.memory_full_info().pss for process in processes)

        assert before("process_cpu_seconds_total") >= least - 0.01
        assert before("process_resident_memory_bytes") == pytest.approx(memory, rel=0.3)
        for role in ("supervisor", "api_server", "weight_holder", "worker"):
            assert before("stoker_process_memory_bytes", role=role) > 0

        for package in ("weight holder", "api"):
            with server.recovering():
                server.child(package).kill()
        server.complete("a", max_tokens=3, ignore_eos=True)
        growth = Scrape(server).since(before)

        assert growth("vllm:generation_tokens_total") == 3
        assert (
            growth("vllm:e2e_request_latency_seconds_count") == growth("http_requests_total") == 1
        )
        assert growth("process_start_time_seconds") == pytest.approx(0, abs=2)
        assert (
            growth("process_cpu_seconds_total")
            >= sum(server.child("weight holder").cpu_times()[:2]) / 2
        )
