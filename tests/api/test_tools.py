"""Tool calls and reasoning in chat completions, through the openai client."""

import json

import openai
import pytest

from tests.support.script import CITY, call, force_output, thinking

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
MESSAGES = [{"role": "user", "content": "Which is warmer?"}]


@pytest.fixture
def chat(agent_server):
    return agent_server.client("key").chat.completions


def ask(chat, streamed, **fields):
    if not streamed:
        return chat.create(model="", **fields).choices[0]
    with chat.stream(model="", **fields) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot.choices[0]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_loop_of_parallel_calls(chat, streamed):
    script = thinking("Checking.", call("weather", city="Oslo"), call("weather", city="Lima"))
    choice = ask(chat, streamed, messages=MESSAGES, tools=TOOLS, extra_body=script)
    message = choice.message
    assert (choice.finish_reason, message.content) == ("tool_calls", "Checking.")
    assert message.reasoning
    assert message.reasoning == message.reasoning_content
    cities = [json.loads(each.function.arguments)["city"] for each in message.tool_calls]
    assert cities == ["Oslo", "Lima"]

    results = [{"role": "tool", "tool_call_id": c.id, "content": "9"} for c in message.tool_calls]
    history = [*MESSAGES, message.model_dump(), *results]
    choice = ask(chat, streamed, messages=history, tools=TOOLS, extra_body=force_output("Neither."))
    assert (choice.finish_reason, choice.message.content) == ("stop", "Neither.")


@pytest.mark.parametrize(
    ("tool_choice", "reason"),
    [("required", "tool_calls"), ({"type": "function", "function": {"name": "weather"}}, "stop")],
)
def test_a_required_call_fits_its_schema(chat, tool_choice, reason):
    fields = {"tool_choice": tool_choice, "parallel_tool_calls": False, "seed": 0}
    choice = ask(chat, False, messages=MESSAGES, tools=TOOLS, **fields)
    (tool_call,) = choice.message.tool_calls
    assert json.loads(tool_call.function.arguments) in ({"city": "Oslo"}, {"city": "Lima"})
    assert choice.finish_reason == reason


def test_with_tool_choice_none_a_call_is_text(chat):
    text = call("weather", city="Oslo")
    choice = ask(
        chat,
        False,
        messages=MESSAGES,
        tools=TOOLS,
        tool_choice="none",
        extra_body=force_output(text),
    )
    assert (choice.message.content, choice.message.tool_calls) == (text, None)


def test_a_strict_tool_leaves_text_free_and_its_schema_is_compiled(chat):
    def ask_with_tool(strict, schema=CITY):
        function = {"name": "weather", "parameters": schema, "strict": strict}
        tools = [{"type": "function", "function": function}]
        return ask(chat, False, messages=MESSAGES, tools=tools, max_tokens=30, seed=0)

    assert ask_with_tool(True).message.content
    malformed = {"properties": {"a": {"type": "list"}}}
    assert ask_with_tool(False, malformed).message.content
    with pytest.raises(openai.BadRequestError, match="#/properties/a/type"):
        ask_with_tool(True, malformed)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_strict_call_is_validated_even_under_another_constraint(chat, streamed):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    good = ask(
        chat,
        streamed,
        messages=MESSAGES,
        tools=tools,
        extra_body=force_output(call("weather", city="Oslo")),
    )
    assert good.finish_reason == "tool_calls"
    with pytest.raises(openai.APIError, match="The call of weather does not match its schema"):
        ask(
            chat,
            streamed,
            messages=MESSAGES,
            tools=tools,
            extra_body=force_output(call("weather", city="Rome")),
        )
