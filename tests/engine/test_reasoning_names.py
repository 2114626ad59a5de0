"""What each --reasoning-parser name splits off, and when a constraint waits for the reasoning."""

from typing import get_args

import pytest

from stoker.config import ChatConfig, Config, ModelConfig, ReasoningParserName
from stoker.engine.chat.constraints import resolve_turn_constraint
from stoker.engine.chat.renderer import ChatRenderer, Conversation
from stoker.engine.chat.turn import ChoiceParser
from stoker.engine.request import ChoiceDelta, Constraint, SamplingFields
from stoker.text.events import Content, Reasoning
from stoker.text.output_parser import OutputParser
from stoker.text.template import ChatTemplate
from stoker.text.tokenizer import Tokenizer
from tests.support.tiny import write_tokenizer

TURNS = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
THINK = ("<think>", "</think>")
MARKERS = dict.fromkeys(get_args(ReasoningParserName), THINK) | {
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "granite": ("Here's my thought process:", "Here is my response:"),
    "mistral": ("[THINK]", "[/THINK]"),
    "seed_oss": ("<seed:think>", "</seed:think>"),
}
del MARKERS["openai_gptoss"]


def render(name, source=TURNS, **variables):
    renderer = ChatRenderer(ChatConfig(reasoning_parser=name), None, ChatTemplate(source, {}))
    messages = [{"role": "user", "content": "Hi"}]
    return renderer.render_prompt(Conversation(messages=messages, chat_template_kwargs=variables))


def parse(prompt, text, split=True, prefix=""):
    """The reasoning and the content of a text that is streamed by characters."""
    output_parser = OutputParser(
        prompt.reasoning, None, split=split, parallel=True, answer_markers=prompt.answer_markers
    )
    parser = ChoiceParser(output_parser, split, prefix, prompt.needs_content)
    deltas = [*(ChoiceDelta(0, each) for each in text), ChoiceDelta(0, finish_reason="stop")]
    events = [event for delta in deltas for event in parser.parse(delta)]
    return tuple("".join(e.text for e in events if isinstance(e, k)) for k in (Reasoning, Content))


@pytest.mark.parametrize("name", MARKERS)
def test_either_the_model_or_the_prompt_opens_the_reasoning(name):
    start, end = MARKERS[name]
    assert parse(render(name), f"{start}Hm.{end}Lima.") == ("Hm.", "Lima.")
    opened = render(name, TURNS + start.replace("'s", " is"))
    assert parse(opened, f"Hm.{end}Lima.") == ("Hm.", "Lima.")
    assert parse(render(name, enable_thinking=False), "Lima.") == ("", "Lima.")


def test_granites_answer_loses_its_tags():
    prompt = render("granite", "{# <think></think> <response></response> #}" + TURNS)
    assert parse(prompt, "<think>Hm.</think><response>Lima.</response>") == ("Hm.", "Lima.")


def test_reasoning_that_stays_in_the_content_gets_its_prefix():
    prompt = render("minimax_m2_append_think", TURNS + "<think>")
    assert parse(prompt, "Hm.</think>Lima.", False, "<think>") == ("", "<think>Hm.</think>Lima.")


@pytest.mark.parametrize(("output", "content"), [("Hm.", "Hm."), ("Hm.</think>Lima.", "Lima.")])
def test_reasoning_alone_is_repeated_as_content_on_request(output, content):
    assert parse(render("nemotron_v3", force_nonempty_content=True), output) == ("Hm.", content)


@pytest.mark.parametrize(
    ("variables", "pattern", "waits"),
    [
        ({}, "a", False),
        ({"enable_thinking": True}, "a", True),
        ({"enable_thinking": True}, "<seed:think>a</seed:think>b", False),
    ],
)
def test_a_model_that_is_asked_to_reason_may_do_so_before_a_constraint(
    tmp_path, variables, pattern, waits
):
    write_tokenizer(tmp_path)
    config = Config(model=ModelConfig(name="m"), chat=ChatConfig(reasoning_parser="seed_oss"))
    prompt = render("seed_oss", **variables)
    constraint = Constraint("regex", pattern, "regex")
    resolved = resolve_turn_constraint(
        prompt, Tokenizer(tmp_path), constraint, SamplingFields(), config
    )
    assert resolved.starts_after_reasoning == waits
