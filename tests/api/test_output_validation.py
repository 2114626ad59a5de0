"""A reply that breaks its schema ends as an error, on every route."""

import json

import pytest

from tests.support.server import CHAT, COMPLETIONS

MESSAGES = [{"role": "user", "content": "hi"}]
MAX_TOKENS = 200


def object_with(value):
    return {
        "type": "object",
        "properties": {"a": value},
        "required": ["a"],
        "additionalProperties": False,
    }


# The grammar drops the lookahead, so both force the string "xy", which matches only the first.
SATISFIED, VIOLATED = (object_with({"type": "string", "pattern": f"^x(?!{c})y$"}) for c in "zy")
VIOLATION = "the value at #/a breaks #/properties/a/pattern"


def answer_bodies(schema):
    named = {"name": "a", "schema": schema}
    response_format = {"response_format": {"type": "json_schema", "json_schema": named}}
    text = {"format": {"type": "json_schema"} | named}
    output_config = {"format": {"type": "json_schema", "schema": schema}}
    return {
        COMPLETIONS: {"prompt": "hi", "max_tokens": MAX_TOKENS, "n": 2} | response_format,
        CHAT: {"messages": MESSAGES, "max_tokens": MAX_TOKENS} | response_format,
        "/v1/responses": {"input": "hi", "max_output_tokens": MAX_TOKENS, "text": text},
        "/v1/messages": {
            "messages": MESSAGES,
            "max_tokens": MAX_TOKENS,
            "output_config": output_config,
        },
    }


SUCCESS = {
    COMPLETIONS: '"finish_reason":"stop"',
    CHAT: '"finish_reason":"stop"',
    "/v1/responses": '"status":"completed"',
    "/v1/messages": '"stop_reason":"end_turn"',
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", SUCCESS)
def test_only_a_valid_answer_ends_as_a_success(server, route, stream):
    fields = {"model": "m", "stream": stream}
    valid = server.post(route, answer_bodies(SATISFIED)[route] | fields)
    assert valid.status == 200
    assert SUCCESS[route] in valid.text
    invalid = server.post(route, answer_bodies(VIOLATED)[route] | fields)
    assert invalid.status == (200 if stream else 500)
    assert f"The answer does not match its schema: {VIOLATION}" in invalid.text
    assert SUCCESS[route] not in invalid.text


def test_an_answer_that_is_cut_short_is_not_checked(server):
    assert server.complete("hi", guided_json=VIOLATED, max_tokens=2)["finish_reason"] == "length"


def test_a_visible_end_token_is_not_part_of_the_answer(server):
    shown = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    choice = server.complete("hi", guided_json=SATISFIED, max_tokens=MAX_TOKENS, **shown)
    assert choice["finish_reason"] == "stop"
    assert not choice["text"].endswith("}")


def request_call(server, schema, strict):
    function = {"name": "f", "parameters": schema, "strict": strict}
    body = {"messages": MESSAGES, "tools": [{"type": "function", "function": function}]}
    body |= {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": MAX_TOKENS}
    return server.post(CHAT, body)


def test_only_a_strict_tool_is_checked(server):
    for schema, strict in ((SATISFIED, True), (VIOLATED, False)):
        (tool_call,) = request_call(server, schema, strict).json["choices"][0]["message"][
            "tool_calls"
        ]
        assert json.loads(tool_call["function"]["arguments"]) == {"a": "xy"}
    invalid = request_call(server, VIOLATED, strict=True)
    assert invalid.status == 500
    assert VIOLATION in invalid.json["error"]["message"]


def test_only_a_strict_tool_is_refused_for_a_malformed_schema(server):
    schema = object_with({"const": 1, "minLength": "2"})
    assert (
        request_call(server, schema, strict=False).json["choices"][0]["finish_reason"]
        == "tool_calls"
    )
    message = request_call(server, schema, strict=True).json["error"]["message"]
    assert 'in the parameters of "f", at #/properties/a/minLength' in message
