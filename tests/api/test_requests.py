"""Requests from real clients are served, and a bad one gets a 4xx that names its field."""

import json
import threading
from pathlib import Path

import pytest

import stoker.api
from stoker.api.nested import parse_nested
from stoker.engine.client_input import ClientInput, convert
from stoker.engine.request import GenerationRequest, ProcessedRequest, Prompt
from stoker.ipc.engine_messages import MultiModalItem
from tests.support.server import CHAT, COMPLETIONS
from tests.support.tiny import VOCAB

CASES = json.loads(Path(__file__).with_name("requests.json").read_text())
HELLO = [{"role": "user", "content": "hello"}]
BODIES = {
    COMPLETIONS: {"prompt": "hello", "max_tokens": 3},
    CHAT: {"messages": HELLO, "max_tokens": 3},
}
SEEDED = {"max_tokens": 200, "seed": 1, "logprobs": 2, "ignore_eos": True}
NAN, INF = float("nan"), float("inf")


@pytest.fixture(scope="module", autouse=True)
def concurrent_seeded_request(server):
    """Run a seeded request repeatedly beside these tests, and check that its output is constant."""
    expected = server.complete("steam", **SEEDED)
    seen = []
    done = threading.Event()

    def watch():
        while not done.wait(0.05):
            seen.append(False)  # It stays if the request raises.
            seen[-1] = server.complete("steam", **SEEDED) == expected

    thread = threading.Thread(target=watch)
    thread.start()
    yield
    done.set()
    thread.join()
    assert all(seen)


def assert_refused(response, field=None, status=400):
    assert response.status == status, response.text
    error = response.json["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == status
    if field:
        assert error["param"] == field
        assert field in error["message"]
    return error["message"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_sample_requests(real_server, case):
    response = real_server.post(case["route"], case.get("raw") or case["body"])
    if case["expect"] == "reject":
        assert_refused(response, status=404 if case["id"] == "unknown-model" else 400)
    else:
        assert response.status == 200, response.text
        replies = response.events if case.get("body", {}).get("stream") else [response.json]
        assert not any("error" in reply for reply in replies)
    assert len(real_server.complete("Hi", max_tokens=1)["token_ids"]) == 1


ID_FIELDS = {
    "prompt": lambda token: [[1], [2, token]],
    "logit_bias": lambda token: {str(token): 1},
    "allowed_token_ids": lambda token: [1, token],
    "stop_token_ids": lambda token: [token],
    "logprob_token_ids": lambda token: [token],
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("field", ID_FIELDS)
def test_every_field_of_ids_has_both_bounds(server, field, stream):
    body = BODIES[COMPLETIONS] | {"stream": stream, "min_tokens": 2, "logprobs": 1}
    server.ask(COMPLETIONS, body | {field: ID_FIELDS[field](VOCAB - 1)})
    for token in (-1, VOCAB, 2**31, 2**64):
        assert_refused(server.post(COMPLETIONS, body | {field: ID_FIELDS[field](token)}), field)


BAD = {
    "temperature": [NAN, INF, -0.1, 2.1, 10**400, "hot", []],
    "top_p": [NAN, 0, 1.1],
    "min_p": [NAN, -1, 2],
    "top_k": [-2, 2**64, 1.5, NAN],
    "repetition_penalty": [NAN, INF, 0, -1],
    "frequency_penalty": [NAN, -INF, 3],
    "presence_penalty": [NAN, -3],
    "seed": [2**64, -(2**63) - 1, 0.5],
    "priority": [2**63],
    "n": [0, -1, 10**9],
    "max_tokens": [0, -1, 1025, 2**64, INF],
    "min_tokens": [-1, 4],
    "prompt_logprobs": [21, -1, -2],
    "logit_bias": [{"x": 1}, {"1": NAN}, {"1": "a"}, [1]],
    "allowed_token_ids": [[], "a"],
    "stop": ["", [""], ["a"] * 65, ["a" * 1025], [1]],
    "bad_words": [[""], ["a"] * 129],
    "cache_salt": ["", "a" * 1025, 5],
    "truncate_prompt_tokens": [0, -2, 1025],
    "stream_interval": [0],
    "stream_options": [{"include_usage": True}],
    "response_format": [{"type": "json_schema"}, {"type": "structural_tag"}, {"type": 5}, "json"],
    "structured_outputs": [{"choice": "a"}, "a"],
    "structural_tag": ["{}"],
    "guided_json": ["{", False, {"type": "paint"}, {"enum": ["a" * 10**6]}, {"const": NAN}],
    "guided_regex": ["(", "(?=a)", 5],
    "guided_choice": [[], [1]],
    "guided_grammar": ["", "start: missing", "root ::= ("],
    "use_beam_search": [True],
    "thinking_token_budget": [-2, 2**64, "a"],
}
BAD_FOR = {
    COMPLETIONS: {
        "prompt": [None, [], [[]], 5, [1, "a"], [True], [1.0], ["a"] * 1025, "a" * 10**7],
        "logprobs": [21, -2, 10**9],
        "suffix": ["a"],
        "thinking_token_budget": [0, -2],
    },
    CHAT: {
        "messages": [None, [], "a", [5], [{}], [{"role": "user", "content": "a" * 10**7}]],
        "top_logprobs": [3],
        "max_completion_tokens": [0],
        "tools": [[{"type": "function"}]],
        "tool_choice": ["required", {"type": "function"}],
        "chat_template": ["{{ 1 }}"],
    },
}


@pytest.mark.parametrize(
    ("route", "field"), [(route, field) for route in BODIES for field in BAD | BAD_FOR[route]]
)
def test_a_bad_value_is_refused_by_name(server, route, field):
    for value in (BAD | BAD_FOR[route])[field]:
        assert_refused(server.post(route, BODIES[route] | {field: value}), field)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 5e-324, "top_p": 5e-324, "logprobs": 1},
        {"top_k": 2**40},
        {"top_k": -1, "seed": -(2**63), "n": 2},
        {"repetition_penalty": 1e308, "allowed_token_ids": [5]},
        {"repetition_penalty": 5e-324, "temperature": 1e-40},
        {"logit_bias": {"5": 1e300}, "max_tokens": 3.0},
        {"stop": [], "logit_bias": {}, "suffix": "", "best_of": 1, "logprobs": False},
        {"response_format": {"type": "text"}, "use_beam_search": False, "model": ""},
        {"prompt": "a\ud83d", "stop": "\udc00", "cache_salt": "\ud83d", "request_id": "\ud83d"},
    ],
    ids=ascii,
)
def test_extreme_but_valid_values_are_served(server, fields):
    body = BODIES[COMPLETIONS] | {"ignore_eos": True} | fields
    assert server.ask(COMPLETIONS, body)["choices"][0]["finish_reason"] in ("length", "stop")


@pytest.mark.parametrize("route", [COMPLETIONS, CHAT, "/tokenize", "/detokenize"])
@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"null",
        b'{"a',
        b"\xff\xfe",
        b"[" * 10**5,
        b'{"a":%b}' % (b"9" * 5000),
        b"{}",
        b'{"prompt":"a","tokens":[1],"a":%b1%b}' % (b"[" * 200, b"]" * 200),
    ],
    ids=lambda body: repr(body[:12]),
)
def test_a_malformed_body_is_refused(server, route, body):
    assert_refused(server.post(route, body))


def test_lengths_around_the_limit(server):
    def finish(prompt, max_tokens, **more):
        choice = server.complete([5] * prompt, max_tokens=max_tokens, ignore_eos=True, **more)
        return len(choice["token_ids"]), choice["finish_reason"]

    assert finish(1020, 4) == finish(1020, 5) == (4, "length")
    assert finish(1023, 1024) == finish(5000, 9, truncate_prompt_tokens=-1) == (1, "length")
    assert finish(1024, 0, echo=True) == (0, "length")
    for length in (1024, 1025):
        message = assert_refused(server.post(COMPLETIONS, {"prompt": [5] * length}), "prompt")
        assert "maximum context length is 1024 tokens" in message


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"prompt": ["a"] * 40, "n": 40}, "n"),
        ({"prompt": [5] * 1000, "n": 500, "prompt_logprobs": 20}, "prompt_logprobs"),
        ({"n": 1024, "bad_words": [f"{i}" * 30 for i in range(20)]}, "bad_words"),
        ({"n": 2, "temperature": 0}, "n"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}, "allowed_token_ids"),
    ],
)
def test_fields_that_are_bad_only_together(server, fields, field):
    assert_refused(server.post(COMPLETIONS, BODIES[COMPLETIONS] | fields), field)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_truncated_as_if_all_of_it_were_tokenized(server, side):
    text = " ".join(f"steam {i}" for i in range(20000))
    ids = server.ask("/tokenize", {"prompt": text})["tokens"]
    choice = server.complete(text, truncate_prompt_tokens=900, truncation_side=side, max_tokens=1)
    after_start_token = choice["prompt_token_ids"][1:]
    assert after_start_token == (ids[-899:] if side == "left" else ids[1:900])


def test_a_body_of_very_many_values_is_refused_before_it_is_parsed(server):
    assert_refused(server.post(COMPLETIONS, {"prompt": "a", "x": [[]] * 300_000}), status=413)


def test_a_template_in_chat_template_kwargs_is_refused(server):
    body = {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    for route in (CHAT, "/tokenize"):
        assert_refused(server.post(route, body), "chat_template")


def test_an_unknown_model_route_method_or_content_type_is_refused(server):
    unknown = server.post(COMPLETIONS, {"prompt": "a", "model": "\ud83d"})
    assert "This server has m" in assert_refused(unknown, "model", 404)
    assert "/v1/embeddings is not supported" in assert_refused(
        server.post("/v1/embeddings", {}), None, 404
    )
    assert "takes POST" in assert_refused(server.get(COMPLETIONS), None, 405)
    plain = server.post(COMPLETIONS, BODIES[COMPLETIONS], headers={"Content-Type": "text/plain"})
    assert "Content-Type" in assert_refused(plain)
    assert "Traceback" not in server.log


def test_an_internal_type_is_refused_as_a_prompt(server):
    token, slots = {"text": "a", "id": 64, "run": 4}, [{"digest": "", "pixels": ""}]
    body = {"prompt": [{"text": "a.", "token": token, "slots": slots}]}
    assert_refused(server.post(COMPLETIONS, body), "prompt")


@pytest.mark.parametrize(
    "kind", [list[Prompt], dict[str, MultiModalItem | None], GenerationRequest, ProcessedRequest]
)
def test_no_request_schema_can_reach_an_internal_type(kind):
    class Nested(ClientInput):
        inner: kind

    for schema in (kind, Nested):
        for parse in (convert, parse_nested):
            with pytest.raises(TypeError, match="reaches the internal type"):
                parse({}, schema)


def test_only_a_checked_function_converts_a_client_s_json():
    """Any other call of msgspec.convert in a handler would bypass the check for internal types."""
    sources = Path(stoker.api.__file__).parent.rglob("*.py")
    converting = [path.name for path in sources if "msgspec.convert(" in path.read_text()]
    assert converting == ["nested.py"]


@pytest.mark.parametrize(
    ("route", "fields", "field"),
    [
        (CHAT, {"echo": True, "add_generation_prompt": False}, "echo"),
        (CHAT, {"return_prompt_text": True, "stream": True}, "return_prompt_text"),
    ],
)
def test_a_reply_does_not_repeat_a_large_request_for_each_choice(server, route, fields, field):
    messages = [{"role": "user", "content": "hello " * 200_000}]
    body = {"messages": messages, "truncate_prompt_tokens": 4, "max_tokens": 1} | fields
    assert_refused(server.post(route, body | {"n": 400}), field)
    server.ask(route, body | {"n": 2})


def test_a_reply_does_not_repeat_a_large_role_for_each_choice(server):
    body = {"messages": [{"role": "r" * 100_000, "content": "a"}], "add_generation_prompt": False}
    body |= {"truncate_prompt_tokens": 4, "max_tokens": 1}
    assert_refused(server.post(CHAT, body | {"n": 400}), "messages")
