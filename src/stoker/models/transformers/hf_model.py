"""Builds the installed transformers' model for a config.json, without its weights."""

import copy
import inspect
import math
import re
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
import transformers
from huggingface_hub import constants as hub_constants
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)

from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.overrides import ROPE_MAPPINGS
from stoker.errors import CheckpointError, UsageError
from stoker.models.overrides import READ_ELSEWHERE, check_keys

MAX_BUFFER_BYTES = 2**32
MAX_REASON_CHARS = 300
VERSION = f"transformers {transformers.__version__}"

# transformers makes a Python object for each of what these keys count.
_MAX_COUNTS = {
    r"(num|n)_(\w+_)?layers?|\w+coder_layers|depths?": 4096,
    r"(\w+_)?(num|n)_(\w+_)?experts|num_labels": 65536,
}
# With these, transformers would fetch code or kernels from the Hub, or ask whether it may.
_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation")


def class_names(model_type: str, architectures: Iterable[str]) -> list[str]:
    """The classes of transformers that generate text for a model type, the most complete first."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    mappings = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, causal
    if names := [mapping[model_type] for mapping in mappings if model_type in mapping]:
        return names
    # The text model of a multimodal one has a type of its own, which no mapping need list.
    return [
        name
        for name in architectures
        if name in causal.values()
        and getattr(transformers, name).config_class.model_type == model_type
    ]


def is_decoder_type(model_type: str) -> bool:
    """Whether a model type generates text, and is not an encoder that can be made to."""
    return bool(class_names(model_type, ())) and model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES


def load_config(hf_config: Json) -> PreTrainedConfig:
    """Parse config.json with transformers' own class for its model type."""
    transformers.logging.set_verbosity_error()  # Its advice is for those who run its code.
    _check_counts("", hf_config)
    try:
        model_type = hf_config["model_type"]
        if model_type in CONFIG_MAPPING:
            config_class = CONFIG_MAPPING[model_type]
        else:
            name = class_names(model_type, hf_config["architectures"])[0]
            config_class = getattr(transformers, name).config_class
        with _offline():
            config: PreTrainedConfig = config_class.from_dict(_for_transformers(hf_config))
    except Exception as error:
        raise CheckpointError(
            f"The model's config.json is not usable: {VERSION} says {describe(error)}"
        ) from None
    return config


def likely_stores_head(hf_config: Json) -> bool:
    """Whether only a multimodal config's default ties the LM head, which its text model's does not.

    Such a checkpoint, as Mistral Small 3.1 is, was saved when the text model's setting counted.
    """
    if "tie_word_embeddings" in hf_config or "text_config" not in hf_config:
        return False
    return not getattr(load_config(hf_config).get_text_config(), "tie_word_embeddings", True)


def model_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """The class that `architectures` names, or else the model type's most complete one."""
    names = class_names(config.model_type, config.architectures or ())
    if not names:
        raise CheckpointError(
            f"{VERSION} has no class that generates text for the model type {config.model_type!r}."
        )
    name = next((name for name in names if name in (config.architectures or ())), names[0])
    found: type[PreTrainedModel] = getattr(transformers, name)
    return found


def check_decoder_only(config: PreTrainedConfig) -> None:
    """Refuse an encoder-decoder checkpoint, whose decoder would load and run alone."""
    architectures = config.architectures or []
    is_causal = not set(architectures).isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    if config.is_encoder_decoder and not is_causal:
        raise CheckpointError(
            f"The {config.model_type} model (architectures {architectures}) is an encoder-decoder.",
            "Stoker runs only decoder-only models.",
        )


def build_on_meta(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model in float32, with its weights on the meta device and its own buffers real."""
    cls = model_class(config)
    if cls.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    try:
        with _offline(), torch.device("meta"):
            model: PreTrainedModel = cls._from_config(
                copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager"
            )
        _compute_buffers(model)
    except Exception as error:
        raise CheckpointError(f"{VERSION} cannot build the model: {describe(error)}") from None
    model.eval()
    return model


def check_overrides(overrides: Json, config: PreTrainedConfig) -> None:
    """Refuse any of --hf-overrides that the model's code does not mention."""
    if not overrides:
        return
    text_config = config.get_text_config()
    known = {*READ_ELSEWHERE, *ROPE_MAPPINGS, *config.sub_configs}
    for each in (config, text_config):
        known |= {*each.attribute_map, *vars(type(each)).get("__annotations__", ())}
        known |= set(re.findall(r"\w+", inspect.getsource(sys.modules[type(each).__module__])))
    modeling_source = inspect.getsource(sys.modules[model_class(config).__module__])
    known |= set(re.findall(r"""config(?:\.|, ["'])(\w+)""", modeling_source))
    ropes = getattr(text_config, "rope_parameters", None) or {}
    if ropes:
        known |= {"rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}
    check_keys(overrides, known, "")
    nested = overrides.get("text_config")
    check_keys(nested if isinstance(nested, dict) else {}, known, "text_config.")
    by_layer_type = [key for key, value in ropes.items() if isinstance(value, dict)]
    if by_layer_type and any(not isinstance(each, dict | None) for each in ropes.values()):
        raise UsageError(
            "--hf-overrides: the model has RoPE settings for each type of layer.",
            f'Give them whole under one of those, as in {{"rope_parameters": '
            f'{{"{by_layer_type[0]}": {{"rope_type": ..., "rope_theta": ...}}}}}}.',
        )


def describe(error: Exception) -> str:
    """An exception of transformers as one short sentence."""
    text = " ".join(str(error).split())[:MAX_REASON_CHARS].rstrip(".")
    return f"{type(error).__name__}: {text}."


def _offline() -> AbstractContextManager[object]:
    """Forbid requests to the Hub: a nested config may name a repository, such as a backbone's."""
    return patch.object(hub_constants, "HF_HUB_OFFLINE", True)


def _compute_buffers(model: PreTrainedModel) -> None:
    """Compute the buffers that no checkpoint stores, as `from_pretrained` does."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True  # The initializers then skip it, which saves time.
    buffers = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name in module._non_persistent_buffers_set
    ]
    if sum(buffer.nbytes for _, _, buffer in buffers) > MAX_BUFFER_BYTES:
        largest = max(buffers, key=lambda each: each[2].nbytes)[1]
        raise MemoryError(f"its buffers, such as {largest}, exceed {MAX_BUFFER_BYTES >> 30} GiB")
    for module, name, buffer in buffers:
        unset = math.nan if buffer.is_floating_point() else 0
        module._buffers[name] = torch.full_like(buffer, unset, device="cpu")
    model.initialize_weights()


def _check_counts(key: str, value: Any) -> None:
    if isinstance(value, dict):
        for name, each in value.items():
            _check_counts(str(name), each)
    elif isinstance(value, list):
        for each in value:
            _check_counts(key, each)
    elif isinstance(value, int):
        for pattern, limit in _MAX_COUNTS.items():
            if value > limit and re.fullmatch(pattern, key):
                raise CheckpointError(
                    f"The model's config.json is not usable: {key} is above {limit}."
                )


def _for_transformers(value: Any) -> Any:
    """A copy of a JSON value without `_CODE_KEYS`, and with saved infinities made floats again."""
    if isinstance(value, list):
        return list(map(_for_transformers, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _for_transformers(each) for key, each in value.items() if key not in _CODE_KEYS}
