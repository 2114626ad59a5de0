"""What `stoker verify` is asked to do."""

from msgspec import Struct

from stoker.config import Config


class Job(Struct, frozen=True):
    """The settings to serve with, and the command's own flags."""

    config: Config
    reference_model: str | None = None  # What transformers loads. None: the served checkpoint.
    # Whether transformers also gets --hf-overrides, --chat-template and --tokenizer.
    accept_overrides: bool = False
    num_layers: int | None = None  # None: all if they fit in memory, or else the first few.
