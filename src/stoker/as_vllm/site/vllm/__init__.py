"""Stoker, standing in for vLLM inside `stoker as-vllm`."""

import os
import sys

try:
    from stoker.as_vllm import VLLM_VERSION, imports
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"Inside `stoker as-vllm`, vllm is Stoker, but {sys.executable} cannot import it ({error})."
        f" Install Stoker for that interpreter, or use {os.environ.get('AS_VLLM_PYTHON')}.",
        name="vllm",
    ) from None

__version__ = VLLM_VERSION
__version_tuple__ = tuple(int(number) for number in VLLM_VERSION.split("."))

imports.install(sys.modules[__name__])
