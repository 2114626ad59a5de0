"""`stoker collect-env`: print the versions and settings that a bug report needs."""

import os
import platform
import re
import sys
from collections.abc import Mapping
from importlib import import_module, metadata

from stoker import __version__, system
from stoker.logs import escape_control_chars, format_bytes
from stoker.supervisor.incident_files import incident_directory

PACKAGES = (
    *("torch", "triton", "torch_npu", "tokenizers", "huggingface_hub", "transformers"),
    *("uvicorn", "msgspec", "numpy"),
)

_ENV_PREFIXES = ("STOKER_", "VLLM_", "HF_", "OMP_", "CUDA_", "NCCL_", "TORCH_", "MALLOC_")
# Names cannot be trusted to mark a secret, so a value is shown only if it cannot be one.
_HARMLESS_VALUE = re.compile(
    r"[\d,.| -]{0,10}|true|false|auto|nobind|debug|info|warning|error", re.I
)
_SAFE_NAMES = ("STOKER_CPU_KERNELS", "VLLM_CPU_OMP_THREADS_BIND", "CUDA_VISIBLE_DEVICES")
_SECRET_NAMES = re.compile("KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL")


def describe(environ: Mapping[str, str] = os.environ) -> str:
    """Format the report. It shows no value of a variable that could be a secret."""
    report = {
        "Stoker": __version__,
        "Python": f"{platform.python_version()} ({sys.implementation.name})",
        "System": platform.platform(),
        "Processor": system.processor_name(),
        "Cores": f"{system.usable_cores()} usable, of {os.cpu_count()} threads",
        "Memory limit": format_bytes(system.memory_limit()),
        "Kernels": _supported_kernels(),
        "Accelerator": system.accelerator() or "none",
        "Incident files": str(incident_directory()),
        **{name: _package_version(name) for name in PACKAGES},
        **{k: _redact(k, v) for k, v in sorted(environ.items()) if k.startswith(_ENV_PREFIXES)},
    }
    return "\n".join(escape_control_chars(f"{name:<27} {value}") for name, value in report.items())


def _supported_kernels() -> str:
    try:
        return ", ".join(import_module("stoker.ops._kernels").supported_isas())
    except Exception as error:  # A broken installation is when this command is needed most.
        return f"cannot be loaded: {error}"


def _package_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _redact(name: str, value: str) -> str:
    is_harmless = _HARMLESS_VALUE.fullmatch(value) and not _SECRET_NAMES.search(name)
    return value if is_harmless or name in _SAFE_NAMES else "(set)"
