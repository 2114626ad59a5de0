"""The multimodal registry: which families take images, and the processor of each.

For a text-only model, Pillow and aiohttp are never imported.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.checkpoint.description import read_description
from stoker.config import Config
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.media.images import Images

log = logging.getLogger(__name__)


def load_images(config: Config, directory: Path, tokenizer: Tokenizer | None) -> "Images | None":
    """Create the image pipeline for the model in `directory`. None if it takes no images."""
    hf_config = read_description(directory, config.model)
    family = hf_config.get("model_type")
    if family not in ("gemma3", "idefics3") or not config.media.enabled or tokenizer is None:
        if config.media.processor_kwargs:
            log.warning("--mm-processor-kwargs is ignored: this server takes no images.")
        return None

    from stoker.media.images import Images
    from stoker.media.processors.gemma3 import Gemma3Processor
    from stoker.media.processors.idefics3 import Idefics3Processor

    processor_class = Gemma3Processor if family == "gemma3" else Idefics3Processor
    processor = processor_class(directory, hf_config, tokenizer)
    return Images(config.media, processor, config.parallel.data)
