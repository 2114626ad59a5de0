"""transformers' side of the model: loads it in float32, and computes teacher-forced logprobs."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.hf_processor import ProcessorOutput
from stoker.checkpoint.tensors import is_pickle, shard_names
from stoker.errors import CheckpointError
from stoker.models.compare import match_parameters
from stoker.models.transformers import hf_model
from stoker.models.transformers.checkpoint import select_declared
from stoker.verify.checkpoint import Checkpoint, transformers_errors
from stoker.verify.dequantize import read_dequantized, stack_experts
from stoker.verify.engine_run import Sample
from stoker.verify.near_ties import NearTies
from stoker.verify.rounding import Noise
from stoker.verify.scoring import Measurement, compared_ids
from stoker.weights.quantization import read_quant_config
from stoker.weights.spec import ModelSpec

_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MAX_NAMES_SHOWN = 3
_LOGITS_ROWS = 128  # Are normalized at a time, so that the logits are not held twice.


def describe_config(checkpoint: Checkpoint) -> Json:
    """The config as transformers parses it, which spells each setting in one way."""
    return _load_config(checkpoint).to_dict()


def build_on_meta(checkpoint: Checkpoint) -> PreTrainedModel:
    """Build the model without its weights, to learn its sizes and that transformers knows it."""
    return hf_model.build_on_meta(_load_config(checkpoint))


def load_model(checkpoint: Checkpoint, device: torch.device) -> PreTrainedModel:
    """Load the model in float32, with transformers' plainest code."""
    options: dict[str, Any] = {"pretrained_model_name_or_path": checkpoint.directory}
    meta_model: Any = build_on_meta(checkpoint)
    if state_dict := _read_state_dict(checkpoint):
        stack_experts(state_dict, meta_model)
        options = {"pretrained_model_name_or_path": None, "state_dict": state_dict}
    with transformers_errors(f"load {checkpoint.name}"):
        model, info = type(meta_model).from_pretrained(
            **options,
            config=meta_model.config,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
            # Given one, transformers does not look for a checkpoint's custom_generate code.
            generation_config=transformers.GenerationConfig(),
            trust_remote_code=False,
            use_kernels=False,
            use_safetensors=True,
            output_loading_info=True,
        )
        if missing := sorted(info["missing_keys"]):
            raise CheckpointError(
                f"transformers finds no weights in {checkpoint.name} for {len(missing)} of its "
                f"parameters, such as {', '.join(missing[:_MAX_NAMES_SHOWN])}.",
                "It would compare Stoker with random values.",
            )
        loaded: PreTrainedModel = model.requires_grad_(False).to(device)
    return loaded


def find_matrices(model: PreTrainedModel, spec: ModelSpec) -> dict[str, Tensor]:
    """For each matrix that Stoker declares, a view of transformers' as [outputs, inputs]."""
    parameters = model.state_dict()
    shapes = {name: shape for weight in spec.matrices for name, shape in weight.parts.items()}
    if spec.weight_map.converter:  # The Transformers backend knows where each of them is.
        views = {name: select_declared(spec, parameters, name) for name in shapes}
    else:
        views = {name: parameters[own] for name, own in match_parameters(model, spec).items()}
        experts = dict(_split_experts(parameters))
        for name in shapes:
            for alias in experts.keys() & spec.weight_map.stored_names(name):
                views[name] = experts[alias]
    return {name: view for name, view in views.items() if view.shape == shapes.get(name)}


def measure(
    model: PreTrainedModel,
    noise: Noise,
    samples: list[Sample],
    image_inputs: ProcessorOutput | None,
) -> list[Measurement]:
    """Run each sample's tokens through the model, once exactly and once with the noise."""
    measurements: list[Measurement] = []
    for sample in samples:
        if measurements and (tail := measurements[-1].tail_for(sample)):
            measurements.append(tail)
            continue
        inputs = _make_inputs(model, noise, sample, image_inputs)
        with transformers_errors(f"run the {sample.prompt.name} prompt"), torch.inference_mode():
            exact, best = _compute_logprobs(model, inputs, sample)
            with noise.applied_to(model):
                rounded, _ = _compute_logprobs(model, inputs, sample)
        if exact.isnan().any() or rounded.isnan().any():
            raise CheckpointError(
                f"transformers' logprobs for the {sample.prompt.name} prompt are NaN.",
                "Check the weights.",
            )
        measurements.append(Measurement(sample, exact, rounded, best))
    return measurements


def measure_near_ties(
    model: PreTrainedModel,
    noise: Noise,
    measurement: Measurement,
    image_inputs: ProcessorOutput | None,
) -> Measurement:
    """Add to a measurement the logprobs with the noise and with every near tie flipped."""
    sample = measurement.sample
    inputs = _make_inputs(model, noise, sample, image_inputs)
    near_ties = NearTies()
    with transformers_errors(f"run the {sample.prompt.name} prompt"), torch.inference_mode():
        with near_ties:
            _compute_logprobs(model, inputs, sample)
        near_ties.is_flipping = True
        with noise.applied_to(model), near_ties:
            flipped, _ = _compute_logprobs(model, inputs, sample)
    return measurement._replace(flipped=flipped)


def _read_state_dict(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors of a quantized or pickled checkpoint. Empty if transformers is to read them."""
    if quant_config := read_quant_config(checkpoint.directory, checkpoint.hf_config):
        return read_dequantized(checkpoint.directory, quant_config)
    state_dict: dict[str, Tensor] = {}
    for name in filter(is_pickle, shard_names(checkpoint.directory)):
        with transformers_errors(f"load {name}"):
            state_dict |= torch.load(checkpoint.directory / name, "cpu", weights_only=True)
    return state_dict


def _load_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    hf_config = copy.deepcopy(checkpoint.hf_config)
    for each in (hf_config, hf_config.get("text_config") or {}):
        for key in _QUANTIZATION_KEYS:
            each.pop(key, None)
    if str(hf_config.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise CheckpointError(
            f"{hf_model.VERSION} has no model of the type {hf_config.get('model_type')!r}, so "
            f"there is nothing to compare {checkpoint.name} with.",
            "If the model is newer than that, run: pip install --upgrade transformers",
        )
    return hf_model.load_config(hf_config)


def _split_experts(parameters: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each expert's matrices, under the names that a native family declares."""
    for name, stacked in parameters.items():
        if match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            projections = match[2].split("_")
            for expert, matrix in enumerate(stacked):
                for projection, rows in zip(
                    projections, matrix.chunk(len(projections)), strict=True
                ):
                    yield f"{match[1]}.{expert}.{projection}_proj.weight", rows


def _make_inputs(
    model: PreTrainedModel, noise: Noise, sample: Sample, image_inputs: ProcessorOutput | None
) -> dict[str, Any]:
    inputs = {}
    if sample.prompt.image and image_inputs:
        inputs = dict(image_inputs.image_inputs)
        padding = (0, len(sample.generated_ids) - 1)  # The generated tokens are text.
        for name, tensor in image_inputs.text_inputs.items():
            inputs[name] = nn.functional.pad(tensor, padding, value=name == "attention_mask")
    inputs["input_ids"] = torch.tensor([sample.token_ids[:-1]])
    on_device = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    return {"use_cache": noise.has_kv_cache, **on_device}


def _compute_logprobs(
    model: PreTrainedModel, inputs: dict[str, Any], sample: Sample
) -> tuple[Tensor, Tensor]:
    """The logprobs of the compared tokens, and the highest logprob at each of their positions."""
    logits = model(**inputs).logits[0, sample.first_position - 1 :]
    ids = compared_ids(sample).to(logits.device)
    compared, best = [], []
    for rows, row_ids in zip(logits.split(_LOGITS_ROWS), ids.split(_LOGITS_ROWS), strict=True):
        logprobs = rows.float().log_softmax(-1)
        compared.append(logprobs.gather(1, row_ids))
        best.append(logprobs.amax(1))
    return torch.cat(compared).cpu(), torch.cat(best).cpu()
