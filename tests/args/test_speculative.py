"""The flags of speculative decoding."""

import pytest

from stoker.config import SpeculativeConfig
from tests.args.command_lines import config_of, error_of, notices_of


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("""-sc '{"method": "ngram"}'""", {"num_speculative_tokens": 11}),
        ("", {"num_speculative_tokens": 11, "is_default": True}),
        ("--spec-method ngram_gpu", {"num_speculative_tokens": 11}),
        ("--spec-tokens 3", {"num_speculative_tokens": 3}),
        ("--spec-model small", {"num_speculative_tokens": 5, "model": "small"}),
        (
            "--speculative-model [ngram] --num-speculative-tokens 3 --ngram-prompt-lookup-max 4",
            {"num_speculative_tokens": 3, "prompt_lookup_min": 4, "prompt_lookup_max": 4},
        ),
        (
            """-sc '{"model": "small"}' --spec-tokens 2""",
            {"num_speculative_tokens": 2, "model": "small"},
        ),
    ],
)
def test_spellings(flags, expected):
    assert config_of(f"m {flags}").speculative == SpeculativeConfig(**expected)


@pytest.mark.parametrize("flags", ["--spec-tokens 0", "--spec-model small --spec-tokens 0"])
def test_no_draft_tokens_turns_speculation_off(flags):
    assert config_of(f"m {flags}").speculative is None


def test_a_method_that_stoker_lacks_only_costs_speed():
    line = "m --spec-method eagle --spec-model head"
    assert config_of(line).speculative.is_default
    assert "Ignoring the speculative settings" in notices_of(line)[0]
    assert "the method eagle is not implemented" in notices_of(line)[0]


@pytest.mark.parametrize(
    "name", ["maker/EAGLE3-Big-8B", "maker/big-speculator.dflash", "./big-it-assistant/"]
)
def test_a_draft_head_is_not_loaded_as_a_draft_model_unless_the_method_says_so(name):
    assert config_of(f"m --spec-model {name}").speculative.is_default
    assert "set the method to draft_model" in notices_of(f"m --spec-model {name}")[0]
    assert config_of(f"m --spec-model {name} --spec-method draft_model").speculative.model == name


@pytest.mark.parametrize("name", ["eagle/small", "maker/Beagle-1B", "maker/assistant-1B"])
def test_other_names_are_draft_models(name):
    assert config_of(f"m --spec-model {name}").speculative.model == name


def test_bad_values_are_named():
    assert "num_speculative_tokens" in error_of("m -sc.num_speculative_tokens=-1")
    assert "above the max" in error_of(
        "m --spec-method ngram -sc.prompt_lookup_min 9 --ngram-prompt-lookup-max 2"
    )


def test_the_draft_model_does_not_inherit_model_impl():
    config = config_of("m --model-impl transformers --spec-model small")
    assert [model.model_impl for model in config.models] == ["transformers", "auto"]
