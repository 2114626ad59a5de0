"""A full-size config for each causal family in transformers, from which a tiny one is made.

It is the family's default config. Some defaults leave out a key that the model cannot be built
without, or the kind of layer that the family is known for. Those are filled in here.
"""

from typing import Any

from transformers import AutoConfig

from stoker.checkpoint.hf_config import Json

_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_EXPERTS = {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6}
_CONV_LAYERS = {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8}
_INDEXER = {
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 256,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 4,
}
_ADDITIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "bloom": {"hidden_size": 1024, "n_head": 16},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0, "kv_n_heads": 4},
        "ffn_config": {"moe_top_k": 2},
    },
    "deepseek_v2": _EXPERTS | {"first_k_dense_replace": 1},
    "dots1": _EXPERTS | {"first_k_dense_replace": 1},
    "emu3": {
        "vocabulary_map": {"<image>": 300, "<|extra_200|>": 301, "<|visual token 000000|>": 302}
    },
    "gemma3": {"vision_config": {"image_size": 896, "patch_size": 14}},
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    "granitemoehybrid": {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": _CONV_LAYERS,
    "lfm2_moe": _CONV_LAYERS,
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_5": {"vision_config": {"out_hidden_size": 4096}},  # The default is not the decoder's.
    "qwen3_5_moe": {"vision_config": {"out_hidden_size": 2048}},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "reformer": {"is_decoder": True, "attn_layers": ["local"] * 6},
    "xmod": {"default_language": "en_XX"},
}


def default_config(model_type: str) -> Json:
    config: Json = AutoConfig.for_model(model_type, **_ADDITIONS.get(model_type, {})).to_dict()
    if "is_decoder" in config:  # BERT and its relatives generate text only with this.
        config["is_decoder"] = True
    return config
