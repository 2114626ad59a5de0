"""Tiny random checkpoints of image-text families, with their processors and chat templates."""

from pathlib import Path
from typing import NamedTuple

import torch

from stoker.models.transformers import hf_model
from stoker.models.transformers.random_model import randomize
from tests.support.tiny import write_json, write_tokenizer

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
}
SQUARE = {"height": 56, "width": 56}
CROPPED = {"size": {"shortest_edge": 56}, "crop_size": SQUARE}
GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [56, 168]]}
CLIP_FEATURES = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
TILED = {"image_processor_type": "GotOcr2ImageProcessor", "size": SQUARE, "max_patches": 4}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}
QWEN_IMAGES = {"size": {"shortest_edge": 56**2, "longest_edge": 168**2}, "patch_size": 14}
QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
M_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
SCALED_QUERIES = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 64.0}
SCALED_QUERIES |= {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.1}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
GEMMA4_TEXT = {
    "num_hidden_layers": 4,
    "layer_types": [LOCAL, GLOBAL] * 2,
    "sliding_window": 24,  # Shorter than an image.
    "global_head_dim": 32,
    "final_logit_softcapping": 30.0,
    "pad_token_id": 3,
}
GEMMA4_LARGE = GEMMA4_TEXT | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_LARGE |= {"use_bidirectional_attention": "vision"}
GEMMA4_TOWER = {"patch_size": 4, "head_dim": 16, "num_key_value_heads": 2}
GEMMA4_TOWER |= {"position_embedding_size": 640}
GEMMA4_IMAGES = {"patch_size": 4, "max_soft_tokens": 70, "pooling_kernel_size": 3}
GEMMA4_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "video_token": "<|video|>",
}

IN_PLACE = "{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}"
# As in LLaVA's published templates: all images come first, and a space follows each text.
IMAGES_FIRST = (
    "{% for p in m.content if p.type == 'image' %}{{ 'MARKER\n' }}{% endfor %}"
    "{% for p in m.content if p.type == 'text' %}{{ p.text + ' ' }}{% endfor %}"
)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}PARTS{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Family(NamedTuple):
    """What a family's files hold, beyond what all have."""

    config: dict
    image_processor: dict
    processor: dict = {}
    # By the tokenizer's names for them. config.json gets each one's id under that name.
    tokens: dict = {"image_token": "<image>"}
    marker: str = "<image>"
    parts: str = IN_PLACE


def towers(text_type, vision_type, text=None, **vision):
    return {
        "text_config": TEXT | {"model_type": text_type} | (text or {}),
        "vision_config": TOWER | {"model_type": vision_type} | vision,
    }


def gemma4(config):
    return Family(config, GEMMA4_IMAGES, tokens=GEMMA4_TOKENS, marker="<|image|>")


def mistral3(text_type, text=None):
    return Family(
        towers(text_type, "pixtral", text, image_size=168, head_dim=16)
        | {"model_type": "mistral3"},
        {"size": {"longest_edge": 168}, "patch_size": 14},
        {"patch_size": 14, "spatial_merge_size": 2},
        {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"},
        "[IMG]",
    )


# By model type, unless the config has its own.
FAMILIES = {
    "llava": Family(
        towers("llama", "clip_vision_model"),
        CROPPED | {"image_processor_type": "CLIPImageProcessor"},
        CLIP_FEATURES | {"patch_size": 14},
        parts=IMAGES_FIRST,
    ),
    "llava_next": Family(
        towers("mistral", "clip_vision_model") | GRIDS,
        CROPPED | GRIDS,
        CLIP_FEATURES | {"patch_size": 14},
        parts=IMAGES_FIRST,
    ),
    "llava_onevision": Family(
        towers("qwen2", "siglip_vision_model", vision_use_head=False) | GRIDS,
        {"size": SQUARE} | GRIDS,
        {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        {"image_token": "<image>", "video_token": "<video>"},
        parts=IMAGES_FIRST,
    ),
    "mistral3": mistral3("mistral"),
    "ministral3": mistral3("ministral3", {"rope_parameters": SCALED_QUERIES}),
    "gemma4": gemma4(  # As 26B-A4B, which is 31B with experts.
        towers(
            "gemma4_text",
            "gemma4_vision",
            GEMMA4_LARGE
            | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
            | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
            **GEMMA4_TOWER,
            standardize=True,
        )
    ),
    "gemma4_small": gemma4(  # As E2B.
        towers(
            "gemma4_text",
            "gemma4_vision",
            GEMMA4_TEXT
            | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
            | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 512},
            **GEMMA4_TOWER,
            use_clipped_linears=True,
        )
        | {"model_type": "gemma4"}
        | {"audio_config": {"hidden_size": 32, "num_hidden_layers": 1, "output_proj_dims": 32}}
    ),
    "gemma4_unified": gemma4(
        {
            "text_config": TEXT | GEMMA4_LARGE | {"sliding_window": 80},
            "vision_config": {"patch_size": 4, "mm_embed_dim": 32, "output_proj_dims": 32},
        }
    ),
    "gemma3": Family(
        towers(
            "gemma3_text",
            "siglip_vision_model",
            {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
            vision_use_head=False,
        )
        | {"mm_tokens_per_image": 4},
        {"size": SQUARE},
        {"image_seq_length": 4},
        {"image_token": "<soft>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
    ),
    "internvl": Family(
        towers("qwen2", "internvl_vision", image_size=[56, 56], patch_size=[14, 14]),
        TILED,
        {"image_seq_length": 4},
        {
            "image_token": "<IMG_CONTEXT>",
            "context_image_token": "<IMG_CONTEXT>",
            "start_image_token": "<img>",
            "end_image_token": "</img>",
            "video_token": "<video>",
        },
        "<IMG_CONTEXT>",
    ),
    "aya_vision": Family(
        towers(
            "cohere2",
            "siglip_vision_model",
            {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
            vision_use_head=False,
        )
        | {"alignment_intermediate_size": 64},
        TILED,
        {"patch_size": 28, "img_size": 56},
        {
            "image_token": "<|IMG_PATCH|>",
            "marker_token": "<image>",
            "start_token": "<|START_OF_IMG|>",
            "end_token": "<|END_OF_IMG|>",
        },
    ),
    "smolvlm": Family(
        towers("llama", "smolvlm_vision") | {"scale_factor": 2, "pad_token_id": None},
        {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}},
        {"image_seq_len": 4},
        {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
    ),
    "qwen2_5_vl": Family(
        {
            "text_config": TEXT | {"rope_parameters": M_ROPE},
            "vision_config": QWEN_TOWER | {"out_hidden_size": 64, "fullatt_block_indexes": [1]},
        },
        QWEN_IMAGES,
        tokens=QWEN_TOKENS,
        marker=QWEN_MARKER,
    ),
    "qwen3_vl": Family(
        {
            "text_config": TEXT | {"rope_parameters": M_ROPE},
            "vision_config": QWEN_TOWER
            | {"out_hidden_size": 64, "deepstack_visual_indexes": [0], "patch_size": 14},
        },
        QWEN_IMAGES,
        tokens=QWEN_TOKENS,
        marker=QWEN_MARKER,
    ),
}


def write_processor(directory: Path, family):
    """Write a family's tokenizer, chat template and processor, and return the tokenizer."""
    from transformers import AutoTokenizer

    tokenizer = write_tokenizer(directory, special=dict.fromkeys(family.tokens.values()))
    saved = AutoTokenizer.from_pretrained(directory, extra_special_tokens=family.tokens)
    saved.chat_template = TEMPLATE.replace("PARTS", family.parts).replace("MARKER", family.marker)
    saved.pad_token = "</s>"
    saved.save_pretrained(directory)
    write_json(directory / "preprocessor_config.json", family.image_processor)
    write_json(directory / "processor_config.json", family.processor)
    return tokenizer


def write_checkpoint(directory: Path, name, family=None):
    """Write the files of one of `FAMILIES`, or of another `family`, and return the directory."""
    family = family or FAMILIES[name]
    directory.mkdir(parents=True, exist_ok=True)
    tokenizer = write_processor(directory, family)
    ids = {f"{key}_id": tokenizer.token_to_id(token) for key, token in family.tokens.items()}
    text = {
        "vocab_size": tokenizer.get_vocab_size(),
        "bos_token_id": tokenizer.token_to_id("<s>"),
        "eos_token_id": tokenizer.token_to_id("</s>"),
    }
    settings = family.config | {"text_config": family.config["text_config"] | text}
    config = hf_model.load_config({"model_type": name} | settings)
    for key, token_id in ids.items():
        if hasattr(config, key):
            setattr(config, key, token_id)
    torch.manual_seed(0)
    model = hf_model.model_class(config)(config)
    randomize(model, seed=0)
    for key, bound in model.state_dict().items():
        if key.endswith(("put_min", "put_max")):  # Of clipped linear layers, and infinite at first.
            bound.fill_(1.5 if key.endswith("max") else -1.5)
    model.save_pretrained(directory)
    return directory
