"""Which part of a finished text is held to the schema."""

from types import SimpleNamespace

import pytest

from stoker.engine.final_check import validations_of
from stoker.messages import Grammar, Guidance, Sampling, Thinking, Vocabulary


@pytest.mark.parametrize(
    ("opened", "text", "answer"),
    [
        (True, '{"a": 1}</think>"</think>"', '"</think>"'),
        (False, "\n<think>1</think>2", "2"),
        (False, '"<think>1</think>"', '"<think>1</think>"'),
    ],
)
def test_the_answer_is_what_follows_the_reasoning(opened, text, answer):
    thinking = Thinking("<think>", "</think>", opened)
    guidance = Guidance(Vocabulary("", (0,)), Grammar("json", "{}", ""), thinking)
    samplings = [Sampling(max_tokens=9, guidance=guidance)]
    job = SimpleNamespace(validations=None, samplings=samplings, constraint_field="guided_json")
    assert [each.text for each in validations_of(job)(text)] == [answer]
