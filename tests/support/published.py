"""Tiny checkpoints of traced families, with configs and tensors as their publishers write them.

transformers saves a config in its newest spelling, and drops the tensors that it does not use.
"""

import torch

from tests.support import tiny

LOCAL, GLOBAL = "sliding_attention", "full_attention"
SIZES = {key: value for key, value in tiny.BASE.items() if not key.startswith(("rms", "rope"))}
BASE = tiny.BASE | {"hidden_act": "silu"}
EXPERTS = {"intermediate_size": 96, "num_local_experts": 8, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0} | tiny.STRETCH
GRANITE = BASE | {"tie_word_embeddings": True, "embedding_multiplier": 3.0, "logits_scaling": 1.25}
GRANITE |= {"residual_multiplier": 0.66, "attention_multiplier": 0.375}
NEMOTRON = SIZES | {"head_dim": 32, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2"}
NEMOTRON |= {"mamba_num_heads": 12, "mamba_head_dim": 16, "ssm_state_size": 32, "n_groups": 4}
NEMOTRON |= {"conv_kernel": 4, "chunk_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 3}
NEMOTRON |= {"moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 192}
NEMOTRON |= {"routed_scaling_factor": 2.5, "time_step_limit": [0.0, float("inf")]}
LFM2 = {key: value for key, value in SIZES.items() if key != "intermediate_size"}
LFM2 |= {"conv_L_cache": 3, "conv_bias": False, "norm_eps": 1e-5, "rope_theta": 50000.0}

LLAMA4 = SIZES | EXPERTS | {"head_dim": 32, "num_hidden_layers": 4, "intermediate_size_mlp": 256}
LLAMA4 |= {"no_rope_layers": [], "attention_chunk_size": 24, "floor_scale": 16}
LLAMA4_TOWER = tiny.TOWER | {"intermediate_size": 256, "num_hidden_layers": 1, "patch_size": 14}
LLAMA4_TOWER |= {"projector_input_dim": 96, "projector_output_dim": 96, "vision_output_dim": 96}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 6, "long_factor": [1.0, 2, 3, 4, 5, 6]}

# Each checkpoint's config.json. Its model_type is its name, unless it has one.
CONFIGS = {
    "gpt_oss": BASE
    | EXPERTS
    | {"head_dim": 32, "num_hidden_layers": 2, "layer_types": [LOCAL, GLOBAL]}
    | {"sliding_window": 24, "rope_scaling": YARN | {"truncate": False}},
    "minimax_m2": BASE
    | EXPERTS
    | {"head_dim": 32, "rotary_dim": 16, "use_qk_norm": True, "qk_norm_type": "per_layer"}
    | {"scoring_func": "sigmoid", "use_mtp": True, "num_mtp_modules": 3},
    "nemotron_h": NEMOTRON | {"num_hidden_layers": 4, "hybrid_override_pattern": "M-*E"},
    "nemotron_h_latent": NEMOTRON
    | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E", "moe_latent_size": 64}
    | {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"},
    "granitemoehybrid": GRANITE
    | EXPERTS
    | {"layer_types": ["mamba", "attention", "mamba"], "position_embedding_type": "nope"}
    | {"shared_intermediate_size": 192, "mamba_n_heads": 8, "mamba_d_head": 32}
    | {"mamba_d_state": 32, "mamba_n_groups": 1, "mamba_chunk_size": 32},
    "lfm2": LFM2
    | {"full_attn_idxs": [1], "block_ff_dim": 512, "block_auto_adjust_ff_dim": True}
    | {"block_multiple_of": 64, "block_ffn_dim_multiplier": 1.0},
    "lfm2_moe": LFM2
    | {"layer_types": ["conv", GLOBAL, "conv"], "intermediate_size": 192, "num_dense_layers": 1}
    | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    "ministral3": SIZES
    | {"head_dim": 32, "sliding_window": None}
    | {
        "rope_parameters": YARN
        | {"rope_theta": 50000.0, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    },
    "mixtral": BASE | EXPERTS | {"sliding_window": None},
    "llama4": {  # As Scout, whose two frequency factors are equal.
        "text_config": LLAMA4
        | {"num_experts_per_tok": 1, "pad_token_id": None}
        | {"rope_scaling": tiny.LLAMA3 | {"high_freq_factor": 1.0}},
        "vision_config": LLAMA4_TOWER,
    },
    # As Maverick's decoder, but with two experts for a token.
    "llama4_text": LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False},
    "phi3": BASE
    | {"partial_rotary_factor": 0.75, "sliding_window": 24}
    | {"original_max_position_embeddings": 128, "rope_scaling": LONGROPE},
    "granite": GRANITE | {"rope_scaling": None},
    "olmo3": BASE
    | {"layer_types": [LOCAL, LOCAL, GLOBAL], "sliding_window": 24, "rope_theta": 500000}
    | {"rope_scaling": YARN | {"attention_factor": 1.2}},
    "gemma2": SIZES
    | {"head_dim": 32, "query_pre_attn_scalar": 21, "sliding_window": 24}
    | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 15.0},
    "smollm3": BASE | {"no_rope_layers": [1, 0, 1], "tie_word_embeddings": True},
    "gpt2": {"vocab_size": tiny.VOCAB, "n_embd": 128, "n_layer": 2, "n_head": 8}
    | {"n_positions": 1024, "n_ctx": 1024},
}


def write_checkpoint(directory, name):
    """Write a config, a tokenizer and weights, and return the directory."""
    from stoker.models.transformers.random_model import build_random_model

    tokenizer = tiny.write_tokenizer(directory)
    ids = {"bos_token_id": 0, "eos_token_id": tokenizer.token_to_id("</s>"), "pad_token_id": None}
    config = {"model_type": name} | CONFIGS[name] | ids
    model = build_random_model(config, seed=11)
    config["architectures"] = [type(model).__name__]
    model.save_pretrained(directory)
    tensors = _as_published(config, tiny.read_weights(directory))
    (directory / "model.safetensors").unlink()
    tiny.write_weights(directory, tensors)
    tiny.write_json(directory / "config.json", config)
    return directory


def _as_published(config, saved):
    if config["model_type"] == "gpt2":  # It has no prefix, and stores its causal masks.
        saved = {name.removeprefix("transformer."): tensor for name, tensor in saved.items()}
        for layer in range(config["n_layer"]):
            saved[f"h.{layer}.attn.bias"] = torch.ones(1, 1, 1024, 1024, dtype=torch.uint8).tril()
    if "mtp_hybrid_override_pattern" in config:
        hidden_size = config["hidden_size"]
        saved["mtp.layers.0.eh_proj.weight"] = torch.ones(hidden_size, 2 * hidden_size)
        saved["mtp.layers.1.final_layernorm.weight"] = torch.ones(hidden_size)
    return saved
