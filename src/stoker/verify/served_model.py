"""The served model, declared in this process on one rank.

The declaration tells how Stoker stores each matrix, and so how it rounds. The weights are loaded
only to find where a difference begins.
"""

from msgspec.structs import replace
from torch import nn

from stoker import models
from stoker.config import CacheDtype, Config
from stoker.models import compare, standalone
from stoker.ops import open_device
from stoker.verify import rounding
from stoker.verify.checkpoint import Checkpoint
from stoker.verify.engine_run import Sample
from stoker.verify.report import Location
from stoker.weights.dtype import choose_dtype
from stoker.weights.headers import read_headers
from stoker.weights.sources import CheckpointSource
from stoker.weights.spec import ModelSpec
from stoker.worker.declared_model import declare_model

FLOAT32_MAX_MODEL_LEN = 8192  # A float32 KV cache of the full context may not fit.
# Relative errors of activations. The second is tried only if nothing exceeds the first, since
# float32's own rounding can reach it in a deep model.
_LOCATION_TOLERANCES = (1e-3, 1e-4)


class ServedModel:
    """A checkpoint's model as Stoker builds it under some settings."""

    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config = config
        self._checkpoint = checkpoint
        flags = config.model
        directory = checkpoint.directory
        hf_config = dict(checkpoint.hf_config)
        self.is_native = models.is_native(hf_config, flags.model_impl)
        if self.is_native and not config.multimodal.is_enabled:
            hf_config.pop("vision_config", None)
        ops = open_device(config.device)
        choice = choose_dtype(hf_config, flags, directory, accelerator=not ops.device.is_host)
        self.spec = ModelSpec(ops, choice.dtype)
        mm_kwargs = config.multimodal.mm_processor_kwargs if config.multimodal.is_enabled else None
        self._declared = declared = declare_model(hf_config, flags, directory, self.spec, mm_kwargs)
        self.takes_images = declared.decoder.mm_encoder is not None
        self.text_only_reason = declared.text_only_reason
        self.long_sequence_threshold = declared.decoder.long_sequence_threshold

    @property
    def cache_dtype(self) -> CacheDtype:
        return self.config.cache.cache_dtype or self.spec.dtype

    @property
    def quantization(self) -> str | None:
        names = (self.spec.checkpoint_quantization, self.spec.online_quantization)
        return " and ".join(filter(None, names)) or None

    @property
    def is_float32(self) -> bool:
        """Whether it rounds nothing to fewer bits than float32 has."""
        is_quantized = self.spec.online_quantization or rounding.has_int8_inputs(self.spec)
        return self.spec.dtype == self.cache_dtype == "float32" and not is_quantized

    def in_float32(self, max_model_len: int) -> "ServedModel":
        """The same model without its rounding, so that the tolerance leaves a fault no room."""
        config = self.config
        flags = replace(
            config.model,
            dtype="float32",
            quantization=None,
            max_model_len=min(max_model_len, FLOAT32_MAX_MODEL_LEN),
        )
        cache = replace(config.cache, cache_dtype=None, kv_cache_memory_bytes=None)
        config = replace(config, model=flags, cache=cache, speculative=None)
        model = ServedModel(config, self._checkpoint)
        if model.is_float32:
            return model
        # The checkpoint asks for int8 activations, which only the reference kernels leave out.
        device = replace(config.device, kernels="reference")
        return ServedModel(replace(config, device=device), self._checkpoint)

    def locate_difference(self, hf_model: nn.Module, sample: Sample) -> Location | None:
        """Load the weights, and find the first operation that differs on a sample's tokens."""
        declared = self._declared
        source = declared.checkpoint or CheckpointSource(
            read_headers(self._checkpoint.directory), self.spec, declared.quant_config
        )
        self.spec.ops.device.open()
        standalone.load_weights(self.spec, source)
        num_tokens = len(sample.prompt_ids)
        step = self.config.scheduler.max_num_batched_tokens or num_tokens
        chunks = [min(step, num_tokens - start) for start in range(0, num_tokens, step)]
        for tolerance in _LOCATION_TOLERANCES:
            if found := compare.find_first_difference(
                declared.decoder, self.spec, hf_model, sample.token_ids, tolerance, chunks
            ):
                message = f"The first difference is at {found} of the {sample.prompt.name} prompt."
                return Location(found.layer, found.module, found.operation, message)
        return None
