"""What /metrics says agrees with what clients sent and got."""

import re
import shutil
import subprocess

import psutil
import pytest

from stoker.api.metrics.definitions import LEGACY_NAMES
from tests.support.faults import UNMARKED, Stream, hooked, marks, varied
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, JSON, Server, in_parallel, wait_until

NAME = 'a "quoted"\\name'
LONG = {"max_tokens": 900, "ignore_eos": True, "allowed_token_ids": UNMARKED, "seed": 1}
REPEATING = {"max_tokens": 60, "allowed_token_ids": [9], "temperature": 0}


@pytest.fixture(scope="module")
def watched(tiny):
    flags = ["--served-model-name", NAME, "--enable-prompt-tokens-details", "--stall-timeout", 2]
    flags += ["--max-model-len", 1024, "--num-gpu-blocks-override", 65, "--max-num-queued-reqs", 16]
    flags += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']
    with Server(tiny(), *flags, env=hooked()) as running:
        yield running


@pytest.fixture
def grown(watched):
    """Waits until the server is idle, and gives the growth of each series during the test."""

    def idle():
        wait_until(lambda: watched.get("/load").json == {"server_load": 0})
        wait_until(lambda: watched.get("/ready").status == 200)
        return Scrape(watched)

    before = idle()
    return lambda: idle().since(before)


def test_the_counts_are_those_of_the_replies(watched, grown):
    shared = [token % marks.SEGFAULT for token in random_ids(64, 7)]
    bodies = [varied(i, 40) | {"n": 1, "echo": False} for i in range(10)]
    bodies += [bodies[0] | {"prompt": [*shared, i]} for i in range(3)]
    bodies += [bodies[1] | {"stop": ["e", "t"]}, bodies[2] | {"max_tokens": 0, "echo": True}]

    replies = in_parallel(lambda body: watched.ask(COMPLETIONS, body), bodies)

    more, usages = grown(), [reply["usage"] for reply in replies]
    prompt = sum(usage["prompt_tokens"] for usage in usages)
    generated = sum(usage["completion_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert more("vllm:prompt_tokens_total", model_name=NAME, engine="0") == prompt
    assert more("vllm:request_prompt_tokens_sum") == prompt
    assert more("vllm:prefix_cache_queries_total") == prompt
    assert more("vllm:prefix_cache_hits_total") == cached >= 2 * len(shared)
    assert more("vllm:prompt_tokens_by_source_total", source="local_compute") == prompt - cached
    assert more("vllm:generation_tokens_total") == generated
    assert more("vllm:request_generation_tokens_sum") == generated
    # The worker runs on until it hears of a stop string, which one body of 40 tokens has.
    assert 0 <= more("vllm:iteration_tokens_total_sum") - (prompt - cached + generated) < 40
    assert more("vllm:request_params_max_tokens_sum") == sum(b["max_tokens"] for b in bodies)
    reasons = [reply["choices"][0]["finish_reason"] for reply in replies]
    for reason in ("stop", "length"):
        assert (
            more("vllm:request_success_total", finished_reason=reason) == reasons.count(reason) > 0
        )
    assert more("vllm:request_success_total") == len(bodies)
    assert more("vllm:time_to_first_token_seconds_bucket", le="+Inf") == len(bodies)
    assert more("http_requests_total") == len(bodies)
    assert more("http_requests_total", handler=COMPLETIONS, status="2xx") == len(bodies)

    def seconds(name):
        return more(f"vllm:{name}_seconds_sum")

    parts = [seconds(f"request_{part}_time") for part in ("queue", "prefill", "decode")]
    assert 0 <= min(parts) < sum(parts) < seconds("e2e_request_latency")
    assert seconds("e2e_request_latency") < more("http_request_duration_seconds_sum")
    assert seconds("inter_token_latency") == pytest.approx(parts[2])
    assert seconds("request_inference_time") == pytest.approx(sum(parts[1:]))


def test_each_choice_is_a_request_and_guesses_are_counted(watched, grown):
    watched.ask(COMPLETIONS, REPEATING | {"prompt": [[9] * 20, [9] * 10], "n": 2, "temperature": 1})

    more = grown()
    assert more("vllm:request_success_total") == 4
    assert more("vllm:prompt_tokens_total") == 60
    computed = more("vllm:prompt_tokens_by_source_total", source="local_compute")
    assert more("vllm:iteration_tokens_total_sum") == computed + 4 * 60
    assert (more("vllm:request_params_n_count"), more("vllm:request_params_n_sum")) == (2, 4)
    accepted = more("vllm:spec_decode_num_accepted_tokens_total")
    assert more("vllm:spec_decode_num_draft_tokens_total") == accepted > 100
    by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
    assert more(by_position, position="0") == more("vllm:spec_decode_num_drafts_total")
    assert more("vllm:inter_token_latency_seconds_count") == 4 * 59 - accepted


def test_a_recovery_and_preemptions_count_no_token_twice(watched, grown):
    Stream(watched, LONG | {"prompt": [[i] * 10 for i in range(3)]}).started()
    watched.worker.suspend()
    busy = Scrape(watched)
    watched.kill_worker()

    more = grown()
    assert (more("vllm:prompt_tokens_total"), more("vllm:generation_tokens_total")) == (30, 2700)
    assert more("vllm:time_to_first_token_seconds_count") == 3
    assert more("vllm:request_num_preemptions_sum") == more("vllm:num_preemptions_total") > 0
    assert more("vllm:request_num_preemptions_count") == 3
    assert more("stoker_worker_restarts_total", reason="killed") == 1
    assert more("stoker_recovery_seconds_count") == 1
    live = busy("vllm:num_requests_running") + busy("vllm:num_requests_waiting")
    assert more("stoker_requests_resumed_total") == live > 0
    assert 0 < busy("vllm:kv_cache_usage_perc") <= 1
    after = Scrape(watched)
    assert after("vllm:num_requests_running") == after("vllm:kv_cache_usage_perc") == 0


def test_a_stall_a_conviction_an_abort_and_a_refusal(watched, grown):
    watched.worker.suspend()
    connection, _ = watched.open_stream([1], n=20)
    connections = [connection, *(watched.open_stream([1])[0] for _ in range(15))]
    assert watched.post(COMPLETIONS, {"prompt": [1]}).status == 503
    assert Scrape(watched)("vllm:num_requests_waiting") == 35
    assert watched.get("/load").json == {"server_load": 16}
    for connection in connections:
        connection.close()
    wait_until(lambda: watched.get("/load").json == {"server_load": 0})
    assert watched.post(COMPLETIONS, {"prompt": [1, marks.RAISE]}).status == 500

    more = grown()
    assert more("vllm:request_success_total", finished_reason="abort") == 35
    assert more("vllm:request_success_total", finished_reason="error") == 1
    assert more("vllm:admission_rejections_total", reason="max_num_queued_reqs") == 1
    assert more("stoker_worker_stalls_total") == more("stoker_requests_convicted_total") == 1
    assert more("stoker_worker_restarts_total", reason="exception") == 2
    assert more("http_requests_total", status="5xx") == 2
    assert watched.get("/status").json["incidents"][0]["convicted"]


def test_old_names_and_the_labels_that_routers_read(watched):
    watched.complete([1, 2], **REPEATING)
    scrape = Scrape(watched)

    def series(name):
        found = [s for s in scrape.samples if s.name.startswith(name)]
        return [(s.name.removeprefix(name), s.labels, s.value) for s in found]

    for new, old in LEGACY_NAMES.items():
        assert series(new) == series(old) != []
    assert scrape("vllm:cache_config_info", block_size="16", num_gpu_blocks="65") == 1
    bounds = [labels["le"] for _, labels, _ in series("vllm:request_prompt_tokens_bucket")]
    assert bounds[:4] + bounds[-2:] == ["1.0", "2.0", "5.0", "10.0", "1000.0", "+Inf"]


def test_a_client_adds_no_label_and_no_long_id(watched, grown):
    assert watched.request("PURGE", "/made-up").status == 404
    refusal = watched.post(COMPLETIONS, {"prompt": "a"}, headers=JSON | {"X-Request-Id": "x" * 257})

    assert (refusal.status, "X-Request-Id" in refusal.text) == (400, True)
    assert grown()("http_requests_total", handler="none", method="other", status="4xx") == 1
    assert not re.search("made-up|PURGE", Scrape(watched).text)


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on PATH")
def test_promtool_objects_only_to_names_that_are_vllms(watched):
    watched.complete([1, 2], **REPEATING)
    command, text = ["promtool", "check", "metrics"], Scrape(watched).text
    result = subprocess.run(command, input=text, capture_output=True, text=True)

    remarks = (result.stdout + result.stderr).splitlines()
    others = [line for line in remarks if "should not contain ':'" not in line]
    assert [line.split()[0] for line in others] == ["vllm:iteration_tokens_total"]
    assert all(line.startswith("vllm:") for line in remarks)


def test_process_metrics_cover_every_process_and_no_counter_ever_falls(tiny):
    with Server(tiny()) as server:
        server.complete("a", max_tokens=5, ignore_eos=True)
        family = [root := psutil.Process(server.process.pid), *root.children(recursive=True)]
        least = sum(sum(process.cpu_times()[:2]) for process in family)
        before = Scrape(server)
        memory = sum(process.memory_full_info().pss for process in family)

        assert before("process_cpu_seconds_total") >= least - 0.01
        assert before("process_resident_memory_bytes") == pytest.approx(memory, rel=0.3)
        for role in ("supervisor", "api_server", "weight_holder", "worker"):
            assert before("stoker_process_memory_bytes", role=role) > 0

        for package in ("replica", "api"):
            with server.recovering():
                server.child(package).kill()
        server.complete("a", max_tokens=3, ignore_eos=True)
        more = Scrape(server).since(before)

        assert more("vllm:generation_tokens_total") == 3
        assert more("vllm:e2e_request_latency_seconds_count") == more("http_requests_total") == 1
        assert more("process_start_time_seconds") == pytest.approx(0, abs=2)
        assert more("process_cpu_seconds_total") >= sum(server.child("replica").cpu_times()[:2]) / 2
