"""Whether a model takes images. For one that does not, nothing heavy is imported."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.checkpoint.description import read_description
from stoker.config import Config
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.media.images import Images

log = logging.getLogger(__name__)


def load_images(config: Config, folder: Path, tokenizer: Tokenizer | None) -> "Images | None":
    description = read_description(folder, config.model)
    has_vision = description.get("model_type") in ("gemma3", "idefics3")
    if not (has_vision and config.media.enabled) or tokenizer is None:
        if config.media.processor_kwargs:
            log.warning("--mm-processor-kwargs is ignored: this server takes no images.")
        return None

    from stoker.media import gemma3, idefics3, images

    family = gemma3.Gemma3 if description["model_type"] == "gemma3" else idefics3.Idefics3
    processor = family(folder, description, tokenizer)
    return images.Images(config.media, processor, config.parallel.data)
