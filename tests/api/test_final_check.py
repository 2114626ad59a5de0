"""A reply that breaks its schema ends as an error, on every route."""

import json

import pytest

from stoker import LLM, SamplingParams
from stoker.sampling_params import StructuredOutputsParams
from tests.support.server import CHAT, COMPLETIONS

MESSAGES = [{"role": "user", "content": "hi"}]
TOKENS = 200


def holding(value):
    return {
        "type": "object",
        "properties": {"a": value},
        "required": ["a"],
        "additionalProperties": False,
    }


# The grammar leaves the lookahead out, so each allows "xy" alone, and only one is met by it.
MET, BROKEN = (holding({"type": "string", "pattern": f"^x(?!{c})y$"}) for c in "zy")
PLACE = "the value at #/a breaks #/properties/a/pattern"


def answer_bodies(schema):
    named = {"name": "a", "schema": schema}
    response_format = {"response_format": {"type": "json_schema", "json_schema": named}}
    text = {"format": {"type": "json_schema"} | named}
    output_config = {"format": {"type": "json_schema", "schema": schema}}
    return {
        COMPLETIONS: {"prompt": "hi", "max_tokens": TOKENS, "n": 2} | response_format,
        CHAT: {"messages": MESSAGES, "max_tokens": TOKENS} | response_format,
        "/v1/responses": {"input": "hi", "max_output_tokens": TOKENS, "text": text},
        "/v1/messages": {
            "messages": MESSAGES,
            "max_tokens": TOKENS,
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
    met = server.post(route, answer_bodies(MET)[route] | fields)
    assert met.status == 200
    assert SUCCESS[route] in met.text
    broken = server.post(route, answer_bodies(BROKEN)[route] | fields)
    assert broken.status == (200 if stream else 500)
    assert f"The answer does not match its schema: {PLACE}" in broken.text
    assert SUCCESS[route] not in broken.text


def test_an_answer_that_is_cut_short_is_not_checked(server):
    assert server.complete("hi", guided_json=BROKEN, max_tokens=2)["finish_reason"] == "length"


def test_a_visible_end_token_is_no_part_of_the_answer(server):
    shown = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    choice = server.complete("hi", guided_json=MET, max_tokens=TOKENS, **shown)
    assert choice["finish_reason"] == "stop"
    assert not choice["text"].endswith("}")


def call(server, schema, strict):
    function = {"name": "f", "parameters": schema, "strict": strict}
    body = {"messages": MESSAGES, "tools": [{"type": "function", "function": function}]}
    body |= {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": TOKENS}
    return server.post(CHAT, body)


def test_only_a_strict_tool_is_checked(server):
    for schema, strict in ((MET, True), (BROKEN, False)):
        (made,) = call(server, schema, strict).json["choices"][0]["message"]["tool_calls"]
        assert json.loads(made["function"]["arguments"]) == {"a": "xy"}
    broken = call(server, BROKEN, strict=True)
    assert broken.status == 500
    assert PLACE in broken.json["error"]["message"]


def test_only_a_strict_tool_is_refused_for_a_malformed_schema(server):
    schema = holding({"const": 1, "minLength": "2"})
    assert call(server, schema, strict=False).json["choices"][0]["finish_reason"] == "tool_calls"
    message = call(server, schema, strict=True).json["error"]["message"]
    assert 'in the parameters of "f", at #/properties/a/minLength' in message


def test_offline_a_broken_answer_costs_the_others_nothing(tiny):
    params = [
        SamplingParams(max_tokens=TOKENS, structured_outputs=StructuredOutputsParams(json=schema))
        for schema in (MET, BROKEN, MET)
    ]
    with LLM(tiny(), max_model_len=512) as llm:
        outputs = llm.generate(["hi"] * 3, params, use_tqdm=False)
    assert [each.outputs[0].finish_reason for each in outputs] == ["stop", "error", "stop"]
