"""Stoker: an LLM inference and serving engine.

The Python API has vLLM's names. Each is imported when it is first used, since every command and
every process of a server imports this module.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "entrypoints.async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "entrypoints.engine_args": ("AsyncEngineArgs", "EngineArgs"),
    "entrypoints.llm": ("LLM",),
    "entrypoints.llm_engine": ("LLMEngine",),
    "errors": ("StokerError",),
    "offline.outputs": ("CompletionOutput", "RequestOutput"),
    "offline.params": ("PromptType", "SamplingParams", "TextPrompt", "TokensPrompt"),
}

if TYPE_CHECKING:
    from stoker.entrypoints.async_llm import AsyncLLM as AsyncLLM
    from stoker.entrypoints.async_llm import AsyncLLMEngine as AsyncLLMEngine
    from stoker.entrypoints.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from stoker.entrypoints.engine_args import EngineArgs as EngineArgs
    from stoker.entrypoints.llm import LLM as LLM
    from stoker.entrypoints.llm_engine import LLMEngine as LLMEngine
    from stoker.errors import StokerError as StokerError
    from stoker.offline.outputs import CompletionOutput as CompletionOutput
    from stoker.offline.outputs import RequestOutput as RequestOutput
    from stoker.offline.params import PromptType as PromptType
    from stoker.offline.params import SamplingParams as SamplingParams
    from stoker.offline.params import TextPrompt as TextPrompt
    from stoker.offline.params import TokensPrompt as TokensPrompt
else:
    __all__ = [name for names in _HOMES.values() for name in names]

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"stoker.{home}"), name)
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
