"""Builds the engine with its tokenizer, chat renderer and image pipeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.checkpoint.checksums import unchanged
from stoker.config import ChatConfig, Config
from stoker.control import Start
from stoker.engine.chat.renderer import ChatRenderer
from stoker.engine.commons import Commons
from stoker.engine.engine import Engine
from stoker.engine.fingerprint import api_server_digest, system_fingerprint
from stoker.engine.generation_config import read_defaults
from stoker.media.loading import load_images
from stoker.text.template import load_template
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.media.images import Images


@dataclass(frozen=True)
class EngineContext:
    """What an HTTP route or an `LLM` needs to prepare a request and run it."""

    config: Config
    engine: Engine
    prompter: ChatRenderer
    images: "Images | None"  # None if the model takes no images.
    api_server_digest: bytes  # This process's part of the fingerprint.

    @property
    def fingerprint(self) -> str:
        """The `system_fingerprint` of replies."""
        replicas = (attached for attached, _ in self.engine.incidents.replicas.values())
        return system_fingerprint(self.api_server_digest, replicas)


def load_engine_context(startup: Start, shared_state_fd: int | None = None) -> EngineContext:
    """Read the tokenizer, chat template and generation config, and create the engine.

    The engine has no replica until `run_control_loop` attaches one.
    """
    config = startup.config
    model_dir = Path(startup.folders[0])
    tokenizer_dir = startup.tokenizer_folder
    with unchanged(startup.front_files):
        tokenizer = None
        if tokenizer_dir:
            mode = config.model.tokenizer_mode
            tokenizer = Tokenizer(Path(tokenizer_dir), startup.front_files, mode)
        renderer = load_chat_renderer(config.chat, tokenizer_dir, tokenizer)
        defaults = read_defaults(config, model_dir, tokenizer.eos_id if tokenizer else None)
        images = load_images(config, model_dir, tokenizer)
    shared_state = Commons(shared_state_fd, startup.seat, config.parallel.fronts)
    engine = Engine(config, tokenizer, defaults, shared_state, startup.serial)
    return EngineContext(config, engine, renderer, images, api_server_digest(startup, defaults))


def load_chat_renderer(
    config: ChatConfig, tokenizer_dir: str | None, tokenizer: Tokenizer | None
) -> ChatRenderer:
    template = None
    if tokenizer_dir and tokenizer:
        template = load_template(Path(tokenizer_dir), tokenizer.variables, config.template)
    return ChatRenderer(config, tokenizer, template)


def check_chat_template(startup: Start) -> None:
    """Raise for a template that `load_engine_context` would refuse. It needs no tokenizer."""
    config = startup.config.chat
    variables = {"bos_token": "<s>", "eos_token": "</s>"}
    ChatRenderer(config, None, load_template(Path(startup.folders[0]), variables, config.template))
