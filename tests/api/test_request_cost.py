"""No small body costs the API server much to process, or changes another request's output.

COST_BODIES sets how many bodies each route gets in the full suite, for a longer search.
"""

import json
import os
import re
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from stoker.api.app import ROUTES
from stoker.api.training.routes import ROUTES as TRAINING_ROUTES
from tests.support.bodies import BATCH, SCHEMAS, BodyGenerator
from tests.support.server import CHAT, JSON, Server
from tests.support.tiny_pooling import tiny_pooling_model

QUICK_BODIES = 10
BODIES = int(os.environ.get("COST_BODIES", 30))
MAX_CPU_SECONDS = 1
MAX_MEMORY_BYTES = 100 << 20
SEEDED = {"max_tokens": 60, "seed": 1, "logprobs": 2, "ignore_eos": True}
# Like the costliest published templates, it indents tools and has a nested loop over messages.
TEMPLATE = """\
{{ tools | tojson(indent=4) if tools }}{% for message in messages %}
{%- for other in messages if other.get('role') == 'tool' %}.{% endfor %}
{{- message.role }}: {{ message.content }}
{{- message.tool_calls | tojson(indent=4) if message.tool_calls }}
{%- endfor %}"""

# The most work that 20 kB can ask of a pooling model: many inputs, and a query repeated for each.
_INPUTS = {"input": ["a b"] * 2048}
_PAIRS = {"query": "a " * 2000, "documents": ["a"] * 2048, "truncate_prompt_tokens": 32}
_SCORES = {"queries": "a " * 2000, "documents": ["a"] * 2048, "truncate_prompt_tokens": 32}
POOLING_BODIES = {
    "bert_embed": {"/v1/embeddings": _INPUTS, "/pooling": _INPUTS | {"task": "token_embed"}},
    "bert_rerank": {
        "/classify": _INPUTS,
        **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), _PAIRS),
        **dict.fromkeys(("/score", "/v1/score"), _SCORES),
    },
}


@contextmanager
def measure_cost(process):
    """Yield a dict that afterwards has the CPU seconds and the peak memory growth of the block."""

    def memory(key):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(rf"{key}:\s+(\d+)", status)[1]) << 10

    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
    cost = {}
    resident = memory("VmRSS")
    seconds = sum(process.cpu_times()[:2])
    yield cost
    cost |= {"cpu": sum(process.cpu_times()[:2]) - seconds, "memory": memory("VmHWM") - resident}


@pytest.fixture(scope="module")
def checked_server(tiny):
    """A server on which a seeded request runs repeatedly, and must always give one output."""
    flags = ["--chat-template", TEMPLATE, "--tool-call-parser", "qwen3_coder"]
    with Server(tiny("gemma3"), *flags, "--max-model-len", 2048) as server:
        expected = server.complete("steam", **SEEDED)
        seen = []
        done = threading.Event()

        def watch():
            while not done.wait(0.05):
                seen.append(False)  # It stays if the request raises.
                seen[-1] = server.complete("steam", **SEEDED) == expected

        thread = threading.Thread(target=watch)
        thread.start()
        yield server
        done.set()
        thread.join()
        assert seen
        assert all(seen)
        assert "ERROR" not in server.log


def test_every_route_that_reads_a_body_has_a_schema_here():
    others = {"/ping", "/v1/responses/{response_id}/cancel"}  # They have no body.
    others.add("/invocations")  # It hands its body to another route.
    others.update(*POOLING_BODIES.values())
    # tests/lora/test_server.py has their limits. A helper process does a load's work.
    others.update(("/v1/load_lora_adapter", "/v1/unload_lora_adapter"))
    # These are for a trusted trainer, who may stop the server from serving at all.
    others.update(path for path, methods in TRAINING_ROUTES.items() if "POST" in methods)
    assert {path for path, methods in ROUTES.items() if "POST" in methods} == {*SCHEMAS, *others}


@pytest.mark.parametrize("count", [QUICK_BODIES, pytest.param(BODIES, marks=pytest.mark.full)])
@pytest.mark.parametrize("route", SCHEMAS)
def test_a_small_body_costs_little(checked_server, route, count):
    api_server = checked_server.child("api")
    statuses = []
    worst = {"cpu": 0, "memory": 0}
    for seed in range(count):
        body = BodyGenerator(route, seed).generate()
        if route != BATCH:  # A stream's headers are sent as soon as it is accepted.
            body = body.replace(b"{", b'{"stream":true,', 1)
        with closing(checked_server.connect()) as connection:
            with measure_cost(api_server) as cost:
                connection.request("POST", route, body, JSON)
                response = connection.getresponse()
            reply = response.read1(2000)  # Wait for tokens, so that the worker runs it too.
            response.close()
        statuses.append(response.status)
        shown = f"seed {seed}: {cost}, {body[:300]}, {reply[:300]}"
        assert response.status in (200, 400, 404, 413), shown
        assert cost["cpu"] < MAX_CPU_SECONDS, shown
        assert cost["memory"] < MAX_MEMORY_BYTES, shown
        worst = {key: max(worst[key], cost[key]) for key in cost}
    print(f"{route}: {statuses.count(200)} of {count} accepted; the worst took {worst}")
    assert statuses.count(200) >= count / 10


@pytest.mark.full
@pytest.mark.parametrize("name", POOLING_BODIES)
def test_a_small_pooling_body_costs_little(tmp_path, name):
    with Server(tiny_pooling_model(tmp_path, name)) as server:
        for route, body in POOLING_BODIES[name].items():
            with measure_cost(server.child("api")) as cost:
                server.ask(route, body)
            print(route, cost)
            assert cost["cpu"] < MAX_CPU_SECONDS, route
            assert cost["memory"] < MAX_MEMORY_BYTES, route


@pytest.mark.full
def test_tokenizing_a_large_text_takes_and_keeps_little_memory(checked_server):
    text = "the steam and you, 12 of them. " * 129_000
    with measure_cost(checked_server.child("api")) as cost:
        reply = checked_server.ask("/tokenize", {"prompt": text})
    assert reply["count"] > 1_500_000
    assert cost["memory"] < 2 * MAX_MEMORY_BYTES


@pytest.mark.parametrize("end", ["}", ""], ids=["a bad field", "bad JSON"])
def test_refused_bodies_are_not_kept(checked_server, end):
    unknown = json.dumps([f"word{number}" for number in range(500_000)])
    body = f'{{"top_p": 7, "unknown": {unknown}{end}'
    api_server = checked_server.child("api")
    sizes = []
    for _ in range(8):
        assert checked_server.post(CHAT, body).status == 400
        sizes.append(api_server.memory_info().rss)
    assert min(sizes[-2:]) - sizes[1] < 4 * len(body)
