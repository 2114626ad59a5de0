"""Routing, vLLM's smaller routes, and the 404s for those that Stoker does not implement."""

import json
import re
from pathlib import Path

import pytest

from stoker.api.app import ROUTES
from tests.support import script
from tests.support.images import noise, part, question, text
from tests.support.server import CHAT, COMPLETIONS, Server

BATCH = "/v1/chat/completions/batch"
LINES = Path(__file__).with_name("vllm_routes.txt").read_text().splitlines()[1:]


def user(content):
    return [{"role": "user", "content": content}]


def assert_answered_as_by_chat(server, conversations, fields, **options):
    response = server.post(BATCH, fields | {"messages": conversations}, **options)
    assert response.status == 200, response.text
    alone = [server.post(CHAT, fields | {"messages": c}, **options).json for c in conversations]
    batch = response.json
    assert batch["object"] == "chat.completion"
    assert batch["choices"] == [each["choices"][0] | {"index": i} for i, each in enumerate(alone)]
    for key in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert batch["usage"][key] == sum(each["usage"][key] for each in alone)
    return batch


def test_every_route_of_vllm_is_served_or_refused_by_name(server):
    for method, path in map(str.split, LINES):
        if method not in ROUTES.get(path, ()):
            response = server.request(method, path, {} if method == "POST" else None)
            assert response.status == 404, path
            assert re.search(rf"{path} is not supported\. \S", response.json["error"]["message"])


@pytest.mark.parametrize(
    ("method", "path", "status", "words"),
    [
        ("GET", "/v1/models/", 200, '"object":"list"'),
        ("GET", "/version//", 200, '"version"'),
        ("HEAD", "/v1/models", 200, ""),
        ("GET", "/version%0A", 404, "does not exist"),
        ("GET", "/v1/nothing/", 404, "The route /v1/nothing/ does not exist. Stoker has /v1/"),
        ("POST", "/v1/embeddings/", 404, "is not supported"),
        ("GET", "/v1/responses/render", 404, "is not supported"),
        ("GET", "/v1/responses/resp_a/", 404, "The response `resp_a` is not stored"),
        ("GET", "/v1/responses/input_tokens", 405, "takes POST, not GET"),
        ("PUT", "/v1/responses/resp_a", 405, "takes GET or DELETE, not PUT"),
        ("GET", "/v1/messages/", 405, '{"type":"error"'),
    ],
)
def test_routing(server, method, path, status, words):
    response = server.request(method, path)
    assert response.status == status
    assert words in response.text


def test_cors_is_off_by_default(server):
    origin = {"Origin": "http://page.test"}
    asking = origin | {"Access-Control-Request-Method": "POST"}
    responses = (
        server.get("/v1/models", headers=origin),
        server.request("OPTIONS", CHAT, headers=asking),
    )
    for response in responses:
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body"), [(CHAT, {"messages": user("a")}), (COMPLETIONS, {"prompt": "a"})]
)
def test_invocations_answers_as_the_route_that_its_body_is_for(server, route, body, stream):
    body = body | {"max_tokens": 4, "seed": 1, "stream": stream}
    direct = server.ask(route, body)
    invoked = server.ask("/invocations", body)
    pairs = zip(direct, invoked, strict=True) if stream else [(direct, invoked)]
    for expected, found in pairs:
        assert (found["object"], found["choices"]) == (expected["object"], expected["choices"])


def test_invocations_names_what_it_takes(server):
    response = server.post("/invocations", {"inputs": "a"})
    assert response.status == 400
    assert "neither messages nor prompt" in response.text


@pytest.mark.full
def test_tokenizer_info_agrees_with_transformers(real_server, real_model):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(real_model)
    info = real_server.get("/tokenizer_info").json
    for key in ("bos_token", "eos_token", "pad_token", "chat_template", "model_max_length"):
        assert info[key] == getattr(theirs, key)
    assert info["added_tokens_decoder"][str(theirs.eos_token_id)] == theirs.eos_token
    assert info["tokenizer_class"] == "GPT2Tokenizer"
    assert str(real_model) not in json.dumps(info)


def test_tokenizer_info_has_the_operators_template(agent_server):
    info = agent_server.get("/tokenizer_info", headers=script.HEADERS).json
    assert info["chat_template"] == script.TEMPLATE


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True, "top_logprobs": 2, "return_token_ids": True},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"stop": ["e"], "echo": True, "add_generation_prompt": False},
    ],
)
def test_a_batch_answers_each_conversation_as_chat_does(server, fields):
    conversations = [user("one " * count) for count in (1, 40, 3, 1)]
    assert_answered_as_by_chat(
        server, conversations, fields | {"max_completion_tokens": 9, "seed": 3}
    )


def test_a_batch_whose_replies_begin_inside_and_after_their_reasoning(agent_server):
    begun = ("<think>so", "<think>so</think>well", "<think>hm")
    conversations = [[*user("a"), {"role": "assistant", "content": each}] for each in begun]
    fields = {"continue_final_message": True, "max_tokens": 5, "seed": 1}
    batch = assert_answered_as_by_chat(agent_server, conversations, fields, headers=script.HEADERS)
    assert [bool(each["message"]["reasoning"]) for each in batch["choices"]] == [True, False, True]
    assert batch["usage"]["completion_tokens_details"] == {"reasoning_tokens": 10}


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"messages": []}, 400, "messages is empty"),
        ({"messages": [user("a"), []]}, 400, "In messages[1]: messages is empty"),
        ({"messages": user("a")}, 400, "Invalid messages"),
        ({"messages": [user("a")] * 1025}, 400, "1,025 conversations"),
        ({"messages": [user("a"), user("a " * 3000)]}, 400, "messages[1]: The prompt is too long"),
        ({"messages": [user("a")] * 1000, "user": "a" * 20_000}, 413, "once for each"),
        ({"stream": True}, 400, "stream is not supported in a batch"),
        ({"n": 2}, 400, "n is not supported in a batch"),
        ({"model": "other"}, 404, "does not exist"),
    ],
)
def test_a_bad_batch_is_refused(server, fields, status, message):
    response = server.post(BATCH, {"messages": [user("a")]} | fields)
    assert (response.status, message in response.text) == (status, True), response.text


@pytest.mark.full
def test_a_batch_with_images_on_a_server_with_restrictive_flags(tiny):
    flags = ["--max-model-len", 1024, "--limit-mm-per-prompt.image", 3]
    flags += ["--no-trust-request-mm-kwargs", "--no-enable-tokenizer-info-endpoint"]
    one, other = part(noise(56, 56)), part(noise(30, 40))
    conversations = [user([one, text("a")]), user("b"), user([other, one])]
    with Server(tiny("gemma3"), *flags) as server:
        assert_answered_as_by_chat(
            server, conversations, {"max_tokens": 3, "seed": 1, "logprobs": True}
        )
        assert "has 6 images" in server.post(BATCH, {"messages": conversations * 2}).text

        kwargs = {"mm_processor_kwargs": {"do_pan_and_scan": True}}
        for route, body in ((CHAT, question(one)), (BATCH, {"messages": conversations})):
            assert "--trust-request-mm-kwargs" in server.post(route, body | kwargs).text
        assert server.get("/tokenizer_info").status == 404
