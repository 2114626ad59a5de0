"""What transformers computes."""

import random

import torch


def random_ids(length, seed, below=300):
    return random.Random(seed).choices(range(below), k=length)


def load_model(folder, dtype=torch.float32):
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager"
    )


@torch.inference_mode()
def logprobs(model, ids):
    """Row i is the distribution of token i + 1."""
    return model(torch.tensor([ids]), use_cache=False).logits[0].float().log_softmax(-1)
