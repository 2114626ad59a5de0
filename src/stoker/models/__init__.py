"""The model registry: finds the family for a checkpoint's `model_type`, and builds the model.

Each module in `families/` is registered under its file name.
"""

import pkgutil
import re
from importlib import import_module
from typing import Any

import msgspec

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.config.validation import normalize_key
from stoker.errors import CheckpointError
from stoker.models import families
from stoker.models.decoder import Decoder
from stoker.models.interfaces import Model
from stoker.models.overrides import check_overrides
from stoker.weights.spec import ModelSpec, ParamScope

FAMILIES = sorted(module.name for module in pkgutil.iter_modules(families.__path__))

# Increment this when a change to the shared layers or to the loader changes any bit of the KV
# cache. Each family has its own number, for its file and those of the families that it builds on.
NUMERICS_VERSION = 1

_GENERATIVE_ARCHITECTURE = "For(CausalLM|ConditionalGeneration)"
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")


class _ModelIdentity(msgspec.Struct):
    """The keys of config.json that say which model it describes."""

    model_type: str | None = None
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None


def numerics_versions(family: str) -> list[int]:
    """The version numbers of the code that computes a family, for the KV store's identity."""
    return [NUMERICS_VERSION, import_module(f"{families.__name__}.{family}").NUMERICS_VERSION]


def build(hf_config: Json, spec: ModelSpec, overrides: Json | None = None) -> Model:
    """Build the model that a config.json describes. Its weights are only declared, in `spec`.

    `overrides` are already applied to `hf_config`. Any that the model does not read is refused.
    """
    family = import_module(f"{families.__name__}.{_resolve_family(hf_config)}")
    config = parse_config(hf_config, family.Config)
    check_overrides(overrides or {}, config)
    model: Decoder = family.build(config, ParamScope(spec))
    spec.parallel_state.validate()
    for weight in {*spec.matrices, *spec.tensors} - model.text_weights:
        weight.is_local = (
            spec.parallel_state.rank_info.tp_rank == 0
        )  # Only the driver encodes images.
    return model


def _resolve_family(hf_config: Json) -> str:
    """Return the family's name. Refuse unknown types, custom code and non-generative models."""
    identity = parse_config(hf_config, _ModelIdentity)
    name = identity.model_type
    architectures = identity.architectures or []
    if name is None or name not in FAMILIES:
        raise CheckpointError(
            f"Stoker cannot run the model type {name!r} (architectures {architectures}).",
            f"It runs {', '.join(FAMILIES)}.",
        )
    if custom := _custom_classes(identity, name):
        raise CheckpointError(
            f"The model is a {custom[0]}, whose code its auto_map names, and Stoker runs no code "
            "from a checkpoint.",
            f"To run it as a plain {name}, pass --hf-overrides '{{\"auto_map\": null}}'.",
        )
    if architectures and not re.search(_GENERATIVE_ARCHITECTURE, str(architectures)):
        raise CheckpointError(
            f"The model's architectures are {architectures}, so it does not generate text.",
            "Stoker runs no classifiers or embedders.",
        )
    return name


def _custom_classes(identity: _ModelIdentity, family: str) -> list[str]:
    """The classes that come with the checkpoint's own code and are not the family's standard ones.

    Many checkpoints, such as DeepSeek's, ship a copy of the code under the standard name.
    """
    if not identity.auto_map:
        return []
    mapped = [str(identity.auto_map[key]) for key in _AUTO_CLASSES if identity.auto_map.get(key)]
    classes = [*(identity.architectures or ()), *(path.rpartition(".")[2] for path in mapped)]
    standard = normalize_key(family.removesuffix("_text"))
    return [
        name
        for name in classes
        if normalize_key(re.sub(r"(For[A-Z]\w+|Model)$", "", name)) != standard
    ]
