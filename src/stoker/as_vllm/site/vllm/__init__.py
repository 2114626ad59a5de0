"""Stoker, standing in for vLLM inside `stoker as-vllm`."""

import os
import sys

try:
    from stoker.as_vllm import imports
    from stoker.version import __version__ as __version__
    from stoker.version import __version_tuple__ as __version_tuple__
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"Inside `stoker as-vllm`, vllm is Stoker, but {sys.executable} cannot import it ({error})."
        f" Install Stoker for that interpreter, or use {os.environ.get('AS_VLLM_PYTHON')}.",
        name="vllm",
    ) from None

imports.install(sys.modules[__name__])
