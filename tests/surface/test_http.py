"""The HTTP API of docs/api.md and docs/agents.md: routes, fields, replies, events and errors."""

import pytest

from tests.support import script
from tests.support.server import CHAT, COMPLETIONS, JSON
from tests.surface.pinned import ADVICE, assert_pinned, json_facts, read_expected

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
KEY = JSON | {"Authorization": "Bearer key"}
# The status that each route gives with the key and an empty body.
OPEN_ROUTES = {
    "GET /": 200,
    "GET /health": 200,
    "GET /metrics": 200,
    "GET /ping": 200,
    "POST /ping": 200,
    "GET /ready": 200,
    "GET /version": 200,
}
KEYED_ROUTES = {
    "GET /load": 200,
    "GET /tokenizer_info": 200,
    "GET /v1/models": 200,
    "POST /detokenize": 400,
    "POST /invocations": 400,
    "POST /tokenize": 400,
    "POST /v1/chat/completions": 400,
    "POST /v1/chat/completions/batch": 400,
    "POST /v1/completions": 400,
    "POST /v1/messages": 400,
    "POST /v1/messages/count_tokens": 400,
    "POST /v1/responses": 400,
    "POST /v1/responses/input_tokens": 400,
}

HELLO = [{"role": "user", "content": "hello"}]
FUNCTION = {"name": "weather", "parameters": script.CITY}
STREAM = {"stream": True}
USAGE = STREAM | {"stream_options": {"include_usage": True}}
SHORT = {"max_tokens": 2, "temperature": 0, "ignore_eos": True}
# The model reasons, says something and calls a tool, so that a reply has every kind of part.
EVERYTHING = script.thinking("one ", script.call("weather", city="Oslo"))
COMPLETION = SHORT | {"prompt": "hello", "logprobs": 0, "return_token_ids": True}
CHAT_TEXT = SHORT | {"messages": HELLO, "logprobs": True, "top_logprobs": 1}
CHAT_TEXT |= {"return_token_ids": True, "return_prompt_text": True}
CHAT_CALL = EVERYTHING | {"messages": HELLO, "tools": [{"type": "function", "function": FUNCTION}]}
RESPONSE = EVERYTHING | {"input": "hello", "tools": [{"type": "function"} | FUNCTION]}
RESPONSE["metadata"] = {"mine": "kept"}
MESSAGE = EVERYTHING | {"messages": HELLO, "max_tokens": 200, "model": "m"}
MESSAGE["tools"] = [{"name": "weather", "input_schema": script.CITY}]
# Each case is a section of expected/replies.txt: the route, the body and the status.
REPLIES = {
    "completion": (f"POST {COMPLETIONS}", COMPLETION, 200),
    "completion stream": (f"POST {COMPLETIONS}", COMPLETION | USAGE, 200),
    "chat": (f"POST {CHAT}", CHAT_TEXT, 200),
    "chat stream": (f"POST {CHAT}", CHAT_TEXT | USAGE, 200),
    "chat with a call": (f"POST {CHAT}", CHAT_CALL, 200),
    "chat stream with a call": (f"POST {CHAT}", CHAT_CALL | STREAM, 200),
    "chat batch": (f"POST {CHAT}/batch", SHORT | {"messages": [HELLO, HELLO]}, 200),
    "invocation": ("POST /invocations", SHORT | {"messages": HELLO}, 200),
    "response": (f"POST {RESPONSES}", RESPONSE, 200),
    "response stream": (f"POST {RESPONSES}", RESPONSE | STREAM, 200),
    "response input tokens": (f"POST {RESPONSES}/input_tokens", {"input": "hello"}, 200),
    "message": (f"POST {MESSAGES}", MESSAGE, 200),
    "message stream": (f"POST {MESSAGES}", MESSAGE | STREAM, 200),
    "message token count": (f"POST {MESSAGES}/count_tokens", {"messages": HELLO}, 200),
    "tokenize": ("POST /tokenize", {"prompt": "hello", "return_token_strs": True}, 200),
    "detokenize": ("POST /detokenize", {"tokens": [70]}, 200),
    "tokenizer info": ("GET /tokenizer_info", None, 200),
    "models": ("GET /v1/models", None, 200),
    "version": ("GET /version", None, 200),
    "load": ("GET /load", None, 200),
    "bad field": (f"POST {COMPLETIONS}", COMPLETION | {"top_p": 7}, 400),
    "bad field of a response": (f"POST {RESPONSES}", RESPONSE | {"top_p": 7}, 400),
    "bad field of a message": (f"POST {MESSAGES}", MESSAGE | {"top_p": 7}, 400),
    "unknown model": (f"POST {COMPLETIONS}", COMPLETION | {"model": "other"}, 404),
    "unknown route": ("GET /v1/nothing", None, 404),
    "wrong method": (f"GET {COMPLETIONS}", None, 405),
}
# A valid body for each section of expected/fields.txt.
BODIES = {
    COMPLETIONS: {"prompt": "hello", "max_tokens": 1},
    CHAT: {"messages": HELLO, "max_tokens": 1},
    RESPONSES: {"input": "hello", "max_output_tokens": 1, "store": False},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    "/tokenize": {"prompt": "hello"},
}
DEFAULTS = {
    "max_tokens": 16,
    "min_tokens": 0,
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "n": 1,
    "echo": False,
    "add_special_tokens": True,
    "skip_special_tokens": True,
    "return_tokens_as_token_ids": False,
    "stream": False,
}


def send(server, route, body=None, headers=KEY):
    return server.request(*route.split(), body, headers)


@pytest.mark.parametrize("route", OPEN_ROUTES | KEYED_ROUTES)
def test_a_route_exists_and_needs_a_key_or_none(agent_server, route):
    body = {} if route.startswith("POST") else None
    status = (OPEN_ROUTES | KEYED_ROUTES)[route]
    assert send(agent_server, route, body).status == status, ADVICE
    assert send(agent_server, route, body, JSON | {"x-api-key": "key"}).status == status, ADVICE
    keyless = send(agent_server, route, body, JSON)
    if route in OPEN_ROUTES:
        assert keyless.status == status, ADVICE
    else:
        assert (keyless.status, keyless.json) == (401, {"error": "Unauthorized"}), ADVICE


@pytest.mark.parametrize("case", REPLIES)
def test_the_keys_of_replies_events_and_errors(agent_server, case):
    route, body, status = REPLIES[case]
    response = send(agent_server, route, body)
    assert response.status == status, f"{response.text}\n{ADVICE}"
    if "stream" not in case:
        content_type, content = "application/json", response.json
    elif route.endswith("completions"):
        content_type, content = "text/event-stream", response.events
    else:
        content_type, content = "text/event-stream", script.named_events(response)
    assert response.headers.get_content_type() == content_type, ADVICE
    assert_pinned("replies", case, json_facts(content))


def test_the_routes_of_a_stored_response(agent_server):
    created = send(agent_server, f"POST {RESPONSES}", RESPONSE).json
    path = f"{RESPONSES}/{created['id']}"
    routes = [f"GET {path}", f"GET {path}/input_items", f"POST {path}/cancel", f"DELETE {path}"]
    assert {send(agent_server, route, headers=JSON).status for route in routes} == {401}, ADVICE
    stored, items, cancelled, deleted = (send(agent_server, route) for route in routes)
    assert (stored.json, cancelled.status) == (created, 400), ADVICE
    assert_pinned("replies", "input items", json_facts(items.json))
    assert_pinned("replies", "deleted response", json_facts(deleted.json))
    assert send(agent_server, f"GET {path}").status == 404, ADVICE


@pytest.mark.parametrize("path", BODIES)
def test_each_documented_field_is_read(agent_server, path):
    """An unknown field is ignored, so one is read if a nonsensical value of it is refused."""
    assert send(agent_server, f"POST {path}", BODIES[path]).status == 200, ADVICE
    found = {
        (subject, field)
        for subject, field in read_expected("fields", path)
        if send(agent_server, f"POST {path}", BODIES[path] | {field: [[0.5]]}).status == 400
    }
    assert_pinned("fields", path, found)


def test_the_defaults_of_fields(agent_server):
    body = {"prompt": "hello", "seed": 1, "logprobs": 1, "ignore_eos": True}
    implicit = send(agent_server, f"POST {COMPLETIONS}", body | {"no_such_field": [[0.5]]})
    explicit = send(agent_server, f"POST {COMPLETIONS}", body | DEFAULTS)
    assert implicit.json["choices"] == explicit.json["choices"], ADVICE
