"""benchmarks/families.py can come to each of its verdicts."""

from importlib import import_module
from pathlib import Path

import pytest
import torch
from transformers.models.llama import modeling_llama

from tests.models.test_self_check import LLAMA

SHALLOW = LLAMA | {"num_hidden_layers": 2}


@pytest.fixture
def families(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("families")


@pytest.mark.parametrize(("window", "verdict"), [(1000, "agrees"), (70, "refused"), (120, "wrong")])
def test_a_fault_that_the_self_check_misses_is_wrong(
    window, verdict, families, monkeypatch, tmp_path
):
    """The self-check runs 100 tokens, so it cannot see a longer window that only the code has."""
    attend = modeling_llama.eager_attention_forward

    def with_window(module, q, k, v, mask, **kwargs):
        hidden = torch.ones_like(mask, dtype=torch.bool).tril(-window)
        return attend(module, q, k, v, mask.masked_fill(hidden, -torch.inf), **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", with_window)

    assert families.run_family(SHALLOW, "transformers", tmp_path).verdict == verdict


@pytest.mark.full
@pytest.mark.parametrize("family", ["gemma2", "gpt2", "gpt_oss", "granitemoehybrid", "lfm2"])
def test_each_kind_of_family_agrees(family, families, tmp_path):
    assert families.run_family(family, "auto", tmp_path).verdict == "agrees"
