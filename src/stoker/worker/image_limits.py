"""Reads from a native family's image processor how large an image its encoder must take."""

from pathlib import Path
from typing import NamedTuple

from stoker.checkpoint import qwen_processor
from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.tensors import has_shards
from stoker.config import ModelConfig
from stoker.models.interfaces import Model
from stoker.weights.headers import read_headers

_NO_PROCESSOR = "It has no preprocessor_config.json. Copy in that of the model it was made from."
_NO_TOWER = "Its checkpoint has none of the vision tower's weights."


class ImageLimits(NamedTuple):
    """What the processor's files say. They say nothing of an encoder that takes one size."""

    max_tokens: int | None = None
    text_only_reason: str = ""  # If set, the tower is left out.

    def apply(self, model: Model, model_config: ModelConfig) -> None:
        """Size the encoder for the largest image that the processor and the context allow."""
        if model.mm_encoder and self.max_tokens:
            wanted = model_config.max_model_len
            context = wanted if isinstance(wanted, int) else model.max_model_len
            model.mm_encoder.max_item_tokens = min(self.max_tokens, context)


def read_image_limits(
    hf_config: Json,
    directory: Path,
    mm_processor_kwargs: Json,
    *,
    is_config_only: bool,
    dummy_weights: bool,
) -> ImageLimits:
    """A directory with only a config.json is planned for as the published model would be."""
    if not qwen_processor.has_qwen_tower(hf_config):
        return ImageLimits()
    settings = qwen_processor.read_settings(directory)
    if settings is None and not is_config_only:
        return ImageLimits(text_only_reason=_NO_PROCESSOR)
    if not dummy_weights and _lacks_tower(directory):
        return ImageLimits(text_only_reason=_NO_TOWER)
    settings = settings or qwen_processor.published_settings(hf_config)
    return ImageLimits(qwen_processor.max_image_tokens(settings, mm_processor_kwargs))


def _lacks_tower(directory: Path) -> bool:
    """Whether only the text model was saved, as some tuning and quantizing tools do."""
    return has_shards(directory) and not any("visual." in name for name in read_headers(directory))
