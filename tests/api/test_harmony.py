"""A server that detects the Harmony format, through real clients and in every protocol."""

import json
import re
import shutil

import anthropic
import pytest

from tests.support.harmony import TAGS, TEMPLATE, turn
from tests.support.script import CITY
from tests.support.server import Server
from tests.support.tiny import write_json, write_tokenizer

FUNCTION = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
STRICT_TOOLS = [{"type": "function", "function": FUNCTION | {"strict": True}}]
MESSAGES = [{"role": "user", "content": "Which is warmer?"}]
CITIES = ({"city": "Oslo"}, {"city": "Lima"})
ANSWER = turn(("analysis", "Hm."), ("final", "Lima."))
CALL = turn(
    ("analysis", "Hm."),
    ("commentary", "Looking."),
    ("commentary to=functions.weather <|constrain|>json", '{"city":"Oslo"}'),
)


class Script:
    """Makes request fields that steer the tiny model."""

    def __init__(self, tokenizer):
        self.id = tokenizer.token_to_id

    def force(self, text, end="<|return|>"):
        """Force a whole turn, with its tags as special tokens."""
        pieces = filter(None, re.split(r"(<\|\w+\|>)", text))
        rule = (f"<[{self.id(p)}]>" if p in TAGS else json.dumps(p) for p in pieces)
        return {"structured_outputs": {"grammar": f"start: {' '.join(rule)}"}} | self.prefer(end)

    def prefer(self, *tokens):
        """Take the first of these tokens that is allowed."""
        bias = {self.id(token): 100 - 15 * rank for rank, token in enumerate(tokens)}
        return {"logit_bias": bias, "temperature": 0}

    def reason(self, *tokens):
        """Reason for three tokens, and then prefer these. "an" also begins "analysis"."""
        return self.prefer("<|channel|>", "an", *tokens) | {"thinking_token_budget": 3}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    directory = shutil.copytree(tiny(), tmp_path_factory.mktemp("harmony") / "model")
    script = Script(write_tokenizer(directory, special=TAGS))
    (directory / "chat_template.jinja").write_text(TEMPLATE)
    # This lacks the tags that end a turn, and has one that must not.
    write_json(directory / "generation_config.json", {"eos_token_id": [script.id("<|end|>")]})
    return directory, script


@pytest.fixture(scope="module")
def script(model):
    return model[1]


@pytest.fixture(scope="module")
def server(model):
    with Server(model[0]) as running:
        yield running


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def ask(server, request):
    """A function that sends one chat completion, whole or streamed, and returns its choice."""
    chat = server.client().chat.completions

    def ask(extra_body, messages=MESSAGES, max_tokens=200, **fields):
        fields |= {"model": "", "messages": messages, "extra_body": extra_body}
        if not request.param:
            return chat.create(**fields, max_tokens=max_tokens).choices[0]
        with chat.stream(**fields, max_tokens=max_tokens) as stream:
            for _ in stream:
                pass
            return stream.current_completion_snapshot.choices[0]

    return ask


def get_texts(choice):
    return getattr(choice.message, "reasoning", None), choice.message.content or None


def get_arguments(choice):
    (call,) = choice.message.tool_calls
    assert call.function.name == "weather"
    return json.loads(call.function.arguments)


def test_analysis_is_reasoning_and_final_is_content(ask, script):
    choice = ask(script.force(ANSWER))
    assert (get_texts(choice), choice.finish_reason) == (("Hm.", "Lima."), "stop")
    assert get_texts(ask(script.force(ANSWER) | {"include_reasoning": False})) == (None, "Lima.")


def test_commentary_before_a_call_is_content(ask, script):
    choice = ask(script.force(CALL, end="<|call|>"), tools=TOOLS)
    assert (get_texts(choice), choice.finish_reason) == (("Hm.", "Looking."), "tool_calls")
    assert get_arguments(choice) == CITIES[0]


@pytest.mark.parametrize(
    ("tag", "reason"), [("call", "stop"), ("return", "stop"), ("end", "length")]
)
def test_only_the_end_of_a_turn_stops_generation(ask, script, tag, reason):
    choice = ask(script.prefer(f"<|{tag}|>"), max_tokens=3)
    assert (get_texts(choice), choice.finish_reason) == ((None, None), reason)


def test_a_reply_that_is_cut_in_a_header_has_none_of_it(server, script):
    body = {"messages": MESSAGES} | script.force(ANSWER)
    usage = server.ask("/v1/chat/completions", body)["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 5}  # With its two tags.
    for max_tokens in range(1, usage["completion_tokens"], 3):
        reply = server.ask("/v1/chat/completions", body | {"max_tokens": max_tokens})
        message = reply["choices"][0]["message"]
        assert "Hm.".startswith(message["reasoning"] or "")
        assert "Lima.".startswith(message["content"] or "")


def test_a_stop_string_cuts_only_the_answer(ask, script):
    choice = ask({"structured_outputs": {"choice": [ANSWER]}}, stop=["m", "<|end|>"])
    assert get_texts(choice) == ("Hm.", "Li")


@pytest.mark.parametrize("tool_choice", ["required", TOOLS[0]], ids=["required", "named"])
def test_a_forced_call_follows_the_reasoning(ask, script, tool_choice):
    choice = ask(script.reason(), tools=TOOLS, tool_choice=tool_choice)
    assert get_texts(choice) == ("ananan", None)
    assert get_arguments(choice) in CITIES


def test_a_strict_call_is_constrained_and_none_forbids_it(server, script):
    body = {"messages": MESSAGES, "tools": STRICT_TOOLS} | script.prefer("<|call|>", "Ġt")
    (choice,) = server.ask("/v1/chat/completions", body)["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) in CITIES

    body |= {"tool_choice": "none", "return_token_ids": True, "max_tokens": 1}
    (choice,) = server.ask("/v1/chat/completions", body)["choices"]
    assert choice["token_ids"] == [script.id("<|channel|>")]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"json": CITY}, r'\{\s*"city"\s*:\s*"(Oslo|Lima)"\s*\}'),
        ({"choice": ["a<|end|>b", "<|channel|>"]}, r"a<\|end\|>b|<\|channel\|>"),
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"grammar": 'start: "x" /[0-9]/'}, "x[0-9]"),
        ({"grammar": 'root ::= "x" [0-9]'}, "x[0-9]"),
    ],
    ids=["json", "choice", "regex", "lark", "gbnf"],
)
def test_structured_output_constrains_only_the_final_channel(ask, script, constraint, pattern):
    reasoning, content = get_texts(ask(script.reason() | {"structured_outputs": constraint}))
    assert reasoning == "ananan"
    assert re.fullmatch(pattern, content)


def test_a_schema_leaves_the_choice_between_the_answer_and_a_call(ask, script):
    schema = {"structured_outputs": {"json": CITY}}
    assert json.loads(ask(script.reason("f") | schema, tools=TOOLS).message.content) in CITIES
    assert get_arguments(ask(script.reason("c", "Ġ") | schema, tools=TOOLS)) in CITIES


def test_reasoning_stays_within_its_budget_or_is_turned_off(ask, script):
    reasoning, content = get_texts(ask(script.reason("f"), max_tokens=40))
    assert (reasoning, set(content)) == ("ananan", set("an"))
    fields = script.prefer("<|channel|>", "an", "f")
    reasoning, content = get_texts(ask(fields, max_tokens=20, reasoning_effort="none"))
    assert (reasoning, set(content)) == (None, set("an"))


def test_an_answer_is_continued(ask, script):
    messages = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    fields = {"continue_final_message": True, "structured_outputs": {"choice": [" to=5"]}}
    assert get_texts(ask(fields, messages)) == (None, " to=5")


@pytest.mark.parametrize("is_streamed", [False, True])
def test_responses_has_an_item_for_each_message(server, script, is_streamed):
    responses = server.client().responses
    tools = [{"type": "function", "strict": False, **FUNCTION}]
    fields = {"model": "", "input": "Hi", "tools": tools, "extra_body": script.force(CALL)}
    fields |= {"include": ["message.output_text.logprobs"]}
    if is_streamed:
        with responses.stream(**fields) as stream:
            response = stream.get_final_response()
    else:
        response = responses.create(**fields)
    reasoning, message, call = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Looking.")
    assert "".join(each.token for each in message.content[0].logprobs) == "Looking."
    assert (call.name, json.loads(call.arguments)) == ("weather", CITIES[0])
    assert response.usage.output_tokens_details.reasoning_tokens == 5

    output = {"type": "function_call_output", "call_id": call.call_id, "output": "cold"}
    fields |= {"input": [output], "extra_body": script.force(ANSWER)}
    assert responses.create(**fields, previous_response_id=response.id).output_text == "Lima."


@pytest.mark.parametrize("is_streamed", [False, True])
def test_messages_has_a_block_for_each_message(server, script, is_streamed):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    fields = {"model": "m", "max_tokens": 200, "messages": MESSAGES}
    fields |= {"tools": [{"name": "weather", "input_schema": CITY}]}
    if is_streamed:
        with messages.stream(**fields, extra_body=script.force(CALL, "<|call|>")) as stream:
            message = stream.get_final_message()
    else:
        message = messages.create(**fields, extra_body=script.force(CALL, "<|call|>"))
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, call.input) == ("Hm.", "Looking.", CITIES[0])
    assert message.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "cold"}
    fields["messages"] = [
        *MESSAGES,
        {"role": "assistant", "content": [block.to_dict() for block in message.content]},
        {"role": "user", "content": [result]},
    ]
    fields |= {"max_tokens": 20, "extra_body": script.prefer("<|channel|>", "an", "f")}
    reply = messages.create(**fields, thinking={"type": "disabled"})
    assert [block.type for block in reply.content] == ["text"]
