"""/openapi.json describes every public route, and its schemas agree with the server."""

import json
from pathlib import Path

import jsonschema
import pytest
from anthropic.types.beta import BetaContentBlockParam, BetaToolUnionParam
from openai.types.responses import ResponseInputItemParam, ToolParam

from stoker.api.app import OPEN_PATHS, ROUTES
from tests.support.client_types import examples, members
from tests.support.script import HEADERS
from tests.support.server import CHAT, COMPLETIONS

SAMPLES = json.loads(Path(__file__).with_name("requests.json").read_text())
HELLO = {"role": "user", "content": "Hello."}
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


@pytest.fixture(scope="module")
def document(agent_server):
    """The document, fetched without the key that the server has."""
    response = agent_server.get("/openapi.json")
    assert response.status == 200
    return response.json


def schema_errors(document, path, body):
    content = document["paths"][path]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"] | {"components": document["components"]}
    return [error.message for error in jsonschema.Draft202012Validator(schema).iter_errors(body)]


def first_examples(union):
    return [examples(kind)[0] for kind in members(union)]


def message_with(block):
    return {"max_tokens": 1, "messages": [{"role": "user", "content": [block]}]}


def test_every_public_route_is_described_with_its_need_for_a_key(document):
    public = {path for path in ROUTES if path != "/status" and not path.startswith("/page/")}
    assert set(document["paths"]) == public
    for path, operations in document["paths"].items():
        assert set(operations) == {method.lower() for method in ROUTES[path]}
        for operation in operations.values():
            assert ("security" in operation) == (path not in OPEN_PATHS)


def test_a_server_without_a_key_asks_for_none(server):
    assert "security" not in server.get("/openapi.json").json["paths"][CHAT]["post"]


def test_every_schema_is_valid_and_has_none_of_the_parsers_own_keys(document):
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
        assert not [name for name in schema["properties"] if name.startswith("$")]


def test_the_sample_requests_that_are_served_are_valid(document):
    served = [case for case in SAMPLES if case["expect"] != "reject" and "body" in case]
    assert len(served) > 10
    for case in served:
        assert schema_errors(document, case["route"], case["body"]) == [], case["id"]


def test_what_the_official_clients_send_is_valid(document):
    for item in first_examples(ResponseInputItemParam):
        assert schema_errors(document, RESPONSES, {"input": [item]}) == []
    assert schema_errors(document, RESPONSES, {"tools": first_examples(ToolParam)}) == []
    for block in first_examples(BetaContentBlockParam):
        body = message_with(block) | {"tools": first_examples(BetaToolUnionParam)}
        assert schema_errors(document, MESSAGES, body) == []


@pytest.mark.parametrize(
    ("path", "body", "is_valid"),
    [
        (COMPLETIONS, {"prompt": "a", "max_tokens": 1, "n": None}, True),
        (COMPLETIONS, {"prompt": "a", "temperature": "hot"}, False),
        (CHAT, {"max_tokens": 1}, False),
        (f"{CHAT}/batch", {"messages": [[HELLO]], "max_tokens": 1}, True),
        (f"{CHAT}/batch", {"messages": [HELLO]}, False),
        ("/invocations", {"prompt": "a", "max_tokens": 1}, True),
        ("/invocations", {"messages": [HELLO], "max_tokens": 1}, True),
        ("/tokenize", {"messages": [HELLO]}, True),
        ("/detokenize", {"tokens": "a"}, False),
        (RESPONSES, {"input": [HELLO | {"type": None}], "max_output_tokens": 1}, True),
        (RESPONSES, {"input": [{"type": "hologram"}], "max_output_tokens": 1}, True),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, False),
        (RESPONSES, {"input": [{"role": "user", "content": 1}]}, False),
        (RESPONSES, {"input": "a", "tools": [{"description": "It has no name."}]}, False),
        (RESPONSES, {"input": "a", "store": []}, False),
        (MESSAGES, message_with({"type": "text", "text": "a"}) | {"system": None}, True),
        (MESSAGES, message_with({"type": "tool_result"}), False),
        (MESSAGES, message_with({"type": "image", "source": {"type": "url"}}), False),
        (MESSAGES, {"messages": [HELLO]}, False),
        (f"{MESSAGES}/count_tokens", {"messages": [HELLO]}, True),
    ],
)
def test_the_schema_and_the_server_agree(document, agent_server, path, body, is_valid):
    assert (schema_errors(document, path, body) == []) == is_valid
    assert agent_server.post(path, body, headers=HEADERS).status == (200 if is_valid else 400)
