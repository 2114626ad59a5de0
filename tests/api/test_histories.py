"""No item, block or part in a history is refused, and whatever the model can read is kept."""

import json

import pytest
from anthropic.types import ContentBlockParam, ToolResultBlockParam
from anthropic.types.beta import BetaContentBlockParam
from anthropic.types.tool_result_block_param import Content as ResultContent
from openai.types.beta.beta_response_input_item_param import BetaResponseInputItemParam
from openai.types.responses import ResponseInputItemParam

from stoker.api.anthropic import request as anthropic
from stoker.api.anthropic.protocol import MessagesInput
from stoker.api.message_builder import COMPACTED_NOTE
from stoker.api.nested import LOCATION_KEY, RAW_KEY, TAG_KEY, parse_nested
from stoker.api.responses import request as responses
from stoker.api.responses.protocol import ResponsesInput
from stoker.api.responses.stored_items import StoredItemReader
from stoker.errors import RequestError
from stoker.text.content_parts import FILE_NOTE, IMAGE_NOTE
from tests.support.client_types import examples, members
from tests.support.script import CITY, HEADERS

HELLO, AGAIN = {"role": "user", "content": "Hello."}, {"role": "user", "content": "Again."}
ANSWER = {"role": "assistant", "content": "Yes."}
UNKNOWN = {"type": "hologram", "beams": 3}


def all_examples(*unions):
    kinds = [kind for union in unions for kind in members(union)]
    values = [examples(kind) for kind in kinds]
    assert all(values), [kind for kind, found in zip(kinds, values, strict=True) if not found]
    return list({json.dumps(value): value for found in values for value in found}.values())


def refusals(server, path, bodies):
    replies = ((body, server.post(path, body, headers=HEADERS)) for body in bodies)
    return [(body, reply.text) for body, reply in replies if reply.status != 200]


def test_no_item_of_the_openai_client_is_refused(agent_server):
    items = all_examples(ResponseInputItemParam, BetaResponseInputItemParam)
    # A reference names a stored item, and is rightly a 404 without one.
    items = [item for item in items if set(item) != {"id", "type"}]
    assert len({item["type"] for item in items}) > 35
    bodies = [{"input": [HELLO, item, ANSWER, AGAIN]} for item in [*items, UNKNOWN]]
    assert refusals(agent_server, "/v1/responses/input_tokens", bodies) == []


def test_no_block_of_the_anthropic_client_is_refused(agent_server):
    blocks = [*all_examples(ContentBlockParam, BetaContentBlockParam), UNKNOWN]
    result = examples(ToolResultBlockParam)[0]
    blocks += [result | {"content": [inner]} for inner in [*all_examples(ResultContent), UNKNOWN]]
    assert len({block["type"] for block in blocks}) > 20
    bodies = [
        {"messages": [HELLO, {"role": role, "content": [block]}, ANSWER, AGAIN]}
        for block in blocks
        for role in ("user", "assistant")
    ]
    assert refusals(agent_server, "/v1/messages/count_tokens", bodies) == []


def from_items(*items, **body):
    request = responses.parse_input({"input": list(items)} | body, ResponsesInput)
    stored = StoredItemReader(None, 2048)
    return responses.translate_request(request, stored, supports_images=False).conversation


def from_messages(*messages, **body):
    request = parse_nested({"messages": list(messages)} | body, MessagesInput)
    conversation, _ = anthropic.translate_request(request, supports_images=False)
    return conversation


def turns(conversation):
    return [(m["role"], *(part["text"] for part in m["content"])) for m in conversation.messages]


def tool_names(conversation):
    return [tool["function"]["name"] for tool in conversation.tools]


def test_a_note_never_splits_a_call_from_its_result():
    note = "[Content of type 'hologram', which this model cannot read.]"
    conversation = from_items(
        {"type": "compaction", "encrypted_content": "a"},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        UNKNOWN,
        {"type": "function_call_output", "call_id": "a", "output": [UNKNOWN]},
        instructions="Work.",
    )
    expected = [("system", "Work."), ("user", COMPACTED_NOTE), ("assistant", note), ("tool", note)]
    assert turns(conversation) == expected
    assert turns(from_messages({"role": "user", "content": [UNKNOWN]})) == [("user", note)]


def test_a_refusal_and_an_agents_message_are_kept():
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    sent = {"type": "agent_message", "author": "scout", "recipient": "root"}
    sent["content"] = [{"type": "input_text", "text": "Found."}, {"type": "input_file"}]
    assert turns(from_items(HELLO, refusal, sent))[1:] == [
        ("assistant", "No."),
        ("user", "A message from scout to root:", "Found.", FILE_NOTE),
    ]


def test_an_unreadable_attachment_is_refused_only_in_the_newest_turn():
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    with pytest.raises(RequestError, match=r"input\[2\].content\[0\] is an image"):
        from_items(HELLO, ANSWER, image)
    assert turns(from_items(image, ANSWER, AGAIN))[0] == ("user", IMAGE_NOTE)

    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "read"}]}
    pdf = {"type": "document", "source": {"type": "base64"}}
    beside = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a"}, pdf]}
    assert turns(from_messages(HELLO, used, beside))[-1] == ("user", FILE_NOTE)


def test_a_compaction_block_replaces_what_came_before_it():
    def history(summary):
        blocks = [{"type": "compaction", "content": summary}, {"type": "text", "text": "So."}]
        compacted = {"role": "assistant", "content": blocks}
        return turns(from_messages(HELLO, compacted, AGAIN, system="Work."))

    rest = [("assistant", "So."), ("user", "Again.")]
    summary = ("user", "A summary of the conversation so far:\nThey met.")
    assert history("They met.") == [("system", "Work."), summary, *rest]
    assert history(None) == [("system", "Work."), ("user", "Hello."), *rest]


def test_system_messages_change_tools_and_effort_and_expire():
    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    tools = [{"name": name, "input_schema": CITY} for name in "abc"]
    defined = {"type": "tool_definition", "definition": {"type": "bash_20250124", "name": "bash"}}
    changes = [change("removal", "a"), change("removal", "b"), change("addition", "b")]
    changes += [{"type": "tool_addition", "tool": defined}, {"type": "text", "text": "Hurry."}]
    system = {"role": "system", "content": changes, "clear_at": "next_user_message"}
    system["output_config"] = {"effort": "low"}
    fields = {"tools": tools, "output_config": {"effort": "high"}}
    now = from_messages(HELLO, system, **fields)
    later = from_messages(HELLO, system, ANSWER, AGAIN, **fields)
    assert tool_names(now) == tool_names(later) == ["b", "c", "bash"]
    assert now.reasoning_effort == "low"
    assert [("system", "Hurry.") in turns(each) for each in (now, later)] == [True, False]


def test_a_configuration_update_changes_tools_and_effort():
    def update(**tools):
        return {"type": "configuration_update", "tools": tools, "reasoning": {"effort": "low"}}

    a, b, c = ({"type": "function", "name": name} for name in "abc")
    fields = {"tools": [a, b], "reasoning": {"effort": "high"}}
    changed = from_items(update(add=[c], remove=[a]), HELLO, **fields)
    assert (tool_names(changed), changed.reasoning_effort) == (["b", "c"], "low")
    assert tool_names(from_items(update(replace=[{"reference": b}]), HELLO, **fields)) == ["b"]


@pytest.mark.parametrize(
    ("keep", "kept"), [("all", "123"), (None, "3"), ({"type": "thinking_turns", "value": 2}, "23")]
)
def test_old_thinking_is_cleared_as_asked(keep, kept):
    history = [HELLO]
    for text in "123":
        history += [{"role": "assistant", "content": [{"type": "thinking", "thinking": text}]}]
        history += [AGAIN]
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    messages = from_messages(*history, context_management=edits).messages
    assert "".join(message.get("reasoning", "") for message in messages) == kept


def test_verbosity_and_the_reasonings_context_reach_the_prompt():
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    fields = {"reasoning": {"context": "current_turn"}, "text": {"verbosity": "low"}}
    conversation = from_items(HELLO, thought, ANSWER, AGAIN, thought, ANSWER, **fields)
    assert turns(conversation)[0] == ("system", "Keep your answers short.")
    assert [m.get("reasoning") for m in conversation.messages[2::2]] == [None, "Hm."]


@pytest.mark.parametrize("strict", [False, True])
def test_strict_reaches_the_tool_config(strict):
    tool = {"name": "f", "strict": strict}
    for conversation in (
        from_items(HELLO, tools=[tool | {"type": "function", "parameters": CITY}]),
        from_messages(HELLO, tools=[tool | {"input_schema": CITY}]),
    ):
        assert conversation.parse_tools().tools["f"].strict == strict


def test_a_cut_call_may_lack_fields_and_later_items_keep_their_indexes():
    cut = {"type": "custom_tool_call", "status": "incomplete", "call_id": "a"}
    assert turns(from_items(HELLO, cut, AGAIN)) == [("user", "Hello."), ("user", "Again.")]
    with pytest.raises(RequestError, match=r"^input\[2\].role must be a string") as raised:
        from_items(HELLO, cut, {"type": "message"})
    assert raised.value.param == "input"


def test_null_fields_and_the_parsers_own_keys_are_ignored():
    own_keys = {TAG_KEY: "text", LOCATION_KEY: "elsewhere", RAW_KEY: 5}
    message = HELLO | own_keys | {"type": None, "clear_at": None, "output_config": None}
    assert turns(from_items(message)) == turns(from_messages(message)) == [("user", "Hello.")]
    with pytest.raises(RequestError, match=r"^messages\[0\].role must be"):
        from_messages(message | {"role": "king"})
