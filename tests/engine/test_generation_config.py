"""Each field of transformers' GenerationConfig is applied as there, refused, named, or inert."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from stoker.config import Config, ModelConfig, SamplingConfig, SpeculationConfig
from stoker.engine.admission import Admission
from stoker.engine.defaults import Knobs, read_defaults
from stoker.engine.generation_config import NOT_APPLIED, REFUSED, Processors
from stoker.engine.request import Options, Request
from stoker.engine.seeds import Seeds
from stoker.errors import CheckpointError, RequestError
from stoker.messages import ModelFacts, Submit
from stoker.replica import draws
from stoker.text.tokenizer import Tokenizer
from tests.support.inline import load_replica, run
from tests.support.server import Server
from tests.support.tiny import VOCAB, write_json

PROMPT, LENGTH = [7, 21, 77, 21, 130], 12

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
# From the tokens that the model gives without them, to settings that change those.
APPLIED = {
    "suppress_tokens": lambda free: {"suppress_tokens": [free[0], free[3], VOCAB + 9]},
    "begin_suppress_tokens": lambda free: {"begin_suppress_tokens": free},
    "bad_words_ids": lambda free: {"bad_words_ids": [[PROMPT[-1], free[0]], [free[2]], free[4:7]]},
    "sequence_bias": lambda free: {
        "sequence_bias": [[[free[0]], -50.0], [[PROMPT[-1], 9], 60.0], [[9, 5], 40.0], [[5], 1.0]]
    },
    "no_repeat_ngram_size": lambda free: {
        "no_repeat_ngram_size": 2,
        "sequence_bias": [[[21], 90.0], [[77], 45.0]],
    },
    "min_new_tokens": lambda free: {"min_new_tokens": 4, "min_length": 99, "eos_token_id": free[1]},
    "min_length": lambda free: {"min_length": len(PROMPT) + 3, "eos_token_id": free[1]},
    "eos_token_id": lambda free: {"eos_token_id": [free[2]], "bad_words_ids": [[free[2]], [1]]},
    "repetition_penalty": lambda free: {"repetition_penalty": 0.1},
}


def test_every_field_has_one_fate():
    read = {*Knobs.__struct_fields__, *Processors.__struct_fields__, "max_new_tokens", *APPLIED}
    read -= {"frequency_penalty", "presence_penalty"}  # Only vLLM has these.
    assert sorted([*read, *REFUSED, *NOT_APPLIED, *INERT]) == sorted(GenerationConfig().to_dict())


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def write(folder, settings, file="generation_config.json"):
    if file == "config.json":
        (folder / "generation_config.json").unlink()
        settings = json.loads((folder / file).read_text()) | settings
    write_json(folder / file, settings)


def defaults_of(folder, **sampling):
    config = Config(model=ModelConfig(name=str(folder)), sampling=SamplingConfig(**sampling))
    return read_defaults(config, folder, None)


def admit(folder, **options):
    config, facts = Config(model=ModelConfig(name=str(folder))), ModelFacts(64, VOCAB, VOCAB)
    admission = Admission(config, facts, Tokenizer(folder), defaults_of(folder), Seeds(0, 0))
    options = Options(temperature=0, max_tokens=LENGTH, **options)
    return admission.admit(Request(prompts=[PROMPT], options=options, add_special_tokens=False))


def generate(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = model.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=LENGTH)
    return ids[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def free(tiny):
    return generate(tiny())


@pytest.fixture(scope="module")
def replicas(tiny):
    speculation = SpeculationConfig(tokens=3, lookup_min=1)
    kinds = ({"overlap": True}, {"speculation": speculation})
    return [load_replica(tiny(), dtype="float32", **kind) for kind in kinds]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
@pytest.mark.parametrize("field", APPLIED)
def test_a_field_is_applied_as_in_transformers(folder, free, replicas, monkeypatch, field, file):
    write(folder, APPLIED[field](free), file)
    expected, (sampling,) = generate(folder), admit(folder).samplings
    assert expected != free
    for listed in (256, 0):
        monkeypatch.setattr(draws, "MAX_LISTED_IDS", listed)
        for replica in replicas:
            (outputs,) = run(replica, Submit(0, PROMPT, len(PROMPT), sampling))
            assert [output.token for output in outputs] == expected


@pytest.mark.parametrize("field", REFUSED)
def test_a_field_that_cannot_be_applied_is_refused_unless_the_operator_drops_it(folder, field):
    write(folder, {field: 3})
    with pytest.raises(CheckpointError, match=field):
        defaults_of(folder)
    assert defaults_of(folder, generation_config="vllm").knobs == Knobs()
    assert defaults_of(folder, generation_overrides={field: None}).knobs == Knobs()


@pytest.mark.parametrize("field", NOT_APPLIED)
def test_a_way_to_search_is_named(folder, caplog, field):
    write(folder, {field: 3})
    assert defaults_of(folder).knobs == Knobs()
    assert f"sets {field}, which Stoker does not apply" in caplog.text


def test_the_defaults_that_old_versions_wrote_into_config_json_change_nothing(folder, caplog):
    write(folder, GenerationConfig._get_default_generation_params(), "config.json")
    defaults = defaults_of(folder)
    assert (defaults.knobs, bool(defaults.processors)) == (Knobs(), False)
    assert not caplog.text


def test_config_json_is_not_read_beside_a_generation_config(folder):
    write(folder, {"suppress_tokens": [1], "guidance_scale": 3}, "config.json")
    write(folder, {})
    assert not defaults_of(folder).processors


def test_neutral_defaults_keep_only_the_suppressed_tokens(folder):
    write(folder, {"suppress_tokens": [1], "min_new_tokens": 3})
    assert defaults_of(folder, generation_config="vllm").processors == Processors((1,))
    overrides = {"suppress_tokens": [], "min_new_tokens": None}
    assert not defaults_of(folder, generation_overrides=overrides).processors


@pytest.mark.parametrize(
    "settings",
    [{"suppress_tokens": 1}, {"bad_words_ids": [[]]}, {"sequence_bias": [[[1], float("nan")]]}],
)
def test_a_malformed_field_is_named(folder, settings):
    write(folder, settings)
    with pytest.raises(CheckpointError, match=next(iter(settings))):
        defaults_of(folder)


def test_a_request_cannot_allow_only_suppressed_tokens(folder):
    write(folder, {"suppress_tokens": [1, 2]})
    with pytest.raises(RequestError, match="generation config suppresses"):
        admit(folder, allowed_token_ids=[2])


def test_a_server_applies_them_to_every_request(folder):
    fire, coal = Tokenizer(folder).encode(" fire coal", special=False)
    write(folder, {"suppress_tokens": [fire], "stop_strings": "al", "no_repeat_ngram_size": 1})
    with Server(folder, "--max-model-len", 64) as server:
        bias = {"logit_bias": {fire: 100, coal: 60}}
        assert server.complete("a", **bias)["text"] == " co"
        assert server.complete("a", **bias, ignore_eos=True, max_tokens=1)["text"] == " coal"
        assert server.complete("a", guided_regex="1111")["text"] == "1111"
