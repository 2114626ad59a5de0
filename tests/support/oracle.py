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
    return model


def architecture(folder):
    import transformers

    (name,) = json.loads((Path(folder) / "config.json").read_text())["architectures"]
    return getattr(transformers, name)


@torch.inference_mode()
def logprobs(model, ids, **inputs):
    """Row i is the distribution of token i + 1."""
    return model(torch.tensor([ids]), use_cache=False, **inputs).logits[0].float().log_softmax(-1)
