"""What `LLMEngine` and `AsyncLLM` share: starting an engine from keywords, and stopping it."""

import logging
import os
import weakref
from functools import cached_property
from typing import Any, Self

from msgspec.structs import replace

from stoker import logs
from stoker.args.keywords import as_keywords, resolve_keywords
from stoker.config import Config
from stoker.engine.arg_utils import EngineArgs
from stoker.engine.engine_thread import EngineThread
from stoker.engine.model_config import LoadedModelConfig
from stoker.entrypoints.lora import LoraResolver
from stoker.entrypoints.pooling_parser import PoolingParser
from stoker.entrypoints.prompt_parser import PromptParser
from stoker.entrypoints.sampling_mask import keywords_for_masks
from stoker.entrypoints.training_client import TrainingClient
from stoker.errors import ExplainsMissingAttributes, InvalidArgument, StokerError, UsageError

log = logging.getLogger(__name__)

_UNLIMITED_STOP_STRINGS = 2**31


def _start_from_keywords(keywords: dict[str, Any]) -> EngineThread:
    """Start an engine. Its warnings and errors name keywords, and not flags."""
    if keywords.get("seed") is None:
        keywords["seed"] = 0  # As in vLLM, a program gives the same samples on every run.
    try:
        config, notices = resolve_keywords(keywords, os.environ)
        for notice in notices:
            log.warning("%s", logs.escape_control_chars(as_keywords(notice)))
        limits = replace(config.limits, max_stop_strings=_UNLIMITED_STOP_STRINGS)
        return EngineThread(replace(config, limits=limits))
    except StokerError as error:
        error_type = InvalidArgument if isinstance(error, UsageError) else type(error)
        raise error_type(as_keywords(str(error))) from None


class BaseEngine(ExplainsMissingAttributes):
    """Owns an `EngineThread`, and stops it at `shutdown`, garbage collection or exit."""

    def __init__(
        self, model: str | os.PathLike[str] | Config | None = None, **keywords: Any
    ) -> None:
        if returns_masks := bool(keywords.pop("return_sampling_mask", False)):
            keywords = keywords_for_masks(keywords)
        if isinstance(model, Config):  # From one of Stoker's commands, which has read its flags.
            self._engine_thread = EngineThread(model)
        else:
            self._engine_thread = _start_from_keywords({"model": model} | keywords)
        config = self._engine_thread.config
        self._finalize = weakref.finalize(self, self._engine_thread.close)
        self._lora = LoraResolver(self._engine_thread)
        self._training = TrainingClient(self._engine_thread)
        self._prompt_parser = PromptParser(self._engine_thread, returns_masks)
        self._pooling_parser = PoolingParser(self._engine_thread, self._prompt_parser)
        model_info = self._engine_thread.input_processor.model_info
        self._supported_tasks = model_info.pooling.tasks if model_info.pooling else ("generate",)
        self.model_config = LoadedModelConfig(
            model=config.model.name,
            tokenizer=config.model.tokenizer or config.model.name,
            max_model_len=model_info.max_model_len,
            vocab_size=model_info.output_vocab_size,
        )

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **unused: object) -> Self:
        """Start an engine. vLLM's other arguments, for its statistics and loops, are ignored."""
        return cls(**engine_args.keywords())

    @cached_property
    def _hf_tokenizer(self) -> Any:
        """A transformers tokenizer, as programs expect. The engine itself does not use it."""
        tokenizer_dir = self._engine_thread.startup_info.tokenizer_dir
        if tokenizer_dir is None:
            raise InvalidArgument("There is no tokenizer, as skip_tokenizer_init is set.")
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(tokenizer_dir, trust_remote_code=False)

    def shutdown(self) -> None:
        """Stop the engine's processes. Requests that are still running fail."""
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __reduce__(self) -> str:
        raise TypeError("An engine cannot be copied or pickled. Make one in each process.")
