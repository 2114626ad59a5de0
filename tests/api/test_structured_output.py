"""Structured output through a real server."""

import json
import re
import threading
import time
from contextlib import suppress
from enum import Enum
from typing import Annotated, Literal

import psutil
import pydantic
import pytest

from tests.support.faults import Stream, midstream, slow_steps_env
from tests.support.grammars import SPINNING
from tests.support.server import CHAT, COMPLETIONS, JSON, Server, in_parallel, wait_until

COLOURS = {"enum": ["red", "green"]}
NAMED = {"type": "json_schema", "json_schema": {"name": "colour", "schema": COLOURS}}
GBNF = 'root ::= "\\"" ("red" | "green") "\\""'


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": NAMED},
        {"structured_outputs": {"json": COLOURS, "regex": None, "json_object": False}},
        {"structured_outputs": {"regex": '"(red|green)"'}},
        {"structured_outputs": {"choice": ['"red"', '"green"']}},
        {"structured_outputs": {"grammar": GBNF}},
        {"guided_json": json.dumps(COLOURS), "guided_decoding_backend": "outlines"},
        {"guided_regex": '"(red|green)"', "response_format": {"type": "text"}},
        {"guided_choice": ['"red"', '"green"']},
        {"guided_grammar": f"start: %json {json.dumps(COLOURS)}"},
    ],
)
def test_every_way_to_send_a_constraint_is_enforced(server, fields):
    fields = fields | {"n": 2, "seed": 0, "max_tokens": 20}
    choices = server.ask(COMPLETIONS, {"prompt": "hello"} | fields)["choices"]
    messages = [{"role": "user", "content": "hi"}]
    choices += server.ask(CHAT, {"messages": messages} | fields)["choices"]
    for choice in choices:
        assert json.loads(choice.get("text") or choice["message"]["content"]) in COLOURS["enum"]
        assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"disable_any_whitespace": True}}, r"\[(0,){8}0\]"),
        ({"structured_outputs": {"whitespace_pattern": r"\t"}}, r"(?=.*\t)[][0,\t]+"),
        ({"guided_whitespace_pattern": r"\t"}, r"(?=.*\t)[][0,\t]+"),
    ],
)
def test_whitespace_can_be_chosen(server, fields, pattern):
    zeros = {"type": "array", "items": {"const": 0}, "minItems": 9, "maxItems": 9}
    choice = server.complete("hello", guided_json=zeros, seed=0, max_tokens=60, **fields)
    assert re.fullmatch(pattern, choice["text"])


def test_other_sampling_fields_narrow_a_grammar_and_never_escape_it(server):
    def complete(pattern, **fields):
        choice = server.complete("hello", guided_regex=pattern, seed=0, **fields)
        return choice["text"], choice["finish_reason"]

    (one,) = server.ask("/tokenize", {"prompt": "1", "add_special_tokens": False})["tokens"]
    assert complete("[23]", logit_bias={one: 100}, bad_words=["2"]) == ("3", "stop")
    assert complete("[0-9]{3}", logit_bias={one: 100}) == ("111", "stop")
    assert complete("1{0,5}", min_tokens=10) == ("11111", "stop")
    assert complete("1", ignore_eos=True) == ("1", "stop")
    assert complete("1{9}", max_tokens=2) == ("11", "length")
    body = {"prompt": "hello", "guided_regex": "2", "allowed_token_ids": [one]}
    assert server.post(COMPLETIONS, body).json["error"]["param"] == "guided_regex"


def test_logprobs_are_computed_after_the_grammars_mask(server):
    logprobs = server.complete("hello", guided_regex="1", logprobs=3)["logprobs"]
    assert logprobs["token_logprobs"][0] == 0
    assert sorted(logprobs["top_logprobs"][0].values()) == [-9999, -9999, 0]


def test_two_constraints_are_refused(server):
    body = {"prompt": "hello", "response_format": NAMED, "structured_outputs": {"regex": "a"}}
    error = server.post(COMPLETIONS, body).json["error"]
    assert "response_format and structured_outputs.regex" in error["message"]


def test_a_failure_half_way_ends_the_stream_with_its_field(server):
    grammar = 'start: /[ab]{20}/ endless\nendless: "c" endless'
    choices, errors = Stream(
        server, {"prompt": "hello", "guided_grammar": grammar, "max_tokens": 99}
    ).result()
    assert choices
    assert [(error["code"], error["param"]) for error in errors] == [(400, "guided_grammar")]


@pytest.mark.parametrize("num_spinning", [1, pytest.param(8, marks=pytest.mark.full)])
def test_grammars_that_crash_or_spin_are_refused_and_block_no_other_request(server, num_spinning):
    links = {f"d{i}": {"items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(15000)}
    crashing = {"guided_json": {"$defs": links | {"d15000": {}}, "$ref": "#/$defs/d0"}}
    spinning = {"guided_grammar": SPINNING}
    server.complete("hello", guided_regex="a")
    bodies = [spinning] * num_spinning
    refusals = []

    def send():
        refusals.extend(
            in_parallel(lambda b: server.post(COMPLETIONS, {"prompt": "a"} | b), bodies)
        )

    sender = threading.Thread(target=send)
    num_served = 0
    sender.start()
    while sender.is_alive():
        assert server.complete("hello", guided_regex="a")["text"] == "a"
        num_served += 1
        sender.join(0.05)
    refusals.append(server.post(COMPLETIONS, {"prompt": "a", "stream": True} | crashing))

    assert num_served > 4
    fields = [(response.status, response.json["error"]["param"]) for response in refusals]
    assert fields == [(400, "guided_grammar")] * num_spinning + [(400, "guided_json")]


def test_grammar_checks_stop_when_their_clients_leave(server):
    server.complete("hello", guided_regex="a")
    (fork_server,) = [c for c in server.child("api").children() if c.name() == "stoker-grammar"]

    def cpu_seconds():
        with suppress(psutil.NoSuchProcess):
            return sum(sum(p.cpu_times()[:4]) for p in (*fork_server.children(), fork_server))

    before = wait_until(cpu_seconds)
    connections = [server.connect() for _ in range(20)]
    for number, connection in enumerate(connections):
        body = {"prompt": "a", "guided_grammar": f"{SPINNING}// {number}"}
        connection.request("POST", COMPLETIONS, json.dumps(body), JSON)
    wait_until(lambda: (cpu_seconds() or 0) > before + 0.3)
    for connection in connections:
        connection.close()

    def cpu_seconds_once_idle():
        used = cpu_seconds()
        time.sleep(0.5)
        return used if used == cpu_seconds() else None

    assert wait_until(cpu_seconds_once_idle) - before < 5  # Finishing the checks would take 40.


def test_a_json_stream_whose_worker_is_killed_is_the_undisturbed_one(tiny):
    item = {"type": "string", "maxLength": 12}
    schema = {"type": "array", "items": item, "minItems": 50, "maxItems": 50}
    body = {"prompt": "hello", "guided_json": schema, "seed": 3, "max_tokens": 1900, "n": 4}
    with Server(tiny(), env=slow_steps_env()) as server:
        expected = Stream(server, body).result()
        with midstream(server, body) as (stream,):
            server.kill_worker()
        assert stream.result() == expected
        assert re.search(r"Requests: [1-4] resumed", server.log)
    assert len(json.loads("".join(choice["text"] for choice in expected[0][0]))) == 50


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    size: Size | None


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


def test_the_openai_client_parses_a_typed_reply(real_server):
    messages = [{"role": "user", "content": "Describe Ann and her cat in JSON."}]
    with real_server.client() as client:
        fields = {"model": "m", "messages": messages, "seed": 0}
        typed = client.chat.completions.parse(response_format=Owner, max_tokens=120, **fields)
        free = client.chat.completions.create(
            response_format={"type": "json_object"}, max_tokens=3, **fields
        )
    assert isinstance(typed.choices[0].message.parsed, Owner)
    assert free.choices[0].message.content.startswith("{")
