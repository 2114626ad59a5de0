"""Qwen's towers, DeepStack and M-RoPE: against transformers, and bit for bit against themselves."""

import json
import shutil
from functools import cache
from itertools import chain

import msgspec
import pytest

from stoker.checkpoint.hf_config import read_hf_config
from stoker.config import Config, ModelConfig, MultiModalConfig, SpeculativeConfig
from stoker.errors import CheckpointError
from stoker.multimodal.registry import MultiModalRegistry
from stoker.text.tokenizer import Tokenizer
from stoker.worker.setup import set_up_worker
from tests.support import oracle, qwen_images
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.kv_store import InProcessStore
from tests.support.qwen_images import grid_item
from tests.support.tiny import (
    QWEN_VISION_FAMILIES,
    STRETCH,
    read_weights,
    write_json,
    write_weights,
)

# The first has more patches than a chunk of the tower, and windows that its edges cut short.
ITEMS = [grid_item(5, 7, 11), grid_item(85, 4, 1, seed=1), grid_item(90, 1, 1, seed=2)]
PROMPT = oracle.random_ids(135, 0)
GREEDY = make_request(100, PROMPT, None, ITEMS, max_tokens=8, temperature=0, logprobs=0)
# With two tokens to choose from, n-gram drafts are often right.
SAMPLED = make_request(
    101, PROMPT, None, ITEMS, max_tokens=40, logprobs=2, seed=3, allowed_token_ids=(1, 2)
)
OTHERS = [
    make_request(0, oracle.random_ids(30, 1), max_tokens=60),
    make_request(1, oracle.random_ids(20, 2), None, [grid_item(1, 3, 5)], max_tokens=60),
]


def families(names, quick):
    cases = [pytest.param(name, marks=() if name in quick else pytest.mark.full) for name in names]
    return pytest.mark.parametrize("family", cases)


each_kind = families(["qwen2_5_vl", "qwen3_vl", "qwen3_5"], quick=["qwen3_vl", "qwen3_5"])


def assert_agrees(directory, **options):
    core = load_engine_core(directory, dtype="float32", threads=1, **options)
    (outputs,) = run_requests(core, GREEDY)
    token_ids = [output.new_token_id for output in outputs]
    expected = qwen_images.logprobs(oracle.load_model(directory), PROMPT + token_ids[:-1], ITEMS)
    best = expected[-len(token_ids) :].max(-1)
    assert token_ids == best.indices.tolist()
    assert [o.logprobs.logprob for o in outputs] == pytest.approx(best.values.tolist(), abs=1e-4)


def set_up(directory, multimodal=None, **model):
    config = Config(
        model=ModelConfig(name=str(directory), **model), multimodal=multimodal or MultiModalConfig()
    )
    return set_up_worker(config, [directory])


@pytest.fixture(scope="module")
def alone(tiny):
    """A family's answer to SAMPLED, in one chunk and with no other request."""

    def answer(family):
        core = load_engine_core(tiny(family), prefix_caching=False, eager=True, threads=1)
        return client_view(*run_requests(core, SAMPLED))

    return cache(answer)


@pytest.mark.parametrize("family", QWEN_VISION_FAMILIES)
def test_logprobs_are_those_of_transformers(tiny, family):
    assert_agrees(tiny(family))


def test_the_reference_operations_agree_too(tiny):
    assert_agrees(tiny("qwen2_5_vl"), kernels="reference")


@families(["qwen2_vl", "qwen2_5_vl"], quick=["qwen2_5_vl"])
def test_a_flat_config_with_the_old_tensor_names(tiny, tmp_path, family):
    directory = shutil.copytree(tiny(family), tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    write_json(directory / "config.json", config.pop("text_config") | config)
    renamed = {
        name.replace("model.visual.", "visual.").replace(".language_model.", "."): tensor
        for name, tensor in read_weights(directory).items()
    }
    write_weights(directory, renamed)
    assert_agrees(directory)


@families(["qwen3_vl_moe", "qwen3_5_moe"], quick=["qwen3_vl_moe"])
def test_experts_as_transformers_saves_them(tiny, tmp_path, family):
    """It stores the first family's untransposed, and the second's one by one."""
    oracle.load_model(tiny(family)).save_pretrained(tmp_path)
    shutil.copy(tiny(family) / "preprocessor_config.json", tmp_path)
    assert_agrees(tmp_path)


def test_a_rope_override_keeps_the_sections(tiny, tmp_path):
    directory = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    overrides = {"rope_scaling": {"rope_type": "yarn"} | STRETCH}
    config = read_hf_config(directory, ModelConfig(name="", hf_overrides=overrides))
    assert config["text_config"]["rope_parameters"]["mrope_section"] == [8, 5, 3]
    write_json(directory / "config.json", config)
    assert_agrees(directory)


def test_sections_that_do_not_fit_the_head_are_refused(tiny):
    with pytest.raises(CheckpointError, match=r"mrope_section is \[2, 3, 4\].* 8 frequencies"):
        set_up(tiny("qwen2_vl"), hf_overrides={"rope_scaling": {"mrope_section": [2, 3, 4]}})


@each_kind
@pytest.mark.parametrize(
    "options",
    [
        {"chunk": 7, "threads": 1},
        {"chunk": 64, "async_scheduling": True, "threads": 3},
        {"speculation": SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1)},
    ],
    ids=["chunks", "async", "ngram"],
)
def test_the_same_bits_among_other_requests(tiny, alone, family, options):
    core = load_engine_core(tiny(family), **options)
    assert client_view(run_requests(core, OTHERS[0], SAMPLED, OTHERS[1])[1]) == alone(family)
    assert bool(core.make_stats().spec_decode_counts) == ("speculation" in options)


@families(["qwen3_vl", "qwen3_5"], quick=["qwen3_vl"])
def test_the_same_bits_with_a_draft_model_that_sees_no_images(tiny, alone, family):
    speculation = SpeculativeConfig(num_speculative_tokens=3, model=str(tiny("qwen3_vl")))
    core = load_engine_core(tiny(family), speculation=speculation, draft_cost=0, chunk=40)
    assert client_view(run_requests(core, OTHERS[0], SAMPLED)[1]) == alone(family)
    assert core.make_stats().spec_decode_counts


@families(["qwen2_5_vl", "qwen3_vl"], quick=["qwen2_5_vl"])
@pytest.mark.parametrize("chunk_patches", [64, 1024])
def test_the_towers_chunks_change_no_bit(tiny, alone, family, chunk_patches):
    core = load_engine_core(tiny(family), threads=1)
    core._runner.model.mm_encoder.chunk_patches = chunk_patches
    assert client_view(*run_requests(core, SAMPLED)) == alone(family)


def test_steps_between_the_towers_chunks_change_no_bit(tiny):
    core = load_engine_core(tiny("qwen3_vl"), threads=1)
    encoder = core._runner.model.mm_encoder

    def encode(between):
        job = encoder.encode(ITEMS[0])
        try:
            while True:
                next(job)
                between()
        except StopIteration as finished:
            return finished.value

    core.add_request(make_request(0, [1], max_tokens=500))
    assert encode(lambda: list(core.step())).equal(encode(lambda: None))


@each_kind
def test_the_same_bits_from_a_prefix_hit_inside_an_image_or_after_it(tiny, alone, family):
    core = load_engine_core(tiny(family), threads=1)
    shorter = make_request(0, [*PROMPT[:82], 1], None, ITEMS[:1], max_tokens=1)
    run_requests(core, shorter)
    for hit in (range(6, 82), range(91, 135)):
        (outputs,) = run_requests(core, SAMPLED)
        assert outputs[0].num_cached_tokens in hit
        assert client_view(outputs) == alone(family)


@each_kind
def test_the_same_bits_after_preemption(tiny, alone, family):
    core = load_engine_core(tiny(family), seqs=1, policy="priority", prefix_caching=False)
    core.add_request(msgspec.structs.replace(SAMPLED, priority=1))
    outputs = []
    while len(outputs) < 9:
        outputs += chain.from_iterable(core.step())
    core.add_request(OTHERS[1])
    while core.has_requests:
        outputs += chain.from_iterable(core.step())
    assert core.scheduler.num_preemptions
    assert client_view([o for o in outputs if o.request_id == SAMPLED.request_id]) == alone(family)


@families(["qwen3_vl", "qwen3_5"], quick=["qwen3_vl"])
def test_the_same_bits_from_the_kv_store(tiny, tmp_path, monkeypatch, alone, family):
    monkeypatch.setattr("stoker.scheduler.load_deadlines.MIN_HEAD_START_SECONDS", 30)
    for is_stored in (False, True):
        with InProcessStore(tmp_path) as store:
            (outputs,) = run_requests(store.load_engine_core(tiny(family)), SAMPLED)
        assert (outputs[0].num_external_tokens > ITEMS[-1].stop) == is_stored
        assert client_view(outputs) == alone(family)


@each_kind
def test_text_has_the_same_bits_without_the_tower(tiny, tmp_path, family):
    directory = shutil.copytree(tiny(family), tmp_path / "model")
    (directory / "preprocessor_config.json").unlink()
    assert "preprocessor_config.json" in set_up(directory).model_info.text_only_reason
    cores = [load_engine_core(each, threads=1) for each in (tiny(family), directory)]
    assert [core._runner.forward.uses_mrope for core in cores] == [True, False]
    request = make_request(0, PROMPT, max_tokens=8, logprobs=2, prompt_logprobs=1)
    with_tower, without = (client_view(*run_requests(core, request)) for core in cores)
    assert with_tower == without


def test_a_checkpoint_without_the_towers_weights_is_served_as_text(tiny, tmp_path):
    directory = shutil.copytree(tiny("qwen3_5"), tmp_path / "model")
    weights = read_weights(directory)
    write_weights(directory, {name: weights[name] for name in weights if "visual" not in name})
    setup = set_up(directory)
    setup.open_weights([directory])
    assert setup.model.mm_encoder is None

    registry = MultiModalRegistry(setup.config, directory, Tokenizer(directory), {})
    assert registry.pipeline
    registry.set_model_info(setup.model_info)
    assert registry.pipeline is None
    assert "tower's weights" in registry.text_only_reason


@pytest.mark.parametrize("flags", [{"language_model_only": True}, {"max_images_per_prompt": 0}])
def test_a_server_that_takes_no_images_has_no_tower(tiny, flags):
    setup = set_up(tiny("qwen3_vl"), MultiModalConfig(**flags))
    setup.open_weights([tiny("qwen3_vl")])
    assert setup.model.mm_encoder is None


def test_memory_is_planned_for_the_largest_image_and_grows_linearly(tiny, tmp_path):
    config = json.loads((tiny("qwen3_vl") / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 2**16
    write_json(tmp_path / "config.json", config)

    def encoder(max_len=None, **kwargs):
        multimodal = MultiModalConfig(mm_processor_kwargs=kwargs)
        return set_up(tmp_path, multimodal, max_model_len=max_len).model.mm_encoder

    published, larger = encoder(), encoder(max_pixels=2**15 * 4**2)
    assert (published.max_item_tokens, larger.max_item_tokens) == (2**14, 2**15)
    assert 1.9 < larger.activation_bytes / published.activation_bytes <= 2
    assert encoder(max_len=1000).max_item_tokens == 1000


def test_an_image_beyond_the_plan_fails_alone(tiny, alone):
    core = load_engine_core(tiny("qwen3_vl"), threads=1)
    core._runner.model.mm_encoder.max_item_tokens = ITEMS[0].num_embeds
    large = make_request(0, [1] * 90, None, [grid_item(0, 9, 9)], max_tokens=1)
    failed, served = run_requests(core, large, SAMPLED)
    assert [output.finish_reason for output in failed] == ["encoder_failed"]
    assert client_view(served) == alone("qwen3_vl")
