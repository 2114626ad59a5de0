"""/v1/chat/completions, and the small routes beside it."""

import pytest

from tests.support.server import CHAT

HELLO = [{"role": "user", "content": "hello"}]
SEEDED = {"model": "m", "messages": HELLO, "seed": 5, "max_tokens": 30}


def rendered(server, **body):
    """The prompt that the chat template makes of a request."""
    return server.ask("/detokenize", server.ask("/tokenize", body))["prompt"]


def test_chat_is_the_completion_of_the_rendered_prompt(server):
    reply = server.ask(CHAT, SEEDED | {"return_token_ids": True, "return_prompt_text": True})
    (choice,) = reply["choices"]
    completion = server.complete(reply["prompt_token_ids"], seed=5, max_tokens=30)

    assert reply["prompt_text"] == "<s><|start|>user\nhello<|end|>\n<|start|>assistant\n"
    assert reply["prompt_token_ids"] == server.ask("/tokenize", {"messages": HELLO})["tokens"]
    assert (reply["object"], choice["message"]["role"]) == ("chat.completion", "assistant")
    assert choice["message"]["content"] == completion["text"]


def test_the_openai_client_reads_streams_logprobs_and_usage(server):
    chat = server.client().chat.completions
    fields = SEEDED | {"n": 2, "logprobs": True, "top_logprobs": 3}
    whole = chat.create(**fields)
    with chat.stream(
        **fields, stream_options={"include_usage": True}, extra_body={"cache_salt": "s"}
    ) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]

    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        first, *parts = (c.choices[0] for c in chunks[:-1] if c.choices[0].index == choice.index)
        assert (first.delta.role, first.delta.content) == ("assistant", "")
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [
            entry for part in parts for entry in part.logprobs.content
        ] == choice.logprobs.content
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_the_sampled_token_comes_first_in_top_logprobs(server):
    body = SEEDED | {"logprobs": True, "top_logprobs": 2, "logit_bias": {"70": 100}}
    for entry in server.ask(CHAT, body)["choices"][0]["logprobs"]["content"]:
        first, _ = entry.pop("top_logprobs")
        assert first == entry


def test_the_bytes_of_logprobs_spell_the_text(server):
    body = SEEDED | {"logprobs": True, "allowed_token_ids": list(range(256))}
    (choice,) = server.ask(CHAT, body)["choices"]
    spelled = bytes(byte for entry in choice["logprobs"]["content"] for byte in entry["bytes"])
    assert spelled.decode(errors="replace") == choice["message"]["content"]


def test_continuous_usage_stats_count_each_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = SEEDED | {"max_completion_tokens": 3, "stream": True, "stream_options": options}
    chunks = server.ask(CHAT, body | {"ignore_eos": True})
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [0, 1, 2, 3, 3]


def test_without_a_limit_a_reply_may_fill_the_context(server):
    reply = server.ask(CHAT, {"messages": HELLO, "ignore_eos": True})
    assert reply["usage"]["total_tokens"] == 1024


def test_every_piece_of_a_real_history_reaches_the_prompt(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a'}}
    messages = [
        {"role": "user", "name": "x", "content": [{"type": "text", "text": "one"}, "two"]},
        {"role": "user", "content": "three"},
        {"role": "assistant", "tool_calls": [call], "refusal": None},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "four"}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"role": "developer", "content": "five"},
    ]
    text = rendered(server, messages=messages, tools=[])
    assert all(word in text for word in ("one\ntwo", "three", "four", "system\nfive"))
    assert "None" not in text


@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False}])
def test_continuing_and_echoing_the_final_message(server, fields):
    body = {
        "messages": [*HELLO, {"role": "assistant", "content": "the"}],
        "continue_final_message": True,
    }
    assert rendered(server, **body, **fields).endswith("<|start|>assistant\nthe")
    plain, echoed = (server.ask(CHAT, SEEDED | body | {"echo": echo}) for echo in (False, True))
    assert (
        echoed["choices"][0]["message"]["content"]
        == "the" + plain["choices"][0]["message"]["content"]
    )


def test_models_tokenize_health_and_version(server):
    (model,) = server.client().models.list()
    tokens = server.ask("/tokenize", {"prompt": "hello world", "return_token_strs": True})

    assert (model.id, model.max_model_len) == ("m", 1024)
    assert (tokens["count"], tokens["token_strs"]) == (3, ["<s>", "hello", "Ġworld"])
    assert (server.get("/health").status, server.get("/health").text) == (200, "")
    assert server.get("/version").json["version"]
