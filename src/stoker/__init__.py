"""Stoker: an LLM inference and serving engine.

The Python API has vLLM's names. Each is imported when it is first used, since every command and
every process of a server imports this module.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "engine.arg_utils": ("AsyncEngineArgs", "EngineArgs"),
    "entrypoints.async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "entrypoints.llm": ("LLM",),
    "entrypoints.llm_engine": ("LLMEngine",),
    "errors": ("StokerError",),
    "inputs": ("PromptType", "TextPrompt", "TokensPrompt"),
    "outputs": (
        "ClassificationOutput",
        "ClassificationRequestOutput",
        "CompletionOutput",
        "EmbeddingOutput",
        "EmbeddingRequestOutput",
        "PoolingOutput",
        "PoolingRequestOutput",
        "RequestOutput",
        "ScoringOutput",
        "ScoringRequestOutput",
    ),
    "pooling_params": ("PoolingParams",),
    "sampling_params": ("SamplingParams",),
}

if TYPE_CHECKING:
    from stoker.engine.arg_utils import AsyncEngineArgs as AsyncEngineArgs
    from stoker.engine.arg_utils import EngineArgs as EngineArgs
    from stoker.entrypoints.async_llm import AsyncLLM as AsyncLLM
    from stoker.entrypoints.async_llm import AsyncLLMEngine as AsyncLLMEngine
    from stoker.entrypoints.llm import LLM as LLM
    from stoker.entrypoints.llm_engine import LLMEngine as LLMEngine
    from stoker.errors import StokerError as StokerError
    from stoker.inputs import PromptType as PromptType
    from stoker.inputs import TextPrompt as TextPrompt
    from stoker.inputs import TokensPrompt as TokensPrompt
    from stoker.outputs import ClassificationOutput as ClassificationOutput
    from stoker.outputs import ClassificationRequestOutput as ClassificationRequestOutput
    from stoker.outputs import CompletionOutput as CompletionOutput
    from stoker.outputs import EmbeddingOutput as EmbeddingOutput
    from stoker.outputs import EmbeddingRequestOutput as EmbeddingRequestOutput
    from stoker.outputs import PoolingOutput as PoolingOutput
    from stoker.outputs import PoolingRequestOutput as PoolingRequestOutput
    from stoker.outputs import RequestOutput as RequestOutput
    from stoker.outputs import ScoringOutput as ScoringOutput
    from stoker.outputs import ScoringRequestOutput as ScoringRequestOutput
    from stoker.pooling_params import PoolingParams as PoolingParams
    from stoker.sampling_params import SamplingParams as SamplingParams
else:
    __all__ = [name for names in _NAMES_BY_MODULE.values() for name in names]

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"stoker.{module}"), name)
        raise AttributeError(f"module 'stoker' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted([*globals(), *__all__])
