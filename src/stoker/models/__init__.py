"""Model families, and the layers that they share."""

import pkgutil
import re
from importlib import import_module
from typing import Any

import msgspec

from stoker.checkpoint.description import Json, parse
from stoker.errors import CheckpointError
from stoker.models import families
from stoker.models.decoder import Decoder
from stoker.models.overrides import check_overrides
from stoker.setting_checks import fold
from stoker.weights.blueprint import Blueprint, Scope

FAMILIES = sorted(module.name for module in pkgutil.iter_modules(families.__path__))

# Raise it when a change to the shared layers or to the loader changes a cached bit. Each family
# has a number of its own, for its file and those of the families that it builds on.
NUMERICS_VERSION = 1

_GENERATOR = "For(CausalLM|ConditionalGeneration)"
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")


class _Identity(msgspec.Struct):
    model_type: str | None = None
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None


def numerics_versions(family: str) -> list[int]:
    return [NUMERICS_VERSION, import_module(f"{families.__name__}.{family}").NUMERICS_VERSION]


def build(description: Json, blueprint: Blueprint, overrides: Json | None = None) -> Decoder:
    """Construct the model that a config.json describes. Its weights are only declared.

    `overrides` are already in the description, and are refused if the model does not read them.
    """
    family = import_module(f"{families.__name__}.{_family_name(description)}")
    config = parse(description, family.Config)
    check_overrides(overrides or {}, config)
    model: Decoder = family.build(config, Scope(blueprint))
    blueprint.share.check()
    for weight in {*blueprint.matrices, *blueprint.tensors} - model.weights:
        weight.ours = blueprint.share.place.shard == 0  # The leader alone encodes pictures.
    return model


def _family_name(description: Json) -> str:
    identity = parse(description, _Identity)
    name, architectures = identity.model_type, identity.architectures or []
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
    if architectures and not re.search(_GENERATOR, str(architectures)):
        raise CheckpointError(
            f"The model's architectures are {architectures}, so it does not generate text.",
            "Stoker runs no classifiers or embedders.",
        )
    return name


def _custom_classes(identity: _Identity, family: str) -> list[str]:
    """The model's classes that come with the checkpoint and are not the family's own.

    Many checkpoints, such as DeepSeek's, ship a copy of the code under the standard name.
    """
    if not identity.auto_map:
        return []
    mapped = [str(identity.auto_map[key]) for key in _AUTO_CLASSES if identity.auto_map.get(key)]
    classes = [*(identity.architectures or ()), *(path.rpartition(".")[2] for path in mapped)]
    standard = fold(family.removesuffix("_text"))
    return [name for name in classes if fold(re.sub(r"(For[A-Z]\w+|Model)$", "", name)) != standard]
