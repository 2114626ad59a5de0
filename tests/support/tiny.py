"""Writes tiny checkpoints with random weights, in each family's published layout."""

import itertools
import json
import math
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.oracle import architecture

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

EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True}
SOFTMAX = EXPERTS | {"num_experts": 8}
SIGMOID = EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1}
SIGMOID |= {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
SIGMOID |= {"num_nextn_predict_layers": 1}
LATENT = SIGMOID | {"num_key_value_heads": 8, "q_lora_rank": 96, "kv_lora_rank": 64}
LATENT |= {"qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 32}
DELTA = {"num_hidden_layers": 4, "full_attention_interval": 3, "head_dim": 64}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 4}
DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 48, "partial_rotary_factor": 0.25}
SHARED_EXPERT = SOFTMAX | {"shared_expert_intermediate_size": 96}
AXES = {"rope_type": "default", "rope_theta": 5e4, "partial_rotary_factor": 0.25}
AXES |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
QWEN2_VL = {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
QWEN3_VL = {"head_dim": 32, "rope_scaling": {"rope_type": "default", "mrope_section": [8, 5, 3]}}
GEMMA = {"num_hidden_layers": 4, "sliding_window_pattern": 3, "sliding_window": 24}
GEMMA |= {"head_dim": 32, "query_pre_attn_scalar": 42, "tie_word_embeddings": True}
GEMMA |= {"rope_local_base_freq": 2000.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}

# Each family's changes to BASE, by its model_type.
FAMILIES = {
    "llama": {"head_dim": 32, "rope_scaling": LLAMA3},
    "mistral": {"head_dim": 32, "sliding_window": 24},
    "ministral": {"head_dim": 32, "sliding_window": 24}
    | {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]},
    # No head_dim, a tied head, and a window that is named but switched off.
    "qwen2": {"tie_word_embeddings": True, "sliding_window": 24, "use_sliding_window": False},
    "qwen3": {"head_dim": 32, "rope_scaling": {"type": "yarn"} | STRETCH},
    "qwen3_moe": SOFTMAX | {"head_dim": 32, "mlp_only_layers": [1]},
    "qwen3_next": DELTA | SHARED_EXPERT,
    "qwen3_5": DELTA | {"rope_parameters": AXES},
    "qwen3_5_moe": DELTA | SHARED_EXPERT | {"rope_parameters": AXES},
    "qwen3_5_text": DELTA | {"rope_parameters": AXES},
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT | {"rope_parameters": AXES},
    "qwen2_vl": QWEN2_VL,
    "qwen2_5_vl": QWEN2_VL,
    "qwen3_vl": QWEN3_VL,
    # transformers would not see that a square gate_up_proj is transposed.
    "qwen3_vl_moe": QWEN3_VL | SOFTMAX | {"moe_intermediate_size": 96},
    "glm4": {"head_dim": 32, "attention_bias": False, "partial_rotary_factor": 0.5},
    "glm4_moe": SIGMOID | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm_moe_dsa": LATENT | {"index_topk": 16, "index_n_heads": 16, "index_head_dim": 32},
    "deepseek_v3": LATENT
    | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2}
    | {"rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0} | STRETCH},
    "deepseek_v32": LATENT
    | {"n_group": 2, "index_topk": 16, "index_n_heads": 16, "index_head_dim": 32}
    | {"rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0} | STRETCH},
    "glm4_moe_lite": LATENT,
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "idefics3": {"head_dim": 32},
}

TOWER = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2}
TOWER |= {"num_attention_heads": 4, "image_size": 56, "patch_size": 7}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
QWEN_TOWER |= {"out_hidden_size": 128, "patch_size": 2, "num_position_embeddings": 4}
QWEN_VL_TOWER = {"depth": 3, "num_heads": 2, "patch_size": 2}
QWEN2_TOWER = QWEN_VL_TOWER | {"embed_dim": 48, "hidden_size": 128, "mlp_ratio": 2}
QWEN_VL_TOWER |= {"hidden_size": 48, "intermediate_size": 60, "out_hidden_size": 128}
QWEN2_5_TOWER = QWEN_VL_TOWER | {"window_size": 12, "fullatt_block_indexes": [1]}
QWEN3_TOWER = QWEN_VL_TOWER | {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 1, 2]}
# For multimodal families, FAMILIES describes the text_config. Here are its model_type, and the
# rest of the config.
NESTED = {
    "gemma3": (
        "gemma3_text",
        {"mm_tokens_per_image": 16, "vision_config": TOWER | {"vision_use_head": False}},
    ),
    "idefics3": ("llama", {"scale_factor": 2, "vision_config": TOWER}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": QWEN_TOWER}),
    "qwen2_vl": ("qwen2_vl_text", {"vision_config": QWEN2_TOWER}),
    "qwen2_5_vl": ("qwen2_5_vl_text", {"vision_config": QWEN2_5_TOWER}),
    "qwen3_vl": ("qwen3_vl_text", {"vision_config": QWEN3_TOWER}),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", {"vision_config": QWEN3_TOWER}),
}
QWEN_VISION_FAMILIES = [family for family in NESTED if family.startswith("qwen")]
QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "image_token_id": "<|image_pad|>",
    "vision_end_token_id": "<|vision_end|>",
}
QWEN_PROCESSOR = {"patch_size": 2, "size": {"shortest_edge": 8**2, "longest_edge": 48**2}}
QWEN_PROCESSOR |= {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.3, 0.4, 0.5]}
# The image tokens, by the keys of config.json that give their ids.
IMAGE_TOKENS = {
    "gemma3": {
        "boi_token_index": "<start_of_image>",
        "eoi_token_index": "<end_of_image>",
        "image_token_index": "<image_soft_token>",
    },
    "idefics3": {"image_token_id": "<image>"},
} | dict.fromkeys(QWEN_VISION_FAMILIES, QWEN_TOKENS)
# Further tokens and settings of the image processors.
OTHER_TOKENS = {"idefics3": ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]}
NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PROCESSORS = {
    "gemma3": {"size": {"height": 56, "width": 56}, "resample": 2},
    "idefics3": {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 56}},
} | dict.fromkeys(QWEN_VISION_FAMILIES, QWEN_PROCESSOR)
# Like the published templates, this renders a turn according to the types of its parts.
CONTENT_PARTS_TEMPLATE = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% if m.content[0].type == 'image' %}red{% endif %}{% for p in m.content %}"
    "{{ 'MARKER' if p.type == 'image' else p.text | trim }}{% endfor %}{% endif %}"
)
# From the prefixes of transformers' modules to those of Gemma's files.
GEMMA_PREFIXES = {
    "model.language_model.": "language_model.model.",
    "model.vision_tower.": "vision_tower.vision_model.",
    "model.multi_modal_projector.": "multi_modal_projector.",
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


def write_tokenizer(directory, byte_level=True, special=()):
    tokenizer = make_tokenizer(byte_level)
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(directory / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    write_json(
        directory / "tokenizer_config.json", settings | {"bos_token": "<s>", "eos_token": "</s>"}
    )
    return tokenizer


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1))


def image_marker(family):
    """What a family's chat template writes for an image."""
    tokens = list(IMAGE_TOKENS.get(family, {}).values())
    return "".join(tokens if family in QWEN_VISION_FAMILIES else tokens[:1])


def architectures(family):
    from transformers.models.auto import modeling_auto

    if family in NESTED:
        return [modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[family]]
    return [modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]


def describe(family, **changes):
    """A family's config.json. In a multimodal family, `changes` apply to the text_config."""
    image_tokens = IMAGE_TOKENS.get(family, {})
    tokenizer = make_tokenizer(byte_level=family != "mistral")
    tokenizer.add_special_tokens(list(image_tokens.values()))
    ids = {
        "bos_token_id": tokenizer.token_to_id("<s>"),
        "eos_token_id": tokenizer.token_to_id("</s>"),
        "pad_token_id": None,
    }
    config = text = BASE | FAMILIES[family] | ids | changes
    if family in NESTED:
        kind, rest = NESTED[family]
        config = rest | {"text_config": text | {"model_type": kind}}
        config |= {key: text[key] for key in ("tie_word_embeddings", "torch_dtype")}
        config |= {key: tokenizer.token_to_id(token) for key, token in image_tokens.items()}
    return {"model_type": family, "architectures": architectures(family)} | config


def write_checkpoint(directory: Path, family, seed=0, **changes):
    """Write a family's config, tokenizer and weights, and return the directory."""
    directory.mkdir(parents=True, exist_ok=True)
    image_tokens = IMAGE_TOKENS.get(family, {})
    tokenizer = write_tokenizer(
        directory, family != "mistral", [*image_tokens.values(), *OTHER_TOKENS.get(family, ())]
    )
    if image_tokens:
        write_json(directory / "preprocessor_config.json", NORMALIZATION | PROCESSORS[family])
        parts = CONTENT_PARTS_TEMPLATE.replace("MARKER", image_marker(family))
        (directory / "chat_template.jinja").write_text(TEMPLATE.replace("{{ m.content }}", parts))
    config = describe(family, **changes)
    write_json(directory / "config.json", config)
    ends = [tokenizer.token_to_id("</s>"), tokenizer.token_to_id("<|end|>")]
    write_json(directory / "generation_config.json", {"eos_token_id": ends})

    generator = torch.Generator().manual_seed(zlib.crc32(family.encode()) + seed)
    shapes = _published_shapes(directory, family, config.get("text_config", config))
    write_weights(directory, {name: draw(family, name, s, generator) for name, s in shapes.items()})
    return directory


def _published_shapes(directory, family, text):
    """The tensors' names and shapes, taken from transformers so that they check Stoker's."""
    import transformers

    with torch.device("meta"):
        state_dict = architecture(directory)(
            transformers.AutoConfig.from_pretrained(directory)
        ).state_dict()
    if text["tie_word_embeddings"]:
        del state_dict["lm_head.weight"]
    shapes = {}
    for name, tensor in state_dict.items():
        for in_memory, stored in GEMMA_PREFIXES.items() if family == "gemma3" else ():
            name = name.replace(in_memory, stored)
        experts, _, fused = name.rpartition(".")
        if experts.endswith(".experts") and family == "qwen3_vl_moe":
            shapes[name] = tensor.mT.shape
        elif experts.endswith(".experts") and not family.startswith("qwen3_5_moe"):
            parts = fused.removesuffix("_proj").split("_")
            shape = (tensor.shape[1] // len(parts), tensor.shape[2])
            for expert, part in itertools.product(range(len(tensor)), parts):
                shapes[f"{experts}.{expert}.{part}_proj.weight"] = shape
        else:
            shapes[name] = tensor.shape
    # A multi-token prediction tensor, which the loader must ignore.
    mtp_shape = (text["hidden_size"], 2 * text["hidden_size"])
    if "num_nextn_predict_layers" in text:
        shapes[f"model.layers.{text['num_hidden_layers']}.eh_proj.weight"] = mtp_shape
    if "linear_conv_kernel_dim" in text:
        shapes["mtp.fc.weight"] = mtp_shape
    return shapes


def write_weights(directory, tensors):
    """Write tensors to the shards round-robin, so that a merged matrix spans several files."""
    files = {}
    for shard in range(SHARDS):
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        names = list(tensors)[shard::SHARDS]
        save_file({name: tensors[name] for name in names}, directory / file, {"format": "pt"})
        files |= dict.fromkeys(names, file)
    write_json(directory / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def read_weights(directory):
    shards = sorted(directory.glob("*.safetensors"))
    return {name: t.clone() for shard in shards for name, t in load_file(shard).items()}


def draw(family, name, shape, generator):
    """Generate a random weight, scaled so that activations stay near unit size."""
    x = torch.randn(shape, generator=generator)
    if name.endswith("e_score_correction_bias"):
        return 0.2 * x  # Published in float32.
    if name.endswith("A_log"):
        x = torch.linspace(-5, -1, len(x))[x.argsort()]  # Decays over 3 to 200 tokens.
    elif name.endswith("bias"):
        x *= 0.3
    elif len(shape) == 1:
        x = 1 + 0.25 * x
        if name.endswith("model.norm.weight"):  # Keeps a tied head from echoing its input.
            x *= torch.randn(shape, generator=generator).sign()
        stores_weight_minus_one = family.startswith(("gemma3", "qwen3_next", "qwen3_5"))
        if stores_weight_minus_one and "linear_attn" not in name and "vision" not in name:
            x -= 1
    else:
        inputs = math.prod(shape[1:]) if len(shape) >= 4 else shape[-1]
        x *= (2 if "embed" in name or "head" in name else 1) / inputs**0.5
    return x.bfloat16()
