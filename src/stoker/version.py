"""The import path `vllm.version`: the release of vLLM that Stoker follows, and not Stoker's own."""

from stoker.as_vllm import VLLM_VERSION

__all__ = ["__version__", "__version_tuple__"]

__version__ = VLLM_VERSION
__version_tuple__ = tuple(int(number) for number in VLLM_VERSION.split("."))
