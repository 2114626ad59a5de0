"""The endpoint-load-metrics header."""

import json
import re

import pytest

from tests.support.faults import slow_steps, slow_steps_env
from tests.support.server import COMPLETIONS, JSON, Server, wait_until

HEADER = "endpoint-load-metrics"


def asking_for(name):
    return JSON | {f"{HEADER}-format": name}


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_the_format_that_was_asked_for(server, stream):
    body = {"prompt": "a", "max_tokens": 1, "stream": stream}
    text = server.post(COMPLETIONS, body, headers=asking_for("TEXT")).headers[HEADER]
    pairs = r"named_metrics\.kv_cache_usage_perc=\S+, named_metrics\.num_requests_waiting=\d\.0"
    assert re.fullmatch(f"TEXT {pairs}", text)
    for headers in (JSON, asking_for("BIN")):
        response = server.post(COMPLETIONS, body, headers=headers)
        assert (response.status, response.headers[HEADER]) == (200, None)


@pytest.mark.parametrize("num_api_servers", [1, pytest.param(2, marks=pytest.mark.full)])
def test_it_has_the_load_of_the_whole_server(tiny, num_api_servers):
    flags = ("--max-num-seqs", 1, "--api-server-count", num_api_servers)
    with Server(tiny(), *flags, env=slow_steps_env()) as server:

        def every_reply_shows(num_waiting, *, is_cache_used):
            for _ in range(10):
                header = server.get("/health", headers=asking_for("json")).headers[HEADER]
                load = json.loads(header.removeprefix("JSON "))["named_metrics"]
                shown = load["num_requests_waiting"], 0 < load["kv_cache_usage_perc"] <= 1
                if shown != (num_waiting, is_cache_used):
                    return False
            return True

        assert every_reply_shows(0, is_cache_used=False)
        with slow_steps():
            streams = [server.open_stream("a", max_tokens=2000, ignore_eos=True) for _ in range(4)]
            wait_until(lambda: every_reply_shows(3, is_cache_used=True))
            for connection, response in streams:
                response.close()
                connection.close()
        wait_until(lambda: every_reply_shows(0, is_cache_used=False))
