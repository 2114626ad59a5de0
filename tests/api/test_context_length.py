"""The error for a prompt that is too long has the wording that clients look for."""

import re

import pytest

from tests.support.server import CHAT, COMPLETIONS

# LangChain and LiteLLM look for its first words, and Claude Code reads its numbers.
TOO_LONG = re.compile(r"prompt is too long[^0-9]*(\d+)\s*tokens?\s*>\s*(\d+)")


def bodies(text, **fields):
    messages = [{"role": "user", "content": text}]
    return {
        COMPLETIONS: {"prompt": text} | fields,
        CHAT: {"messages": messages} | fields,
        "/invocations": {"messages": messages} | fields,
        "/v1/responses": {"input": text} | fields,
        "/v1/messages": {"messages": messages, "max_tokens": 5} | fields,
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [1100, 100_000])
def test_every_protocol_reports_the_length_and_the_limit_in_tokens(server, words, stream):
    for route, body in bodies("a " * words, stream=stream).items():
        response = server.post(route, body)
        message = response.json["error"]["message"]
        count, limit = map(int, TOO_LONG.search(message).groups())
        assert (response.status, limit) == (400, 1024)
        assert limit < count <= 2 * words + 100
        assert "maximum context length is 1024 tokens" in message
        assert "characters" not in message


def test_a_prompt_that_leaves_no_room_for_a_reply_is_too_long(server):
    assert "1024 tokens > 1023 maximum" in server.post(COMPLETIONS, {"prompt": [5] * 1024}).text


def test_a_max_tokens_beyond_the_context_does_not_blame_the_prompt(server):
    for route in (COMPLETIONS, CHAT):
        response = server.post(route, bodies("a", max_tokens=1025)[route])
        assert (response.status, response.json["error"]["param"]) == (400, "max_tokens")
        assert "prompt is too long" not in response.text
