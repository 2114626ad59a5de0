"""Faults planted on purpose, in Stoker, in the flags and in the files: each is caught and named."""

import json

import pytest
from msgspec.structs import replace

from stoker.models.config import DecoderConfig
from stoker.ops.cpu import CpuOps
from stoker.text.template import ChatTemplate
from stoker.text.tokenizer import Tokenizer
from stoker.verify.report import format_report
from stoker.weights.sources import CheckpointSource
from tests.support.tiny import TEMPLATE, read_weights, write_json, write_weights

FLOAT32 = "--dtype=float32"
K_PROJ, V_PROJ = (f"model.layers.1.self_attn.{name}_proj.weight" for name in "kv")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def kinds(report):
    assert report.verdict == ("fail" if report.differences else "pass")
    return [difference.kind for difference in report.differences]


def location(report):
    return report.first_difference.layer, report.first_difference.operation


def plant_rope_base(monkeypatch, factor):
    parse_rope = DecoderConfig.parse_rope

    def wrong(config, parameters):
        rope = parse_rope(config, parameters)
        return replace(rope, rope_theta=factor * rope.rope_theta)

    monkeypatch.setattr(DecoderConfig, "parse_rope", wrong)


def test_a_wrong_rope_base_in_stoker(verify, tiny, monkeypatch):
    plant_rope_base(monkeypatch, 2)
    report = verify(tiny(), FLOAT32)
    assert (kinds(report), location(report)) == (["logprobs"], (0, "rope"))
    assert "layer 0 (model.layers.0.self_attn), in RoPE" in format_report(report)


def test_swapped_weights_in_stoker(verify, tiny, monkeypatch):
    read_chunks = CheckpointSource.read_chunks
    swapped = {K_PROJ: V_PROJ, V_PROJ: K_PROJ}
    monkeypatch.setattr(
        CheckpointSource,
        "read_chunks",
        lambda source, name, *rest: read_chunks(source, swapped.get(name, name), *rest),
    )
    report = verify(tiny(), FLOAT32)
    assert (kinds(report), location(report)) == (["logprobs"], (1, "linear"))
    assert f"{report.first_difference.module}.weight" in swapped


def test_a_wrong_template_in_stoker(verify, tiny, monkeypatch):
    render = ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: render(*a, **k).rstrip())
    report = verify(tiny(), FLOAT32)
    assert kinds(report) == ["template"]
    assert "assistant' in Stoker, and " in report.differences[0].message


@pytest.mark.full
def test_a_fault_that_hides_in_the_quantization_shows_in_float32(verify, tiny, monkeypatch):
    plant_rope_base(monkeypatch, 1.002)
    report = verify(tiny(), "-q=w4a8", "--kv-cache-dtype=fp8")
    assert [run.agrees for run in report.runs] == [True, False]
    assert (kinds(report), location(report)) == (["logprobs"], (0, "rope"))


@pytest.mark.full
def test_a_fault_in_decode_alone(verify, tiny, monkeypatch):
    attention = CpuOps.attention

    def wrong(ops, q, k, v, cache, batch, scale, *rest, **named):
        factor = 1.05 if len(q) == 1 else 1
        return attention(ops, q, k, v, cache, batch, factor * scale, *rest, **named)

    monkeypatch.setattr(CpuOps, "attention", wrong)
    report = verify(tiny("qwen3_moe"), FLOAT32)
    assert (kinds(report), location(report)) == (["logprobs"], (0, "attention"))
    assert "(the generated tokens)" in report.differences[0].message


@pytest.mark.full
def test_a_fault_past_a_window(verify, copy):
    model = copy("mistral")
    config = json.loads((model / "config.json").read_text())
    write_json(model / "config.json", config | {"sliding_window": 700})
    report = verify(model, FLOAT32, "--max-model-len=1024", "--hf-overrides.sliding_window=701")
    assert [each.name for each in report.runs[0].prompts if not each.agrees] == ["long"]
    assert location(report) == (0, "attention")


@pytest.mark.full
def test_a_broken_quantizer_is_not_taken_for_the_truth(verify, tiny, monkeypatch):
    load_rows = CpuOps.load_rows

    def clipping(ops, matrix, first_row, rows):
        limit = float(rows.abs().max()) / 2
        load_rows(ops, matrix, first_row, rows.clamp(-limit, limit) if matrix.bits else rows)

    monkeypatch.setattr(CpuOps, "load_rows", clipping)
    assert kinds(verify(tiny(), "-q=w8a8")) == ["weights"]


@pytest.mark.full
def test_wrong_token_ids_in_stoker(verify, tiny, monkeypatch):
    encode = Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, text, special: encode(self, text, special=False)
    )
    report = verify(tiny(), FLOAT32)
    assert kinds(report) == ["token_ids"]
    assert "from token 0" in report.differences[0].message


@pytest.mark.full
def test_an_override_differs_unless_it_is_accepted(verify, tiny):
    report = verify(tiny(), FLOAT32, "--hf-overrides", '{"rope_theta": 10000}')
    assert (kinds(report), location(report)) == (["logprobs"], (0, "rope"))
    assert "rope_theta is 10000 in Stoker and 50000.0 in transformers" in report.notes[0]
    assert "--accept-overrides" in report.notes[1]

    yarn = ["--hf-overrides", json.dumps({"rope_scaling": YARN})]
    assert kinds(verify(tiny("qwen2"), FLOAT32, *yarn, accept_overrides=True)) == []


@pytest.mark.full
def test_a_template_flag_differs_unless_it_is_accepted_or_the_only_one(verify, tiny, copy):
    flags = [FLOAT32, "--chat-template", TEMPLATE.replace("<|end|>", "</s>")]
    report = verify(tiny(), *flags)
    assert kinds(report) == ["template"]
    assert "Only Stoker was given --chat-template" in report.notes[0]
    assert kinds(verify(tiny(), *flags, accept_overrides=True)) == []

    base = copy()
    settings = json.loads((base / "tokenizer_config.json").read_text())
    write_json(base / "tokenizer_config.json", settings | {"chat_template": None})
    templates = {each.name: each.template for each in verify(base, *flags).prompts}
    assert templates["chat"] == "same"


@pytest.mark.full
def test_an_edited_copy_against_its_original(verify, tiny, copy):
    edited = copy()
    weights = read_weights(edited)
    write_weights(edited, weights | {K_PROJ: weights[V_PROJ], V_PROJ: weights[K_PROJ]})
    (edited / "chat_template.jinja").write_text(TEMPLATE.replace("{{ bos_token }}", ""))
    report = verify(edited, FLOAT32, reference_model=str(tiny()), num_layers=2)
    assert (kinds(report), location(report)) == (["template", "logprobs"], (1, "linear"))


@pytest.mark.full
def test_a_fault_under_the_transformers_backend(verify, tiny):
    report = verify(tiny(), FLOAT32, "--model-impl=transformers", "--hf-overrides.rope_theta=1e4")
    assert (report.model_impl, location(report)) == ("transformers", (0, "rope"))
