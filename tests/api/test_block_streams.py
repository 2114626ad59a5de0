"""Streams of the Responses and Messages protocols that fall silent, or fail, half-way."""

import anthropic
import openai
import pytest

from tests.support.script import FLAGS, HEADERS, named_events
from tests.support.server import Server

LONG = {"seed": 0, "structured_outputs": {"regex": "[a-z]{2000}"}}
ENDLESS = {"guided_grammar": 'start: /[ab]{20}/ endless\nendless: "c" endless'}
ASK = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def beating(tiny):
    with Server(tiny(), *FLAGS, "--sse-keep-alive-interval", 0.05) as server:
        yield server


def test_a_heartbeat_inside_an_item_leaves_the_clients_response_whole(beating):
    api, worker = beating.client("key").responses, beating.worker
    fields = {"model": "m", "input": "a", "max_output_tokens": 900, "extra_body": LONG}
    text, beats = "", 0
    with api.stream(**fields) as stream:
        for event in stream:
            if event.type == "response.output_text.delta":
                if not text:
                    worker.suspend()
                text += event.delta
                assert event.snapshot == text
            elif event.type == "response.in_progress" and text:
                beats += 1
                worker.resume()
        assert stream.get_final_response().output_text == text
    assert beats
    assert text == api.create(**fields).output_text


def test_a_silent_message_is_pinged(beating):
    api, worker = anthropic.Anthropic(base_url=beating.url, api_key="key").messages, beating.worker
    worker.suspend()
    fields = {"model": "m", "messages": ASK, "max_tokens": 3, "stream": True}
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
    stream = api.create(model="m", messages=ASK, max_tokens=99, stream=True, extra_body=ENDLESS)
    with pytest.raises(anthropic.APIStatusError, match="guided_grammar"):
        list(stream)
