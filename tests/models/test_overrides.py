"""--hf-overrides gives the model that an edit of config.json would, or is refused by name."""

import pytest

from stoker.checkpoint.hf_config import parse_config, read_hf_config
from stoker.checkpoint.overrides import apply_overrides
from stoker.config import Config, ModelConfig
from stoker.errors import UsageError
from stoker.models.families import gemma3, qwen3_moe
from stoker.models.transformers.context_length import configured_length
from stoker.models.transformers.hf_model import load_config
from stoker.weights.dtype import choose_dtype
from stoker.worker.setup import set_up_worker
from tests.support import published, tiny

YARN = {"rope_type": "yarn"} | tiny.STRETCH
LINEAR = {"rope_type": "linear", "factor": 2.0}
THETA = {"rope_theta": 5e4}
# As transformers 5 saves them.
V5_ROPE = {
    "rope_theta": 1e4,
    "rope_scaling": None,
    "rope_parameters": {"rope_type": "default"} | THETA,
}
V5_YARN = V5_ROPE | {"rope_parameters": YARN | THETA}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0} | THETA,
    "sliding_attention": {"rope_type": "default", "rope_theta": 2e3},
}
V5_GEMMA = V5_ROPE | {"rope_local_base_freq": 1e4, "rope_parameters": GEMMA_ROPES}


def set_up(directory, family, stored, overrides):
    tiny.write_json(directory / "config.json", tiny.describe(family, **stored))
    model = ModelConfig(
        name=str(directory), hf_overrides=overrides, dummy_weights=True, max_model_len=64
    )
    return set_up_worker(Config(model=model), [directory])


def rope_tables(*arguments):
    (part,) = set_up(*arguments).declared_models
    return {name: table.tolist() for name, table in part.spec.computed_tables.items()}


@pytest.mark.parametrize(
    ("family", "stored", "overrides", "equivalent_edit"),
    [
        ("qwen2", V5_ROPE, {"rope_parameters": YARN}, {"rope_scaling": YARN}),
        ("qwen2", V5_ROPE, {"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ("qwen2", V5_ROPE, {"rope_scaling": YARN, "rope_parameters": YARN}, {"rope_scaling": YARN}),
        ("qwen2", V5_ROPE, {"rope_theta": 300.0}, {"rope_theta": 300.0}),
        ("qwen2", V5_YARN, {"rope_scaling": None}, {}),
        (
            "qwen2",
            V5_YARN,
            {"rope_scaling": {"type": "linear", "factor": 2}},
            {"rope_scaling": LINEAR},
        ),
        ("qwen3", {}, {"rope_parameters": LINEAR}, {"rope_scaling": LINEAR}),
        ("qwen3", {}, {"rope_scaling": {"factor": 4}}, {"rope_scaling": YARN | {"factor": 4.0}}),
        ("qwen3", {}, {"rope_parameters": {"rope_theta": 300.0}}, {"rope_theta": 300.0}),
        ("qwen3", {"rope_scaling": YARN | THETA}, {"rope_theta": 300.0}, {"rope_theta": 300.0}),
        (
            "qwen2",
            {"original_max_position_embeddings": 512},
            {"rope_scaling": YARN},
            {"rope_scaling": YARN},
        ),
        ("idefics3", V5_ROPE, {"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ("qwen3_5", {}, {"rope_scaling": YARN}, {"rope_parameters": tiny.AXES | YARN}),
        (
            "qwen3_5_moe",
            {},
            {"text_config": {"rope_parameters": tiny.AXES | YARN}},
            {"rope_parameters": tiny.AXES | YARN},
        ),
        (
            "qwen3_5",
            {},
            {"partial_rotary_factor": 0.5},
            {"rope_parameters": tiny.AXES | {"partial_rotary_factor": 0.5}},
        ),
        *[
            (family, stored, overrides, equivalent_edit)
            for family in ("gemma3", "gemma3_text")
            for stored in ({}, V5_GEMMA)
            for overrides, equivalent_edit in [
                ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_scaling": LINEAR}),
                ({"rope_parameters": LINEAR}, {"rope_scaling": LINEAR}),
                ({"rope_parameters": {"full_attention": LINEAR}}, {"rope_scaling": LINEAR}),
                ({"rope_scaling": None}, {"rope_scaling": None}),
                ({"rope_theta": 300.0}, {"rope_theta": 300.0}),
                ({"rope_local_base_freq": 300.0}, {"rope_local_base_freq": 300.0}),
            ]
        ],
    ],
)
def test_a_rope_override_wins_over_every_alias(
    tmp_path, family, stored, overrides, equivalent_edit
):
    found = rope_tables(tmp_path, family, stored, overrides)
    assert found == rope_tables(tmp_path, family, equivalent_edit, {})
    assert found != rope_tables(tmp_path, family, stored, {})


LAYERS = {"layer_types": ["sliding_attention"] * 4}


@pytest.mark.parametrize(
    ("family", "stored", "overrides", "message"),
    [
        ("llama", {}, {"sliding_window": 8}, "nothing reads sliding_window"),
        ("llama", {"use_cache": True}, {"use_cache": False}, "nothing reads use_cache"),
        ("llama", {}, {"text_config": {"rope_theta": 9}}, "nothing reads text_config"),
        ("llama", {}, {"torch_dtype": "fp16"}, "torch_dtype must be one of"),
        ("mistral", {}, {"Sliding-Window": 8}, "Did you mean sliding_window"),
        ("gemma3", {}, {"slidng_window": 8}, "Did you mean sliding_window"),
        ("gemma3", {}, {"text_config": {"depth": 8}}, "nothing reads text_config.depth"),
        ("gemma3", {}, {"vision_config": {"depth": 8}}, "nothing reads vision_config.depth"),
        ("gemma3", LAYERS, {"sliding_window_pattern": 2}, "pattern would change nothing"),
        ("gemma3", {}, {"rope_parameters": {"sliding_attention": {"factor": 2}}}, "factor would"),
        ("qwen2", {}, {"sliding_window": 8}, "since use_sliding_window is false"),
        ("qwen2", {}, {"max_window_layers": 0}, "max_window_layers would change nothing"),
        ("qwen2", {}, {"use_sliding_window": True}, "give no layer a window"),
        ("qwen2", {}, {"rope_scaling": {"factor": 2}}, "factor would.*rope_type is default"),
        ("qwen2", {}, {"rope_scaling": LINEAR | {"beta_fast": 8}}, "beta_fast would change"),
        ("qwen2", {}, {"rope_scaling": YARN | {"factr": 8}}, "Did you mean factor"),
        ("deepseek_v3", {}, {"head_dim": 8}, "head_dim would change nothing"),
        ("glm_moe_dsa", {}, {"use_index_cache": True}, "use_index_cache would change nothing"),
        ("qwen2", {}, {"rope_scaling": YARN, "rope_parameters": LINEAR}, "differ in rope_type"),
    ],
)
def test_an_override_that_would_change_nothing_is_refused(
    tmp_path, family, stored, overrides, message
):
    with pytest.raises(UsageError, match=message):
        set_up(tmp_path, family, stored, overrides)


def overridden(directory, config, overrides):
    tiny.write_json(directory / "config.json", config)
    return read_hf_config(directory, ModelConfig(name="m", hf_overrides=overrides))


def test_a_key_that_is_also_at_the_top_reaches_the_text_model(tmp_path):
    config = tiny.describe("gemma3") | {"sliding_window": 24}
    hf_config = overridden(tmp_path, config, {"sliding_window": 8})
    assert parse_config(hf_config, gemma3.Config).text_config.sliding_window == 8


def test_the_number_of_experts_is_overridden_under_either_name(tmp_path):
    config = tiny.describe("qwen3_moe", num_local_experts=8)
    hf_config = overridden(tmp_path, config, {"num_experts": 4})
    assert parse_config(hf_config, qwen3_moe.Config).num_experts == 4


@pytest.mark.parametrize("stored", ["dtype", "torch_dtype"])
@pytest.mark.parametrize("given", ["dtype", "torch_dtype"])
@pytest.mark.parametrize("nested", [False, True])
def test_the_dtype_is_overridden_under_either_name(tmp_path, stored, given, nested):
    config = {stored: "bfloat16", "text_config": {stored: "bfloat16"}}
    overrides = {"text_config": {given: "float32"}} if nested else {given: "float32"}
    hf_config = overridden(tmp_path, config, overrides)
    chosen = choose_dtype(hf_config, ModelConfig(name="m"), tmp_path, accelerator=False)
    assert chosen.dtype == "float32"


@pytest.mark.parametrize(
    ("hf_config", "expected"),
    [({}, "float32"), ({"quantization_config": {"quant_method": "mxfp4"}}, "bfloat16")],
)
def test_the_dtype_that_is_assumed_without_tensors(tmp_path, hf_config, expected):
    chosen = choose_dtype(hf_config, ModelConfig(name="m"), tmp_path, accelerator=False)
    assert chosen.dtype == expected


SLIDING_ROPE = {"rope_type": "default", "rope_theta": 500000.0}
ROPES_BY_LAYER_TYPE = {
    "model_type": "gemma4_text",
    "rope_parameters": {
        "full_attention": LINEAR | {"rope_theta": 1e6},
        "sliding_attention": SLIDING_ROPE,
    },
}
FLAT_ROPE = {"model_type": "olmo3", "rope_theta": 1e6, "rope_scaling": LINEAR}


@pytest.mark.parametrize(
    ("stored", "overrides", "changes"),
    [
        (ROPES_BY_LAYER_TYPE, {"rope_theta": 7.0}, {"rope_theta": 7.0}),
        (ROPES_BY_LAYER_TYPE, {"rope_scaling": {"factor": 4.0}}, {"factor": 4.0}),
        (FLAT_ROPE, {"rope_parameters": {"full_attention": {"factor": 4.0}}}, {"factor": 4.0}),
    ],
)
def test_transformers_gets_a_rope_override_for_full_attention(stored, overrides, changes):
    from stoker.models.transformers.hf_model import load_config

    assert load_config(apply_overrides(stored, overrides)).rope_parameters == {
        "full_attention": LINEAR | {"rope_theta": 1e6} | changes,
        "sliding_attention": SLIDING_ROPE,
    }


@pytest.mark.parametrize("name", ["olmo3", "ministral3", "smollm3", "mistral3"])
def test_yarn_lengthens_a_traced_model_and_keeps_what_it_was_trained_with(name):
    if name == "mistral3":
        stored = {"text_config": published.CONFIGS["ministral3"] | {"model_type": "ministral3"}}
    else:
        stored = published.CONFIGS[name]
    stored = stored | {"model_type": name}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
    before, after = (
        load_config(each).get_text_config()
        for each in (stored, apply_overrides(stored, {"rope_scaling": yarn}))
    )
    assert configured_length(after) == 8192
    old, new = before.rope_parameters, after.rope_parameters
    if name == "olmo3":
        assert new["sliding_attention"] == old["sliding_attention"]
        old, new = old["full_attention"], new["full_attention"]
    for key in ("rope_theta", "llama_4_scaling_beta"):
        assert new.get(key) == old.get(key)
