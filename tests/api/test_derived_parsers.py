"""A server whose parsers are derived from a template with special tokens, in every protocol."""

import json
import re
import shutil

import anthropic
import pytest

from tests.support.call_templates import TEMPLATES
from tests.support.script import CITY
from tests.support.server import Server
from tests.support.tiny import write_tokenizer

TAGS = ["<|lane|>", "<|text|>", "<|next|>", "<|turn|>"]
FUNCTION = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
MESSAGES = [{"role": "user", "content": "Which is warmer?"}]
CITIES = ({"city": "Oslo"}, {"city": "Lima"})


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    directory = shutil.copytree(tiny(), tmp_path_factory.mktemp("derived") / "model")
    tokenizer = write_tokenizer(directory, special=TAGS)
    (directory / "chat_template.jinja").write_text(TEMPLATES["channels"])
    return directory, tokenizer


@pytest.fixture(scope="module")
def server(model):
    with Server(model[0], "--tool-call-parser", "lanes", "--reasoning-parser", "lanes") as running:
        yield running


def force_tokens(tokenizer, text):
    """Request fields that force this output, with its tags as special tokens."""
    pieces = filter(None, re.split(r"(<\|\w+\|>)", text))
    rule = (f"<[{tokenizer.token_to_id(p)}]>" if p in TAGS else json.dumps(p) for p in pieces)
    return {"structured_outputs": {"grammar": f"start: {' '.join(rule)}"}}


def test_special_tokens_separate_the_reasoning_from_the_answer(server, model):
    # The model reasons freely after the start marker, so only what follows is scripted.
    script = force_tokens(model[1], "<|lane|>say<|text|>Lima.") | {"thinking_token_budget": 3}
    bias = {model[1].token_to_id("m"): 20}
    reply = server.client().chat.completions.create(
        model="", messages=MESSAGES, temperature=0, logit_bias=bias, extra_body=script
    )
    message = reply.choices[0].message
    assert (message.reasoning, message.content) == ("mmm", "Lima.")


@pytest.mark.parametrize("tool_choice", ["required", TOOLS[0]])
def test_a_forced_call_streams_as_it_is_whole(server, tool_choice):
    chat = server.client().chat.completions
    fields = {"model": "", "messages": MESSAGES, "tools": TOOLS, "tool_choice": tool_choice}
    (call,) = chat.create(**fields, seed=0).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) in CITIES
    deltas = [chunk.choices[0].delta for chunk in chat.create(**fields, seed=0, stream=True)]
    pieces = (each.function.arguments or "" for d in deltas for each in d.tool_calls or ())
    assert "".join(pieces) == call.function.arguments
    assert not any(delta.content for delta in deltas)


def test_responses_and_messages_return_the_call(server):
    response = server.client().responses.create(
        model="", input="Hi", tools=[{"type": "function", **FUNCTION}], tool_choice="required"
    )
    assert json.loads(response.output[-1].arguments) in CITIES
    message = anthropic.Anthropic(base_url=server.url, api_key="none").messages.create(
        model="",
        max_tokens=200,
        messages=MESSAGES,
        tools=[{"name": "weather", "input_schema": CITY}],
        tool_choice={"type": "any"},
    )
    assert message.content[-1].input in CITIES
    assert "no parser named lanes" in server.log
