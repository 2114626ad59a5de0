"""Digests of all that decides a rank's bits: for its KV store keys, and for `system_fingerprint`.

Code enters them only by version numbers, so that an upgrade which changes no bit keeps the KV
store. The golden test fails when the bits change and no version number has.
"""

from typing import NamedTuple

import msgspec
import torch

from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.pooling import PoolingSpec
from stoker.config import ParallelConfig
from stoker.ipc.model_info import MemoryPlan
from stoker.models.interfaces import Model
from stoker.models.pooling import build
from stoker.models.pooling.encoder import Encoder
from stoker.weights.digest import json_digest, stored_digest, weights_digest
from stoker.weights.spec import ModelSpec
from stoker.worker.kv_connector.layout import LAYOUT_VERSION

# Raise this when the same hidden states give other tokens or logprobs. The KV store stays valid.
SAMPLER_VERSION = 1
# Raise this, and no back end's version, when only the bits of an FP8 KV cache change.
FP8_CACHE_VERSION = 2
# The same for the CPU's bits under --quantization w8a8 or w4a8.
CPU_INTEGER_VERSION = 2

_PROVENANCE_KEYS = ("_name_or_path", "transformers_version")  # In config.json; they change no bit.


class Identity(NamedTuple):
    """A rank's three digests, from the most specific to the least."""

    store: bytes  # Ranks share stored KV blocks only if this is the same.
    fingerprint: bytes  # Leaves out what changes no logit: the draft model and the block size.
    model: bytes  # Also leaves out the machine and the code. `run-batch` results resume by it.


def compute_identity(
    loaded: list[tuple[Json, ModelSpec, Model | Encoder]],
    plan: MemoryPlan,
    parallel: ParallelConfig,
    pooling: PoolingSpec | None = None,
) -> Identity:
    """Hash the config and weights of the model and of any draft model, which `loaded` lists."""
    model, *drafts = (_describe_model(*each) for each in loaded)
    dp_size = (
        parallel.data_parallel_size if parallel.uses_dp_with_ep else False
    )  # It matters only with shared experts.
    common: Json = {
        "model": model,
        "formats": [plan.dtype, plan.quantization, plan.cache_dtype],
        "layout": [
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            parallel.enable_expert_parallel,
            dp_size,
        ],
    }
    spec = loaded[0][1]
    if spec.checkpoint_quantization and spec.online_quantization:  # The plan names only the first.
        common["formats"].append(spec.online_quantization)
    if plan.cache_dtype == "fp8":
        common["fp8 cache"] = FP8_CACHE_VERSION
    if spec.online_quantization in ("w8a8", "w4a8") and spec.ops.device.is_host:
        common["cpu integers"] = CPU_INTEGER_VERSION
    groups = [
        [group.sliding_window, group.is_recurrent, group.block_bytes]
        for group in plan.kv_cache_groups
    ]
    entries = {"drafts": drafts, "entries": [LAYOUT_VERSION, plan.block_size, groups]}
    outputs: Json = {"sampler": SAMPLER_VERSION}
    portable = [model["config"], stored_digest(spec).hex(), common["formats"]]
    if pooling:  # It changes no block of the KV cache.
        settings = msgspec.to_builtins(pooling)
        outputs = {"pooler": [build.NUMERICS_VERSION, settings]}
        portable.append(settings)
    return Identity(
        store=json_digest(common | entries),
        fingerprint=json_digest(common | outputs),
        model=json_digest(portable),
    )


def _describe_model(hf_config: Json, spec: ModelSpec, model: Model | Encoder) -> Json:
    ops = spec.ops
    description = {
        "config": _without_provenance(msgspec.to_builtins(hf_config, str_keys=True)),
        "weights": weights_digest(spec).hex(),
        "code": model.implementation.versions,
        "kernels": [ops.numerics_version, ops.numerics],
    }
    if ops.uses_torch_kernels or spec.uses_torch_kernels:
        description["torch"] = [torch.__version__]
        if ops.device.is_host:
            description["torch"] = [torch.__version__, torch.backends.cpu.get_cpu_capability()]
    return description


def _without_provenance(hf_config: Json) -> Json:
    return {
        key: _without_provenance(value) if isinstance(value, dict) else value
        for key, value in hf_config.items()
        if key not in _PROVENANCE_KEYS
    }
