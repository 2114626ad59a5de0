"""LoRA in an engine core: every family against PEFT, and adapters that share steps and slots."""

import msgspec
import pytest

from stoker.config import Config, LoraConfig, ModelConfig, SpeculativeConfig
from stoker.errors import CheckpointError
from stoker.models import FAMILIES
from stoker.worker.setup import set_up_worker
from tests.support import oracle, traced
from tests.support import tiny as checkpoints
from tests.support.in_process import client_view, load_engine_core, run_requests
from tests.support.lora_core import (
    LORA,
    PROMPT,
    Adapters,
    assert_matches_peft,
    modules_of,
    request_with,
    save_adapter,
)


def quick_only(families, *quick):
    return [
        pytest.param(each, marks=() if each in quick else pytest.mark.full) for each in families
    ]


@pytest.mark.parametrize("family", quick_only(FAMILIES, "llama", "gemma3", "deepseek_v3"))
def test_an_adapter_on_every_target_of_a_native_family_matches_peft(tiny, tmp_path, family):
    adapters = Adapters(tiny(family), dtype="float32", chunk=50)
    model = oracle.load_model(tiny(family))
    adapted = save_adapter(
        model,
        tmp_path,
        target_modules=modules_of(model, adapters.targets, "linear", "embedding", "head"),
    )
    assert not any("experts." in name.replace("shared_experts", "") for name in adapters.targets)
    assert_matches_peft(adapters, adapted, tmp_path)


@pytest.mark.parametrize("family", quick_only(traced.FAMILIES, "gpt2"))
def test_an_adapter_on_every_target_of_a_traced_model_matches_peft(tmp_path, family):
    directory = traced.write_checkpoint(tmp_path, family)
    adapters = Adapters(directory, dtype="float32", chunk=50, max_len=256)
    model = oracle.load_model(directory)
    targets = modules_of(model, adapters.targets, "linear", "embedding", "head")
    if family in ("mamba", "nemotron_h"):  # PEFT refuses it.
        targets = [name for name in targets if not name.endswith("out_proj")]
    adapted = save_adapter(model, tmp_path / "adapter", target_modules=targets)
    assert_matches_peft(adapters, adapted, tmp_path / "adapter")


@pytest.mark.parametrize(
    "family", quick_only(["llama", "gemma3_text", "qwen3_next"], "gemma3_text")
)
def test_replaced_embeddings_heads_and_norms_match_peft(tiny, tmp_path, family):
    adapters = Adapters(tiny(family), dtype="float32", chunk=50)
    model = oracle.load_model(tiny(family))
    replaced = modules_of(model, adapters.targets, "embedding", "head", "norm")
    adapted = save_adapter(model, tmp_path, target_modules=["o_proj"], modules_to_save=replaced)
    assert_matches_peft(adapters, adapted, tmp_path)


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """Four adapters for the tiny Llama, of different ranks and on different modules."""
    configs = [
        {"target_modules": "all-linear", "r": 24},
        {"target_modules": ["v_proj", "down_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens"], "r": 1},
    ]
    folders = [tmp_path_factory.mktemp("adapter") for _ in configs]
    for seed, (folder, config) in enumerate(zip(folders, configs, strict=True)):
        save_adapter(oracle.load_model(tiny()), folder, seed, **config)
    return folders


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantization": "w4a8"},
        {"async_scheduling": True, "blocks": 16, "max_len": 128},
        {"speculation": SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1)},
    ],
    ids=["plain", "quantized", "async and preempted", "speculative"],
)
def test_a_request_has_the_same_bits_beside_more_adapters_than_slots(tiny, folders, options):
    shared = {"quantization": options.get("quantization")}
    alone = Adapters(tiny(), eager=True, prefix_caching=False, **shared)
    crowd = Adapters(tiny(), chunk=40, **options)
    refs = [None, *map(alone.read, folders)]
    assert refs[1:] == list(map(crowd.read, folders))
    requests = [
        request_with(refs[index % 5], index, PROMPT[: 40 + index], max_tokens=8 + index, logprobs=2)
        for index in range(10)
    ]
    expected = [client_view(*alone.run(request)) for request in requests]
    for _ in range(2):  # The second time, from the prefix cache.
        assert list(map(client_view, crowd.run(*requests))) == expected
    without_lora = load_engine_core(tiny(), **shared)
    assert client_view(*run_requests(without_lora, requests[0])) == expected[0]


def test_cached_blocks_go_by_an_adapters_content(tiny, folders):
    adapters = Adapters(tiny())
    first, second = map(adapters.read, folders[:2])
    renamed = msgspec.structs.replace(first, name="another name")
    impostor = msgspec.structs.replace(second, name=first.name)
    hits = [
        adapters.run(request_with(each))[0][0].num_cached_tokens
        for each in (None, first, impostor, renamed, None)
    ]
    assert hits == [0, 0, 0, 64, 64]


def test_only_the_chosen_modules_get_slots(tiny):
    lora = LoraConfig(target_modules=("v_proj", "lm_head"))
    names = Adapters(tiny(), lora).targets
    assert {name.rpartition(".")[2] for name in names} == {"v_proj", "lm_head"}


def test_a_head_that_only_the_download_unties_is_known_at_the_next_start(tiny, tmp_path):
    weights = checkpoints.read_weights(tiny())
    checkpoints.write_json(
        tmp_path / "config.json", checkpoints.describe("llama", tie_word_embeddings=True)
    )
    config = Config(model=ModelConfig(name="hub/model", max_model_len=64), lora=LORA)
    before_download = set_up_worker(config, [tmp_path])
    assert before_download.model_info.lora.is_head_tied
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + 1
    checkpoints.write_weights(tmp_path, weights)
    with pytest.raises(CheckpointError, match="Start again"):
        before_download.open_weights([tmp_path])
    assert not set_up_worker(config, [tmp_path]).model_info.lora.is_head_tied
