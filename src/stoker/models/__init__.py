"""The model registry: finds the family for a checkpoint's `model_type`, and builds the model.

Each module in `families/` is registered under its file name. Any other model type goes to the
Transformers backend, which is imported only then, since importing transformers takes seconds.
"""

import pkgutil
import re
from importlib import import_module
from typing import Any

import msgspec

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.config import ModelImpl
from stoker.config.validation import normalize_key
from stoker.errors import CheckpointError
from stoker.models import families
from stoker.models.decoder import Decoder
from stoker.models.interfaces import Implementation, Model
from stoker.models.overrides import check_overrides
from stoker.weights.spec import ModelSpec, ParamScope

FAMILIES = sorted(module.name for module in pkgutil.iter_modules(families.__path__))

# Increment this when a change to the shared layers or to the loader changes any bit of the KV
# cache. Each family has its own number, for its file and those of the families that it builds on.
NUMERICS_VERSION = 1

_GENERATIVE_ARCHITECTURE = "For(CausalLM|ConditionalGeneration)|LMHeadModel"
_AUTO_CLASSES = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq")


class _ModelIdentity(msgspec.Struct):
    """The keys of config.json that say which model it describes."""

    model_type: str | None = None
    architectures: list[str] | None = None
    auto_map: dict[str, Any] | None = None


def numerics_versions(family: str) -> list[int | str]:
    """The version numbers of the code that computes a family, for the KV store's identity."""
    return [NUMERICS_VERSION, import_module(f"{families.__name__}.{family}").NUMERICS_VERSION]


def is_native(hf_config: Json, model_impl: ModelImpl) -> bool:
    """Whether a family file serves this config.json, and not the Transformers backend."""
    if model_impl == "auto":
        return parse_config(hf_config, _ModelIdentity).model_type in FAMILIES
    return model_impl == "vllm"


def build(
    hf_config: Json,
    spec: ModelSpec,
    overrides: Json | None = None,
    model_impl: ModelImpl = "auto",
    *,
    pools: bool = False,
) -> Model:
    """Build the model that a config.json describes. Its weights are only declared, in `spec`.

    `overrides` are already applied to `hf_config`. Any that the model does not read is refused.
    A model that `pools` need not be able to compute logits.
    """
    if is_native(hf_config, model_impl):
        model = _build_native(hf_config, spec, overrides or {})
    else:
        model = _build_from_transformers(hf_config, spec, overrides or {}, pools)
    spec.parallel_state.validate()
    return model


def _build_native(hf_config: Json, spec: ModelSpec, overrides: Json) -> Model:
    identity = parse_config(hf_config, _ModelIdentity)
    name = identity.model_type
    if name is None or name not in FAMILIES:
        raise CheckpointError(
            f"Stoker has no family of its own for the model type {name!r}.",
            f"Leave out --model-impl vllm. With it, Stoker runs {', '.join(FAMILIES)}.",
        )
    _check_architecture(identity, [name.removesuffix("_text")])
    family = import_module(f"{families.__name__}.{name}")
    config = family.Config.parse(hf_config)
    check_overrides(overrides, config)
    model: Decoder = family.build(config, ParamScope(spec))
    model.implementation = Implementation(f"native {name}", numerics_versions(name))
    encoder_weights = {*spec.matrices, *spec.tensors} - model.text_weights
    ParamScope(spec).withdraw_lora(encoder_weights)
    for weight in encoder_weights:
        # Only the driver encodes images.
        weight.is_local = spec.parallel_state.rank_info.tp_rank == 0
    return model


def _build_from_transformers(
    hf_config: Json, spec: ModelSpec, overrides: Json, pools: bool
) -> Model:
    from stoker.models import transformers as backend
    from stoker.models.transformers import hf_model

    identity = parse_config(hf_config, _ModelIdentity)
    classes = hf_model.class_names(identity.model_type or "", identity.architectures or ())
    if not classes:
        remedy = "If the model is newer than that, run: pip install --upgrade transformers"
        if identity.auto_map:
            remedy = f"Stoker runs no code from a checkpoint, which its auto_map names. {remedy}"
        raise CheckpointError(
            f"Stoker cannot run the model type {identity.model_type!r} (architectures "
            f"{identity.architectures or []}): {hf_model.VERSION} generates no text with it.",
            remedy,
        )
    _check_architecture(identity, classes)
    config = hf_model.load_config(hf_config)
    hf_model.check_decoder_only(config)
    hf_model.check_overrides(overrides, config)

    from stoker.models.transformers.checkpoint import map_checkpoint
    from stoker.models.transformers.model import TransformersModel

    model = TransformersModel(config, spec, pools=pools)
    model.implementation = Implementation(
        f"Transformers backend ({type(model.hf_model).__name__} of {hf_model.VERSION})",
        [NUMERICS_VERSION, backend.NUMERICS_VERSION, hf_model.VERSION],
    )
    map_checkpoint(model.hf_model, spec, model.transposed)
    return model


def _check_architecture(identity: _ModelIdentity, standard_names: list[str]) -> None:
    """Refuse a model that needs its own code, or that does not generate text."""
    architectures = identity.architectures or []
    if custom := _custom_classes(identity, standard_names):
        raise CheckpointError(
            f"The model is a {custom[0]}, whose code its auto_map names, and Stoker runs no code "
            "from a checkpoint.",
            f"To run it as a plain {identity.model_type}, pass "
            "--hf-overrides '{\"auto_map\": null}'.",
        )
    is_standard = not set(architectures).isdisjoint(standard_names)
    if architectures and not (
        is_standard or re.search(_GENERATIVE_ARCHITECTURE, str(architectures))
    ):
        raise CheckpointError(
            f"The model's architectures are {architectures}, so it does not generate text.",
            "To have it give embeddings or scores, pass --runner pooling.",
        )


def _custom_classes(identity: _ModelIdentity, standard_names: list[str]) -> list[str]:
    """The classes that come with the checkpoint's own code and are not the standard ones.

    Many checkpoints, such as DeepSeek's, ship a copy of the code under the standard name.
    """
    if not identity.auto_map:
        return []
    mapped = [str(identity.auto_map[key]) for key in _AUTO_CLASSES if identity.auto_map.get(key)]
    classes = [*(identity.architectures or ()), *(path.rpartition(".")[2] for path in mapped)]
    standard = set(map(_family_of_class, standard_names))
    return [name for name in classes if _family_of_class(name) not in standard]


def _family_of_class(name: str) -> str:
    return normalize_key(re.sub(r"(For[A-Z]\w+|Model)$", "", name))
