"""Where weights come from: a checkpoint whose headers match the model, or noise."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from stoker.checkpoint.tensors import FLOAT_BYTES, Stored
from stoker.errors import CheckpointError
from stoker.ops.interface.quantized import Coded
from stoker.weights.blueprint import Blueprint
from stoker.weights.cutting import cut_coding
from stoker.weights.names import WeightMap
from stoker.weights.quantized.module import Module, Quantized, Scheme
from stoker.weights.reading import CHUNK_BYTES, read_rows, read_whole, runs, size_of
from stoker.weights.share import Cut, Shape
from stoker.weights.ties import same_matrix

_EXAMPLES = 4
# Scales for a quantized KV cache or attention. A checkpoint in floats may have them too.
_ATTENTION_SCALES = r".*\.((q|k|v|kv|prob)_scale|(kv_cache_|fa_[qkv]\.)(scale|offset))"
_BESIDE_QUANTIZED = r"rot\.weight"  # The rotation of a prediction layer's input.
_ROTATION_TOLERANCE = 0.02  # They may be stored in bfloat16.


class Source(Protocol):
    def size(self, name: str, shape: Shape) -> int: ...

    def chunks(self, name: str, shape: Shape, cut: Cut | None = None) -> Iterator[Tensor]:
        """Runs of whole rows of floats. Each is valid until the next is asked for."""

    def coded(self, name: str, shape: Shape, cut: Cut | None = None) -> Coded:
        """One that is among the blueprint's `codings`."""


class Checkpoint:
    """Tells the blueprint which of its matrices came quantized, and whether its head is tied."""

    def __init__(
        self, stored: dict[str, Stored], blueprint: Blueprint, scheme: Scheme | None = None
    ) -> None:
        weight_map = blueprint.weight_map
        weight_map.ignore(_ATTENTION_SCALES)
        head = [f"{blueprint.tie.head}weight"] if blueprint.tie else []
        modules = _modules(_unfused(stored), [*blueprint.shapes, *head], weight_map)
        _settle_tie(modules, blueprint)
        wanted = blueprint.shapes
        self.headers = stored
        self._quantized: dict[str, Quantized] = {}
        self._module_files: dict[str, set[Path]] = {}
        for name, shape in wanted.items() if scheme else ():
            prefix = name.removesuffix("weight")
            if scheme and prefix in modules and len(shape) == 2:
                module = Module(prefix, shape[0], shape[1], modules[prefix])
                files = {tensor.path for tensor in module.tensors.values()}
                if found := scheme.take(module):
                    self._quantized[name], self._module_files[name] = found, files
        self._stored = {p + name: each for p, own in modules.items() for name, each in own.items()}
        if scheme:
            weight_map.ignore(_BESIDE_QUANTIZED)
            self._drop_empty_biases(wanted, weight_map)
            self._drop_indexer_rotations()
        floats = {name: shape for name, shape in wanted.items() if name not in self._quantized}
        _check(self._stored, floats, weight_map)
        blueprint.codings = {name: each.coding for name, each in self._quantized.items()}

    def size(self, name: str, shape: Shape) -> int:
        quantized = self._quantized.get(name)
        return size_of(quantized.levels if quantized else self._stored[name])

    def chunks(self, name: str, shape: Shape, cut: Cut | None = None) -> Iterator[Tensor]:
        return read_rows(self._stored[name], cut)

    def coded(self, name: str, shape: Shape, cut: Cut | None = None) -> Coded:
        return self._quantized[name].read(cut)

    def files(self, name: str) -> set[Path]:
        """Where a weight is stored. The scales of a quantized one may be in another shard."""
        return self._module_files.get(name) or {self._stored[name].path}

    def _drop_empty_biases(self, wanted: dict[str, Shape], weight_map: WeightMap) -> None:
        """Some quantizers write one for each linear or norm."""
        for name in [name for name in self._stored if name.endswith(".bias")]:
            known = name in wanted or weight_map.is_ignored(name)
            if known or self._stored[name].dtype not in FLOAT_BYTES:
                continue
            if read_whole(self._stored.pop(name)).any():
                raise CheckpointError(
                    f"The quantizer added the bias {name}, which Stoker cannot apply.",
                    "Use a checkpoint that was made with symmetric smoothing, or with none.",
                )

    def _drop_indexer_rotations(self) -> None:
        """msModelSlim rotates an indexer's queries and keys before it rounds them to int8.

        Stoker rounds neither, and the scores are the same without the rotations if they cancel.
        """
        for name in [name for name in self._stored if name.endswith(".indexer.q_rot")]:
            other = name.removesuffix("q_rot") + "k_rot"
            if other in self._stored and not _cancel(*map(self._stored.pop, (name, other))):
                raise CheckpointError(
                    f"The quantizer's rotations {name} and {other} do not cancel, "
                    "and Stoker cannot apply them.",
                    "Use a checkpoint whose indexer is not quantized.",
                )


class Dummy:
    """Random weights, the same at every start, that keep activations near unit size."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._codings = blueprint.codings
        self._noise = torch.randn(CHUNK_BYTES, generator=torch.Generator().manual_seed(0))

    def size(self, name: str, shape: Shape) -> int:
        return 4 * math.prod(shape)

    def chunks(self, name: str, shape: Shape, cut: Cut | None = None) -> Iterator[Tensor]:
        shape = cut.shape(shape) if cut else shape
        if len(shape) <= 1:
            yield torch.full(shape or (1,), 0.0 if name.endswith("bias") else 1.0)
            return
        for i, rows in enumerate(runs(math.prod(shape[:-1]), 4 * shape[-1])):
            # Windows on one stretch of noise: drawing billions of numbers would take minutes.
            count = rows * shape[-1]
            start = zlib.crc32(f"{name} {i}".encode()) % (len(self._noise) - count)
            yield self._noise[start : start + count].view(rows, -1) * shape[-1] ** -0.5

    def coded(self, name: str, shape: Shape, cut: Cut | None = None) -> Coded:
        coding = self._codings[name]
        if cut:
            coding, shape = cut_coding(coding, cut) or coding, cut.shape(shape)
        outputs, inputs = shape
        step = inputs**-0.5 / 2
        dtype = torch.float8_e4m3fn if coding.levels == "fp8" else torch.int8
        levels = [(rows / step).round().clamp(-7, 7).to(dtype) for rows in self.chunks(name, shape)]
        scales = torch.full((outputs, -(-inputs // coding.span)), step)
        zeros = torch.zeros_like(scales, dtype=torch.int8) if coding.zeros else None
        order = torch.arange(inputs, dtype=torch.int32) if coding.ordered else None
        return Coded(coding, "bytes", inputs, torch.cat(levels), scales, zeros, order)


def _unfused(stored: dict[str, Stored]) -> dict[str, Stored]:
    """Some checkpoints hold all of a layer's experts in one tensor."""
    apart = {}
    for name, tensor in stored.items():
        found = re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)
        if not (found and len(tensor.shape) == 3 and tensor.dtype in FLOAT_BYTES):
            apart[name] = tensor
            continue
        parts = found[2].split("_")
        shape = tensor.shape[1] // len(parts), tensor.shape[2]
        step = math.prod(shape) * FLOAT_BYTES[tensor.dtype]
        for i, (expert, part) in enumerate(product(range(tensor.shape[0]), parts)):
            piece = tensor._replace(shape=shape, offset=tensor.offset + i * step)
            apart[f"{found[1]}.{expert}.{part}_proj.weight"] = piece
    return apart


def _cancel(queries: Stored, keys: Stored) -> bool:
    """Whether a product of rotated vectors is that of the plain ones, up to a positive factor."""
    floats = queries.dtype in FLOAT_BYTES and keys.dtype in FLOAT_BYTES
    if not (floats and queries.shape == keys.shape and len(queries.shape) == 2):
        return False
    product = read_whole(queries).float() @ read_whole(keys).float().T
    factor = float(product.diagonal().mean())
    identity = torch.eye(len(product))
    return factor > 0 and torch.allclose(product / factor, identity, atol=_ROTATION_TOLERANCE)


def _settle_tie(modules: dict[str, dict[str, Stored]], blueprint: Blueprint) -> None:
    """Either copy of a tied matrix may be the one that was saved. Two that differ are not tied."""
    tie = blueprint.tie
    if tie is None or tie.head not in modules:
        return
    if tie.embeddings not in modules:
        modules[tie.embeddings] = modules.pop(tie.head)
    elif same_matrix(modules[tie.embeddings], modules[tie.head]):
        del modules[tie.head]
    else:
        tie.untie()
        blueprint.tie = None


def _modules(
    stored: dict[str, Stored], wanted: list[str], weight_map: WeightMap
) -> dict[str, dict[str, Stored]]:
    """The tensors under each prefix, as the model spells it."""
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in stored.items():
        modules[_prefix(name)][name.rpartition(".")[2]] = tensor
    for prefix in dict.fromkeys(map(_prefix, wanted)):
        found = [stored for stored in weight_map.stored_names(prefix) if stored in modules]
        if found and found[0] != prefix:
            modules[prefix] = modules.pop(found[0])
    return modules


def _prefix(name: str) -> str:
    return name[: name.rfind(".") + 1]


def _check(stored: dict[str, Stored], wanted: dict[str, Shape], weight_map: WeightMap) -> None:
    present = {name: stored[name] for name in wanted if name in stored}
    problems = {
        "missing": [name for name in wanted if name not in stored],
        "of the wrong shape": [
            f"{name} is {list(tensor.shape)}, not {list(wanted[name])}"
            for name, tensor in present.items()
            if tensor.shape != wanted[name]
        ],
        "of a type that Stoker cannot read": [
            f"{name} is {tensor.dtype}"
            for name, tensor in present.items()
            if tensor.dtype not in FLOAT_BYTES
        ],
        "unexpected": [
            name for name in stored if name not in wanted and not weight_map.is_ignored(name)
        ],
    }
    lines = []
    for problem, names in problems.items():
        if names:
            lines.append(f"{len(names)} {'tensors are' if names[1:] else 'tensor is'} {problem}:")
            lines += [f"  {name}" for name in names[:_EXAMPLES]] + ["  ..."] * bool(
                names[_EXAMPLES:]
            )
    if lines:
        heading = "The checkpoint's tensors do not match its config.json."
        remedy = "Check that every file comes from the same model, and any --hf-overrides."
        raise CheckpointError("\n".join([heading, *lines, remedy]))
