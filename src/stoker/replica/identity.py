"""All that shapes a cached value but its tokens. Stored blocks are shared only under the same."""

import json
from pathlib import Path

import torch
from blake3 import blake3

import stoker
from stoker.checkpoint.description import Json
from stoker.config import ParallelConfig
from stoker.messages import MemoryPlan

_NUMERIC_PACKAGES = ("models", "ops", "weights")
_PROVENANCE = ("_name_or_path", "transformers_version")


def rank_digest(
    models: list[tuple[Json, bytes]], plan: MemoryPlan, layout: ParallelConfig, numerics: str
) -> bytes:
    """`models` has the description and the weights' digest of each that the rank holds."""
    facts = {
        "models": [
            [{key: value for key, value in each.items() if key not in _PROVENANCE}, weights.hex()]
            for each, weights in models
        ],
        "formats": [plan.dtype, plan.quantization, plan.cache_dtype, plan.block_size],
        "pools": [[pool.window, pool.recurrent, pool.unit_bytes] for pool in plan.pools],
        "layout": [layout.tensor, layout.pipeline, layout.experts, layout.lockstep and layout.data],
        # Torch computes the tables of rotations, and some of the weights.
        "numerics": [numerics, _code(), torch.__version__, torch.backends.cpu.get_cpu_capability()],
    }
    return blake3(json.dumps(facts, sort_keys=True, default=repr).encode()).digest()


def _code() -> str:
    root, hasher = Path(stoker.__file__).parent, blake3()
    for path in sorted(path for name in _NUMERIC_PACKAGES for path in (root / name).rglob("*.py")):
        hasher.update(blake3(path.read_bytes()).digest())
    return hasher.hexdigest()
