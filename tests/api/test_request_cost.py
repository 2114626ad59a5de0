"""No small body costs the API server much before it is admitted, or changes another's answer.

COST_BODIES sets how many bodies each route gets, for a longer search.
"""

import json
import os
import re
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from stoker.api.app import ROUTES
from tests.support.bodies import BATCH, SCHEMAS, Bodies
from tests.support.server import CHAT, JSON, Server

BODIES = int(os.environ.get("COST_BODIES", 30))
CPU_SECONDS, MEMORY = 1, 100 << 20
WITNESS = {"max_tokens": 60, "seed": 1, "logprobs": 2, "ignore_eos": True}
# Like the dearest published ones, it indents tools and scans all messages for each message.
TEMPLATE = """\
{{ tools | tojson(indent=4) if tools }}{% for message in messages %}
{%- for other in messages if other.get('role') == 'tool' %}.{% endfor %}
{{- message.role }}: {{ message.content }}
{{- message.tool_calls | tojson(indent=4) if message.tool_calls }}
{%- endfor %}"""


@contextmanager
def cost_of(process):
    """Gives a dict that then has the CPU seconds and the growth of peak memory within the block."""

    def memory(key):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(rf"{key}:\s+(\d+)", status)[1]) << 10

    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
    cost, resident, seconds = {}, memory("VmRSS"), sum(process.cpu_times()[:2])
    yield cost
    cost |= {"cpu": sum(process.cpu_times()[:2]) - seconds, "memory": memory("VmHWM") - resident}


@pytest.fixture(scope="module")
def witnessed(tiny):
    """A server on which a seeded request runs again and again, and must never change."""
    flags = ["--chat-template", TEMPLATE, "--tool-call-parser", "qwen3_coder"]
    with Server(tiny("gemma3"), *flags, "--max-model-len", 2048) as server:
        expected, seen, done = server.complete("steam", **WITNESS), [], threading.Event()

        def watch():
            while not done.wait(0.05):
                seen.append(False)
                seen[-1] = server.complete("steam", **WITNESS) == expected

        (thread := threading.Thread(target=watch)).start()
        yield server
        done.set()
        thread.join()
        assert seen
        assert all(seen)
        assert "ERROR" not in server.log


def test_every_route_that_reads_a_body_has_a_schema_here():
    others = {"/ping", "/v1/responses/{response_id}/cancel"}  # They have no body.
    others.add("/invocations")  # It hands its body to another route.
    assert {path for path, methods in ROUTES.items() if "POST" in methods} == {*SCHEMAS, *others}


@pytest.mark.parametrize("route", SCHEMAS)
def test_a_small_body_costs_little(witnessed, route):
    front, statuses, worst = witnessed.child("api"), [], {"cpu": 0, "memory": 0}
    for seed in range(BODIES):
        body = Bodies(route, seed).draw()
        if route != BATCH:  # A stream's headers are sent on admission.
            body = body.replace(b"{", b'{"stream":true,', 1)
        with closing(witnessed.connect()) as connection:
            with cost_of(front) as cost:
                connection.request("POST", route, body, JSON)
                response = connection.getresponse()
            reply = response.read1(2000)  # The first tokens, so that the worker has met it too.
            response.close()
        statuses.append(response.status)
        shown = f"seed {seed}: {cost}, {body[:300]}, {reply[:300]}"
        assert response.status in (200, 400, 404, 413), shown
        assert cost["cpu"] < CPU_SECONDS, shown
        assert cost["memory"] < MEMORY, shown
        worst = {key: max(worst[key], cost[key]) for key in cost}
    print(f"{route}: {statuses.count(200)} of {BODIES} admitted; the worst took {worst}")
    assert statuses.count(200) >= BODIES / 10


def test_tokenizing_a_large_text_takes_and_keeps_little_memory(witnessed):
    text = "the steam and you, 12 of them. " * 129_000
    with cost_of(witnessed.child("api")) as cost:
        reply = witnessed.ask("/tokenize", {"prompt": text})
    assert reply["count"] > 1_500_000
    assert cost["memory"] < 2 * MEMORY


@pytest.mark.parametrize("end", ["}", ""], ids=["a bad field", "bad JSON"])
def test_refused_bodies_are_not_kept(witnessed, end):
    unknown = json.dumps([f"word{number}" for number in range(500_000)])
    body, front = f'{{"top_p": 7, "unknown": {unknown}{end}', witnessed.child("api")
    sizes = []
    for _ in range(8):
        assert witnessed.post(CHAT, body).status == 400
        sizes.append(front.memory_info().rss)
    assert min(sizes[-2:]) - sizes[1] < 4 * len(body)
