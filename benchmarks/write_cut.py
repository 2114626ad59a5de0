"""Write a checkpoint with random weights and a few layers of a large model's shape, for peers.py.

It has SmolLM2's tokenizer and vocabulary, and llama.cpp's converter takes it.
"""

import argparse
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON = {
    "vocab_size": 49152,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 8192,
    "num_hidden_layers": 2,
    "num_attention_heads": 32,
    "head_dim": 128,
}
CUTS: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_key_value_heads": 4,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cut", choices=CUTS)
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**COMMON, **CUTS[options.cut])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Otherwise the layers drown the tokens' differences, and every token picks the same experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(options.directory)
    source = find_model(ModelConfig(name=TOKENIZER), weights=False)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, options.directory / name)


if __name__ == "__main__":
    main()
