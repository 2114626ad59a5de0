"""In place of `vllm.engine.arg_utils`."""

from stoker.entrypoints.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
