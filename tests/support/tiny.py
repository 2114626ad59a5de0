"""Tiny random checkpoints in the published layouts."""

import json
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCAB = 576  # The tokenizers are smaller; the remaining rows are padding.
SHARDS = 3
WORDS = ["the", "and", "you", "what", "this", "from", "user", "system", "assistant", "hello"]
WORDS += ["world", "fire", "coal", "steam", "engine", "train", "red", "green", "one", "two"]
SPECIAL = ["<s>", "</s>", "<|end|>", "<|start|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 352,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 50000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
STRETCH = {"factor": 16.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | STRETCH

# A row for each family, which also names its model type.
FAMILIES = {
    "llama": {"head_dim": 32, "rope_scaling": LLAMA3},
    "mistral": {"head_dim": 32, "sliding_window": 24},
    # No head_dim, a tied head, and a window that is named but switched off.
    "qwen2": {"tie_word_embeddings": True, "sliding_window": 24, "use_sliding_window": False},
    "qwen3": {"head_dim": 32, "rope_scaling": {"type": "yarn"} | STRETCH},
    "glm4": {"head_dim": 32, "attention_bias": False, "partial_rotary_factor": 0.5},
}


def make_tokenizer(byte_level):
    """A BPE in which each prefix of each word is a token, in GPT-2's style or SentencePiece's."""
    space = "Ġ" if byte_level else "▁"
    pieces = [space + word for word in WORDS] + WORDS[:10]
    merges = list(dict.fromkeys((p[:i], p[i]) for p in pieces for i in range(1, len(p))))
    if byte_level:
        tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    else:
        tokens = [*(f"<0x{i:02X}>" for i in range(256)), space, *map(chr, range(33, 127))]
    vocab = {token: i for i, token in enumerate(tokens + [a + b for a, b in merges])}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=not byte_level))
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.add_special_tokens(SPECIAL)
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return tokenizer


def write_tokenizer(folder, byte_level=True):
    tokenizer = make_tokenizer(byte_level)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    write_json(
        folder / "tokenizer_config.json", settings | {"bos_token": "<s>", "eos_token": "</s>"}
    )
    return tokenizer


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1))


def write_checkpoint(folder: Path, family, **changes):
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = write_tokenizer(folder, byte_level=family != "mistral")
    ends = [tokenizer.token_to_id("</s>"), tokenizer.token_to_id("<|end|>")]
    ids = {
        "bos_token_id": tokenizer.token_to_id("<s>"),
        "eos_token_id": ends[0],
        "pad_token_id": None,
    }
    names = {"model_type": family, "architectures": [f"{family.capitalize()}ForCausalLM"]}
    config = names | BASE | FAMILIES[family] | ids | changes
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", {"eos_token_id": ends})

    # Names and shapes come from transformers, so that they are not our own guess twice.
    with torch.device("meta"):
        settings = transformers.AutoConfig.from_pretrained(folder)
        shapes = transformers.AutoModelForCausalLM.from_config(settings).state_dict()
    if config["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    generator = torch.Generator().manual_seed(zlib.crc32(family.encode()))
    write_weights(folder, {name: _draw(name, t.shape, generator) for name, t in shapes.items()})
    return folder


def write_weights(folder, tensors):
    """Deal tensors out in turn, so that those which a loader joins lie in different shards."""
    files = {}
    for shard in range(SHARDS):
        file, names = (
            f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors",
            list(tensors)[shard::SHARDS],
        )
        save_file({name: tensors[name] for name in names}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def read_weights(folder):
    shards = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for shard in shards for name, t in load_file(shard).items()}


def _draw(name, shape, generator):
    """Scaled so that activations stay near unit size."""
    x = torch.randn(shape, generator=generator)
    if name.endswith("bias"):
        x *= 0.3
    elif len(shape) == 1:
        x = 1 + 0.25 * x
        if name == "model.norm.weight":  # Or a tied head would echo its input.
            x *= torch.randn(shape, generator=generator).sign()
    else:
        x *= (2 if "embed" in name or "head" in name else 1) / shape[1] ** 0.5
    return x.bfloat16()
