"""A digest of the weights, taken as they are loaded."""

from collections.abc import Iterator

import torch
from blake3 import blake3
from torch import Tensor

from stoker.ops.interface.quantized import Coded
from stoker.weights.share import Cut, Shape
from stoker.weights.sources import Source


class Digesting:
    """A source that hashes what it gives. The order of the reads does not matter."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._digests: set[bytes] = set()

    def digest(self) -> bytes:
        return blake3(b"".join(sorted(self._digests))).digest()

    def size(self, name: str, shape: Shape) -> int:
        return self._source.size(name, shape)

    def chunks(self, name: str, shape: Shape, cut: Cut | None = None) -> Iterator[Tensor]:
        hasher = blake3(repr((name, shape, cut)).encode())
        for chunk in self._source.chunks(name, shape, cut):
            _add(hasher, chunk)
            yield chunk
        self._digests.add(hasher.digest())

    def coded(self, name: str, shape: Shape, cut: Cut | None = None) -> Coded:
        coded = self._source.coded(name, shape, cut)
        hasher = blake3(repr((name, shape, cut)).encode())
        for part in coded:
            if isinstance(part, Tensor):
                _add(hasher, part)
            else:
                hasher.update(repr(part).encode())
        self._digests.add(hasher.digest())
        return coded


def _add(hasher: blake3, tensor: Tensor) -> None:
    hasher.update(f"{tensor.dtype} {tensor.numel()}".encode())
    hasher.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
