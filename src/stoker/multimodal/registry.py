"""The multimodal registry: which families take images, and the processor of each.

For a text-only model, Pillow and aiohttp are never imported.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.checkpoint.hf_config import read_hf_config
from stoker.config import Config
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.multimodal.pipeline import ImagePipeline

log = logging.getLogger(__name__)


def create_image_pipeline(
    config: Config, directory: Path, tokenizer: Tokenizer | None
) -> "ImagePipeline | None":
    """Create the image pipeline for the model in `directory`. None if it takes no images."""
    hf_config = read_hf_config(directory, config.model)
    family = hf_config.get("model_type")
    if (
        family not in ("gemma3", "idefics3")
        or not config.multimodal.is_enabled
        or tokenizer is None
    ):
        if config.multimodal.mm_processor_kwargs:
            log.warning("--mm-processor-kwargs is ignored: this server takes no images.")
        return None

    from stoker.multimodal.pipeline import ImagePipeline
    from stoker.multimodal.processors.gemma3 import Gemma3Processor
    from stoker.multimodal.processors.idefics3 import Idefics3Processor

    processor_class = Gemma3Processor if family == "gemma3" else Idefics3Processor
    processor = processor_class(directory, hf_config, tokenizer)
    return ImagePipeline(config.multimodal, processor, config.parallel.data_parallel_size)
