"""`stoker collect-env`: what a bug report needs."""

import os
import platform
import re
import sys
from collections.abc import Mapping
from importlib import import_module, metadata

from stoker import __version__, system
from stoker.logs import printable, size
from stoker.supervisor.incident_files import incident_folder

PACKAGES = (
    *("torch", "triton", "torch_npu", "tokenizers", "huggingface_hub", "transformers"),
    *("uvicorn", "msgspec", "numpy"),
)

_RELEVANT = ("STOKER_", "VLLM_", "HF_", "OMP_", "CUDA_", "NCCL_", "TORCH_", "MALLOC_")
# Names cannot be trusted to mark a secret, so a value is shown only if it cannot be one.
_HARMLESS = re.compile(r"[\d,.| -]{0,10}|true|false|auto|nobind|debug|info|warning|error", re.I)
_SAFE_NAMES = ("STOKER_CPU_KERNELS", "VLLM_CPU_OMP_THREADS_BIND", "CUDA_VISIBLE_DEVICES")
_SECRET_NAMES = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL")


def describe(environ: Mapping[str, str] = os.environ) -> str:
    facts = {
        "Stoker": __version__,
        "Python": f"{platform.python_version()} ({sys.implementation.name})",
        "System": platform.platform(),
        "Processor": system.processor_name(),
        "Cores": f"{system.usable_cores()} usable, of {os.cpu_count()} threads",
        "Memory limit": size(system.memory_limit()),
        "Kernels": _kernels(),
        "Accelerator": system.accelerator() or "none",
        "Incident files": str(incident_folder()),
        **{name: _version(name) for name in PACKAGES},
        **{k: _shown(k, v) for k, v in sorted(environ.items()) if k.startswith(_RELEVANT)},
    }
    return "\n".join(printable(f"{name:<27} {value}") for name, value in facts.items())


def _kernels() -> str:
    try:
        return ", ".join(import_module("stoker.ops._kernels").supported())
    except Exception as error:  # A broken installation is when this command is needed most.
        return f"cannot be loaded: {error}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _shown(name: str, value: str) -> str:
    harmless = _HARMLESS.fullmatch(value) and not _SECRET_NAMES.search(name)
    return value if harmless or name in _SAFE_NAMES else "(set)"
