"""Tiny checkpoints of families that only the Transformers backend serves."""

from tests.support import tiny

MAMBA_2_LAYERS = ["linear_attention", "full_attention", "linear_attention"]
CONV_LAYERS = ["conv", "full_attention", "conv"]
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 48}
LONGROPE |= {"long_factor": [1 + index / 4 for index in range(48)]}
# Each family, what it adds to transformers' default config, and what it is here for.
FAMILIES = {
    "gpt2": {},  # Learned positions, and matrices stored as their transposes.
    "gemma2": {},  # A soft cap on scores and on logits, and a sliding window.
    "olmo2": {},  # A norm over all heads together.
    "llama4_text": {},  # Chunked attention, and experts whose routing weight scales their input.
    # Other RoPE factors for a sequence of over 64 tokens.
    "phi3": {"rope_parameters": LONGROPE, "max_position_embeddings": 65536, "pad_token_id": None},
    "mixtral": {},  # Fused experts.
    "gpt_oss": {},  # Sinks, and experts with biases and their own activation.
    "deepseek_v2": {"num_experts_per_tok": 2, "first_k_dense_replace": 1},  # MLA, complex RoPE.
    "axk2": {},  # An indexer.
    "granitemoehybrid": {"layer_types": MAMBA_2_LAYERS, "num_hidden_layers": 3},  # Mamba-2.
    "nemotron_h": {},  # Mamba-2 in groups, and experts with no gate.
    "mamba": {},  # No attention at all.
    "kimi_linear": {},  # A delta rule that decays each channel.
    "lfm2": {"layer_types": CONV_LAYERS, "num_hidden_layers": 3},  # A short convolution.
}


def describe(family, **changes):
    """A family's small config.json."""
    from transformers import AutoConfig

    from stoker.models.transformers.small_config import shrink_config

    config = shrink_config(AutoConfig.for_model(family, **FAMILIES.get(family, {})).to_dict())
    length_key = "n_positions" if "n_positions" in config else "max_position_embeddings"
    if family != "gpt_oss":  # Its length follows from its RoPE scaling.
        config[length_key] = 1024
    return config | {"vocab_size": tiny.VOCAB} | changes


def write_checkpoint(directory, family, **changes):
    """Write a family's config, tokenizer and weights, and return the directory."""
    from stoker.models.transformers.random_model import build_random_model

    tokenizer = tiny.write_tokenizer(directory, True, [])
    config = describe(family, eos_token_id=tokenizer.token_to_id("</s>"), **changes)
    build_random_model(config, seed=7).save_pretrained(directory)
    return directory
