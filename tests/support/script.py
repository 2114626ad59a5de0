"""Scripts the output of a tiny model, by constraining it to the text that a test needs."""

import json

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
# This template renders tools, tool calls and reasoning, so a token count reflects them.
TEMPLATE = """\
{%- for tool in tools or [] %}<tool>{{ tool.function | tojson }}</tool>{% endfor %}
{%- for m in messages %}<{{ m.role }}>
{%- if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{{ '<think>' if enable_thinking }}{% endif %}"""
FLAGS = [
    *("--chat-template", TEMPLATE, "--reasoning-parser", "qwen3", "--tool-call-parser", "hermes"),
    *("--default-chat-template-kwargs", '{"enable_thinking": false}'),
    *("--enable-prompt-tokens-details", "--api-key", "key"),
]
HEADERS = {"content-type": "application/json", "x-api-key": "key"}


def call(name, **arguments):
    """Write a tool call in the hermes format."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def force_output(*pieces, **more):
    """Return request fields that force the model to output exactly these pieces."""
    return {"structured_outputs": {"choice": ["".join(pieces)]}, "seed": 0} | more


def thinking(*pieces):
    """Return request fields that force eight random reasoning tokens, and then the pieces."""
    kwargs = {"enable_thinking": True}
    return force_output(*pieces, thinking_token_budget=8, chat_template_kwargs=kwargs)


def count_prompt_tokens(server, messages, tools=()):
    """Count the tokens of the prompt that a chat completion would give the model."""
    body = {"messages": messages, "tools": [{"type": "function", "function": t} for t in tools]}
    return server.post("/tokenize", body, headers=HEADERS).json["count"]


def named_events(response):
    """Parse a stream's events, and check that each one's name is its `type`."""
    assert response.status == 200, response.text
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
