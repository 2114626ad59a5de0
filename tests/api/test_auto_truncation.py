"""`truncation: auto` in the Responses API drops old messages and keeps the conversation valid."""

import json
import random
from itertools import pairwise

import pytest

from stoker.api.message_builder import text_part
from stoker.api.responses.truncation import ELLIPSIS, _fit_messages
from tests.support.images import data_url, noise
from tests.support.script import CITY, HEADERS
from tests.support.server import Server

PATH = "/v1/responses"
CONTEXT = 2048
LINE = "the barge carries timber down the river. "
FIELDS = {"instructions": "Work.", "tools": [{"type": "function", "name": "f", "parameters": CITY}]}


def message(role, text, **more):
    return {"role": role, "content": [text_part(text)]} | more


def step(number, size=30):
    """An assistant message with two tool calls, and their results."""
    calls = [{"id": f"{number}{side}"} for side in "ab"]
    results = [message("tool", "r" * size, tool_call_id=call["id"]) for call in calls]
    return [message("assistant", "", tool_calls=calls), *results]


def length(messages):
    return sum(5 + len(part["text"]) for each in messages for part in each["content"])


def fit(messages, room=200, count=length):
    return _fit_messages(messages, count, CONTEXT, room, min(room, CONTEXT // 4))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
@pytest.mark.parametrize("users", [1.0, 0.5, 0.0], ids=["chat", "mixed", "one task"])
def test_a_growing_conversation_stays_valid_and_mostly_keeps_its_prefix(seed, users):
    rng = random.Random(seed)
    history = [message("system", "Work."), message("user", "?")]
    prompts = []
    for number in range(150):
        if rng.random() < users:
            history += [
                message("assistant", "a" * rng.randrange(90)),
                message("user", f"{number}?"),
            ]
        else:
            history += step(number, rng.randrange(60))
        prompts.append(kept := list(fit(history)))
        assert min(length(history), CONTEXT // 4) <= length(kept) <= CONTEXT - 200
        assert [kept[0], kept[-1]] == [history[0], history[-1]]
        assert kept[1]["role"] == "user"
        assert next(m for m in reversed(history) if m["role"] == "user") in kept
        calls = [call["id"] for each in kept for call in each.get("tool_calls", ())]
        assert calls == [each["tool_call_id"] for each in kept if each["role"] == "tool"]
    extended = [later[: len(earlier)] == earlier for earlier, later in pairwise(prompts)]
    assert extended.count(True) > 0.75 * len(extended)


def test_a_call_is_not_split_from_its_result_at_a_user_message():
    called, *results = step(0)
    history = [message("user", "a" * 1900), called, message("user", "Hurry."), *results]
    assert called in fit(history)


def test_the_oldest_of_consecutive_user_messages_are_dropped():
    history = [message("user", f"Note {number}.") for number in range(900)]
    kept = fit(history)
    assert 50 < len(kept) < 200
    assert kept == history[-len(kept) :]


def test_truncation_takes_linear_work():
    history = [message(role, "a" * 40) for role in ("user", "assistant") * 20_000 + ("user",)]
    counted = []
    fit(history, count=lambda messages: counted.append(len(messages)) or length(messages))
    assert sum(counted) < 3 * len(history)


def test_a_last_result_that_is_too_long_loses_its_middle():
    called, short, long = step(0)
    long["content"] = [text_part("Head" + "." * 9000 + "tail")]
    history = [message("system", "s" * 900), message("user", "Why?"), called, short, long]
    *same, cut = kept = fit(history)
    assert same == history[:-1]
    text = cut["content"][0]["text"]
    assert (text[:4], text.count(ELLIPSIS), text[-4:]) == ("Head", 1, "tail")
    assert CONTEXT - 400 < length(kept) <= CONTEXT - 200


def test_max_tokens_near_the_context_length_drops_no_history():
    history = [message(role, "a" * 40) for role in ("user", "assistant") * 5 + ("user",)]
    assert fit(history, room=CONTEXT) == history


@pytest.mark.parametrize("limit", [24, pytest.param(1200, marks=pytest.mark.full)])
def test_the_prompt_is_the_instructions_the_tools_and_the_last_turns(agent_server, limit):
    def send(path, items, **more):
        body = FIELDS | {"input": items, "max_output_tokens": limit} | more
        return agent_server.post(path, body, headers=HEADERS).json

    items = [
        {"role": ("user", "assistant")[i % 2], "content": f"{i}: {LINE * 3}"} for i in range(99)
    ]
    usage = send(PATH, items, truncation="auto", ignore_eos=True, seed=0)["usage"]
    assert usage["output_tokens"] == limit
    counts = [send(f"{PATH}/input_tokens", items[i:])["input_tokens"] for i in range(0, 99, 2)]
    assert usage["input_tokens"] in counts
    assert usage["input_tokens"] > (CONTEXT - limit) / 3
    counted = send(f"{PATH}/input_tokens", items, truncation="auto")
    assert counted["input_tokens"] == usage["input_tokens"]


def test_one_long_text_is_cut_but_long_instructions_are_refused(agent_server):
    body = {"truncation": "auto", "max_output_tokens": 24, "ignore_eos": True}
    reply = agent_server.post(PATH, body | {"input": LINE * 9000}, headers=HEADERS)
    assert reply.json["usage"]["output_tokens"] == 24
    call = {"type": "function_call", "call_id": "1", "name": "f"}
    body["input"] = [
        {"role": "user", "content": "Write it."},
        call | {"arguments": json.dumps({"text": LINE * 900})},
        {"type": "function_call_output", "call_id": "1", "output": "Written."},
    ]
    usage = agent_server.post(PATH, body, headers=HEADERS).json["usage"]
    assert (usage["input_tokens"] > CONTEXT / 2, usage["output_tokens"]) == (True, 24)
    body |= {"input": "a", "instructions": LINE * 900}
    reply = agent_server.post(PATH, body, headers=HEADERS)
    assert (reply.status, "prompt is too long" in reply.text) == (400, True)


@pytest.mark.full
def test_images_are_dropped_with_their_turns(tiny):
    items = []
    for number in range(24):
        image = {"type": "input_image", "image_url": data_url(noise(8, 8, number))}
        items += [{"role": "user", "content": [image]}, {"role": "assistant", "content": "Seen."}]
    body = {"max_output_tokens": 8, "ignore_eos": True, "temperature": 0}
    with Server(tiny("gemma3"), "--max-model-len", 256) as server:
        kept = server.ask(PATH, body | {"input": items[:-1], "truncation": "auto"})
        first = next(
            index
            for index in range(len(items) - 2, 0, -2)
            if server.ask(f"{PATH}/input_tokens", {"input": items[index:-1]})["input_tokens"]
            == kept["usage"]["input_tokens"]
        )
        same = server.ask(PATH, body | {"input": items[first:-1]})
    assert kept["usage"]["output_tokens"] == 8
    assert kept["output"][0]["content"] == same["output"][0]["content"]
