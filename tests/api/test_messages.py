"""/v1/messages, through the anthropic client, which checks every reply against its own types."""

import anthropic
import pydantic
import pytest

from tests.support.script import (
    CITY,
    HEADERS,
    call,
    count_prompt_tokens,
    force_output,
    named_events,
)

PATH = "/v1/messages"
WEATHER = {"name": "weather", "input_schema": CITY}
MESSAGES = [{"role": "user", "content": "Which?"}]
THINKING = {"type": "enabled", "budget_tokens": 8}
EDITS = [{"type": "clear_thinking_20251015", "keep": "all"}, {"type": "clear_tool_uses_20250919"}]
TRIGGERED_EDIT = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 1}}


@pytest.fixture
def api(agent_server):
    url = agent_server.url
    return anthropic.Anthropic(
        base_url=url, api_key="key", _strict_response_validation=True
    ).messages


def ask(api, streamed, **fields):
    fields = {"model": "", "max_tokens": 400, "messages": MESSAGES} | fields
    if not streamed:
        return api.create(**fields)
    with api.stream(**fields) as stream:
        return stream.get_final_message()


def prompt_length(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_gives_the_model_what_chat_would(api, agent_server, streamed):
    script = force_output("Checking.", call("weather", city="Oslo"), call("weather", city="Lima"))
    first = ask(api, streamed, tools=[WEATHER], thinking=THINKING, extra_body=script)
    thought, text, *calls = first.content
    assert (first.stop_reason, text.text) == ("tool_use", "Checking.")
    assert thought.thinking
    assert thought.signature
    assert [each.input for each in calls] == [{"city": "Oslo"}, {"city": "Lima"}]

    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "9"} for c in calls]
    history = [*MESSAGES, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [*results, {"type": "text", "text": "So?"}]})
    fields = {"messages": history, "tools": [WEATHER], "system": "Be brief."}
    second = ask(api, streamed, extra_body=force_output("Neither."), **fields)
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "Neither.")

    made = [{"function": {"name": c.name, "arguments": c.input}} for c in calls]
    turn = {"role": "assistant", "content": "Checking.", "tool_calls": made}
    chat = [
        {"role": "system", "content": "Be brief."},
        *MESSAGES,
        turn | {"reasoning": thought.thinking},
    ]
    chat += [{"role": "tool", "content": "9"}] * 2 + [{"role": "user", "content": "So?"}]
    function = {"name": "weather", "description": "", "parameters": CITY}
    expected = count_prompt_tokens(agent_server, chat, [function])
    assert (
        prompt_length(second.usage) == api.count_tokens(model="", **fields).input_tokens == expected
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_a_typed_reply_is_parsed(api, streamed):
    class Trip(pydantic.BaseModel):
        booked: bool

    fields = {"output_format": Trip, "extra_body": {"seed": 0}}
    if streamed:
        message = ask(api, True, **fields)
    else:
        message = api.parse(model="", max_tokens=400, messages=MESSAGES, **fields)
    assert isinstance(message.parsed_output, Trip)


@pytest.mark.parametrize("streamed", [False, True])
def test_stop_reasons(api, streamed):
    script = force_output("one, two, three")
    stopped = ask(api, streamed, stop_sequences=["two"], extra_body=script)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "two")
    assert stopped.content[0].text == "one, "
    cut = ask(api, streamed, max_tokens=2, extra_body=script)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_forced_call_fits_its_schema(api, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    message = ask(api, False, tools=[WEATHER], tool_choice=choice, extra_body={"seed": 0})
    assert message.stop_reason == "tool_use"
    assert [made.input["city"] for made in message.content] in (["Oslo"], ["Lima"])


def test_a_final_assistant_message_is_continued(api, agent_server):
    history = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    body = {"messages": history, "continue_final_message": True, "max_tokens": 9, "seed": 1}
    chat = agent_server.post("/v1/chat/completions", body, headers=HEADERS).json
    message = ask(api, False, messages=history, max_tokens=9, extra_body={"seed": 1})
    assert message.content[0].text == chat["choices"][0]["message"]["content"]


def test_what_a_coding_agent_sends(agent_server):
    def send(billing):
        image = {"type": "image", "source": {"type": "url", "url": "data:,"}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [image], "is_error": True}
        used = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
        body = {
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: {billing}"},
                {"type": "text", "text": "Work.", "cache_control": {"type": "ephemeral"}},
            ],
            "messages": [
                *MESSAGES,
                {"role": "system", "content": [{"type": "text", "text": "Late."}]},
                {"role": "assistant", "content": [{"type": "redacted_thinking"}, used]},
                {"role": "user", "content": [result]},
            ],
            "tools": [WEATHER | {"defer_loading": True}, {"type": "web_search_20250305"}],
            "max_tokens": 32000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": EDITS},
            "stream": True,
        }
        body |= force_output("Done.", thinking_token_budget=4)
        return named_events(agent_server.post(f"{PATH}?beta=true", body, headers=HEADERS))

    first, second = send("a"), send("something longer")
    assert [first[0]["type"], first[-1]["type"]] == ["message_start", "message_stop"]
    start, end = second[0]["message"]["usage"], second[-2]["usage"]
    assert start == end | {"output_tokens": 0}
    totals = [events[-2]["usage"] for events in (first, second)]
    assert len({each["input_tokens"] + each["cache_read_input_tokens"] for each in totals}) == 1
    assert second[-2]["usage"]["cache_read_input_tokens"] > second[-2]["usage"]["input_tokens"]


@pytest.mark.parametrize("streamed", [False, True])
def test_omitted_thinking_is_hidden_and_still_reaches_the_next_turn(api, streamed):
    counts = []
    for display in ("summarized", "omitted"):
        thinking = THINKING | {"display": display}
        message = ask(api, streamed, thinking=thinking, extra_body=force_output("Oslo."))
        assert bool(message.content[0].thinking) == (display == "summarized")
        history = [*MESSAGES, {"role": "assistant", "content": message.content}, *MESSAGES]
        counts.append(api.count_tokens(model="", messages=history))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_request_for_no_tokens_fills_the_cache(api, streamed):
    system = f"Warm {streamed}. " * 30
    warm = ask(api, streamed, system=system, max_tokens=0)
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    usage = ask(api, streamed, system=system, max_tokens=1).usage
    assert usage.cache_read_input_tokens > usage.input_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_a_cut_call_stops_for_max_tokens(api, streamed):
    script = force_output(call("weather", city="Oslo " * 40))
    message = ask(api, streamed, tools=[WEATHER], max_tokens=70, extra_body=script)
    assert (message.stop_reason, message.content[-1].type) == ("max_tokens", "tool_use")


def test_the_clients_tool_runner_sends_its_whole_history(agent_server):
    """The runner would send only the new messages if the server did not refuse `thread`."""

    @anthropic.beta_tool
    def weather(city: str) -> str:
        return "9"

    client = anthropic.Anthropic(base_url=agent_server.url, api_key="key")
    fields = {"model": "", "max_tokens": 99, "system": "Be brief. " * 20, "messages": MESSAGES}
    script = force_output(call("weather", city="Oslo"))
    runner = client.beta.messages.tool_runner(
        tools=[weather], max_iterations=2, extra_body=script, **fields
    )
    first, second = runner
    assert prompt_length(second.usage) > prompt_length(first.usage)


def user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens must be an integer"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role must be"),
        (user({"type": "tool_result"}), "messages[0].content[0].tool_use_id must be"),
        (user({"type": "image", "source": {"type": "url", "url": "data:,"}}), "is an image"),
        (user({"type": "document", "source": {"type": "base64"}}), "source is of type 'base64'"),
        (user({"type": "text", "text": "a " * 3000}), "prompt is too long"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "tool_choice names 'f'"),
        ({"output_config": {"format": {"type": "xml"}}}, "output_config.format is of type"),
        ({"output_config": {"task_budget": {"total": 9}}}, "task_budget is not supported"),
        ({"thinking": THINKING | {"budget_tokens": -2}}, "thinking.budget_tokens must"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers is not supported"),
        ({"container": "a"}, "container is not supported"),
        ({"compaction": {"type": "summarize"}}, "compaction is not supported"),
        ({"thread": {"type": "create"}}, "thread is not supported"),
        ({"resumption": {"type": "enabled"}}, "resumption is not supported"),
        (
            {"context_management": {"edits": [TRIGGERED_EDIT]}},
            "edits[0] is of type 'compact_20260112'",
        ),
    ],
)
def test_a_bad_request_names_its_fault(agent_server, fields, words):
    response = agent_server.post(
        PATH, {"messages": MESSAGES, "max_tokens": 1} | fields, headers=HEADERS
    )
    assert (response.status, response.json["type"]) == (400, "error")
    assert response.json["error"]["type"] == "invalid_request_error"
    assert words in response.json["error"]["message"]
