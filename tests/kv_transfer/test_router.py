"""The real vllm-router, in front of one prefill and two decode servers, and of plain servers."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from tests.support.faults import slow_steps
from tests.support.kv_transfer import SECRET, frozen, new_body, pulls, running, start
from tests.support.metrics import Scrape
from tests.support.router import run_router
from tests.support.server import CHAT, COMPLETIONS, in_parallel, wait_until

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(sys.platform != "linux", reason="vllm-router is built only for Linux"),
]
NUM_LONG_TOKENS = 1500  # Its blocks take more than one batch.


@pytest.fixture(scope="module")
def others(tiny):
    """Two decode servers, and two plain ones."""
    roles = ["kv_consumer", "kv_consumer", None, None]
    with running(*[start(tiny(), role, env=SECRET if role else {}) for role in roles]) as servers:
        yield servers[:2], servers[2:]


def round_to_float32(reply):
    """Restore the logprobs. The router parses JSON, and may change a float64's last bit."""
    return json.loads(json.dumps(reply), parse_float=np.float32)


def loaded_tokens(server):
    return Scrape(server)("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


def test_replies_have_the_bits_of_one_server_whatever_happens_to_prefill(tiny, tmp_path, others):
    consumers, (single, _) = others
    pause_file = tmp_path / "pause"
    producer = start(tiny(), "kv_producer", env=SECRET | {"TRANSFER_PAUSE_FILE": str(pause_file)})
    flags = ["--vllm-pd-disaggregation", "--policy", "round_robin"]
    for consumer in consumers:
        flags += ["--decode", consumer.url]

    def choices(server, path, body):
        reply = round_to_float32(server.ask(path, body | {"model": "m"}))
        return [event["choices"] for event in reply] if body.get("stream") else reply["choices"]

    def check(path, body):
        assert choices(router, path, body) == choices(single, path, body)

    def count_failed_pulls():
        return sum(
            pulls(each, outcome) for each in consumers for outcome in ("late", "unreachable")
        )

    def check_with_fault_mid_transfer(inject_fault):
        num_failed = count_failed_pulls()
        pause_file.touch()
        with ThreadPoolExecutor() as pool, ExitStack() as stack:
            stack.callback(pause_file.unlink)
            checking = pool.submit(check, COMPLETIONS, new_body(NUM_LONG_TOKENS) | {"stream": True})
            wait_until(pause_file.read_text)
            inject_fault(stack)
            checking.result()
            wait_until(lambda: count_failed_pulls() > num_failed)

    def both_load_a_whole_prompt():
        before = list(map(loaded_tokens, consumers))
        for _ in consumers:
            check(COMPLETIONS, new_body(500))
        return list(map(loaded_tokens, consumers)) == [each + 496 for each in before]

    with running(producer), run_router(*flags, "--prefill", producer.url) as router:
        assert router.get("/health").status == router.get("/v1/models").status == 200
        chat = {"max_tokens": 8, "seed": 1, "logprobs": True}
        requests = []
        for index, stream in enumerate([False, True] * 4):
            messages = [{"role": "user", "content": f"{index} one fire " * 20}]
            requests.append((CHAT, chat | {"messages": messages, "stream": stream}))
            requests.append((COMPLETIONS, new_body(40 + 50 * index) | {"stream": stream}))
        in_parallel(lambda request: check(*request), requests)

        wait_until(both_load_a_whole_prompt)
        check_with_fault_mid_transfer(lambda stack: stack.enter_context(frozen(producer)))
        wait_until(both_load_a_whole_prompt)
        check_with_fault_mid_transfer(lambda _: os.killpg(producer.process.pid, signal.SIGKILL))


def test_the_cache_aware_policy_spreads_prefixes_and_keeps_each_on_one_plain_server(others):
    _, servers = others

    def find_server(prompt):
        """Send a prompt, and return the index of the server that got it, and its cached tokens."""
        before = Scrape(servers[1])("vllm:request_success_total")
        reply = router.ask(COMPLETIONS, {"model": "m", "prompt": prompt, "max_tokens": 1})
        index = Scrape(servers[1])("vllm:request_success_total") - before
        return index, reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    urls = [server.url for server in servers]
    prefixes = ["one fire " * 40, "two stones " * 40]
    with run_router("--policy", "cache_aware", "--worker-urls", *urls) as router, slow_steps():
        # A new prefix goes to the server with the least load, so the first is kept busy.
        fields = {"model": "m", "max_tokens": 1500, "ignore_eos": True}
        connection, response = router.open_stream(prefixes[0], **fields)
        with closing(connection), response:
            response.readline()
            second_home, _ = find_server(prefixes[1])
            for prefix, home in zip(prefixes, [1 - second_home, second_home], strict=True):
                for ending in ("and then", "but not", "or else"):
                    index, cached = find_server(prefix + ending)
                    assert (index, cached >= 32) == (home, True)
