"""Builds a pooling model: an encoder or a decoder, and its pooler."""

import re
from importlib import import_module
from typing import NamedTuple

from stoker import models
from stoker.checkpoint.hf_config import Json, get_shared_value, parse_config
from stoker.checkpoint.pooling import ENCODER_TYPES, PoolingKeys, PoolingSpec
from stoker.config import ModelConfig, PoolingTask
from stoker.errors import CheckpointError, UsageError
from stoker.ipc.model_info import PoolingInfo
from stoker.models.interfaces import Implementation, Model
from stoker.models.overrides import READ_ELSEWHERE, check_keys
from stoker.models.pooling.decoder_heads import replace_lm_head
from stoker.models.pooling.encoder import Encoder
from stoker.models.pooling.interfaces import Pooler
from stoker.models.pooling.layers import Head, build_modules
from stoker.models.pooling.pooler import HeadPooler
from stoker.weights.spec import ModelSpec, ParamScope

# Increment this when a change to this package changes any computed bit.
NUMERICS_VERSION = 1

_FAMILIES_PACKAGE = "stoker.models.pooling.families"
# Buffers that older versions of transformers saved.
_OLD_BUFFERS = r"embeddings\.(position_ids|token_type_ids)"
_BIDIRECTIONAL_ARCHITECTURE = re.compile(r"Bidirectional|Bi(Model|For[A-Z])")


class PoolingModel(NamedTuple):
    """A declared encoder or decoder, and its pooler."""

    model: Model | Encoder
    pooler: Pooler
    hf_config: Json  # For a decoder, as that of the model which generates.


def build_pooling_model(
    hf_config: Json, model_config: ModelConfig, pooling: PoolingSpec, spec: ModelSpec
) -> PoolingModel:
    """Declare the weights of a model that pools, in `spec`."""
    _check_no_custom_code(hf_config)
    overrides = {
        key: value
        for key, value in model_config.hf_overrides.items()
        if key not in PoolingKeys.__struct_fields__
    }
    model: Model | Encoder
    if pooling.is_encoder:
        model, head = _build_encoder(hf_config, model_config, overrides, pooling, spec)
    else:
        _check_is_causal(hf_config, model_config)
        hf_config = {key: value for key, value in hf_config.items() if key != "architectures"}
        model = models.build(hf_config, spec, overrides, model_config.model_impl, pools=True)
        head = replace_lm_head(model, spec, pooling, hf_config)

    modes = pooling.modes or (head.mode,)
    modules, width = build_modules(pooling.projections, spec, len(modes) * model.hidden_size)
    # The modules of concatenated vectors could not take a token's.
    takes_tokens = len(modes) == 1
    pooler = HeadPooler(
        spec.ops,
        _describe(model, pooling, len(pooling.labels) or width, takes_tokens=takes_tokens),
        pooling,
        modes,
        [*head.layers, *modules],
        final_norm=None if isinstance(model, Encoder) else model.apply_final_norm,
    )
    if isinstance(model, Encoder):
        model.pooler = pooler
    return PoolingModel(model, pooler, hf_config)


def _build_encoder(
    hf_config: Json,
    model_config: ModelConfig,
    overrides: Json,
    pooling: PoolingSpec,
    spec: ModelSpec,
) -> tuple[Encoder, Head]:
    model_type = hf_config["model_type"]
    if model_config.model_impl == "transformers":
        raise UsageError(
            f"The Transformers backend runs only decoders, and {model_type} is an encoder.",
            "Leave out --model-impl.",
        )
    if pooling.head == "lm_head":
        raise UsageError(
            f"Only a decoder can score by tokens, and {model_type} is an encoder.",
            "Leave out classifier_from_token.",
        )
    family = import_module(f"{_FAMILIES_PACKAGE}.{model_type.replace('-', '_')}")
    config = parse_config(hf_config, family.Config)
    known = {*config.__struct_fields__, *PoolingKeys.__struct_fields__, *READ_ELSEWHERE}
    check_keys(overrides, known, "")

    weight_map = spec.weight_map
    weight_map.add_aliases("", f"{family.PREFIX}.")
    weight_map.add_leaf_aliases(weight="gamma", bias="beta")
    weight_map.ignore(rf"({family.PREFIX}\.)?({family.HEADS}|{_OLD_BUFFERS})")
    root = ParamScope(spec)
    encoder: Encoder = family.build(config, root)
    versions: list[int | str] = [models.NUMERICS_VERSION, NUMERICS_VERSION]
    encoder.implementation = Implementation(f"native {model_type}", versions)
    if pooling.head not in ("sequence", "token"):
        return encoder, Head([], "cls")
    per_token = pooling.head == "token"
    return encoder, family.build_classifier(config, root, len(pooling.labels), per_token)


def _check_no_custom_code(hf_config: Json) -> None:
    """Refuse a model that comes with code, even under a standard name: that may not be causal."""
    auto_map = hf_config.get("auto_map")
    keys = auto_map if isinstance(auto_map, dict) else {}
    if names := [str(keys[key]) for key in keys if key.startswith("AutoModel") and keys[key]]:
        raise CheckpointError(
            f"The model's auto_map names {names[0]}, and Stoker runs no code from a checkpoint.",
            f"If that code computes what a plain {hf_config.get('model_type')} does, pass "
            "--hf-overrides '{\"auto_map\": null}'.",
        )


def _check_is_causal(hf_config: Json, model_config: ModelConfig) -> None:
    """Refuse a model that attends both ways and has no encoder family."""
    model_type = hf_config.get("model_type")
    architectures = str(hf_config.get("architectures"))
    reason = ""
    if get_shared_value(hf_config, "is_causal") is False:
        reason = "is_causal is false"
    elif get_shared_value(hf_config, "use_bidirectional_attention") in (True, "all"):
        reason = "use_bidirectional_attention is set"
    elif _BIDIRECTIONAL_ARCHITECTURE.search(architectures):
        reason = f"its architectures are {architectures}"
    elif not models.is_native(hf_config, model_config.model_impl):
        from stoker.models.transformers.hf_model import is_decoder_type

        if not is_decoder_type(str(model_type)):
            raise CheckpointError(
                f"Stoker cannot pool the model type {model_type!r}.",
                f"It pools any decoder that it serves, and {', '.join(ENCODER_TYPES)}.",
            )
    if reason:
        raise CheckpointError(
            f"The {model_type} model attends in both directions, since {reason}, and Stoker runs "
            "that model type only as a causal decoder.",
            f"Its encoders are {', '.join(ENCODER_TYPES)}.",
        )


def _describe(
    model: Model | Encoder, pooling: PoolingSpec, output_size: int, *, takes_tokens: bool
) -> PoolingInfo:
    largest = max([pooling.dimensions or 0, *(pooling.matryoshka_dimensions or ())])
    if largest > output_size:
        raise UsageError(
            f"The model's embeddings have {output_size:,} dimensions, and cannot be cut to "
            f"{largest:,}.",
            "Lower the dimensions of --pooler-config, or any matryoshka_dimensions.",
        )
    return PoolingInfo(
        tasks=_list_tasks(pooling, takes_tokens=takes_tokens),
        output_size=output_size,
        is_encoder=pooling.is_encoder,
        use_activation=pooling.use_activation,
        dimensions=pooling.dimensions,
        matryoshka_dimensions=pooling.matryoshka_dimensions,
        labels=pooling.labels,
        num_token_types=model.num_token_types if isinstance(model, Encoder) else 1,
        prompts=pooling.prompts,
        default_prompt_name=pooling.default_prompt_name,
        include_prompt=pooling.include_prompt,
        do_lower_case=pooling.do_lower_case,
        uses_chat_template=pooling.uses_chat_template,
        concatenates_pairs=pooling.head == "lm_head",
    )


def _list_tasks(pooling: PoolingSpec, *, takes_tokens: bool) -> tuple[PoolingTask, ...]:
    """What the head can compute, with the default first."""
    tasks: list[PoolingTask] = ["classify", "token_classify"]
    if pooling.head == "embedding":
        tasks = ["embed", "token_embed"]
    if pooling.head == "token":
        tasks = tasks[1:]
    elif not takes_tokens:
        tasks = tasks[:1]
    if pooling.task not in (None, *tasks):
        raise UsageError(
            f"--pooler-config asks for the task {pooling.task}, and the model has "
            f"{' and '.join(tasks)}.",
            "Choose one of those, or another head with --convert.",
        )
    return tuple(sorted(tasks, key=lambda task: task != pooling.task))
