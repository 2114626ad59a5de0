"""The cuts that cuts.py measures: real configs with a few of their layers, at their real widths."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

Json = dict[str, Any]

SMALL_VOCAB = 512  # Makes the LM head negligible, as it is in the whole model.


class Cut(NamedTuple):
    """Which layers of a model to keep, and what else to change so that it fits a small machine."""

    layers: tuple[int, ...]  # At least one of every kind that the model has.
    text: Mapping[str, Any] = {}  # Further keys of the text model's config.
    vision: Mapping[str, Any] = {}  # Keys of `vision_config`.
    preprocessor: Mapping[str, Any] = {}  # Stands in for preprocessor_config.json.


# The largest images, which the plan is for. Each layer of the tower has the same peak.
GEMMA4_IMAGES = {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 1120}
GEMMA4_TOWER = {"num_hidden_layers": 2}
MISTRAL3_IMAGES = {"patch_size": 14, "size": {"longest_edge": 1540}}
QWEN2_IMAGES = {"max_pixels": 3584**2}
QWEN3_IMAGES = {"patch_size": 16, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}}
QWEN3_TOWER = {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]}
# By model type. `find_cut` tells apart the shapes that share one.
CUTS = {
    "gemma3": Cut((0, 5), {"sliding_window_pattern": 2}),
    "gemma4": Cut((0, 5), {}, GEMMA4_TOWER, GEMMA4_IMAGES),
    # As in E2B, four layers in seven share caches.
    "gemma4 with shared caches": Cut(
        (2, 3, 4, 16, 17, 18, 19), {"num_kv_shared_layers": 4}, GEMMA4_TOWER, GEMMA4_IMAGES
    ),
    "glm4": Cut((0, 1)),
    "glm_moe_dsa": Cut((0, 3), {"first_k_dense_replace": 1, "n_routed_experts": 32}),
    "gpt_oss": Cut((0, 1)),
    "granitemoehybrid": Cut((2, 3, 4, 5)),
    "lfm2": Cut((0, 1, 2)),
    "mistral3": Cut((0, 1), {}, {"num_hidden_layers": 2}, MISTRAL3_IMAGES),
    "nemotron_h": Cut((4, 5, 6)),
    "qwen3_moe": Cut((0, 1)),
    "qwen3_next": Cut((0, 1, 2, 3), {"num_experts": 128}),
    "qwen2_5_vl": Cut((0, 1), {}, {"depth": 4, "fullatt_block_indexes": [3]}, QWEN2_IMAGES),
    "qwen3_vl": Cut((0, 1, 2, 3), {}, QWEN3_TOWER, QWEN3_IMAGES),
    "qwen3_vl_moe": Cut((0, 1, 2), {}, QWEN3_TOWER, QWEN3_IMAGES),
}


def shares_caches(config: Json) -> bool:
    """Whether a config.json's last layers read the KV caches of earlier ones."""
    return bool(config.get("text_config", config).get("num_kv_shared_layers"))


def find_cut(config: Json) -> Cut:
    name = config["model_type"] + (" with shared caches" if shares_caches(config) else "")
    if name not in CUTS:
        raise SystemExit(f"cut_configs.py has no cut for {name}.")
    return CUTS[name]


def cut_config(config: Json, cut: Cut) -> Json:
    """Apply a cut to a config.json. Lists and patterns with an entry for each layer are cut too."""
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    num_layers = text["num_hidden_layers"]
    for key, value in text.items():
        is_pattern = isinstance(value, str) and key.endswith("_pattern")
        if (is_pattern or isinstance(value, list)) and len(value) == num_layers:
            kept = [value[layer] for layer in cut.layers]
            text[key] = "".join(kept) if is_pattern else kept
    text.update(cut.text, num_hidden_layers=len(cut.layers))
    if cut.vision:
        config["vision_config"].update(cut.vision)
    return config


def with_small_vocab(config: Json) -> Json:
    """The config with a vocabulary of `SMALL_VOCAB` tokens."""
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    text.update({key: SMALL_VOCAB for key in text if key.startswith("vocab_size")})
    text["vocab_size"] = SMALL_VOCAB  # Gemma 3's config leaves it at its default.
    for each in (config, text):
        each.update(bos_token_id=1, eos_token_id=2, pad_token_id=0)
    return config
