"""The tools that OpenAI and Anthropic define: the client's are offered, and hosted ones refused."""

import json

import anthropic
import jsonschema
import openai
import pytest
from anthropic import types as anthropic_types
from anthropic.types.beta import BetaMemoryTool20250818Command, BetaToolUnionParam
from openai.types.responses import ResponseComputerToolCall, ToolParam
from pydantic import TypeAdapter

from stoker.api.anthropic import protocol as messages_protocol
from stoker.api.anthropic.builtin import TOOLSETS
from stoker.api.anthropic.tools import MessagesToolMap
from stoker.api.nested import parse_nested
from stoker.api.responses import protocol as responses_protocol
from stoker.api.responses.builtin import BUILTINS, call_arguments, describe_builtin
from stoker.api.responses.calls import call_item_fields
from stoker.api.responses.tools import ToolOrigin
from stoker.api.streaming.blocks import ContentBlock
from tests.support.client_types import examples, members
from tests.support.script import (
    HEADERS,
    call,
    count_prompt_tokens,
    force_output,
    named_events,
)

MESSAGES = [{"role": "user", "content": "Go."}]
CLICK = {"type": "click", "button": "left", "x": 1, "y": 2}
EXITED = {"stdout": "a.py", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
TIMED_OUT = {"stdout": "", "stderr": "Slow.", "outcome": {"type": "timeout"}}
# A tool, the model's arguments, the call's item, the client's output, and what the model reads.
TOOL_LOOPS = [
    (
        "shell",
        {"commands": ["ls", "sleep 9"], "timeout_ms": 5},
        {"action": {"commands": ["ls", "sleep 9"], "timeout_ms": 5}},
        {"output": [EXITED, TIMED_OUT]},
        "Exit code: 0\nstdout:\na.py\n\nTimed out.\nstderr:\nSlow.",
    ),
    (
        "local_shell",
        {"command": ["ls", "-l"]},
        {"action": {"type": "exec", "command": ["ls", "-l"], "env": {}}},
        {"output": "a.py"},
        "a.py",
    ),
    (
        "apply_patch",
        {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b\n"},
        {"operation": {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b\n"}},
        {"status": "failed", "output": "No such line."},
        "The patch failed.\nNo such line.",
    ),
    (
        "apply_patch",
        {"type": "delete_file", "path": "a.py", "diff": ""},
        {"operation": {"type": "delete_file", "path": "a.py"}},
        {"status": "completed"},
        "Done.",
    ),
]


def as_function(tool):
    """The one function that the model is offered for a Messages tool."""
    (function,) = MessagesToolMap([parse_nested(tool, messages_protocol.Tool)]).functions
    return function


@pytest.fixture
def responses(agent_server):
    url = f"{agent_server.url}/v1"
    fields = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}
    return openai.OpenAI(base_url=url, **fields).responses


@pytest.fixture
def messages(agent_server):
    fields = {"api_key": "key", "_strict_response_validation": True}
    return anthropic.Anthropic(base_url=agent_server.url, **fields).messages


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("kind", "arguments", "item", "output", "read"), TOOL_LOOPS)
def test_a_loop_with_one_of_openais_tools(
    responses, agent_server, streamed, kind, arguments, item, output, read
):
    fields = {"model": "", "tools": [{"type": kind}]}
    request = {"input": MESSAGES, "extra_body": force_output(call(kind, **arguments))}
    if streamed:
        with responses.stream(**fields, **request) as stream:
            first = stream.get_final_response()
    else:
        first = responses.create(**fields, **request)
    (tool_call,) = first.output
    assert (tool_call.type, tool_call.status) == (f"{kind}_call", "completed")
    assert item.items() <= tool_call.model_dump(exclude_none=True).items()
    assert responses.retrieve(first.id).output[0].model_dump() == tool_call.model_dump()

    id_key = "id" if kind == "local_shell" else "call_id"
    result = {"type": f"{kind}_call_output", id_key: tool_call.call_id} | output
    builtin = BUILTINS[kind]
    tool = parse_nested({"type": kind}, responses_protocol.Tool)
    function = {"name": kind, "description": describe_builtin(tool)}
    function |= {"parameters": builtin.schema, "strict": True}
    turn = {
        "role": "assistant",
        "tool_calls": [{"function": {"name": kind, "arguments": arguments}}],
    }
    expected = count_prompt_tokens(
        agent_server, [*MESSAGES, turn, {"role": "tool", "content": read}], [function]
    )
    for history in (
        {"input": [result], "previous_response_id": first.id},
        {"input": [*MESSAGES, tool_call.model_dump(), result]},
    ):
        second = responses.create(extra_body=force_output("Done."), **fields, **history)
        assert (second.output_text, second.usage.input_tokens) == ("Done.", expected)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [("computer", {"actions": [CLICK]}), ("computer_use_preview", {"action": CLICK})],
)
def test_a_computer_call_is_translated_both_ways(kind, arguments):
    block = ContentBlock(
        "call", 0, "call_a", "computer", [json.dumps(arguments)], status="completed"
    )
    item = {"id": "a", "status": "completed"} | call_item_fields(
        ToolOrigin(kind, "computer"), block
    )
    sent_back = ResponseComputerToolCall.model_validate(item).model_dump()
    assert call_arguments(parse_nested(sent_back, responses_protocol.InputItem)) == arguments


@pytest.mark.parametrize("kind", ["shell", "apply_patch"])
def test_one_of_openais_tools_can_be_forced(agent_server, kind):
    body = {"input": "Go.", "tools": [{"type": "shell"}, {"type": "apply_patch"}], "seed": 0}
    ids = agent_server.post("/tokenize", {"prompt": '"]}'}, headers=HEADERS).json["tokens"]
    body |= {"tool_choice": {"type": kind}, "logit_bias": dict.fromkeys(map(str, ids[1:]), 20)}
    reply = agent_server.post("/v1/responses", body, headers=HEADERS).json
    assert [item["type"] for item in reply["output"]] == [f"{kind}_call"]


@pytest.mark.parametrize(
    "tool", [{"type": "apply_patch"}, {"type": "custom", "name": "apply_patch"}]
)
def test_a_cut_call_that_has_no_partial_form_is_left_out(agent_server, tool):
    body = force_output("Now.", call("apply_patch", type="create_file", path="a", diff="+a\n" * 40))
    body |= {"input": "Go.", "tools": [tool], "max_output_tokens": 90, "stream": True}
    events = named_events(agent_server.post("/v1/responses", body, headers=HEADERS))
    assert events[-1]["response"]["status"] == "incomplete"
    assert [item["type"] for item in events[-1]["response"]["output"]] == ["message"]
    assert {event["item"]["type"] for event in events if "item" in event} == {"message"}


@pytest.mark.parametrize("tool", [{"type": "shell"}, {"type": "custom", "name": "shell"}])
def test_arguments_that_an_item_cannot_hold_are_an_error(responses, tool):
    fields = {"model": "", "input": "Go.", "tools": [tool]}
    fields["extra_body"] = force_output("Now.", call("shell", command=["ls"]))
    with pytest.raises(openai.InternalServerError, match="shell"):
        responses.create(**fields)
    events = list(responses.create(stream=True, **fields))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [item.type for item in events[-1].response.output] == ["message"]
    assert events[-1].type == "response.failed"
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(events[-1].response.id)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("tool", "function", "arguments"),
    [
        ({"type": "bash_20250124", "name": "bash"}, "bash", {"command": "ls"}),
        (
            {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
            "str_replace_based_edit_tool",
            {"command": "insert", "path": "a", "insert_line": 0, "insert_text": "b"},
        ),
        (
            {"type": "computer_toolset_20260801"}
            | {"configs": {n: {"enabled": n == "key"} for n in TOOLSETS["computer_toolset"]}},
            "computer__key",
            {"text": "Return"},
        ),
    ],
)
def test_a_loop_with_one_of_anthropics_tools(
    messages, agent_server, streamed, tool, function, arguments
):
    offered = as_function(tool)
    jsonschema.validate(arguments, offered["function"]["parameters"])
    fields = {"model": "", "max_tokens": 200, "tools": [tool], "messages": MESSAGES}
    fields["extra_body"] = force_output(call(function, **arguments))
    if streamed:
        with messages.stream(**fields) as stream:
            first = stream.get_final_message()
    else:
        first = messages.create(**fields)
    (tool_call,) = first.content
    toolset, _, name = function.rpartition("__")
    assert (tool_call.toolset_name, tool_call.name, tool_call.input) == (
        toolset or None,
        name,
        arguments,
    )

    result = {"type": "tool_result", "tool_use_id": tool_call.id, "content": "9"}
    history = [
        *MESSAGES,
        {"role": "assistant", "content": [tool_call]},
        {"role": "user", "content": [result]},
    ]
    turn = {"role": "assistant"}
    turn["tool_calls"] = [{"function": {"name": function, "arguments": arguments}}]
    chat = [*MESSAGES, turn, {"role": "tool", "content": "9"}]
    counted = messages.count_tokens(model="", messages=history, tools=[tool]).input_tokens
    assert counted == count_prompt_tokens(agent_server, chat, [offered["function"]])


@pytest.mark.parametrize("toolset", ["computer", "browser"])
def test_a_toolsets_schemas_have_the_clients_members_and_arguments(toolset):
    schemas = {name: member.schema for name, member in TOOLSETS[f"{toolset}_toolset"].items()}
    names = getattr(anthropic_types, f"{toolset.title()}MemberName").__args__
    assert set(schemas) == set(names)
    for name, schema in schemas.items():
        model = getattr(anthropic_types, f"{toolset}_{name}_input".title().replace("_", ""))
        expected = model.model_json_schema()
        assert set(schema["properties"]) == set(expected["properties"]), name
        assert set(schema["required"]) == set(expected.get("required", ())), name


def test_the_memory_tools_schema_has_the_clients_commands_and_arguments():
    memory = as_function({"type": "memory_20250818", "name": "memory"})
    ours = memory["function"]["parameters"]["properties"]
    theirs = TypeAdapter(BetaMemoryTool20250818Command).json_schema()["$defs"].values()
    assert set(ours) == {key for command in theirs for key in command["properties"]}
    assert set(ours["command"]["enum"]) == {c["properties"]["command"]["const"] for c in theirs}


@pytest.mark.parametrize(
    ("path", "body", "union", "run_by_client"),
    [
        (
            "/v1/responses/input_tokens",
            {"input": MESSAGES},
            ToolParam,
            ("function", "custom", "namespace", "computer", "shell", "local_shell", "apply_patch"),
        ),
        (
            "/v1/messages/count_tokens",
            {"messages": MESSAGES},
            BetaToolUnionParam,
            ("custom", "bash", "text_editor", "memory", "computer", "browser", "wait"),
        ),
    ],
    ids=["openai", "anthropic"],
)
def test_every_tool_is_offered_or_refused_by_name(agent_server, path, body, union, run_by_client):
    bare = agent_server.post(path, body, headers=HEADERS).json["input_tokens"]
    for tool in (examples(kind)[0] for kind in members(union)):
        reply = agent_server.post(path, body | {"tools": [tool]}, headers=HEADERS)
        if tool["type"].startswith("web_search"):
            assert reply.json["input_tokens"] == bare
        elif tool["type"].startswith(run_by_client):
            assert reply.json["input_tokens"] > bare, tool
        else:
            assert reply.status == 400, tool
            assert f"tools[0] is of type '{tool['type']}'" in reply.json["error"]["message"]


def test_a_shell_in_a_container_is_hosted(responses):
    tool = {"type": "shell", "environment": {"type": "container_auto"}}
    with pytest.raises(openai.BadRequestError, match="cannot run"):
        responses.create(model="", input="Go.", tools=[tool])
