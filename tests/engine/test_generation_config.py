"""Each field of transformers' GenerationConfig is applied as there, refused, named, or inert."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from stoker.config import Config, ModelConfig, SamplingConfig, SpeculativeConfig
from stoker.engine.generation_config import (
    NOT_APPLIED,
    REFUSED,
    GenerationDefaults,
    LogitsProcessorConfig,
    read_defaults,
)
from stoker.engine.input_processor import InputProcessor, SeedGenerator
from stoker.engine.request import GenerationRequest, ProcessedRequest, SamplingFields
from stoker.errors import CheckpointError, RequestError
from stoker.ipc.engine_messages import EngineCoreRequest
from stoker.ipc.model_info import ModelInfo
from stoker.sampling_params import SamplingDefaults
from stoker.text.tokenizer import Tokenizer
from stoker.worker import request_state
from tests.support.in_process import load_engine_core, run_requests
from tests.support.server import Server
from tests.support.tiny import VOCAB, write_json

PROMPT = [7, 21, 77, 21, 130]
LENGTH = 12

# They change no token that a decoder generates, or only together with a field that is named.
INERT = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id"),
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),  # Beams.
    # Speculation.
    *("use_mtp", "is_assistant", "speculation_type", "prompt_lookup_num_tokens"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("max_matching_ngram_size", "assistant_early_exit", "assistant_ensemble_weight"),
    *("assistant_lookbehind", "target_lookbehind"),
    *("_from_model_config", "transformers_version"),
}
# For each field, a function from the model's tokens without it to settings that change them.
APPLIED = {
    "suppress_tokens": lambda baseline: {"suppress_tokens": [baseline[0], baseline[3], VOCAB + 9]},
    "begin_suppress_tokens": lambda baseline: {"begin_suppress_tokens": baseline},
    "bad_words_ids": lambda baseline: {
        "bad_words_ids": [[PROMPT[-1], baseline[0]], [baseline[2]], baseline[4:7]]
    },
    "sequence_bias": lambda baseline: {
        "sequence_bias": [
            [[baseline[0]], -50.0],
            [[PROMPT[-1], 9], 60.0],
            [[9, 5], 40.0],
            [[5], 1.0],
        ]
    },
    "no_repeat_ngram_size": lambda baseline: {
        "no_repeat_ngram_size": 2,
        "sequence_bias": [[[21], 90.0], [[77], 45.0]],
    },
    "min_new_tokens": lambda baseline: {
        "min_new_tokens": 4,
        "min_length": 99,
        "eos_token_id": baseline[1],
    },
    "min_length": lambda baseline: {"min_length": len(PROMPT) + 3, "eos_token_id": baseline[1]},
    "eos_token_id": lambda baseline: {
        "eos_token_id": [baseline[2]],
        "bad_words_ids": [[baseline[2]], [1]],
    },
    "repetition_penalty": lambda baseline: {"repetition_penalty": 0.1},
}


def test_every_field_of_transformers_is_in_exactly_one_table():
    read = {
        *SamplingDefaults.__struct_fields__,
        *LogitsProcessorConfig.__struct_fields__,
        "max_new_tokens",
        *APPLIED,
    }
    read -= {"frequency_penalty", "presence_penalty"}  # Only vLLM has these.
    assert sorted([*read, *REFUSED, *NOT_APPLIED, *INERT]) == sorted(GenerationConfig().to_dict())


@pytest.fixture
def model_dir(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def write_settings(model_dir, settings, file="generation_config.json"):
    if file == "config.json":
        (model_dir / "generation_config.json").unlink()
        settings = json.loads((model_dir / file).read_text()) | settings
    write_json(model_dir / file, settings)


def defaults_of(model_dir, source="auto", overrides=None) -> GenerationDefaults:
    sampling = SamplingConfig(generation_config=source, override_generation_config=overrides or {})
    config = Config(model=ModelConfig(name=str(model_dir)), sampling=sampling)
    return read_defaults(config, model_dir, None)


def process(model_dir, **fields) -> ProcessedRequest:
    config = Config(model=ModelConfig(name=str(model_dir)))
    model_info = ModelInfo(64, VOCAB, VOCAB)
    input_processor = InputProcessor(
        config, model_info, Tokenizer(model_dir), defaults_of(model_dir), SeedGenerator(0, 0)
    )
    fields = SamplingFields(temperature=0, max_tokens=LENGTH, **fields)
    request = GenerationRequest(prompts=[PROMPT], sampling_fields=fields, add_special_tokens=False)
    return input_processor.process(request)


def hf_generate(model_dir):
    model = AutoModelForCausalLM.from_pretrained(model_dir, dtype=torch.float32)
    ids = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=LENGTH)
    return ids[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def baseline(tiny):
    return hf_generate(tiny())


@pytest.fixture(scope="module")
def engine_cores(tiny):
    speculation = SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1)
    kinds = ({"async_scheduling": True}, {"speculation": speculation})
    return [load_engine_core(tiny(), dtype="float32", **kind) for kind in kinds]


@pytest.mark.parametrize(
    ("field", "file"),
    [
        *((field, "generation_config.json") for field in APPLIED),
        ("suppress_tokens", "config.json"),
        *(
            pytest.param(field, "config.json", marks=pytest.mark.full)
            for field in APPLIED
            if field != "suppress_tokens"
        ),
    ],
)
def test_a_field_is_applied_as_in_transformers(
    model_dir, baseline, engine_cores, monkeypatch, field, file
):
    write_settings(model_dir, APPLIED[field](baseline), file)
    expected = hf_generate(model_dir)
    (sampling,) = process(model_dir).sampling_per_prompt
    assert expected != baseline
    for listed in (256, 0):
        monkeypatch.setattr(request_state, "MAX_LISTED_IDS", listed)
        for engine_core in engine_cores:
            (outputs,) = run_requests(
                engine_core, EngineCoreRequest(0, PROMPT, len(PROMPT), sampling)
            )
            assert [output.new_token_id for output in outputs] == expected


@pytest.mark.parametrize("field", REFUSED)
def test_a_field_that_cannot_be_applied_is_refused_unless_the_operator_drops_it(model_dir, field):
    write_settings(model_dir, {field: 3})
    with pytest.raises(CheckpointError, match=field):
        defaults_of(model_dir)
    assert defaults_of(model_dir, source="vllm").sampling == SamplingDefaults()
    assert defaults_of(model_dir, overrides={field: None}).sampling == SamplingDefaults()


@pytest.mark.parametrize("field", NOT_APPLIED)
def test_a_field_that_is_not_applied_is_named_in_a_warning(model_dir, caplog, field):
    write_settings(model_dir, {field: 3})
    assert defaults_of(model_dir).sampling == SamplingDefaults()
    assert f"sets {field}, which Stoker does not apply" in caplog.text


def test_the_defaults_that_old_versions_wrote_into_config_json_change_nothing(model_dir, caplog):
    write_settings(model_dir, GenerationConfig._get_default_generation_params(), "config.json")
    defaults = defaults_of(model_dir)
    assert (defaults.sampling, bool(defaults.processors)) == (SamplingDefaults(), False)
    assert not caplog.text


def test_config_json_is_not_read_beside_a_generation_config(model_dir):
    write_settings(model_dir, {"suppress_tokens": [1], "guidance_scale": 3}, "config.json")
    write_settings(model_dir, {})
    assert not defaults_of(model_dir).processors


def test_neutral_defaults_keep_only_the_suppressed_tokens(model_dir):
    write_settings(model_dir, {"suppress_tokens": [1], "min_new_tokens": 3})
    assert defaults_of(model_dir, source="vllm").processors == LogitsProcessorConfig((1,))
    overrides = {"suppress_tokens": [], "min_new_tokens": None}
    assert not defaults_of(model_dir, overrides=overrides).processors


@pytest.mark.parametrize(
    "settings",
    [{"suppress_tokens": 1}, {"bad_words_ids": [[]]}, {"sequence_bias": [[[1], float("nan")]]}],
)
def test_a_malformed_field_is_named(model_dir, settings):
    write_settings(model_dir, settings)
    with pytest.raises(CheckpointError, match=next(iter(settings))):
        defaults_of(model_dir)


def test_a_request_cannot_allow_only_suppressed_tokens(model_dir):
    write_settings(model_dir, {"suppress_tokens": [1, 2]})
    with pytest.raises(RequestError, match="generation config suppresses"):
        process(model_dir, allowed_token_ids=[2])


def test_a_server_applies_them_to_every_request(model_dir):
    fire, coal = Tokenizer(model_dir).encode(" fire coal", special=False)
    write_settings(
        model_dir, {"suppress_tokens": [fire], "stop_strings": "al", "no_repeat_ngram_size": 1}
    )
    with Server(model_dir, "--max-model-len", 64) as server:
        bias = {"logit_bias": {fire: 100, coal: 60}}
        assert server.complete("a", **bias)["text"] == " co"
        assert server.complete("a", **bias, ignore_eos=True, max_tokens=1)["text"] == " coal"
        assert server.complete("a", guided_regex="1111")["text"] == "1111"
