"""Digests of the weights, for `system_fingerprint`, the KV store and detecting changed files.

Each chunk is hashed as it is loaded, while it is in the CPU's cache. A digest depends on names,
shapes and values, and not on files, chunk sizes or the order of the reads.
"""

import json
from collections.abc import Iterator

import torch
from blake3 import blake3
from torch import Tensor

from stoker.ops.interface.quantization import QuantizedTensor
from stoker.weights.sharding import Shape, ShardSpec
from stoker.weights.sources import WeightSource
from stoker.weights.spec import ModelSpec


class DigestingSource(WeightSource):
    """Wraps a weight source, and records in the model spec a digest of each tensor read."""

    def __init__(self, source: WeightSource, spec: ModelSpec) -> None:
        self._source = source
        self._digests = spec.stored_digests

    def stored_bytes(self, name: str, shape: Shape) -> int:
        return self._source.stored_bytes(name, shape)

    def read_chunks(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> Iterator[Tensor]:
        hasher = blake3()
        dtype = ""
        for chunk in self._source.read_chunks(name, shape, shard):
            hasher.update(_raw_bytes(chunk))
            dtype = _dtype_name(chunk)
            yield chunk
        fields = [name, shape, _shard_to_json(shard), dtype, hasher.hexdigest()]
        self._digests[name, shard] = json_digest(fields)

    def read_quantized(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> QuantizedTensor:
        quantized = self._source.read_quantized(name, shape, shard)
        quant = quantized.spec
        tensors = [quantized.qweight, quantized.scales, quantized.zeros, quantized.perm]
        if quantized.global_scales is not None:
            tensors.append(quantized.global_scales)
        fields = [
            [name, shape, _shard_to_json(shard), quantized.packing],
            [
                quant.qtype,
                quant.group_size,
                quant.scale_dtype,
                quant.weight_only,
                quant.panel_scales,
            ],
            [None if tensor is None else tensor_digest(tensor).hex() for tensor in tensors],
        ]
        self._digests[name, shard] = json_digest(fields)
        return quantized

    def release(self) -> None:
        self._source.release()


def weights_digest(spec: ModelSpec) -> bytes:
    """A digest of the tensors read, and of what torch computed from them or from the config."""
    computed = {name: digest.hex() for name, digest in spec.computed_digests.items()}
    tables = {name: tensor_digest(table).hex() for name, table in spec.computed_tables.items()}
    return json_digest([stored_digest(spec).hex(), computed, tables])


def stored_digest(spec: ModelSpec) -> bytes:
    """A digest of only the tensors read, which is the same on any machine."""
    return blake3(b"".join(sorted(spec.stored_digests.values()))).digest()


def tensor_digest(tensor: Tensor) -> bytes:
    """A digest of a tensor's dtype, shape and values."""
    return json_digest([_dtype_name(tensor), tensor.shape, blake3(_raw_bytes(tensor)).hexdigest()])


def json_digest(value: object) -> bytes:
    """Hash a plain JSON value. Renaming a class or a field cannot change such a digest."""
    return blake3(json.dumps(value, sort_keys=True).encode()).digest()


def _shard_to_json(shard: ShardSpec | None) -> object:
    if shard is None:
        return None
    return [shard.axis, [[each.start, each.stop] for each in shard.ranges]]


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().data
