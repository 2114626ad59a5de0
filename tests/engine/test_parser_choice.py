"""Which parsers a template and the flags choose, what is logged, and what stops the start."""

import logging

import pytest

from stoker.config import ChatConfig
from stoker.engine.chat.renderer import ChatRenderer, Conversation
from stoker.errors import UsageError
from stoker.text.template import ChatTemplate
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_parsers import TOOL_PARSERS
from stoker.text.tool_parsers.format_base import FormatToolParser
from stoker.text.tool_parsers.json_parsers import HermesListToolParser
from tests.support.call_templates import TEMPLATES, make_template
from tests.support.tiny import write_json, write_tokenizer
from tests.text.test_response_template import OBJECT, make_entry

HERMES = TEMPLATES["object"].replace("act>", "tool_call>")
NO_CALLS = make_template("")
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def render(source, variables=None, tokenizer=None, **flags):
    renderer = ChatRenderer(ChatConfig(**flags), tokenizer, ChatTemplate(source, {}))
    messages = [{"role": "user", "content": "Hi"}]
    conversation = Conversation(
        messages=messages, tools=TOOLS, chat_template_kwargs=variables or {}
    )
    return renderer.render_prompt(conversation)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (TEMPLATES["xml"], None),
        (TEMPLATES["xml"], "new_model"),
        (HERMES, "template"),
        # It has the tags by which qwen3_coder is detected, within others.
        (TEMPLATES["padded_xml"].replace("fn", "function").replace("arg=", "parameter="), None),
    ],
)
def test_the_derived_parser_needs_no_fallback_prompt(source, name):
    prompt = render(source, tool_call_parser=name)
    assert issubclass(prompt.tool_parser, FormatToolParser)
    assert "To call tools" not in prompt.text


@pytest.mark.parametrize("name", [None, "hermes"])
def test_nothing_is_derived_for_a_parser_of_our_own(monkeypatch, name):
    monkeypatch.delattr("stoker.text.derive.FormatFinder.find_calls")
    monkeypatch.delattr("stoker.text.derive.FormatFinder.find_markers")
    prompt = render(HERMES, tool_call_parser=name, reasoning_parser="qwen3")
    assert prompt.tool_parser is TOOL_PARSERS["hermes"]


def test_without_a_name_a_failed_check_gives_the_fallback_prompt(caplog):
    with caplog.at_level(logging.INFO):
        prompt = render(NO_CALLS)
    assert prompt.tool_parser is HermesListToolParser
    assert "To call tools" in prompt.text
    assert "does not render tool calls" in caplog.text


def test_each_unknown_name_gets_one_line(caplog):
    with caplog.at_level(logging.INFO):
        render(TEMPLATES["xml"], tool_call_parser="new_calls", reasoning_parser="new_thoughts")
    calls, thoughts = caplog.messages
    assert "no parser named new_calls" in calls
    assert "no parser named new_thoughts" in thoughts
    assert "'<muse>' and '</muse>'" in thoughts


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            {"tool_call_parser": "hermez"},
            r"does not render tool calls\. Did you mean hermes\? Pass",
        ),
        ({"tool_call_parser": "step3"}, r"step3: .* does not render tool calls\. Pass"),
        ({"tool_call_parser": "template"}, r"no parser can be derived.* calls\. Pass"),
        ({"reasoning_parser": "qwen_3"}, r"no markers of reasoning\. Did you mean qwen3\?"),
    ],
)
def test_a_name_whose_check_fails_stops_the_start(flags, message):
    with pytest.raises(UsageError, match=message):
        render(NO_CALLS, **flags)


@pytest.mark.parametrize(("tag", "is_removed"), [("</say>", True), ("<|end|>", False)])
def test_an_end_marker_is_removed_unless_it_is_a_special_token(tmp_path, tag, is_removed):
    write_tokenizer(tmp_path)
    prompt = render(make_template("", end=f"{tag}</s>"), tokenizer=Tokenizer(tmp_path))
    assert (prompt.answer_markers is not None) == is_removed


def test_the_tokenizers_response_template_is_used(tmp_path, caplog):
    write_tokenizer(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", {"response_template": make_entry(OBJECT)})
    with caplog.at_level(logging.INFO):
        prompt = render(NO_CALLS, tokenizer=Tokenizer(tmp_path), tool_call_parser="hf")
    assert (prompt.tool_parser.call_format.opening, prompt.reasoning.end_marker) == (
        "<act>",
        "</hm>",
    )
    assert "derived from the tokenizer's response_template" in caplog.text


OPENED_ONLY = make_template("", text="{{ m.content.split('</hm>')[-1] }}", prompt="<hm>\n")
OFF = {"enable_thinking": False}


@pytest.mark.parametrize(
    ("source", "variables", "expected"),
    [
        (TEMPLATES["object"], {}, ("<muse>", "</muse>", False)),
        (TEMPLATES["xml"], {}, ("<muse>", "</muse>", True)),
        (TEMPLATES["xml"], OFF, None),
        (TEMPLATES["channels"], {}, ("<|lane|>muse<|text|>", "<|next|><|turn|>assistant:", False)),
        (OPENED_ONLY, {}, ("<hm>", "</hm>", True)),
        (HERMES, {}, ("<muse>", "</muse>", False)),
    ],
    ids=["written", "opened", "closed", "header", "opened_only", "own_tool_parser"],
)
def test_reasoning_markers_are_derived(source, variables, expected):
    found = render(source, variables, reasoning_parser="template").reasoning
    assert (found and (found.start_marker, found.end_marker, found.starts_in_reasoning)) == expected
