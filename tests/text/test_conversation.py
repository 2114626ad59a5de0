"""Chat templates, and the adaptation of conversations to what each template accepts."""

import codecs
import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from stoker.errors import CheckpointError, RequestError, UsageError
from stoker.text.conversation import TemplateAdapter
from stoker.text.template import ChatTemplate, TemplateFailed, load_template

PLAIN = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
READS_PARTS = (
    "{% for m in messages %}{% for p in m.content %}<{{ p.text }}>{% endfor %}{% endfor %}"
)
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != loop.index0 is even %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.role }}:{{ m.content }}]"
    "{% endfor %}"
)
DROPS_ROLES = (
    "{% for m in messages %}{% if m.role in ['user', 'assistant', 'observation'] or loop.first %}"
    "[{{ m.role }}:{{ m.content }}]{% endif %}{% endfor %}"
)


def render(source, *turns, content_format="auto", **options):
    messages = [{"role": role, "content": content} for role, content in turns]
    return TemplateAdapter(ChatTemplate(source, {}), content_format).render(messages, {}, **options)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_templates_have_the_helpers_that_transformers_gives_them():
    source = """
    {% for m in messages %}
        {% if m.role == 'tool' %}{% continue %}{% endif %}
        {% generation %}{{ m | tojson }}{% endgeneration %}
    {% endfor %}
    {{ bos_token }}{{ tools | tojson(indent=2) }}{{ documents }}{{ strftime_now('%Y') | length }}
    """
    messages = [{"role": "user", "content": "<é>"}, {"role": "tool", "content": "x"}]
    tools = [{"z": 1, "a": "'"}]
    expected = render_jinja_template([messages], tools, chat_template=source, bos_token="<s>")[0][0]
    assert ChatTemplate(source, {"bos_token": "<s>"}).render(messages, tools=tools) == expected


@pytest.mark.parametrize(
    ("source", "turns", "expected"),
    [
        (PLAIN, [("developer", "a"), ("user", parts("b", "c"))], "[system:a][user:b\nc]"),
        (
            PLAIN,
            [("assistant", None), ("tool", parts("a")), ("user", [])],
            "[assistant:][tool:a][user:]",
        ),
        ("{# developer #}" + PLAIN, [("developer", "a")], "[developer:a]"),
        (READS_PARTS, [("system", "a"), ("user", parts("b", "c"))], "<a><b><c>"),
        (ALTERNATING, [("system", "a"), ("user", "b"), ("user", "c")], "[user:a\n\nb\n\nc]"),
        (
            DROPS_ROLES,
            [("system", "a"), ("user", "b"), ("developer", "c")],
            "[system:a\n\nc][user:b]",
        ),
        (DROPS_ROLES, [("user", "a"), ("tool", "b")], "[user:a][observation:b]"),
    ],
)
def test_no_text_is_lost_whatever_the_template_takes(source, turns, expected):
    assert render(source, *turns) == expected


def test_a_final_message_can_be_continued():
    turns = [("user", "a"), ("assistant", "a ")]
    assert render(PLAIN, *turns, continue_final=True) == "[user:a][assistant:a "


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ('{"a": 1}', {"a": 1}),
        ({"a": 1}, {"a": 1}),
        ("", {}),
        (None, {}),
        ('{"a": "\\ud83d"}', {"a": "\ufffd"}),
        ('{"a', {"arguments": '{"a'}),
    ],
)
def test_earlier_tool_calls_always_have_a_mapping_of_arguments(given, seen):
    template = ChatTemplate("{{ messages[0].tool_calls[0].function.arguments | tojson }}", {})
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": given}}]}
    assert json.loads(TemplateAdapter(template, "auto").render([message], {})) == seen


@pytest.mark.parametrize(
    ("source", "turn", "words"),
    [
        (ALTERNATING, ("assistant", "a"), "Roles must alternate"),
        ("{{ messages.clear() }}", ("user", "a"), "unsafe"),
        (PLAIN, ("user", [{"type": "image_url", "image_url": {}}]), r"content\[0\].*does not take"),
        (PLAIN, ("user", [{"type": "text", "text": 5}]), "must be a string"),
        (PLAIN, ("user", 5), r"messages\[0\].content"),
        (PLAIN, (None, "a"), r"messages\[0\].role"),
    ],
)
def test_what_cannot_be_rendered_is_the_clients_error(source, turn, words):
    with pytest.raises(RequestError, match=words):
        render(source, turn)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_template_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "chat_template.jinja").write_bytes(codecs.encode("é\r\n{{ 1 }}\r\n", encoding))
    assert load_template(tmp_path, {}).render([]) == "é\n1"


def test_parallel_calls_are_split_for_a_template_that_takes_one():
    source = (
        "{% for m in messages %}{% if m.tool_calls | length > 1 %}{{ raise_exception('One') }}"
        "{% endif %}[{{ m.content }}{{ m.tool_calls[0].id if m.tool_calls }}]{% endfor %}"
    )
    message = {"role": "assistant", "content": "a", "tool_calls": [{"id": 1}, {"id": 2}]}
    assert TemplateAdapter(ChatTemplate(source, {}), "auto").render([message], {}) == "[a1][2]"


def test_a_small_value_cannot_render_as_a_huge_text():
    tools = [0] * 100_000
    for _ in range(100):
        tools = [tools]
    with pytest.raises(TemplateFailed, match="longer than"):
        ChatTemplate("{{ tools | tojson(indent=4) }}", {}).render([], tools=tools)


def test_a_broken_template_names_its_line(tmp_path):
    with pytest.raises(UsageError, match="line 2"):
        load_template(tmp_path, {}, "a\n{% for %}")
    (tmp_path / "chat_template.jinja").write_text("a\n{% for %}")
    with pytest.raises(CheckpointError, match="line 2"):
        load_template(tmp_path, {})


@pytest.mark.parametrize(("shown", "reminders"), [("", 2), ("{{ tools }}", 0)])
def test_only_the_fallback_tool_prompt_adds_a_reminder_after_results(shown, reminders):
    source = shown + "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    chat = TemplateAdapter(ChatTemplate(source, {}), "auto")
    tools = {"tools": [{"type": "function", "function": {"name": "f"}}]}
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 2}
    turn = [called, *[{"role": "tool", "content": "9"}] * 2]
    first, second = (
        chat.render([{"role": "user", "content": "a"}, *turn * n], tools, may_call=True)
        for n in (1, 2)
    )
    assert second.count("if you now can") == reminders
    assert second.startswith(first)


def test_a_template_s_work_and_text_are_bounded_by_the_size_of_its_input():
    scanning = (
        "{% for a in messages %}{% for b in messages if b.role == 'x' %}{% endfor %}.{% endfor %}"
    )
    template = ChatTemplate(scanning, {})
    assert template.render([{"role": "user", "content": "a" * 150}] * 500) == "." * 500
    with pytest.raises(TemplateFailed, match="too much work"):
        template.render([{"role": "user"}] * 1200)

    deep = [1] * 8000
    for _ in range(100):
        deep = [deep]
    with pytest.raises(TemplateFailed, match="longer than"):
        ChatTemplate("{{ tools | tojson(indent=4) }}", {}).render([], tools=deep)


@pytest.mark.parametrize("source", [PLAIN, PLAIN.replace("m.content", "m.content | trim")])
@pytest.mark.parametrize("prefill", ["It is ", "It is\n\n", " It is"])
def test_a_prefill_ends_as_in_transformers(source, prefill):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": prefill}]
    expected = render_jinja_template([messages], chat_template=source, continue_final_message=True)
    turns = [tuple(message.values()) for message in messages]
    assert render(source, *turns, continue_final=True) == expected[0][0]


SHOWS_ALL = (
    "{% for m in messages %}[{{ m.reasoning_content }}|{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}]{% endfor %}"
)
REASONING_PART = {"type": "thinking", "thinking": "Hm."}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ({"role": "assistant", "content": None, "refusal": "No."}, "[|No.]"),
        ({"role": "assistant", "content": "Well.", "refusal": "No."}, "[|Well.\nNo.]"),
        ({"role": "assistant", "content": [REASONING_PART, *parts("Four.")]}, "[Hm.|Four.]"),
        ({"role": "assistant", "content": [REASONING_PART | {"thinking": parts("Hm.")}]}, "[Hm.|]"),
        ({"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]}, "[|]"),
        ({"role": "tool", "content": [{"type": "tool_reference", "name": "f"}]}, "The tool f can"),
        ({"role": "tool", "content": [{"type": "image_url", "image_url": {}}]}, "cannot see"),
        ({"role": "tool", "content": [{"type": "file", "file": {}}]}, "A file"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "cannot see"),
        ({"role": "user", "content": [{"type": "novel"}]}, "A part of type 'novel'"),
        (
            {"role": "assistant", "tool_calls": [{"custom": {"name": "f", "input": "ls"}}]},
            '{"name": "f", "arguments": {"input": "ls"}}',
        ),
    ],
)
def test_no_content_of_an_earlier_message_is_refused(message, expected):
    chat = TemplateAdapter(ChatTemplate(SHOWS_ALL, {}), "auto")
    later = [{"role": "assistant", "content": "So."}, {"role": "user", "content": "Go on."}]
    assert expected in chat.render([message, *later], {})


WANTS_ANSWERS = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if (m.role == 'user') == (loop.index is even) or not m.content %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}" + SHOWS_ALL
)
CALLED = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}


@pytest.mark.parametrize(
    "between",
    [
        [CALLED, {"role": "tool", "content": "Result", "tool_call_id": "1"}],
        [CALLED],
        [{"role": "assistant", "content": [REASONING_PART]}],
    ],
)
def test_a_user_may_speak_again_before_the_assistant_has_answered(between):
    messages = [{"role": "user", "content": "Go."}, *between, {"role": "user", "content": "Stop."}]
    strict, lax = (TemplateAdapter(ChatTemplate(s, {}), "auto") for s in (WANTS_ANSWERS, SHOWS_ALL))
    assert strict.render(messages, {}).endswith("|[No answer.]][|Stop.]")
    assert "No answer" not in lax.render(messages, {})


def test_a_template_that_reads_only_the_first_message_takes_only_one_turn():
    source = "{{ messages[0].content }}"
    assert render(source, ("user", "a")) == "a"
    with pytest.raises(RequestError, match="after the first turn"):
        render(source, ("user", "a"), ("assistant", "b"), ("user", "c"))


def test_a_template_may_change_its_own_list_but_not_an_input():
    source = "{% set q = [] %}{{ q.append(1) or q.append(2) or q.pop(0) }}{{ q }}"
    assert render(source, ("user", "a")) == "1[2]"
    with pytest.raises(RequestError, match="unsafe"):
        render("{{ messages.pop() }}", ("user", "a"))


def test_thinking_parts_reach_a_template_that_reads_them():
    source = (
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}<{{ p.type }}:{{ p[p.type] }}>{% endfor %}{% endif %}{% endfor %}"
    )
    content = [{"type": "thinking", "thinking": "Hm."}, *parts("b")]
    assert render(source, ("user", "a"), ("assistant", content)) == "a<thinking:Hm.><text:b>"
