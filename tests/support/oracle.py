"""The reference implementation: transformers, to which every family is compared."""

import json
import random
from pathlib import Path

import torch


def random_ids(length, seed, below=300):
    return random.Random(seed).choices(range(below), k=length)


def load_model(directory, dtype=torch.float32):
    """Load a checkpoint in transformers, with eager attention."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model, report = architecture(directory).from_pretrained(
        directory, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return match_vllm_norm_eps(model)


def match_vllm_norm_eps(model):
    """Make GLM-5's latent norms use rms_norm_eps, as in vLLM. transformers fixes them at 1e-6."""
    if model.config.model_type == "glm_moe_dsa":
        for layer in model.model.layers:
            for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
                norm.variance_epsilon = model.config.rms_norm_eps
    return model


def architecture(directory):
    """The transformers class that a checkpoint's config.json names."""
    import transformers

    (name,) = json.loads((Path(directory) / "config.json").read_text())["architectures"]
    return getattr(transformers, name)


@torch.inference_mode()
def logprobs(model, ids, **inputs):
    """Run one forward pass. Row i of the result is the distribution of token i + 1."""
    return model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].float().log_softmax(-1)
