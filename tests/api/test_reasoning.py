"""Reasoning, tool calls and stop strings on a server with no parser flags, via real clients."""

import json

import anthropic
import openai
import pytest

from tests.support.script import CITY, TEMPLATE, call, force_output
from tests.support.server import Server

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": CITY}}
    for name in ("weather", "time")
]
MESSAGES = [{"role": "user", "content": "Which is warmer?"}]
OSLO = call("weather", city="Oslo")
THINKING_ENABLED = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def plain_server(tiny):
    with Server(tiny("llama"), "--chat-template", TEMPLATE) as server:
        yield server


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(plain_server, request):
    """A function that sends one chat completion, whole or streamed, and returns its choice."""
    chat = plain_server.client().chat.completions

    def ask(extra_body, **fields):
        fields |= {"model": "", "messages": MESSAGES, "extra_body": extra_body}
        if not request.param:
            return chat.create(**fields).choices[0]
        with chat.stream(**fields) as stream:
            for _ in stream:
                pass
            return stream.current_completion_snapshot.choices[0]

    return ask


@pytest.mark.parametrize(("opening", "fields"), [("<think>", {}), ("", THINKING_ENABLED)])
def test_a_tool_call_inside_reasoning_is_not_made(ask, opening, fields):
    text = f"{opening}Or {OSLO}? No.</think>Lima."
    choice = ask(force_output(text, **fields), tools=TOOLS)
    assert (choice.message.content, choice.message.tool_calls) == (text, None)
    assert choice.finish_reason == "stop"

    hidden = ask(force_output(text, include_reasoning=False, **fields), tools=TOOLS).message
    assert hidden.content == "Lima."
    assert not getattr(hidden, "reasoning", None)


def test_the_other_protocols_split_reasoning_off(plain_server):
    script = force_output("<think>Hm.</think>Lima.")
    response = plain_server.client().responses.create(model="", input="Hi", extra_body=script)
    assert ([item.type for item in response.output], response.output_text) == (
        ["reasoning", "message"],
        "Lima.",
    )
    client = anthropic.Anthropic(base_url=plain_server.url, api_key="none", max_retries=0)
    message = client.messages.create(model="m", messages=MESSAGES, max_tokens=99, extra_body=script)
    assert [block.type for block in message.content] == ["thinking", "text"]


def test_the_budget_closes_the_reasoning(ask):
    fields = THINKING_ENABLED | {"thinking_token_budget": 0, "seed": 0}
    assert ask(fields, max_tokens=12).message.content.startswith("</think>")


@pytest.mark.parametrize("budget", [{}, {"thinking_token_budget": 4}])
def test_constrained_content_is_only_the_answer(ask, budget):
    choice = ask(THINKING_ENABLED | {"structured_outputs": {"json": CITY}, "seed": 0} | budget)
    assert json.loads(choice.message.content)["city"] in ("Oslo", "Lima")
    assert bool(getattr(choice.message, "reasoning", None)) == bool(budget)


def test_a_stop_string_does_not_apply_inside_reasoning(ask):
    choice = ask(force_output("<think>a\n\nb</think>\n\nc\n\nd"), stop=["\n\n"])
    assert choice.message.content == "<think>a\n\nb</think>\n\nc"


def test_a_stop_string_does_not_cut_a_schemas_answer(ask):
    choice = ask({"structured_outputs": {"json": CITY}, "seed": 0}, stop=["city"])
    assert json.loads(choice.message.content)["city"] in ("Oslo", "Lima")


def test_a_stop_string_does_not_cut_one_of_several_choices(ask):
    cities = ["New York", "San Jose"]
    choice = ask({"structured_outputs": {"choice": cities}, "seed": 0}, stop=[" "])
    assert choice.message.content in cities


def test_a_stop_string_may_be_a_special_token(plain_server):
    [token] = plain_server.ask("/tokenize", {"prompt": "<s>", "add_special_tokens": False})[
        "tokens"
    ]
    body = {"prompt": "a", "logit_bias": {token: 100}, "stop": ["<s>"], "max_tokens": 5}
    [choice] = plain_server.ask("/v1/completions", body)["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("", "stop", "<s>")


def test_only_an_allowed_tool_is_called(ask):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "time"}}]}
    only_time = {"type": "allowed_tools", "allowed_tools": allowed}
    for text, fields in ((OSLO, {"tool_choice": only_time}), (call("other"), {})):
        choice = ask(force_output(text), tools=TOOLS, **fields)
        assert (choice.message.content, choice.message.tool_calls) == (text, None)


def test_a_tool_call_that_cannot_be_parsed_ends_with_an_error(ask):
    with pytest.raises(openai.APIError, match="call of weather whose arguments cannot be read"):
        ask(force_output(OSLO.replace('"Oslo"', "Oslo")), tools=TOOLS)
