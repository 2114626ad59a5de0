"""Declares a checkpoint's model: its weights, caches and quantization, with nothing loaded."""

from pathlib import Path
from typing import NamedTuple

from stoker import models
from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.pooling import PoolingSpec
from stoker.checkpoint.tensors import has_shards
from stoker.config import ModelConfig
from stoker.errors import CheckpointError
from stoker.ipc.model_info import ImageSupport
from stoker.models.interfaces import Model
from stoker.models.pooling.build import build_pooling_model
from stoker.models.pooling.encoder import Encoder
from stoker.models.pooling.interfaces import Pooler
from stoker.weights.headers import MODULE_TENSORS, read_headers
from stoker.weights.quantization import estimate_quant_specs, read_quant_config
from stoker.weights.quantization.base import QuantConfig
from stoker.weights.sources import CheckpointSource
from stoker.weights.spec import ModelSpec
from stoker.worker.image_limits import ImageLimits, read_image_limits


class DeclaredModel(NamedTuple):
    """A model whose weights and caches are declared, and need not be loaded."""

    model: Model | Encoder
    spec: ModelSpec
    quant_config: QuantConfig | None
    hf_config: Json
    # Set if the headers were read early, so that the memory plan counts the weights exactly.
    checkpoint: CheckpointSource | None = None
    images: ImageSupport | None = None  # This and the next are as in `ModelInfo`.
    text_only_reason: str = ""
    pooling: PoolingSpec | None = None  # A model that pools has this and the next.
    pooler: Pooler | None = None

    @property
    def decoder(self) -> Model:
        assert not isinstance(self.model, Encoder)
        return self.model

    def uses_transformers(self, model_config: ModelConfig) -> bool:
        """Whether the Transformers backend computes it."""
        is_encoder = isinstance(self.model, Encoder)
        return not (is_encoder or models.is_native(self.hf_config, model_config.model_impl))


def declare_model(
    hf_config: Json,
    model_config: ModelConfig,
    directory: Path,
    spec: ModelSpec,
    mm_processor_kwargs: Json | None,
    pooling: PoolingSpec | None = None,
) -> DeclaredModel:
    """Declare a model's weights. `mm_processor_kwargs` is None if it is to take no images."""
    quant_config = read_quant_config(directory, hf_config)
    requested = model_config.quantization
    spec.checkpoint_quantization = quant_config.name if quant_config else None
    spec.parallel_state.is_quantized = quant_config is not None
    if requested in ("w8a8", "w4a8"):
        spec.online_quantization = requested
    elif requested == "fp8" and not quant_config:
        spec.online_quantization = "fp8"
    elif requested and not quant_config:
        raise CheckpointError(
            f"{model_config.name} is not stored as {requested}, but as floats.",
            "To quantize its weights as they load, use --quantization w8a8, w4a8 or fp8.",
        )
    elif requested not in (None, spec.checkpoint_quantization):
        raise CheckpointError(
            f"{model_config.name} is not stored as {requested}, but as "
            f"{spec.checkpoint_quantization}.",
            "Leave out --quantization: the format is detected.",
        )
    is_native = models.is_native(hf_config, model_config.model_impl)
    has_weights = model_config.dummy_weights or has_shards(directory)
    is_config_only = Path(model_config.name).is_dir() and not has_weights
    limits = ImageLimits()
    if mm_processor_kwargs is not None and is_native:
        limits = read_image_limits(
            hf_config,
            directory,
            mm_processor_kwargs,
            is_config_only=is_config_only,
            dummy_weights=model_config.dummy_weights,
        )
    if limits.text_only_reason:
        hf_config = {key: value for key, value in hf_config.items() if key != "vision_config"}
    if pooling:
        built = build_pooling_model(hf_config, model_config, pooling, spec)
        declared = DeclaredModel(
            built.model, spec, quant_config, built.hf_config, pooling=pooling, pooler=built.pooler
        )
    else:
        model = models.build(hf_config, spec, model_config.hf_overrides, model_config.model_impl)
        limits.apply(model, model_config)
        declared = DeclaredModel(
            model, spec, quant_config, hf_config, text_only_reason=limits.text_only_reason
        )
    if not (pooling and pooling.projections):
        spec.weight_map.ignore(MODULE_TENSORS)
    if mm_processor_kwargs is not None and not is_native:
        from stoker.models.transformers.vision import build_vision

        model = declared.decoder
        vision = build_vision(
            model, hf_config, spec, directory, mm_processor_kwargs, is_config_only=is_config_only
        )
        model.mm_encoder = vision.encoder
        declared = declared._replace(images=vision.images, text_only_reason=vision.text_only_reason)
    if (
        (quant_config or spec.tied_head)
        and not model_config.dummy_weights
        and has_shards(directory)
    ):
        checkpoint = CheckpointSource(read_headers(directory), spec, quant_config)
        return declared._replace(checkpoint=checkpoint)
    if is_config_only and spec.tied_head and not is_native:
        from stoker.models.transformers.hf_model import likely_stores_head

        if likely_stores_head(hf_config):
            spec.tied_head.untie()
            spec.tied_head = None
    if quant_config:
        spec.quant_specs = estimate_quant_specs(quant_config, spec)
    return declared
