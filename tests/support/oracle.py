"""What transformers computes."""

import json
import random
from pathlib import Path

import torch


def random_ids(length, seed, below=300):
    return random.Random(seed).choices(range(below), k=length)


def load_model(folder, dtype=torch.float32):
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model, report = architecture(folder).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    return corrected(model)


def corrected(model):
    """GLM-5's latent norms follow rms_norm_eps in vLLM. transformers gives them DeepSeek's 1e-6."""
    if model.config.model_type == "glm_moe_dsa":
        for layer in model.model.layers:
            for norm in (layer.self_attn.q_a_layernorm, layer.self_attn.kv_a_layernorm):
                norm.variance_epsilon = model.config.rms_norm_eps
    return model


def architecture(folder):
    import transformers

    (name,) = json.loads((Path(folder) / "config.json").read_text())["architectures"]
    return getattr(transformers, name)


@torch.inference_mode()
def logprobs(model, ids, **inputs):
    """Row i is the distribution of token i + 1."""
    return model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].float().log_softmax(-1)
