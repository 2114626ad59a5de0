"""Tool calls on real weights, from a model whose template ignores tools."""

import json

import pytest

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("text", "name", "age"),
    [
        ("John is 30", "John", 30),
        ("Extract: Maria, 52 years old.", "Maria", 52),
    ],
)
def test_a_small_model_does_not_copy_the_example(real_server, text, name, age):
    function = {"name": "final_result", "description": "The final response.", "parameters": PERSON}
    body = {"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 48}
    body |= {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    message = real_server.ask("/v1/chat/completions", body)["choices"][0]["message"]
    assert json.loads(message["tool_calls"][0]["function"]["arguments"]) == {
        "name": name,
        "age": age,
    }
