"""Where weights come from: a checkpoint, or random values (--load-format dummy)."""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from stoker.checkpoint.tensors import FLOAT_BYTES, StoredTensor
from stoker.errors import CheckpointError
from stoker.intmath import ceil_div
from stoker.ops.interface.quantization import QuantizedTensor, QuantSpec
from stoker.weights.converted import ConvertedCheckpoint
from stoker.weights.mismatches import Mismatches
from stoker.weights.quantization.base import QuantConfig, StoredLinear
from stoker.weights.quantized_views import QuantizedMatrix, as_quantized
from stoker.weights.reading import (
    CHUNK_BYTES,
    chunk_row_counts,
    read_tensor,
    tensor_bytes,
)
from stoker.weights.sharding import Shape, ShardSpec, shard_quant_spec
from stoker.weights.spec import ModelSpec
from stoker.weights.stacked_experts import stack_names, take_stacked_experts
from stoker.weights.views import ConversionCache, QuantizedOrigin, TensorView, view_stored
from stoker.weights.weight_map import WeightMap

log = logging.getLogger(__name__)

# A checkpoint's tensors by module prefix, and then by the last part of their name.
_Modules = dict[str, dict[str, StoredTensor]]

# Scales for a quantized KV cache or attention. A float checkpoint may have them too.
_ATTENTION_SCALES = (
    r".*\.((q|k|v|kv|prob)_(scale|zero_point)|(kv_cache_|fa_[qkv]\.)(scale|offset)"
    r"|k_proj\.k_bias|v_proj\.v_bias)"
)
_MTP_ROTATION = r"rot\.weight"  # A quantizer's rotation of the MTP layer's input.
_ROTATION_TOLERANCE = 0.02  # Rotations may be stored in bfloat16.
_E2M1_RMS = 2.9  # Of its 16 values.


class WeightSource(Protocol):
    """Provides a model's tensors by their declared name and full shape."""

    def stored_bytes(self, name: str, shape: Shape) -> int:
        """The bytes of the whole tensor, for the progress bar and the order of loading."""

    def read_chunks(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> Iterator[Tensor]:
        """Read a float tensor in chunks of whole rows. Each is valid until the next is read."""

    def read_quantized(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> QuantizedTensor:
        """Read a matrix that is among the model spec's `quant_specs`."""

    def release(self) -> None:
        """Free any tensors that were kept in memory for later reads."""
        return


class CheckpointSource(WeightSource):
    """The weights in a checkpoint's files.

    The constructor checks the headers against the model spec. It also records in the spec which
    matrices are stored quantized, and whether the LM head really is tied.
    """

    def __init__(
        self,
        headers: dict[str, StoredTensor],
        spec: ModelSpec,
        quant_config: QuantConfig | None = None,
    ) -> None:
        self.headers = headers
        self._floats: dict[str, TensorView] = {}
        self._quantized: dict[str, QuantizedMatrix] = {}
        self._files: dict[str, set[Path]] = {}
        self._cache = ConversionCache()

        weight_map = spec.weight_map
        if weight_map.converter:
            converted = ConvertedCheckpoint(
                headers, spec, weight_map.converter, quant_config, self._cache
            )
            self._floats, self._quantized = converted.floats, converted.quantized
            self._files = converted.files
            mismatches, unused = converted.mismatches, converted.unexpected
        else:
            mismatches, unused = self._match_by_name(spec, quant_config)

        weight_map.ignore(_ATTENTION_SCALES)
        if quant_config:
            weight_map.ignore(_MTP_ROTATION)
            _drop_zero_biases(unused, weight_map)
            _drop_indexer_rotations(unused)
        mismatches.unexpected = [name for name in unused if not weight_map.is_ignored(name)]
        mismatches.raise_if_any()
        spec.quant_specs = {name: linear.quant_spec for name, linear in self._quantized.items()}
        if quant_config:
            self._warn_of_dequantized(spec)

    def stored_bytes(self, name: str, shape: Shape) -> int:
        if quantized := self._quantized.get(name):
            return tensor_bytes(quantized.qweight)
        return math.prod(shape) * self._floats[name].dtype.itemsize

    def read_chunks(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> Iterator[Tensor]:
        for chunk in self._floats[name].read_chunks(shard):
            yield chunk.float() if chunk.dtype == torch.float64 else chunk

    def read_quantized(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> QuantizedTensor:
        return self._quantized[name].read(shard)

    def release(self) -> None:
        self._cache.clear()

    def files_of(self, name: str) -> set[Path]:
        """The files that hold a weight. A quantized one may have its scales in another file."""
        return self._files[name]

    def _warn_of_dequantized(self, spec: ModelSpec) -> None:
        """Name the quantized matrices that this rank has to hold as floats."""
        names = []
        for weight in filter(spec.holds, spec.matrices):
            for name in weight.parts:
                origins = self._floats[name].origins if name in self._floats else []
                is_rearranged = any(isinstance(each, QuantizedOrigin) for each in origins)
                is_cut = name in self._quantized and not spec.local_quant_spec(weight, name)
                if is_rearranged or is_cut:
                    names.append(name)
        if names:
            log.warning(
                "%s quantized matrices, such as %s, take the memory of floats: the model's layout "
                "or --tensor-parallel-size divides their groups of scales.",
                f"{len(names):,}",
                names[0],
            )

    def _match_by_name(
        self, spec: ModelSpec, quant_config: QuantConfig | None
    ) -> tuple[Mismatches, dict[str, StoredTensor]]:
        """Find each weight under its name or an alias. Also returns the tensors left unused."""
        declared_names = [*spec.stored_shapes, *stack_names(spec.stored_shapes)]
        if spec.tied_head:
            declared_names.append(f"{spec.tied_head.head_prefix}weight")
        modules = _group_by_module(self.headers, declared_names, spec.weight_map)
        _resolve_tied_head(modules, spec)

        expected = spec.stored_shapes
        mismatches = Mismatches()
        for name, view in take_stacked_experts(modules, expected, quant_config, mismatches).items():
            self._files[name] = {tensor.path for tensor in view.origins[0].tensors}
            if quantized := as_quantized(view):
                self._quantized[name] = quantized
            else:
                self._floats[name] = view
        if quant_config:
            self._take_quantized(modules, expected, quant_config)
        stored = {
            prefix + name: tensor
            for prefix, tensors in modules.items()
            for name, tensor in tensors.items()
        }
        floats = {name: shape for name, shape in expected.items() if name not in self._quantized}
        _add_mismatches(stored, floats, mismatches)
        for name in floats:
            if tensor := stored.pop(name, None):
                self._floats[name] = view_stored(name, tensor)
                self._files[name] = {tensor.path}
        return mismatches, stored

    def _take_quantized(
        self, modules: _Modules, expected: dict[str, Shape], quant_config: QuantConfig
    ) -> None:
        """Find the matrices that are stored quantized, and remove their tensors from `modules`."""
        for name, shape in expected.items():
            prefix = name.removesuffix("weight")
            if prefix in modules and len(shape) == 2:
                linear = StoredLinear(prefix, shape[0], shape[1], modules[prefix])
                files = {tensor.path for tensor in linear.tensors.values()}
                if quantized := quant_config.take_quantized(linear):
                    self._quantized[name] = quantized
                    self._files[name] = files


class DummySource(WeightSource):
    """Random weights, the same at every start, scaled to keep activations near unit size."""

    def __init__(self, spec: ModelSpec) -> None:
        self._quant_specs = spec.quant_specs
        self._converter = spec.weight_map.converter
        self._noise = torch.randn(CHUNK_BYTES, generator=torch.Generator().manual_seed(0))

    def stored_bytes(self, name: str, shape: Shape) -> int:
        return 4 * math.prod(shape)

    def read_chunks(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> Iterator[Tensor]:
        shape = shard.shape(shape) if shard else shape
        if self._converter and self._converter.is_integer(name):
            # Such a tensor holds indices, as of experts, which must differ within a row.
            shape = shape or (1,)
            yield torch.arange(shape[-1]).expand(shape).contiguous()
            return
        if len(shape) <= 1:
            yield torch.full(shape or (1,), 0.0 if name.endswith("bias") else 1.0)
            return
        for index, num_rows in enumerate(chunk_row_counts(math.prod(shape[:-1]), 4 * shape[-1])):
            # Each chunk is a slice of one noise buffer: billions of new numbers would take minutes.
            count = num_rows * shape[-1]
            start = zlib.crc32(f"{name} {index}".encode()) % (len(self._noise) - count)
            yield self._noise[start : start + count].view(num_rows, -1) * shape[-1] ** -0.5

    def read_quantized(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> QuantizedTensor:
        quant_spec = self._quant_specs[name]
        if shard:
            quant_spec = shard_quant_spec(quant_spec, shard) or quant_spec
            shape = shard.shape(shape)
        out_features, in_features = shape
        if quant_spec.is_fp4:
            return _make_random_fp4(name, quant_spec, out_features, in_features)
        scale = in_features**-0.5 / 2
        dtype = torch.float8_e4m3fn if quant_spec.qtype == "fp8" else torch.int8
        qweight = torch.cat(
            [
                (rows / scale).round().clamp(-7, 7).to(dtype)
                for rows in self.read_chunks(name, shape)
            ]
        )
        scales = torch.full((out_features, ceil_div(in_features, quant_spec.group_size)), scale)
        zeros = torch.zeros_like(scales, dtype=torch.int8) if quant_spec.has_zeros else None
        perm = torch.arange(in_features, dtype=torch.int32) if quant_spec.act_order else None
        return QuantizedTensor(quant_spec, "bytes", in_features, qweight, scales, zeros, perm)


def _make_random_fp4(
    name: str, quant_spec: QuantSpec, out_features: int, in_features: int
) -> QuantizedTensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    num_bytes = out_features * in_features // 2
    words = torch.empty(ceil_div(num_bytes, 8), dtype=torch.int64)
    words.random_(-(2**63), None, generator=generator)
    qweight = words.view(torch.uint8)[:num_bytes].view(out_features, -1)
    scale = 2.0 ** round(math.log2(in_features**-0.5 / _E2M1_RMS))
    scales = torch.full((out_features, ceil_div(in_features, quant_spec.group_size)), scale)
    global_scales = None
    if quant_spec.qtype == "nvfp4":
        scales, global_scales = torch.ones_like(scales), torch.full((out_features,), scale)
    return QuantizedTensor(
        quant_spec, "column_pairs", in_features, qweight, scales, global_scales=global_scales
    )


def _drop_zero_biases(unused: dict[str, StoredTensor], weight_map: WeightMap) -> None:
    """Drop the all-zero bias that some quantizers add to each linear layer or norm."""
    for name in [name for name in unused if name.endswith(".bias")]:
        if weight_map.is_ignored(name) or unused[name].dtype not in FLOAT_BYTES:
            continue
        if read_tensor(unused.pop(name)).any():
            raise CheckpointError(
                f"The quantizer added the bias {name}, which Stoker cannot apply.",
                "Use a checkpoint that was made with symmetric smoothing, or with none.",
            )


def _drop_indexer_rotations(unused: dict[str, StoredTensor]) -> None:
    """Drop the rotations that msModelSlim applies to an indexer's queries and keys.

    They prepare both for int8. Stoker quantizes neither, so the scores are the same without the
    rotations, provided that they cancel.
    """
    for q_name in [name for name in unused if name.endswith(".indexer.q_rot")]:
        k_name = q_name.removesuffix("q_rot") + "k_rot"
        if k_name not in unused:
            continue
        if not _rotations_cancel(unused.pop(q_name), unused.pop(k_name)):
            raise CheckpointError(
                f"The quantizer's rotations {q_name} and {k_name} do not cancel, "
                "and Stoker cannot apply them.",
                "Use a checkpoint whose indexer is not quantized.",
            )


def _rotations_cancel(q_rotation: StoredTensor, k_rotation: StoredTensor) -> bool:
    """Whether the two rotations leave every dot product unchanged, up to a positive factor."""
    are_floats = q_rotation.dtype in FLOAT_BYTES and k_rotation.dtype in FLOAT_BYTES
    if not (are_floats and q_rotation.shape == k_rotation.shape and len(q_rotation.shape) == 2):
        return False
    combined = read_tensor(q_rotation).float() @ read_tensor(k_rotation).float().T
    factor = float(combined.diagonal().mean())
    identity = torch.eye(len(combined))
    return factor > 0 and torch.allclose(combined / factor, identity, atol=_ROTATION_TOLERANCE)


def _resolve_tied_head(modules: _Modules, spec: ModelSpec) -> None:
    """Decide from the stored tensors whether an LM head that config.json ties really is tied.

    A tied matrix may be saved under either name, or under both. Fine-tuning often trains the head
    and leaves the config as it was. Like transformers, Stoker then uses the stored head.
    """
    tied = spec.tied_head
    if tied is None or tied.head_prefix not in modules:
        return
    if tied.embeddings_prefix not in modules:
        modules[tied.embeddings_prefix] = modules.pop(tied.head_prefix)
    elif _is_same_matrix(modules[tied.embeddings_prefix], modules[tied.head_prefix]):
        del modules[tied.head_prefix]
    else:
        tied.untie()
        spec.tied_head = None


def _is_same_matrix(first: dict[str, StoredTensor], second: dict[str, StoredTensor]) -> bool:
    """Whether two modules hold equal float matrices and nothing else.

    It compares a chunk at a time, and stops reading at the first difference.
    """
    if not first.keys() == second.keys() == {"weight"}:
        return False
    one, other = first["weight"], second["weight"]
    if one.shape != other.shape or len(one.shape) != 2:
        return False
    if one.dtype not in FLOAT_BYTES or other.dtype not in FLOAT_BYTES:
        return False
    num_rows, num_columns = one.shape
    step = max(1, CHUNK_BYTES // (4 * max(num_columns, 1)))
    for start in range(0, num_rows, step):
        rows = ShardSpec(0, (range(start, min(start + step, num_rows)),))
        if not torch.equal(read_tensor(one, rows), read_tensor(other, rows)):
            return False
    return True


def _group_by_module(
    headers: dict[str, StoredTensor], declared_names: list[str], weight_map: WeightMap
) -> _Modules:
    """Group tensors by module. One that is stored under an alias gets its declared prefix."""
    modules: _Modules = defaultdict(dict)
    for name, tensor in headers.items():
        modules[_module_prefix(name)][weight_map.leaf_name(name)] = tensor
    for prefix in dict.fromkeys(map(_module_prefix, declared_names)):
        found = [stored for stored in weight_map.stored_names(prefix) if stored in modules]
        if found and found[0] != prefix:
            modules[prefix] = modules.pop(found[0])
    return modules


def _module_prefix(name: str) -> str:
    return name[: name.rfind(".") + 1]


def _add_mismatches(
    stored: dict[str, StoredTensor], expected: dict[str, Shape], mismatches: Mismatches
) -> None:
    """List the expected float tensors that are missing, misshapen or unreadable."""
    for name, shape in expected.items():
        tensor = stored.get(name)
        if tensor is None:
            mismatches.missing.append(name)
            continue
        if tensor.shape != shape:
            mismatches.misshapen.append(f"{name} is {list(tensor.shape)}, not {list(shape)}")
        if tensor.dtype not in FLOAT_BYTES:
            mismatches.unreadable.append(f"{name} is {tensor.dtype}")
