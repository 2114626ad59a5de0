"""vLLM's import path for `PoolerConfig`."""

from stoker.config import PoolerConfig

__all__ = ["PoolerConfig"]
