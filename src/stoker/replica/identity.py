"""What decides a rank's bits: the identity of its KV blocks, and its part of the fingerprint.

Code enters only by version numbers, so that an upgrade which changes no bit keeps the KV store.
tests/replica/test_golden.py fails when the bits change and no number has.
"""

from typing import NamedTuple

import msgspec
import torch

from stoker import models
from stoker.checkpoint.description import Json
from stoker.config import ParallelConfig
from stoker.messages import MemoryPlan
from stoker.replica.shelves import LAYOUT_VERSION
from stoker.weights.blueprint import Blueprint
from stoker.weights.digest import digest_of, stored_digest, weights_digest

# Raise it when the same hidden states give other tokens or logprobs. The store does not mind.
SAMPLER_VERSION = 1
# Raise it, and no back end's number, when only the bits of an FP8 cache change.
FP8_CACHE_VERSION = 2

_PROVENANCE = ("_name_or_path", "transformers_version")


class Identity(NamedTuple):
    store: bytes  # Ranks share stored blocks only if this is the same.
    fingerprint: bytes  # Leaves out what changes no logit: the draft model and the block size.
    model: bytes  # Also leaves out the machine and the code. Batch results are kept by it.


def rank_identity(
    held: list[tuple[Json, Blueprint]], plan: MemoryPlan, layout: ParallelConfig
) -> Identity:
    """`held` has the loaded model, and then any draft of it, each with its config."""
    model, *drafts = (_model_facts(*each) for each in held)
    common: Json = {
        "model": model,
        "formats": [plan.dtype, plan.quantization, plan.cache_dtype],
        "layout": [layout.tensor, layout.pipeline, layout.experts, layout.lockstep and layout.data],
    }
    if plan.cache_dtype == "fp8":
        common["fp8 cache"] = FP8_CACHE_VERSION
    pools = [[pool.window, pool.recurrent, pool.unit_bytes] for pool in plan.pools]
    entries = {"drafts": drafts, "entries": [LAYOUT_VERSION, plan.block_size, pools]}
    return Identity(
        store=digest_of(common | entries),
        fingerprint=digest_of(common | {"sampler": SAMPLER_VERSION}),
        model=digest_of([model["config"], stored_digest(held[0][1]).hex(), common["formats"]]),
    )


def _model_facts(description: Json, blueprint: Blueprint) -> Json:
    ops = blueprint.ops
    facts = {
        "config": _without_provenance(msgspec.to_builtins(description, str_keys=True)),
        "weights": weights_digest(blueprint).hex(),
        "code": models.numerics_versions(description["model_type"]),
        "kernels": [ops.numerics_version, ops.numerics],
    }
    if ops.uses_torch_kernels or blueprint.uses_torch_kernels:
        facts["torch"] = [torch.__version__]
        if ops.card.is_host:
            facts["torch"] = [torch.__version__, torch.backends.cpu.get_cpu_capability()]
    return facts


def _without_provenance(description: Json) -> Json:
    return {
        key: _without_provenance(value) if isinstance(value, dict) else value
        for key, value in description.items()
        if key not in _PROVENANCE
    }
