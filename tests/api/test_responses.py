"""/v1/responses, through the openai client, which checks every reply against its own types."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.script import (
    CITY,
    HEADERS,
    call,
    count_prompt_tokens,
    force_output,
    named_events,
    thinking,
)

PATH = "/v1/responses"
FUNCTION = {"name": "weather", "description": "", "parameters": CITY}
WEATHER = {"type": "function", "strict": False} | FUNCTION
PATCH = {"type": "custom", "name": "patch"}
PATCH["format"] = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
NAMESPACE = {"type": "namespace", "name": "mcp__sky__", "description": "", "tools": [WEATHER]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": CITY}
COMPACTION = {"type": "compaction", "compact_threshold": 1}


@pytest.fixture
def api(agent_server):
    url = f"{agent_server.url}/v1"
    return openai.OpenAI(base_url=url, api_key="key", _strict_response_validation=True).responses


def ask(api, streamed, **fields):
    if not streamed:
        return api.create(model="", **fields)
    with api.stream(model="", **fields) as stream:
        return stream.get_final_response()


def without_ids(response):
    return [{k: v for k, v in item.items() if not k.endswith("id")} for item in response["output"]]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("way", ["previous", "items", "references"])
def test_a_tool_loop_gives_the_model_what_chat_would(api, agent_server, streamed, way):
    script = thinking("Checking.", call("weather", city="Oslo"), call("weather", city="Lima"))
    question = {"role": "user", "content": "Which?"}
    first = ask(
        api, streamed, input=[question], instructions="Old.", tools=[WEATHER], extra_body=script
    )
    thought, _, *calls = first.output
    assert [json.loads(each.arguments)["city"] for each in calls] == ["Oslo", "Lima"]
    assert (first.output_text, first.status) == ("Checking.", "completed")
    assert first.usage.output_tokens_details.reasoning_tokens >= 8

    results = [{"type": "function_call_output", "call_id": c.call_id, "output": "9"} for c in calls]
    earlier = {
        "previous": [],
        "items": [question, *(item.model_dump() for item in first.output)],
        "references": [question, *({"type": "item_reference", "id": i.id} for i in first.output)],
    }[way]
    fields = {"input": earlier + results, "tools": [WEATHER], "instructions": "New."}
    fields |= {"previous_response_id": first.id} if way == "previous" else {}
    second = ask(api, streamed, extra_body=force_output("Neither."), **fields)
    assert second.output_text == "Neither."

    made = [{"function": {"name": c.name, "arguments": c.arguments}} for c in calls]
    turn = {"role": "assistant", "content": "Checking.", "tool_calls": made}
    turn["reasoning"] = thought.content[0].text
    chat = [{"role": "system", "content": "New."}, question, turn]
    chat += [{"role": "tool", "content": "9"}] * 2
    expected = count_prompt_tokens(agent_server, chat, [FUNCTION])
    assert second.usage.input_tokens == api.input_tokens.count(**fields).input_tokens == expected


@pytest.mark.parametrize("streamed", [False, True])
def test_a_typed_reply_is_parsed(api, streamed):
    class Trip(pydantic.BaseModel):
        city: Literal["Oslo", "Lima"]
        booked: bool

    fields = {"input": "Go.", "text_format": Trip, "extra_body": {"seed": 0}}
    response = ask(api, True, **fields) if streamed else api.parse(model="", **fields)
    assert isinstance(response.output_parsed, Trip)


@pytest.mark.parametrize("limit", [3, 20, 60, 90, 400])
def test_a_stream_matches_the_non_streamed_reply_wherever_it_is_cut(agent_server, limit):
    body = thinking("Één.", call("weather", city="Oslo"), call("patch", input="a\nb"))
    body |= {"input": "Go.", "tools": [WEATHER, PATCH], "max_output_tokens": limit}
    whole = agent_server.post(PATH, body, headers=HEADERS).json
    events = named_events(agent_server.post(PATH, body | {"stream": True}, headers=HEADERS))
    last = events[-1]["response"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert without_ids(last) == without_ids(whole)
    assert whole["status"] == ("completed" if limit == 400 else "incomplete")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == last["output"]
    for item in done:
        deltas = [e["delta"] for e in events if e.get("item_id") == item["id"] and "delta" in e]
        text = item["content"][0]["text"] if "content" in item else item.get("arguments")
        assert "".join(deltas) == item.get("input", text)


def test_what_a_coding_agent_sends(api):
    tools = [PATCH, NAMESPACE, SEARCH, {"type": "web_search"}]
    history = [{"role": role, "content": role} for role in ("developer", "user", "developer")]
    calls = [
        call("patch", input='+"a"\n'),
        call("mcp__sky__weather", city="Oslo"),
    ]
    script = force_output(*calls, call("tool_search", city="Lima"))
    fields = {"tools": tools, "store": False, "include": ["reasoning.encrypted_content"]}
    first = ask(api, True, input=history, extra_body=script, **fields)
    patch, weather, search = first.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+"a"\n')
    assert (weather.namespace, weather.name) == ("mcp__sky__", "weather")
    assert (search.type, search.arguments) == ("tool_search_call", {"city": "Lima"})
    assert [tool.type for tool in first.tools] == ["custom", "namespace", "tool_search"]

    image = [{"type": "input_image", "image_url": "data:,"}]
    history += [item.model_dump() for item in first.output] + [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done."},
        {"type": "function_call_output", "call_id": weather.call_id, "output": image},
        {"type": "tool_search_output", "call_id": search.call_id, "tools": [WEATHER]},
    ]
    choice = {"type": "function", "name": "weather"}
    (found,) = ask(api, True, input=history, tool_choice=choice, **fields).output
    assert (found.name, found.namespace) == ("weather", None)
    assert json.loads(found.arguments)["city"] in ("Oslo", "Lima")


def test_allowed_tools_limit_a_forced_call(api):
    allowed = [{"type": "web_search"}, {"type": "namespace", "name": NAMESPACE["name"]}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    fields = {"input": "Go.", "tools": [WEATHER, PATCH, NAMESPACE], "tool_choice": choice}
    for seed in range(3):
        (made,) = ask(
            api, False, parallel_tool_calls=False, extra_body={"seed": seed}, **fields
        ).output
        assert (made.namespace, made.name) == (NAMESPACE["name"], "weather")


def test_a_configuration_update_constrains_the_answer(api):
    update = {"type": "configuration_update"}
    update["text"] = {"format": {"type": "json_schema", "name": "a", "schema": CITY}}
    fields = {"context_management": [COMPACTION | {"compact_threshold": 1000}]}
    items = [update, {"role": "user", "content": "Go."}]
    response = ask(api, False, input=items, extra_body={"seed": 0}, **fields)
    assert json.loads(response.output_text)["city"] in ("Oslo", "Lima")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_cut_call_is_incomplete_and_is_left_out_of_the_next_turn(api, streamed):
    script, fields = (
        force_output(call("weather", city="Oslo " * 40)),
        {"tools": [WEATHER]},
    )
    cut = ask(api, streamed, input="Go.", max_output_tokens=70, extra_body=script, **fields)
    assert [cut.status, *(item.status for item in cut.output)] == ["incomplete"] * 2
    continued = api.input_tokens.count(input="So?", previous_response_id=cut.id, **fields)
    asked = [{"role": "user", "content": text} for text in ("Go.", "So?")]
    assert continued == api.input_tokens.count(input=asked, **fields)


def test_logprobs_are_those_of_chat(api, agent_server):
    fields = {"top_logprobs": 2, "temperature": 0, "model": ""}
    include = ["message.output_text.logprobs"]
    ours = api.create(input="a", include=include, extra_body=force_output("Yes, it is."), **fields)
    chat = agent_server.client("key").chat.completions.create(
        messages=[{"role": "user", "content": "a"}],
        logprobs=True,
        extra_body=force_output("Yes, it is."),
        **fields,
    )
    expected = [each.model_dump() for each in chat.choices[0].logprobs.content[:-1]]
    assert [each.model_dump() for each in ours.output[0].content[0].logprobs] == expected


@pytest.mark.parametrize("metadata", ["text", ["k"], 1])
def test_metadata_must_be_an_object(api, metadata):
    with pytest.raises(openai.BadRequestError, match="Invalid metadata"):
        api.create(model="", input="a", max_output_tokens=1, metadata=metadata)


def test_a_stored_response_is_read_and_deleted(api):
    made = api.create(model="", input="a", metadata={"k": "v"}, extra_body=force_output("b"))
    later = api.create(
        model="", input="c", previous_response_id=made.id, extra_body=force_output("d")
    )
    assert api.retrieve(made.id) == made
    with pytest.raises(openai.BadRequestError, match="has finished"):
        api.cancel(made.id)
    api.delete(made.id)
    unstored = api.create(model="", input="a", store=False, max_output_tokens=1)
    for name in (made.id, unstored.id):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            api.retrieve(name)
    last = api.create(model="", input="e", previous_response_id=later.id, max_output_tokens=1)
    assert last.usage.input_tokens > later.usage.input_tokens > made.usage.input_tokens


def test_a_stored_responses_inputs_are_listed_in_pages(api):
    first = api.create(model="", input="a", extra_body=force_output("b"))
    items = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]
    items += [{"role": "user", "content": [{"type": "input_text", "text": "e"}], "id": "mine"}] * 2
    second = api.create(model="", input=items, previous_response_id=first.id, max_output_tokens=1)
    items = list(api.input_items.list(second.id, order="asc", limit=2))
    assert [item.content[0].text for item in items] == list("abcdee")
    assert [items[1].id, items[4].id] == [first.output[0].id, "mine"]
    assert list(api.input_items.list(second.id, limit=4)) == items[::-1]
    with pytest.raises(openai.BadRequestError, match="limit"):
        api.input_items.list(second.id, limit=0)
    with pytest.raises(openai.NotFoundError, match="no input item"):
        api.input_items.list(second.id, after="msg_a")


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"input": []}, 400, "input is empty"),
        ({"input": [1]}, 400, "input[0] must be an object"),
        ({"input": [{"role": "king", "content": "a"}]}, 400, "input[0].role must be one of"),
        ({"input": [{"role": "user", "content": 1}]}, 400, "input[0].content must be a string or"),
        ({"input": [{"type": "compaction_trigger"}]}, 400, "is of type 'compaction_trigger'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, 400, "'input_file'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, 400, "input[0].call_id must be"),
        ({"input": [{"id": "msg_a_0"}]}, 404, "resp_a"),
        ({"input": "a " * 3000}, 400, "maximum context length"),
        ({"previous_response_id": "resp_a"}, 404, "is not stored"),
        ({"tools": [{"type": "function"}]}, 400, "tools[0].name must be a string"),
        ({"tools": [WEATHER, PATCH | {"name": "weather"}]}, 400, "both called 'weather'"),
        ({"tool_choice": {"type": "web_search"}}, 400, "tool_choice is of type"),
        ({"text": {"format": {"type": "json_schema"}}}, 400, "text.format.schema must be"),
        ({"max_output_tokens": 0}, 400, "max_output_tokens"),
        ({"background": True, "store": False}, 400, "background needs store"),
        ({"moderation": {"model": "a"}}, 400, "moderation is not supported"),
        ({"multi_agent": {"enabled": True}}, 400, "multi_agent.enabled is not supported"),
        ({"prompt_cache_options": {"prewarm": True}}, 400, "prewarm is not supported"),
        ({"reasoning": {"mode": "pro"}}, 400, "reasoning.mode must be"),
        ({"text": {"verbosity": "loud"}}, 400, "text.verbosity must be"),
        ({"context_management": [COMPACTION]}, 400, "context_management[0] is of type"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [PATCH]}}, 400, "names 'patch'"),
        ({"n": 2}, 400, "n must"),
    ],
)
def test_a_bad_request_names_its_fault(agent_server, fields, status, words):
    response = agent_server.post(PATH, {"input": "a"} | fields, headers=HEADERS)
    assert response.status == status
    assert words in response.json["error"]["message"]
