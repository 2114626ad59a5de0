"""Builds the engine with its tokenizer, chat renderer and image pipeline."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.checkpoint.checksums import verify_after_reading
from stoker.checkpoint.pooling import is_pooling_model
from stoker.config import ChatConfig, Config
from stoker.engine.chat.harmony import with_harmony_eos
from stoker.engine.chat.renderer import ChatRenderer
from stoker.engine.engine import Engine
from stoker.engine.fingerprint import api_server_digest, system_fingerprint
from stoker.engine.generation_config import GenerationDefaults, read_defaults
from stoker.engine.shared_state import SharedState
from stoker.ipc.control_messages import StartupInfo
from stoker.multimodal.registry import MultiModalRegistry
from stoker.text.template import load_template
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.multimodal.pipeline import ImagePipeline


@dataclass(frozen=True)
class EngineContext:
    """What an HTTP route or an `LLM` needs to prepare a request and run it."""

    config: Config
    engine: Engine
    renderer: ChatRenderer
    multimodal: MultiModalRegistry
    api_server_digest: bytes  # This process's part of the fingerprint.

    @property
    def images(self) -> "ImagePipeline | None":
        """None if the model takes no images. Ask only once the engine has its input processor."""
        return self.multimodal.pipeline

    @property
    def fingerprint(self) -> str:
        """The `system_fingerprint` of replies."""
        replicas = (attached for attached, _ in self.engine.incidents.replicas.values())
        return system_fingerprint(self.api_server_digest, replicas)


def load_engine_context(startup: StartupInfo, shared_state_fd: int | None = None) -> EngineContext:
    """Read the tokenizer, chat template and generation config, and create the engine.

    The engine has no replica until `run_control_loop` attaches one.
    """
    config = startup.config
    model_dir = Path(startup.model_dirs[0])
    tokenizer_dir = startup.tokenizer_dir
    with verify_after_reading(startup.api_server_checksums):
        tokenizer = None
        if tokenizer_dir:
            mode = config.model.tokenizer_mode
            tokenizer = Tokenizer(Path(tokenizer_dir), startup.api_server_checksums, mode)
        generates = not is_pooling_model(model_dir, config.model)
        renderer = load_chat_renderer(config.chat, tokenizer_dir, tokenizer, generates=generates)
        defaults = GenerationDefaults()
        if generates:
            eos_token_id = tokenizer.eos_token_id if tokenizer else None
            defaults = read_defaults(config, model_dir, eos_token_id)
            if tokenizer and renderer.uses_harmony:
                defaults = with_harmony_eos(defaults, tokenizer)
        # A pooling model takes no images, and without a tokenizer the registry prepares none.
        multimodal = MultiModalRegistry(
            config, model_dir, tokenizer if generates else None, startup.api_server_checksums
        )
    shared_state = SharedState(
        shared_state_fd, startup.api_server_index, config.parallel.api_server_count
    )
    engine = Engine(config, tokenizer, renderer, defaults, shared_state, startup.instance_id)
    return EngineContext(config, engine, renderer, multimodal, api_server_digest(startup, defaults))


def load_chat_renderer(
    config: ChatConfig,
    tokenizer_dir: str | None,
    tokenizer: Tokenizer | None,
    *,
    generates: bool = True,
) -> ChatRenderer:
    template = None
    if tokenizer_dir and tokenizer:
        template = load_template(
            Path(tokenizer_dir), tokenizer.special_tokens_map, config.chat_template
        )
    return ChatRenderer(config, tokenizer, template, generates=generates)


def check_chat_template(startup: StartupInfo) -> None:
    """Raise for a template that `load_engine_context` would refuse. It needs no tokenizer."""
    config = startup.config
    model_dir = Path(startup.model_dirs[0])
    variables = {"bos_token": "<s>", "eos_token": "</s>"}
    template = load_template(model_dir, variables, config.chat.chat_template)
    generates = not is_pooling_model(model_dir, config.model)
    ChatRenderer(config.chat, None, template, generates=generates)
