"""Responses and Messages streams send keep-alives while silent, and end in an error on failure."""

import anthropic
import openai
import pytest

from tests.support.script import CITY, FLAGS, HEADERS, force_output, named_events
from tests.support.server import Server

LONG = {"seed": 0, "structured_outputs": {"regex": "[a-z]{2000}"}}
ENDLESS = {"guided_grammar": 'start: /[ab]{20}/ endless\nendless: "c" endless'}
MESSAGES = [{"role": "user", "content": "a"}]
# No grammar enforces uniqueItems, and every value that the rest allows breaks it.
PAIR = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
UNSATISFIABLE = CITY | {"properties": {"city": PAIR}}
PARTIAL_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", '


@pytest.fixture(scope="module")
def keep_alive_server(tiny):
    with Server(tiny(), *FLAGS, "--sse-keep-alive-interval", 0.05) as server:
        yield server


@pytest.mark.full
def test_a_keep_alive_inside_an_item_leaves_the_clients_response_intact(keep_alive_server):
    api, worker = keep_alive_server.client("key").responses, keep_alive_server.worker
    fields = {"model": "m", "input": "a", "max_output_tokens": 900, "extra_body": LONG}
    text = ""
    keep_alives = 0
    with api.stream(**fields) as stream:
        for event in stream:
            if event.type == "response.output_text.delta":
                if not text:
                    worker.suspend()
                text += event.delta
                assert event.snapshot == text
            elif event.type == "response.in_progress" and text:
                keep_alives += 1
                worker.resume()
        assert stream.get_final_response().output_text == text
    assert keep_alives
    assert text == api.create(**fields).output_text


def test_a_silent_message_is_pinged(keep_alive_server):
    api, worker = (
        anthropic.Anthropic(base_url=keep_alive_server.url, api_key="key").messages,
        keep_alive_server.worker,
    )
    worker.suspend()
    fields = {"model": "m", "messages": MESSAGES, "max_tokens": 3, "stream": True}
    with api.with_streaming_response.create(**fields) as response:
        lines = response.iter_lines()
        assert "event: ping" in lines
        worker.resume()
        assert "event: message_stop" in lines


def test_a_failure_is_each_protocols_last_event(agent_server):
    body = {"input": "a", "stream": True} | ENDLESS
    last = named_events(agent_server.post("/v1/responses", body, headers=HEADERS))[-1]
    failed = openai.types.responses.ResponseFailedEvent.model_validate(last).response
    assert "guided_grammar" in failed.error.message

    api = anthropic.Anthropic(base_url=agent_server.url, api_key="key").messages
    stream = api.create(
        model="m", messages=MESSAGES, max_tokens=99, stream=True, extra_body=ENDLESS
    )
    with pytest.raises(anthropic.APIStatusError, match="guided_grammar"):
        list(stream)


@pytest.mark.parametrize(
    "script",
    [
        force_output("Now.", PARTIAL_CALL),
        force_output(PARTIAL_CALL, "]]\n</tool_call>"),
        force_output(PARTIAL_CALL, '"days": 3}}\n</tool_call>', stop="days"),
    ],
    ids=["ended", "not JSON", "stopped"],
)
def test_a_broken_call_ends_in_each_protocols_error(agent_server, script):
    fields = {"api_key": "key", "max_retries": 0}
    api = openai.OpenAI(base_url=f"{agent_server.url}/v1", **fields).responses
    tool = {"type": "function", "name": "weather", "parameters": CITY}
    request = {"model": "", "input": MESSAGES, "tools": [tool], "extra_body": script}
    with pytest.raises(openai.InternalServerError, match="weather"):
        api.create(**request)
    events = list(api.create(stream=True, **request))
    failed = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, failed.error.code) == ("response.failed", "server_error")
    assert {item.status for item in failed.output if item.type != "message"} <= {"incomplete"}
    assert "response.function_call_arguments.done" not in [event.type for event in events]
    with pytest.raises(openai.NotFoundError):
        api.retrieve(failed.id)

    api = anthropic.Anthropic(base_url=agent_server.url, **fields).messages
    request = {"model": "", "messages": MESSAGES, "max_tokens": 200, "extra_body": script}
    request["tools"] = [{"name": "weather", "input_schema": CITY}]
    with pytest.raises(anthropic.InternalServerError, match="weather"):
        api.create(**request)
    with pytest.raises(anthropic.APIStatusError, match="weather"), api.stream(**request) as stream:
        stream.until_done()


@pytest.mark.parametrize("as_call", [False, True])
def test_a_value_that_breaks_its_schema_ends_in_each_protocols_error(agent_server, as_call):
    fields = {"api_key": "key", "max_retries": 0}
    api = openai.OpenAI(base_url=f"{agent_server.url}/v1", **fields).responses
    request = {"model": "", "input": MESSAGES, "extra_body": {"seed": 0}}
    if as_call:
        request["tools"] = [
            {"type": "function", "name": "f", "parameters": UNSATISFIABLE, "strict": True}
        ]
        request["tool_choice"] = {"type": "function", "name": "f"}
    else:
        request["text"] = {"format": {"type": "json_schema", "name": "f", "schema": UNSATISFIABLE}}
    with pytest.raises(openai.APIStatusError, match="uniqueItems"):
        api.create(**request)
    *_, last = api.create(stream=True, **request)
    assert (last.type, "uniqueItems" in last.response.error.message) == ("response.failed", True)
    with pytest.raises(openai.NotFoundError):
        api.retrieve(last.response.id)

    api = anthropic.Anthropic(base_url=agent_server.url, **fields).messages
    request = {"model": "", "messages": MESSAGES, "max_tokens": 400, "extra_body": {"seed": 0}}
    if as_call:
        request["tools"] = [{"name": "f", "input_schema": UNSATISFIABLE, "strict": True}]
        request["tool_choice"] = {"type": "tool", "name": "f"}
    else:
        request["output_config"] = {"format": {"type": "json_schema", "schema": UNSATISFIABLE}}
    with pytest.raises(anthropic.APIStatusError, match="uniqueItems"):
        api.create(**request)
    with pytest.raises(anthropic.APIStatusError, match="uniqueItems"):
        list(api.create(stream=True, **request))
