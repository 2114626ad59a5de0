"""Has llm-compressor, ModelOpt and AutoRound quantize a real model, for benchmarks/formats.py.

Beside each checkpoint it writes transformers' float32 logprobs on the weights that the tool's own
code dequantizes from the files. It does not import Stoker: the tools pin their own versions of
transformers, so they need an environment of their own.

    python -m venv tools && tools/bin/pip install llmcompressor nvidia-modelopt auto-round
    tools/bin/python benchmarks/quantize.py DIRECTORY
"""

import argparse
import copy
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

NUM_TOKENS = 96
# The groups of W4A16 are usually 128 wide, which does not divide SmolLM2's 576 inputs.
INT4_GROUP_SIZE = 64

Weights = dict[str, Tensor]


def load_model(name: str, dtype: torch.dtype | str = "auto") -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def encode(model_name: str, topic: str) -> list[int]:
    """The first tokens of a page of Python's own manual."""
    ids: list[int] = AutoTokenizer.from_pretrained(model_name).encode(topics[topic][:2000])
    return ids[:NUM_TOKENS]


def read_modules(directory: Path) -> dict[str, Weights]:
    modules: dict[str, Weights] = defaultdict(dict)
    for path in directory.glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            module, _, last = name.rpartition(".")
            modules[module][last] = tensor
    return modules


def run_llm_compressor(model_name: str, directory: Path, schemes: dict[str, str]) -> Weights:
    """`schemes` gives the name of a preset for each target."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {}
    for target, preset in schemes.items():
        group = groups[f"group_{len(groups)}"] = preset_name_to_scheme(preset, [target])
        if group.weights.type == "int" and group.weights.group_size:
            group.weights.group_size = INT4_GROUP_SIZE
    calibration = {}
    if not {"NVFP4", "FP8"}.isdisjoint(schemes.values()):  # Their activations have static scales.
        sample = {"input_ids": encode(model_name, "import")[:16], "attention_mask": [1] * 16}
        calibration = {"dataset": Dataset.from_list([sample]), "num_calibration_samples": 1}
    model = load_model(model_name)
    recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head"])
    oneshot(model=model, recipe=recipe, **calibration)
    module_schemes = {
        name: module.quantization_scheme
        for name, module in model.named_modules()
        if hasattr(module, "quantization_scheme")
    }
    model.save_pretrained(directory, save_compressed=True)
    modules = read_modules(directory)
    return {name: decompress(modules[name], scheme) for name, scheme in module_schemes.items()}


def decompress(tensors: Weights, scheme: Any) -> Any:
    """compressed-tensors' own steps, in float32. Its FP4 compressors would round to bfloat16."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    scale = tensors["weight_scale"]
    if (scheme.weights.type, scheme.weights.num_bits) != ("float", 4):
        if scale.is_floating_point():
            tensors["weight_scale"] = scale.float()
        return compressor.decompress(tensors, scheme)["weight"]
    packed = tensors["weight_packed"]
    return dequantize(
        unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32),
        compressor._decompress_scale(scale, torch.float32),
        args=scheme.weights,
        global_scale=tensors.get("weight_global_scale"),
        dtype=torch.float32,
    )


def run_modelopt(
    model_name: str, directory: Path, preset: str, attention_preset: str | None = None
) -> Weights:
    """With `attention_preset`, the precision is mixed and the KV cache is calibrated too."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, preset))
    if attention_preset:
        for rule in getattr(mtq, attention_preset)["quant_cfg"]:
            if rule["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                name = f"*self_attn{rule['quantizer_name']}"
                config["quant_cfg"].append({**rule, "quantizer_name": name})
        config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    ids = torch.tensor([encode(model_name, "import")[:16]])
    model = mtq.quantize(load_model(model_name), config, lambda model: model(ids))
    export_hf_checkpoint(model, export_dir=directory)
    modules = read_modules(directory).items()
    return {name: dequantize_modelopt(each) for name, each in modules if "weight_scale" in each}


def dequantize_modelopt(tensors: Weights) -> Tensor:
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    stored, scale = tensors["weight"], tensors["weight_scale"]
    weight: Tensor
    if stored.dtype == torch.uint8:
        shape = torch.Size([len(stored), 2 * stored.shape[1]])
        weight = NVFP4QTensor(shape, torch.float32, stored).dequantize(
            scale=scale, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
        )
    elif scale.ndim == 4:
        weight = FP8QTensor(stored.shape, torch.float32, stored).dequantize(
            scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128}
        )
    else:
        weight = FP8QTensor(stored.shape, torch.float32, stored).dequantize(scale=scale.view(-1, 1))
    return weight


def run_auto_round(model_name: str, directory: Path, **options: Any) -> Weights:
    from auto_round import AutoRound

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    samples = [torch.tensor([encode(model_name, "import")[:16]])]
    options |= {"iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    options |= {"dataset": samples, "nsamples": 1, "seqlen": 16, "batch_size": 1}
    written = directory.with_suffix(".written")  # AutoRound names a directory of its own in it.
    AutoRound(load_model(model_name), tokenizer, **options).quantize_and_save(str(written))
    next(written.rglob("config.json")).parent.rename(directory)
    shutil.rmtree(written, ignore_errors=True)
    if options["scheme"] == "W4A16":
        return dequantize_auto_round_integers(directory)
    weights = {}
    for name, module in load_model(str(directory), torch.float32).named_modules():
        if hasattr(module, "dequant_weight_online"):
            module.dtype = torch.float32
            weights[name] = module.dequant_weight_online()
    return weights


def dequantize_auto_round_integers(directory: Path) -> Weights:
    """Run AutoRound's layers one by one, padded: it cannot load a last group that is partial."""
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    settings = json.loads((directory / "config.json").read_text())["quantization_config"]
    is_gptq = settings["packing_format"] == "auto_round:auto_gptq"
    layer_class = (qlinear_torch_zp if is_gptq else qlinear_torch).QuantLinear
    weights = {}
    for name, tensors in read_modules(directory).items():
        if "qweight" in tensors:
            scheme = settings | settings.get("extra_config", {}).get(name, {})
            bits, group_size = scheme["bits"], scheme["group_size"]
            num_words, out_features = tensors["qweight"].shape
            padded = len(tensors["scales"]) * group_size
            padding = (0, 0, 0, padded * bits // 32 - num_words)
            tensors["qweight"] = torch.nn.functional.pad(tensors["qweight"], padding)
            layer = layer_class(bits, group_size, padded, out_features, bias=False)
            layer.load_state_dict(tensors)
            weights[name] = layer.float()(torch.eye(num_words * 32 // bits, padded)).T
    return weights


ATTENTION, MLP = "re:.*self_attn.*_proj$", "re:.*mlp.*_proj$"
RECIPES: dict[str, Callable[[str, Path], Weights]] = {
    **{
        f"llm-compressor-{preset}": partial(run_llm_compressor, schemes={"Linear": preset})
        for preset in ("NVFP4", "NVFP4A16", "MXFP4", "FP8", "W4A16")
    },
    "llm-compressor-mixed": partial(
        run_llm_compressor, schemes={ATTENTION: "MXFP8A16", MLP: "NVFP4A16"}
    ),
    "modelopt-NVFP4": partial(run_modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt-FP8": partial(run_modelopt, preset="FP8_DEFAULT_CFG"),
    "modelopt-FP8-channel": partial(run_modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-FP8-block": partial(run_modelopt, preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    "modelopt-mixed": partial(
        run_modelopt, preset="W4A16_NVFP4_CFG", attention_preset="FP8_DEFAULT_CFG"
    ),
    "auto-round-W4A16": partial(run_auto_round, scheme="W4A16"),
    "auto-round-mixed": partial(
        run_auto_round,
        scheme="W4A16",
        sym=False,
        layer_config={"down_proj": {"bits": 8, "group_size": 32}, "k_proj": {"bits": 16}},
    ),
    "auto-round-MXFP4": partial(run_auto_round, scheme="MXFP4"),
    "auto-round-NVFP4": partial(run_auto_round, scheme="NVFP4"),
}


def write_expected(model_name: str, directory: Path, weights: Weights) -> None:
    model = load_model(model_name, torch.float32)
    ids = encode(model_name, "class")
    with torch.no_grad():
        for name, weight in weights.items():
            model.get_submodule(name).weight.copy_(weight)
        logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = {
        "num_quantized": len(weights),
        "prompt_ids": ids,
        "prompt_logprobs": logprobs[range(len(ids) - 1), ids[1:]].tolist(),
    }
    (directory / "expected.json").write_text(json.dumps(expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=RECIPES, default=list(RECIPES))
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    for name in args.only:
        directory = args.directory / name
        if not (directory / "expected.json").exists():
            shutil.rmtree(directory, ignore_errors=True)
            weights = RECIPES[name](args.model, directory)
            AutoTokenizer.from_pretrained(args.model).save_pretrained(directory)
            write_expected(args.model, directory, weights)


if __name__ == "__main__":
    main()
