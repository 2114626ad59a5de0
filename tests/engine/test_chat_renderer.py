"""Which template renders a request, with which variables, and whether reasoning follows."""

import json

import pytest
from transformers import AutoTokenizer

from stoker.config import ChatConfig
from stoker.engine.chat.renderer import ChatRenderer, Conversation
from stoker.errors import RequestError, UsageError
from stoker.text.template import load_template
from stoker.text.tool_parsers import TOOL_PARSERS
from stoker.text.tool_parsers.tool import ToolCall
from tests.support.tiny import write_json, write_tokenizer

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
WITH_TOOLS = "{{ tools | tojson }} Call in <tool_call><arg_key>." + TURNS
MESSAGES = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def make_renderer(directory, template=None) -> ChatRenderer:
    return make_configured_renderer(directory, ChatConfig(chat_template=template))


def make_configured_renderer(directory, config: ChatConfig) -> ChatRenderer:
    return ChatRenderer(config, None, load_template(directory, {}, config.chat_template))


@pytest.mark.parametrize("as_files", [False, True])
def test_a_request_with_tools_gets_the_tool_use_template(tmp_path, as_files):
    write_tokenizer(tmp_path, True)
    (tmp_path / "chat_template.jinja").unlink(missing_ok=True)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    oracle.chat_template = {"default": TURNS, "tool_use": WITH_TOOLS}
    oracle.save_pretrained(tmp_path, save_jinja_files=as_files)
    assert (tmp_path / "additional_chat_templates").exists() == as_files
    for tools in (TOOLS, []):
        prompt = make_renderer(tmp_path).render_prompt(Conversation(messages=MESSAGES, tools=tools))
        assert prompt.text == oracle.apply_chat_template(
            MESSAGES, tools=tools or None, tokenize=False
        )
        assert (prompt.tool_parser is TOOL_PARSERS["glm45"]) == bool(tools)


@pytest.mark.parametrize(
    "saved",
    [TURNS, {"chat_template": TURNS}, {"chat_template": [{"name": "default", "template": TURNS}]}],
)
def test_an_operators_template_may_be_within_json(tmp_path, saved):
    renderer = make_renderer(tmp_path, json.dumps(saved, indent=2))
    assert renderer.render(Conversation(messages=MESSAGES)) == "[user:Hi]"


@pytest.mark.parametrize("damaged", ["{%s,}", "// Mine\n{%s}", "```json\n{%s}\n```", "{%s"])
def test_damaged_json_is_not_taken_for_jinja(tmp_path, damaged):
    with pytest.raises(UsageError, match=r"not valid JSON.*line"):
        make_renderer(tmp_path, damaged % f'"chat_template": "{TURNS}"')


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
def test_a_template_that_drops_the_users_words_is_refused(tmp_path, source):
    with pytest.raises(UsageError, match="--chat-template"):
        make_renderer(tmp_path, source)

    (tmp_path / "chat_template.jinja").write_text(source)
    renderer = make_renderer(tmp_path)  # Completions still work.
    with pytest.raises(RequestError, match="leaves out what the user says"):
        renderer.render(Conversation(messages=MESSAGES))


@pytest.mark.parametrize(
    ("asked", "seen"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh"), ("none", "")],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(tmp_path, asked, seen):
    source = (
        "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}"
        "{{ raise_exception('Unexpected effort') }}{% endif %}{{ reasoning_effort }}" + TURNS
    )
    renderer = make_renderer(tmp_path, source)
    assert (
        renderer.render(Conversation(messages=MESSAGES, reasoning_effort=asked))
        == f"{seen}[user:Hi]"
    )
    with pytest.raises(RequestError, match="Unexpected effort"):
        renderer.render(
            Conversation(messages=MESSAGES, chat_template_kwargs={"reasoning_effort": "high"})
        )


OPENS = TURNS + "{{ '<think>' if enable_thinking }}"
CLOSES = TURNS + "{{ '<think></think>' if enable_thinking is false }}"


@pytest.mark.parametrize(
    ("source", "parser", "variables", "starts_inside"),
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
def test_whether_the_output_begins_within_reasoning(
    tmp_path, source, parser, variables, starts_inside
):
    config = ChatConfig(chat_template=source, reasoning_parser=parser)
    renderer = make_configured_renderer(tmp_path, config)
    reasoning = renderer.render_prompt(
        Conversation(messages=MESSAGES, chat_template_kwargs=variables)
    ).reasoning
    assert (reasoning and reasoning.starts_in_reasoning) == starts_inside


def test_null_keeps_the_servers_default(tmp_path):
    config = ChatConfig(
        chat_template=CLOSES, default_chat_template_kwargs={"enable_thinking": False}
    )
    renderer = make_configured_renderer(tmp_path, config)
    conversation = Conversation(messages=MESSAGES, chat_template_kwargs={"enable_thinking": None})
    assert renderer.render(conversation).endswith("<think></think>")


def make_tool_conversation(**fields):
    function = {"name": "f", "arguments": '{"s": "a", "n": [1]}'}
    call = {"id": "call_a", "type": "function", "function": function}
    messages = [
        {"role": "system", "content": "Be brief."},
        *MESSAGES,
        {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_a", "content": "cold"},
    ]
    return Conversation(messages=messages, tools=TOOLS, **fields)


def test_deepseek_v32_has_a_built_in_template_unless_it_brings_one(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "deepseek_v32"})
    conversation = make_tool_conversation(chat_template_kwargs={"thinking": True})
    prompt = make_renderer(tmp_path).render_prompt(conversation)
    text = prompt.text.replace("\uff5c", "|").replace("\u2581", " ")
    assert text.startswith("<|begin of sentence|>Be brief.\n\n## Tools\n\nTo call")
    assert text.endswith(
        f"<functions>\n{json.dumps(TOOLS[0]['function'])}\n</functions>\n"
        "<|User|>Hi<|Assistant|><think>Hm.</think>\n\n"
        '<|DSML|function_calls>\n<|DSML|invoke name="f">\n'
        '<|DSML|parameter name="s" string="true">a</|DSML|parameter>\n'
        '<|DSML|parameter name="n" string="false">[1]</|DSML|parameter>\n'
        "</|DSML|invoke>\n</|DSML|function_calls><|end of sentence|>\n\n"
        "<function_results>\n<result>cold</result>\n</function_results>\n\n<think>"
    )
    assert prompt.tool_parser is TOOL_PARSERS["deepseek_v32"]
    assert prompt.reasoning.starts_in_reasoning

    (tmp_path / "chat_template.jinja").write_text(TURNS)
    assert make_renderer(tmp_path).render(Conversation(messages=MESSAGES)) == "[user:Hi]"


def test_kimis_ids_name_the_tool_and_count_through_the_conversation(tmp_path):
    source = (
        "{{ tools | tojson }}{% for m in messages %}[{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<|tool_calls_section_begin|><|tool_call_begin|>{{ c.id }}"
        "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>"
        "<|tool_calls_section_end|>{% endfor %}]{% endfor %}"
    )
    config = ChatConfig(chat_template=source, tool_call_parser="kimi_k2")
    prompt = make_configured_renderer(tmp_path, config).render_prompt(make_tool_conversation())
    assert prompt.text.count("functions.f:0") == 2
    parser = prompt.tool_parser.make_factory(prompt.tool_config.tools, prompt.num_earlier_calls)()
    output = parser.format_calls([ToolCall("f", {})])
    assert parser.extract_tool_calls_streaming(output, True)[0].id == "functions.f:1"
