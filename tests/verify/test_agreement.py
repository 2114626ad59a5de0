"""Right models pass, in every precision and in part, and what cannot be compared is refused."""

import json
from types import SimpleNamespace

import psutil
import pytest
import torch
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

from stoker.errors import StokerError, UsageError, WillNotFit
from stoker.verify.dequantize import stack_experts
from stoker.verify.engine_run import NUM_GENERATED
from stoker.verify.report import format_report
from tests.checkpoint.test_pickles import write_pickled
from tests.support.quantizers import QUANTIZED, STACKS, write_twins
from tests.support.tiny import read_weights, write_json, write_weights

FLOAT32 = "--dtype=float32"


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def assert_passes(report):
    assert report.verdict == "pass", format_report(report)


@pytest.mark.parametrize(
    ("family", "flags", "rounding"),
    [
        ("llama", "-q=w4a8", "matmul inputs to int8"),
        pytest.param("llama", "-q=fp8", "keys and values to bfloat16", marks=pytest.mark.full),
        pytest.param("glm_moe_dsa", "", "keys and values to bfloat16", marks=pytest.mark.full),
        pytest.param(
            "gemma3_text", "--kv-cache-dtype=fp8", "keys and values to fp8", marks=pytest.mark.full
        ),
        pytest.param(
            "qwen3_moe",
            "-q=w8a8 --model-impl=transformers",
            "matmul inputs to int8",
            marks=pytest.mark.full,
        ),
    ],
)
def test_the_noise_is_as_large_as_stokers_error(verify, tiny, family, flags, rounding):
    report = verify(tiny(family), *flags.split())
    assert_passes(report)
    as_served, float32 = report.runs
    assert rounding in as_served.rounding
    assert max(each.error for each in as_served.prompts) > as_served.noise / 2
    assert max(each.tolerance for each in float32.prompts) < 1e-2


@pytest.mark.full
def test_a_reply_that_passes_the_longrope_threshold_is_compared_up_to_it(verify, tiny):
    report = verify(tiny("phi3"), FLOAT32)
    assert_passes(report)
    (run,) = report.runs
    (crossing,) = (each for each in run.prompts if each.num_generated < NUM_GENERATED)
    assert crossing.num_positions == 64


@pytest.mark.full
def test_a_near_tie_between_experts_is_no_difference(verify, tiny):
    """A recurrent layer carries another choice of expert to many of the positions after it."""
    assert_passes(verify(tiny("qwen3_5_moe"), "--max-model-len=1024", "--language-model-only"))


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "name"), [("qwen3_moe", "awq"), ("llama", "w8a8"), ("gpt_oss", "stacked-mxfp4")]
)
def test_a_quantized_checkpoint(verify, tiny, tmp_path, family, name):
    only = STACKS if name.startswith("stacked") else QUANTIZED
    quantized, _ = write_twins(tiny(family), tmp_path, name, only=only)
    report = verify(quantized)
    assert_passes(report)
    assert report.runs[-1].noise < 1e-3


@pytest.mark.parametrize("family", ["llama4_text", "granitemoe"])
def test_experts_that_a_quantizer_stored_apart_are_stacked_for_transformers(family):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 8}
    sizes |= {"num_local_experts": 3, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    expected = {k: torch.randn_like(v) for k, v in model.state_dict().items() if ".experts." in k}
    state_dict = {}
    for name, stack in expected.items():
        prefix, _, fused = name.rpartition(".")
        parts = fused.removesuffix("_proj").split("_")
        for index, matrix in enumerate(stack.mT if family == "llama4_text" else stack):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                state_dict[f"{prefix}.{index}.{part}_proj.weight"] = rows
    stack_experts(state_dict, model)
    assert len(state_dict) == 2
    torch.testing.assert_close(state_dict, expected, rtol=0, atol=0)


@pytest.mark.full
@pytest.mark.parametrize("num_layers", [None, 1])
def test_a_pickled_checkpoint(verify, tiny, tmp_path, num_layers):
    pickled = write_pickled(tiny(), tmp_path / "model")
    assert_passes(verify(pickled, FLOAT32, num_layers=num_layers))


@pytest.mark.full
def test_a_quantized_checkpoint_against_its_original(verify, tiny, tmp_path):
    quantized, _ = write_twins(tiny(), tmp_path, "w8a16")
    report = verify(quantized, FLOAT32, reference_model=str(tiny()))
    assert_passes(report)
    assert report.runs[0].rounding == ["its weights to the checkpoint's quantization"]


@pytest.mark.full
def test_an_image(verify, copy):
    model = copy("idefics3")
    write_json(model / "processor_config.json", {"image_seq_len": 16})
    report = verify(model, FLOAT32, real_engine=True)
    assert_passes(report)
    assert {each.name: each.token_ids for each in report.prompts}["image"] == "same"
    assert "image" in [each.name for each in report.runs[0].prompts]


@pytest.mark.full
def test_a_model_too_large_to_hold_twice(verify, tiny, monkeypatch):
    model = tiny("gemma3_text")  # Its layers are sliding, sliding, full and sliding.
    num_bytes = 8 * sum(weight.numel() for weight in read_weights(model).values())
    memory = SimpleNamespace(available=num_bytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    report = verify(model, FLOAT32)
    assert (report.num_layers_compared, report.num_layers) == (3, 4)
    assert "Kinds of layer among them: 2 of 2" in report.notes[1]
    assert format_report(report).endswith("agrees with transformers in the first 3 of 4 layers.")

    memory.available = num_bytes // 10
    with pytest.raises(WillNotFit, match="even the first layer"):
        verify(model, FLOAT32)


@pytest.mark.full
def test_a_tokenizer_that_transformers_rebuilds_is_reported_and_passes(verify, copy):
    model = copy()
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.save(str(model / "tokenizer.json"))
    edit_json(model / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    report = verify(model, FLOAT32)
    assert_passes(report)
    assert report.prompts[0].token_ids == "as_tokenizer_json"
    assert any("--tokenizer-mode hf" in note for note in report.notes)


@pytest.mark.full
def test_no_code_of_the_checkpoint_runs(verify, copy, tmp_path):
    model = copy()
    marker = tmp_path / "ran"
    (model / "custom_generate").mkdir()
    for name in ("custom.py", "custom_generate/generate.py"):
        (model / name).write_text(f"open({str(marker)!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.LlamaForCausalLM"}
    edit_json(model / "config.json", auto_map=auto_map)
    edit_json(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.Slow", None]})
    assert_passes(verify(model, FLOAT32, "--trust-remote-code"))
    assert not marker.exists()


def test_a_reference_that_cannot_be_compared(verify, tiny, copy):
    with pytest.raises(UsageError, match="a model of another shape"):
        verify(tiny(), reference_model=str(tiny("qwen2")))
    unknown = copy()
    edit_json(unknown / "config.json", model_type="unheard_of")
    with pytest.raises(StokerError, match="has no model of the type 'unheard_of'"):
        verify(tiny(), reference_model=str(unknown))


@pytest.mark.full
def test_a_reference_that_lacks_a_weight(verify, tiny, copy):
    partial = copy()
    weights = read_weights(partial)
    del weights["model.norm.weight"]
    write_weights(partial, weights)
    with pytest.raises(StokerError, match=r"finds no weights .* model\.norm\.weight"):
        verify(tiny(), FLOAT32, reference_model=str(partial))
