"""Which part of a finished text is validated against the schema."""

import pytest

from stoker.engine.output_validator import _find_answer
from stoker.ipc.engine_messages import Grammar, ReasoningConfig, StructuredOutputSpec, Vocabulary


@pytest.mark.parametrize(
    ("starts_in_reasoning", "text", "answer"),
    [
        (True, '{"a": 1}</think>"</think>"', '"</think>"'),
        (False, "\n<think>1</think>2", "2"),
        (False, '"<think>1</think>"', '"<think>1</think>"'),
    ],
)
def test_the_answer_is_what_follows_the_reasoning(starts_in_reasoning, text, answer):
    reasoning = ReasoningConfig("<think>", "</think>", starts_in_reasoning)
    spec = StructuredOutputSpec(Vocabulary("", (0,)), Grammar("json", "{}", ""), reasoning)
    assert [check.text for check in _find_answer(spec, "guided_json", text)] == [answer]
