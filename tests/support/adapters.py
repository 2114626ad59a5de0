"""LoRA adapters that the real PEFT makes and saves, and PEFT's own results with them."""

import json
import warnings
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

from tests.support import oracle

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LINEAR = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
SLOW_PATTERN = "(.*.*.*)*!"  # Matching a module's name with it takes years.


def wrap_model(base, seed=0, **config):
    """The checkpoint `base` in float32, with a new adapter. `config` goes to `LoraConfig`."""
    import peft

    defaults = {"r": 8, "lora_alpha": 16, "target_modules": LINEAR, "task_type": "CAUSAL_LM"}
    model = oracle.load_model(base)
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        return peft.get_peft_model(model, peft.LoraConfig(**defaults | config))


def save_adapter(model, directory, **options):
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(directory, **options)
    return directory


def write_adapter(directory, base, seed=0, save_options=None, **config):
    """Save an adapter whose trainable weights have all been moved at random, as by training."""
    model = wrap_model(base, seed, **config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn(parameter.shape, generator=generator)
    return save_adapter(model, directory, **save_options or {})


def train_adapter(directory, base, token_ids, steps=3, seed=0, **config):
    """Save an adapter that has been trained on one sequence."""
    with torch.enable_grad():
        model = wrap_model(base, seed, **config)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
        ids = torch.tensor([token_ids])
        for _ in range(steps):
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return save_adapter(model, directory)


def load_peft_model(base, adapter, dtype=torch.float32):
    """The model as PEFT loads it. Pass it to `oracle.logprobs`."""
    import peft

    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(oracle.load_model(base, dtype), adapter).eval()


def peft_prompt_logprobs(base, adapter, token_ids):
    """PEFT's logprob of each token after the first."""
    with torch.no_grad():
        rows = oracle.logprobs(load_peft_model(base, adapter), token_ids)
    return rows[:-1].gather(1, torch.tensor(token_ids[1:])[:, None])[:, 0].tolist()


def change_config(adapter, **keys):
    path = adapter / CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


@contextmanager
def changing_tensors(adapter):
    """Yield an adapter's tensors by name, and save them at the end of the block."""
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / WEIGHTS).items()}
    yield tensors
    save_file(tensors, adapter / WEIGHTS)
