"""Digests of the weights, taken as they are loaded, while each chunk is in the CPU's cache.

They depend on names, shapes and values, and not on files, chunk sizes or the order of the reads.
"""

import json
from collections.abc import Iterator

import torch
from blake3 import blake3
from torch import Tensor

from stoker.ops.interface.quantized import Coded
from stoker.weights.blueprint import Blueprint
from stoker.weights.share import Cut, Shape
from stoker.weights.sources import Source


class Digesting:
    """A source that records in the blueprint a digest of each tensor that it gives."""

    def __init__(self, source: Source, blueprint: Blueprint) -> None:
        self._source, self._digests = source, blueprint.stored_digests

    def size(self, name: str, shape: Shape) -> int:
        return self._source.size(name, shape)

    def chunks(self, name: str, shape: Shape, cut: Cut | None = None) -> Iterator[Tensor]:
        hasher, dtype = blake3(), ""
        for chunk in self._source.chunks(name, shape, cut):
            hasher.update(_bytes_of(chunk))
            dtype = _dtype_of(chunk)
            yield chunk
        facts = [name, shape, _spell_cut(cut), dtype, hasher.hexdigest()]
        self._digests[name, cut] = digest_of(facts)

    def coded(self, name: str, shape: Shape, cut: Cut | None = None) -> Coded:
        coded = self._source.coded(name, shape, cut)
        coding = coded.coding
        tensors = coded.levels, coded.scales, coded.zeros, coded.order
        facts = [
            [name, shape, _spell_cut(cut), coded.packing],
            [coding.levels, coding.span, coding.scales, coding.exact, coding.shared],
            [None if tensor is None else tensor_digest(tensor).hex() for tensor in tensors],
        ]
        self._digests[name, cut] = digest_of(facts)
        return coded


def weights_digest(blueprint: Blueprint) -> bytes:
    """Of all that was read, and of all that torch computed from it or from the config."""
    computed = {name: digest.hex() for name, digest in blueprint.computed_digests.items()}
    tables = {name: tensor_digest(table).hex() for name, table in blueprint.tables.items()}
    return digest_of([stored_digest(blueprint).hex(), computed, tables])


def stored_digest(blueprint: Blueprint) -> bytes:
    """Of all that was read, which is the same on any machine."""
    return blake3(b"".join(sorted(blueprint.stored_digests.values()))).digest()


def tensor_digest(tensor: Tensor) -> bytes:
    return digest_of([_dtype_of(tensor), tensor.shape, blake3(_bytes_of(tensor)).hexdigest()])


def digest_of(facts: object) -> bytes:
    """Of plain JSON values, which no renaming of a class or a field can change."""
    return blake3(json.dumps(facts, sort_keys=True).encode()).digest()


def _spell_cut(cut: Cut | None) -> object:
    return None if cut is None else [cut.axis, [[run.start, run.stop] for run in cut.runs]]


def _dtype_of(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data
