"""Whether a model takes images. For one that does not, nothing heavy is imported."""

from pathlib import Path
from typing import TYPE_CHECKING

from stoker.checkpoint.description import read_description
from stoker.config import Config
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.media.images import Images


def load_images(config: Config, folder: Path, tokenizer: Tokenizer | None) -> "Images | None":
    if not config.media.enabled or tokenizer is None:
        return None
    description = read_description(folder, config.model)
    if description.get("model_type") not in ("gemma3", "idefics3"):
        return None

    from stoker.media import gemma3, idefics3, images

    family = gemma3.Gemma3 if description["model_type"] == "gemma3" else idefics3.Idefics3
    return images.Images(config.media, family(folder, description, tokenizer))
