"""Every key of every family's config is changed, nulled and left out in turn.

Stoker must give what transformers gives, or refuse the config and name the key. The keys are the
fields of transformers' class and of Stoker's, and whatever else transformers is seen to look up.
"""

import copy
import dataclasses
import inspect
import json
import re
from importlib import import_module
from typing import NamedTuple, get_args, get_type_hints

import msgspec
import pytest
import torch
from transformers import PreTrainedConfig, modeling_rope_utils
from transformers.initialization import no_init_weights

from stoker.errors import CheckpointError
from stoker.models import FAMILIES
from stoker.models.layers.rotary_embedding import RopeConfig
from tests.support import tiny
from tests.support.variants import Variants

pytestmark = pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")

# Between them, these have every shared config class. `make test-full` checks the other families.
QUICK_FAMILIES = ("llama", "gemma3", "qwen3_next", "glm_moe_dsa")
FAMILY_PARAMS = [
    pytest.param(family, marks=() if family in QUICK_FAMILIES else pytest.mark.full)
    for family in FAMILIES
]

ABSENT = object()
# An absent size is that of a published model. Such a variant is compared by its size alone.
MAX_PARAMETERS = 5_000_000
YARN = {"rope_type": "yarn"} | tiny.STRETCH
WINDOW = {"use_sliding_window": True, "sliding_window": 24}
# These replace the tiny checkpoints' values, where they have the key. Each layer type remains.
SMALLER = {"num_hidden_layers": 2, "full_attention_interval": 2, "sliding_window_pattern": 2}
SMALLER |= {"num_experts": 4, "n_routed_experts": 4, "num_experts_per_tok": 2}
SMALLER |= {"n_group": 2, "topk_group": 1, "layer_types": ["full_attention", "sliding_attention"]}
# These have rope code of their own, so their ropes' keys are also nulled and left out.
CUSTOM_ROPE_FAMILIES = ("llama", "glm4", "deepseek_v3", "gemma3_text")
# Changes to the tiny checkpoints, so that no key is switched off by another.
SWITCHED_ON = {
    "qwen2": WINDOW | {"max_window_layers": 1},
    "qwen3": WINDOW | {"max_window_layers": 1},
    "qwen2_vl": WINDOW | {"max_window_layers": 1},
    "qwen2_5_vl": WINDOW | {"max_window_layers": 1},
    "qwen3_moe": WINDOW,
    "glm_moe_dsa": {"index_topk_freq": 2},
}


class Refusable(NamedTuple):
    """A value that Stoker may refuse though transformers runs it. Any other must be served."""

    value: object


def alternating(first, second):
    return lambda layers: [(first, second)[layer % 2] for layer in range(layers)]


# Other values, where negating a boolean or doubling a number will not do. A function is given the
# number of layers. A new key of any other type fails the test until it is listed here.
VALUES = {
    "architectures": [Refusable(["LlamaForTokenClassification"])],
    "attention_dropout": [0.5],
    "attn_logit_softcapping": [Refusable(2.0)],
    "final_logit_softcapping": [Refusable(2.0)],
    "bos_token_id": [7],
    "eos_token_id": [7],
    "pad_token_id": [7],
    "dtype": ["float16"],
    "torch_dtype": ["float16"],
    "first_k_dense_replace": [0, 2],
    "full_attention_interval": [1],
    "sliding_window_pattern": [1],
    "head_dim": [24],
    "hidden_act": [Refusable("gelu"), Refusable("swish")],
    "hidden_activation": [Refusable("gelu")],
    "id2label": [{"0": "a"}],
    "label2id": [{"a": 0}],
    "problem_type": ["regression"],
    "num_labels": [3],
    "is_causal": [Refusable(False), True],
    "per_layer_config": [Refusable({"1": {"rms_norm_eps": 0.5}}), {}],
    "rms_norm_eps": [0.1],
    "layer_norm_eps": [0.1],
    "layer_types": [
        alternating("sliding_attention", "full_attention"),
        Refusable(alternating("full_attention", "linear_attention")),
        lambda layers: ["full_attention"] * layers,
        ["full_attention"],
    ],
    "mlp_layer_types": [alternating("sparse", "dense")],
    "mlp_only_layers": [Refusable([0])],
    "decoder_sparse_step": [Refusable(2)],
    "moe_layer_freq": [Refusable(2)],
    "norm_topk_prob": [Refusable(False)],
    "rope_interleave": [Refusable(False)],
    "indexer_rope_interleave": [Refusable(False)],
    "use_bidirectional_attention": [Refusable(True)],
    "num_channels": [Refusable(1)],
    "scale_factor": [4],
    "indexer_types": [alternating("full", "shared")],
    "index_topk_pattern": ["FS"],
    "index_topk_freq": [1],
    "index_skip_topk_offset": [1],
    "n_group": [1],
    "num_experts_per_tok": [1],
    "tie_word_embeddings": [True, False],
    "use_cache": [False],
    "output_router_logits": [True],
    "num_experts": [Refusable(6)],
    "num_local_experts": [6],
    "num_nextn_predict_layers": [2],
    "shared_expert_intermediate_size": [Refusable(32)],
    "scoring_func": [Refusable("softmax")],
    "topk_method": [Refusable("greedy")],
    "transformers_version": ["4.30.0"],
    "mm_tokens_per_image": [4],
    "image_token_id": [500],
    "boi_token_id": [500],
    "eoi_token_id": [500],
    "video_token_id": [501],
    "vision_start_token_id": [502],
    "vision_end_token_id": [503],
    "in_channels": [Refusable(1)],
    "deepstack_visual_indexes": [[2, 0], [1, 1, 7]],
    "fullatt_block_indexes": [[0, 2]],
    "rope_theta": [300.0],
    "rope_local_base_freq": [300.0],
    "partial_rotary_factor": [Refusable(0.75)],
    "original_max_position_embeddings": [32],
    "rope_scaling": [Refusable(YARN), Refusable({"type": "linear", "factor": 2.0}), {}],
    "rope_parameters": [
        Refusable({"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0}),
        Refusable({"full_attention": {"rope_theta": 300.0}, "sliding_attention": YARN}),
        {},
    ],
    # Keys inside rope_scaling and rope_parameters.
    "rope_type": ["default", *map(Refusable, modeling_rope_utils.ROPE_INIT_FUNCTIONS)],
    "type": ["linear"],
    "factor": [0.5],
    "attention_factor": [0.8],
    "beta_fast": [4.0],
    "beta_slow": [4.0],
    "low_freq_factor": [2.0],
    "high_freq_factor": [2.0],
    "mscale": [2.0],
    "mscale_all_dim": [2.0],
    "truncate": [Refusable(False)],
    "short_factor": [[2.0] * 16],
    "long_factor": [[2.0] * 16],
    "mrope_section": [[2, 2, 4]],
    "mrope_interleaved": [False],
}
# These choose the class, the code or the format, and have tests of their own.
TESTED_ELSEWHERE = {"model_type", "auto_map", "quantization_config", "text_config", "vision_config"}
# transformers asks any config for these, on behalf of training or of other models.
NOT_OF_THESE_MODELS = {
    *("decoder", "generator", "text_encoder", "gradient_checkpointing", "name_or_path"),
    *("attn_implementation", "experts_implementation", "output_attentions"),
    *("vision_feature_layer", "vision_feature_select_strategy", "vision_aspect_ratio"),
}


@pytest.fixture(scope="module", autouse=True)
def skip_weight_init():
    """Skip transformers' initialization of weights, since they are replaced anyway."""
    with no_init_weights():
        yield


@pytest.fixture(scope="module", params=FAMILY_PARAMS)
def model(request, tmp_path_factory):
    family = request.param
    root = tmp_path_factory.mktemp("variants")
    stored = tiny.BASE | tiny.FAMILIES[family]
    smaller = {key: value for key, value in SMALLER.items() if key in stored}
    base = tiny.describe(family, **smaller, **SWITCHED_ON.get(family, {}))
    return base, Variants(family, base, root)


@pytest.mark.full
def test_every_key_matches_transformers_or_is_refused(model):
    base, variants = model
    config = variants.hf_config_object(base)
    cases = []
    config_class = import_module(f"stoker.models.families.{variants.family}").Config
    for section in ["", *config.sub_configs]:
        reference = getattr(config, section) if section else config
        path = [section] if section else []
        stoker_defaults = struct_defaults(
            get_type_hints(config_class)[section] if section else config_class
        )
        stored = base[section] if section else base
        for key in sorted(
            keys_of(reference, variants.keys_read[type(reference)])
            | set(stoker_defaults)
            | set(stored)
        ):
            if key in TESTED_ELSEWHERE | NOT_OF_THESE_MODELS:
                continue
            current = stored.get(key, getattr(reference, key, stoker_defaults.get(key)))
            values = [*other_values(key, current), None]
            if key in stored:
                values.append(ABSENT)
            cases += [(base, [*path, key], value) for value in values]
    check_cases(variants, cases)


def test_every_rope_key_matches_transformers_or_is_refused(model):
    base, variants = model
    source = inspect.getsource(modeling_rope_utils)
    keys = {
        *modeling_rope_utils.RopeParameters.__annotations__,
        *RopeConfig.__struct_fields__,
        "type",
    }
    keys |= set(re.findall(r'rope_parameters(?:_dict)?(?:\.get\(|\[)"(\w+)"', source))
    keys |= set(variants.hf_config_object(base).get_text_config().ignore_keys_at_rope_validation)
    text = ["text_config"] if "text_config" in base else []
    unscaled = with_value(base, [*text, "rope_scaling"], None)
    parameters = [*text, "rope_parameters"]
    yarn = YARN | {"mscale": 1.5, "mscale_all_dim": 0.5}
    if variants.family in ("qwen2_vl", "qwen2_5_vl"):  # The default does not fit the tiny heads.
        yarn["mrope_section"] = tiny.QWEN2_VL["rope_scaling"]["mrope_section"]
    if variants.family.startswith("gemma3"):
        layered = {"full_attention": {}, "sliding_attention": {}}
        unscaled = with_value(unscaled, parameters, layered)
        places = [([*parameters, layer_type], yarn) for layer_type in layered]
    else:
        unscaled = with_value(unscaled, parameters, ABSENT)
        places = [(parameters, yarn)]
    if thorough := variants.family in CUSTOM_ROPE_FAMILIES:
        places.append(([*text, "rope_scaling"], tiny.LLAMA3))

    cases = []
    for path, rope in places if thorough else places[:1]:
        start = with_value(unscaled, path, rope)
        for key in sorted(keys):
            values = other_values(key, rope.get(key))
            if thorough:
                values = [*values, None]
                if key in rope:
                    values.append(ABSENT)
            cases += [(start, [*path, key], value) for value in values]
    check_cases(variants, cases)


def keys_of(config, looked_up):
    """A config's fields, their aliases, its constructor's keywords, and other keys looked up."""
    kind = type(config)
    keys = {field.name for field in dataclasses.fields(kind)} | set(kind.attribute_map)
    for each in (kind, PreTrainedConfig, modeling_rope_utils.RotaryEmbeddingConfigMixin):
        for name in ("__post_init__", "convert_rope_params_to_dict"):
            source = inspect.getsource(vars(each)[name]) if name in vars(each) else ""
            keys |= set(re.findall(r'kwargs\.(?:get|pop|setdefault)\(\s*"([a-z]\w+)"', source))
    return keys | {key for key in looked_up if not (key.startswith("_") or hasattr(kind, key))}


def struct_defaults(annotation):
    struct = next(iter(get_args(annotation)), annotation)
    return {field.name: field.default for field in msgspec.structs.fields(struct)}


def other_values(key, current):
    if key in VALUES:
        return VALUES[key]
    if isinstance(current, bool):
        return [not current]
    assert isinstance(current, int | float), f"Add another value for {key} to VALUES."
    return [current * 2 or 1]


def with_value(hf_config, path, value):
    hf_config = section = copy.deepcopy(hf_config)
    for name in path[:-1]:
        section = section[name]
    section.pop(path[-1], None)
    if value is not ABSENT:
        section[path[-1]] = copy.deepcopy(value)
    return hf_config


def check_cases(variants, cases):
    faults = []
    num_agreed = 0
    for start, path, value in cases:
        refusable = value is None or value is ABSENT or isinstance(value, Refusable)
        value = value.value if isinstance(value, Refusable) else value
        if callable(value):
            value = value(start.get("text_config", start)["num_hidden_layers"])
        outcome = compare(variants, with_value(start, path, value), path[-1], refusable)
        if outcome == "agrees":
            num_agreed += 1
        elif outcome not in ("refused", "transformers fails"):
            shown = "absent" if value is ABSENT else json.dumps(value)
            faults.append(f"{'.'.join(path)} {shown}: {outcome}")
    assert not faults, "\n".join(faults)
    assert num_agreed > len(cases) / 3


def compare(variants, hf_config, key, refusable):
    """Run one variant on both sides, and describe the outcome."""
    try:
        parameters = variants.count_parameters(hf_config)
    except CheckpointError as error:
        if refusable:
            return "refused" if key in str(error) else f"the refusal does not name it: {error}"
        if variants.hf_result(hf_config) is None:
            return "refused"
        return f"transformers runs it, and Stoker says: {error}"
    if parameters > MAX_PARAMETERS:
        counted = variants.count_hf_parameters(hf_config)
        if counted is None:
            return "transformers fails"
        return "agrees" if counted == parameters else "the sizes differ"
    # Rounding can flip a choice of experts or keys, though hardly in two prompts.
    for seed in (0, 1):
        if (found := variants.hf_result(hf_config, seed)) is None:
            return "transformers fails"
        tensors, reference = found
        try:
            ours = variants.stoker_result(hf_config, tensors, seed)
        except CheckpointError as error:
            return f"Stoker expects other tensors: {' '.join(str(error).split())[:200]}"
        if ours.shape == reference.shape and torch.allclose(ours, reference, rtol=1e-4, atol=1e-3):
            return "agrees"
    return "the outputs differ"
