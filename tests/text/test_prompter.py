"""Which template renders a request, with which variables, and how its output is taken to begin."""

import json

import pytest
from transformers import AutoTokenizer

from stoker.api.chat_prompt import ChatPrompter, Conversation
from stoker.config import ChatConfig
from stoker.errors import RequestError, UsageError
from stoker.text.template import load_template
from tests.support.tiny import write_tokenizer

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
WITH_TOOLS = "{{ tools | tojson }} Call in <tool_call><arg_key>." + TURNS
ASK = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def prompter(folder, template=None, **config):
    config = ChatConfig(template=template, **config)
    return ChatPrompter(config, None, load_template(folder, {}, template))


@pytest.mark.parametrize("as_files", [False, True])
def test_a_request_with_tools_gets_the_tool_use_template(tmp_path, as_files):
    write_tokenizer(tmp_path, True)
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    oracle.chat_template = {"default": TURNS, "tool_use": WITH_TOOLS}
    oracle.save_pretrained(tmp_path, save_jinja_files=as_files)
    assert (tmp_path / "additional_chat_templates").exists() == as_files
    for tools in (TOOLS, []):
        prompt = prompter(tmp_path).prompt(Conversation(messages=ASK, tools=tools))
        assert prompt.text == oracle.apply_chat_template(ASK, tools=tools or None, tokenize=False)
        assert (prompt.calls.__name__ == "Glm45") == bool(tools)


@pytest.mark.parametrize(
    "saved",
    [TURNS, {"chat_template": TURNS}, {"chat_template": [{"name": "default", "template": TURNS}]}],
)
def test_an_operator_s_template_may_be_within_json(tmp_path, saved):
    chat = prompter(tmp_path, json.dumps(saved, indent=2))
    assert chat.render(Conversation(messages=ASK)) == "[user:Hi]"


@pytest.mark.parametrize("damaged", ["{%s,}", "// Mine\n{%s}", "```json\n{%s}\n```", "{%s"])
def test_damaged_json_is_not_taken_for_jinja(tmp_path, damaged):
    with pytest.raises(UsageError, match=r"not valid JSON.*line"):
        prompter(tmp_path, damaged % f'"chat_template": "{TURNS}"')


@pytest.mark.parametrize(
    "source",
    [
        "404: Not Found",
        "<html><body>Sign in</body></html>",
        '{"error": "Entry not found"}',
        "{{ system }}{{ prompt }}",
        TURNS.replace("m.content", "m.value"),
    ],
)
def test_a_template_that_drops_the_user_s_words_is_refused(tmp_path, source):
    with pytest.raises(UsageError, match="--chat-template"):
        prompter(tmp_path, source)

    (tmp_path / "chat_template.jinja").write_text(source)
    own = prompter(tmp_path)  # Completions still work.
    with pytest.raises(RequestError, match="leaves out what the user says"):
        own.render(Conversation(messages=ASK))


@pytest.mark.parametrize(
    ("asked", "seen"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh"), ("none", "")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(tmp_path, asked, seen):
    source = (
        "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}"
        "{{ raise_exception('Unexpected effort') }}{% endif %}{{ reasoning_effort }}" + TURNS
    )
    chat = prompter(tmp_path, source)
    assert chat.render(Conversation(messages=ASK, reasoning_effort=asked)) == f"{seen}[user:Hi]"
    with pytest.raises(RequestError, match="Unexpected effort"):
        chat.render(Conversation(messages=ASK, chat_template_kwargs={"reasoning_effort": "high"}))


OPENS = TURNS + "{{ '<think>' if enable_thinking }}"
CLOSES = TURNS + "{{ '<think></think>' if enable_thinking is false }}"


@pytest.mark.parametrize(
    ("source", "parser", "variables", "opened"),
    [
        (OPENS, None, {"enable_thinking": True}, True),
        (OPENS, "qwen3", {"enable_thinking": None}, False),
        (OPENS, "qwen3", {}, False),
        (CLOSES, None, {}, False),
        (CLOSES, "qwen3", {}, True),
        (CLOSES, "qwen3", {"enable_thinking": None}, False),
        (CLOSES, "qwen3", {"enable_thinking": False}, None),
        (CLOSES, "deepseek_v3", {}, False),
        (CLOSES, "deepseek_v3", {"thinking": True}, True),
        (TURNS + "[THINK]", None, {}, True),
        (TURNS, "deepseek_r1", {}, True),
        (TURNS, None, {}, None),
    ],
)
def test_whether_the_output_begins_within_reasoning(tmp_path, source, parser, variables, opened):
    chat = prompter(tmp_path, source, reasoning_format=parser)
    thinking = chat.prompt(Conversation(messages=ASK, chat_template_kwargs=variables)).thinking
    assert (thinking and thinking.opened) == opened


def test_null_keeps_the_server_s_default(tmp_path):
    chat = prompter(tmp_path, CLOSES, template_kwargs={"enable_thinking": False})
    body = Conversation(messages=ASK, chat_template_kwargs={"enable_thinking": None})
    assert chat.render(body).endswith("<think></think>")
