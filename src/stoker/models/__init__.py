"""Model families, and the layers that they share."""

import pkgutil
import re
from importlib import import_module

from stoker.checkpoint.description import Json, parse
from stoker.errors import CheckpointError
from stoker.models import families
from stoker.models.decoder import Decoder
from stoker.weights.blueprint import Blueprint, Scope

FAMILIES = sorted(module.name for module in pkgutil.iter_modules(families.__path__))

# Raise it when a change to the shared layers or to the loader changes a cached bit. Each family
# has a number of its own, for its file and those of the families that it builds on.
NUMERICS_VERSION = 1


def numerics_versions(family: str) -> list[int]:
    return [NUMERICS_VERSION, import_module(f"{families.__name__}.{family}").NUMERICS_VERSION]


def build(description: Json, blueprint: Blueprint) -> Decoder:
    """Construct the model that a config.json describes. Its weights are only declared."""
    name, architectures = description.get("model_type"), description.get("architectures") or []
    if name not in FAMILIES:
        raise CheckpointError(
            f"Stoker cannot run the model type {name!r} (architectures {architectures}).",
            f"It runs {', '.join(FAMILIES)}.",
        )
    if architectures and not re.search("For(CausalLM|ConditionalGeneration)", str(architectures)):
        raise CheckpointError(
            f"{architectures} does not generate text.", "Stoker runs no classifiers or embedders."
        )
    family = import_module(f"{families.__name__}.{name}")
    model: Decoder = family.build(parse(description, family.Config), Scope(blueprint))
    blueprint.share.check()
    for weight in {*blueprint.matrices, *blueprint.tensors} - model.weights:
        weight.ours = blueprint.share.place.shard == 0  # The leader alone encodes pictures.
    return model
