"""What `LLMEngine` and `AsyncLLM` share: starting an engine from keywords, and ending it."""

import logging
import os
import weakref
from functools import cached_property
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from stoker import logs
from stoker.cli.keywords import as_keywords, resolve_keywords
from stoker.cli.refused_flags import LORA
from stoker.entrypoints.engine_args import EngineArgs
from stoker.errors import StokerError, UsageError
from stoker.offline.host import Host
from stoker.offline.intake import Intake
from stoker.offline.params import InvalidArgument, unbuilt

log = logging.getLogger(__name__)

_ANY_NUMBER = 2**31


class ModelConfig(NamedTuple):
    model: str
    max_model_len: int
    vocab_size: int

    def get_vocab_size(self) -> int:
        return self.vocab_size


class Embedded:
    def __init__(self, model: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        if keywords.get("seed") is None:
            keywords["seed"] = 0  # As in vLLM, a program gives the same samples on every run.
        try:
            config, notices = resolve_keywords({"model": model} | keywords, os.environ)
            for notice in notices:
                log.warning("%s", logs.printable(as_keywords(notice)))
            limits = replace(config.limits, stop_strings=_ANY_NUMBER)
            self._host = Host(replace(config, limits=limits))
        except StokerError as error:
            kind = InvalidArgument if isinstance(error, UsageError) else type(error)
            raise kind(as_keywords(str(error))) from None
        self._finalize = weakref.finalize(self, self._host.close)  # Which also runs at exit.
        self._intake = Intake(self._host)
        facts = self._host.admission.facts
        self.model_config = ModelConfig(config.model.name, facts.max_len, facts.output_ids)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **unused: object) -> Self:
        """vLLM's other arguments are about its usage statistics and its own loops and loggers."""
        return cls(**engine_args.keywords())

    @cached_property
    def _tokenizer(self) -> Any:
        """That of transformers, as programs expect. The engine itself reads tokenizer.json."""
        if self._host.start.tokenizer_folder is None:
            raise InvalidArgument("There is no tokenizer, as skip_tokenizer_init is set.")
        from transformers import AutoTokenizer

        folder = self._host.start.tokenizer_folder
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def shutdown(self) -> None:
        """End the engine's processes. Requests that are still running fail."""
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __reduce__(self) -> str:
        raise TypeError("An engine cannot be copied or pickled. Make one in each process.")


def refuse_adapter(lora_request: object) -> None:
    if any(lora_request) if isinstance(lora_request, list | tuple) else lora_request:
        raise unbuilt("lora_request", f"{LORA}.")
