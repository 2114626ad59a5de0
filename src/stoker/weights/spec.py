"""The model spec: the weights and caches that a model's constructor declares.

Declaring reads and allocates nothing, so memory can be planned before any weight is downloaded.
The loader fills in the values afterwards.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import CheckpointQuantization, Dtype, OnlineQuantization, WeightFormat
from stoker.intmath import round_up
from stoker.ops.interface import CacheHandle, CacheSpec, MatrixFormat, Ops
from stoker.ops.interface.quantization import IN_FEATURES_MULTIPLE, PANEL, QUANT_BLOCK, QuantSpec
from stoker.weights.lora import LoraKind, LoraLayer, LoraSlots
from stoker.weights.sensitivity import find_sensitive_tensors
from stoker.weights.sharding import ParallelState, Shape, ShardSpec, shard_quant_spec
from stoker.weights.weight_map import WeightMap


@dataclass(eq=False, slots=True)
class Weight:
    """A parameter of the model: one checkpoint tensor, or several concatenated along axis 0."""

    parts: dict[str, Shape]  # The stored tensors' names and shapes. Empty for a derived matrix.
    shape: Shape  # Of this rank's shard of the concatenation.
    is_embedding: bool = False  # Or an LM head. Kept out of int4, which costs too much quality.
    skip_quantization: bool = False  # Exempt from online quantization (--quantization).
    balances_rounding: bool = False  # For int8, if its inputs are alike: see balanced_rounding.py.
    dtype: Dtype | None = None  # Overrides the model's dtype.
    transform: Callable[[Tensor], Tensor] | None = None  # Applied to the tensor after it is read.
    shards: dict[str, ShardSpec] = field(
        default_factory=dict
    )  # Only for the parts that are sharded.
    pp_rank: int = 0
    is_local: bool = True  # False if only other ranks of that pipeline stage hold it.
    value: Any = None  # After loading: a backend's matrix handle, or a float32 tensor.

    def local_shape(self, name: str) -> Shape:
        """The shape of this rank's shard of one part."""
        stored_shape = self.parts[name]
        return self.shards[name].shape(stored_shape) if name in self.shards else stored_shape


@dataclass(eq=False)
class LayerCache:
    """The KV cache or recurrent state that one layer needs."""

    spec: CacheSpec
    query_width: int  # A token does about twice this many multiply-adds per cached token.
    pp_rank: int = 0
    group_id: int = 0  # Its KV cache group, which the memory plan assigns.
    value: CacheHandle = None  # The backend's handle, once a worker has allocated the cache.


class DerivedMatrices(NamedTuple):
    """Matrices that `transform` computes from one stored tensor at load time."""

    name: str
    shape: Shape
    shard: ShardSpec | None
    weights: list[Weight]
    transform: Callable[[Tensor], Sequence[Tensor]]


class TiedHead(NamedTuple):
    """An LM head that config.json ties to the embeddings. The checkpoint may still untie it."""

    embeddings_prefix: str
    head_prefix: str
    untie: Callable[[], None]  # Declares the head as a matrix of its own.


class Declarations(NamedTuple):
    """The weights and caches that one part of a model declared."""

    weights: list[Weight]
    caches: list[LayerCache]


@dataclass(eq=False)
class ModelSpec:
    """Everything that a model declares: its weights, its caches and how they are stored.

    Every rank declares the whole model, so that each can check the checkpoint and plan memory.
    """

    ops: Ops
    dtype: Dtype
    parallel_state: ParallelState = field(default_factory=ParallelState)
    online_quantization: OnlineQuantization | None = (
        None  # Applied to float matrices as they are loaded.
    )
    checkpoint_quantization: CheckpointQuantization | None = None
    quant_specs: dict[str, QuantSpec] = field(
        default_factory=dict
    )  # By name, for parts stored quantized.
    matrices: list[Weight] = field(default_factory=list)  # Packed by the backend, for matmuls.
    tensors: list[Weight] = field(default_factory=list)  # Small, in float32: norms and biases.
    derived: list[DerivedMatrices] = field(default_factory=list)
    caches: list[LayerCache] = field(default_factory=list)
    weight_map: WeightMap = field(default_factory=WeightMap)
    tied_head: TiedHead | None = None
    lora: LoraSlots | None = None  # With --enable-lora.
    # Tensors that torch computed from the config alone, such as RoPE frequencies. They enter the
    # weights' digest, since their last bits depend on torch's version and on the CPU.
    computed_tables: dict[str, Tensor] = field(default_factory=dict)
    # Whether the forward pass runs a reduction in torch, whose bits may depend on those too.
    uses_torch_kernels: bool = False
    # Filled in by the loader: a digest of each tensor that it read, and of each that it computed.
    stored_digests: dict[tuple[str, ShardSpec | None], bytes] = field(default_factory=dict)
    computed_digests: dict[str, bytes] = field(default_factory=dict)

    @property
    def stored_shapes(self) -> dict[str, Shape]:
        """The name and full shape of every tensor that the checkpoint must have."""
        weights = self.matrices + self.tensors
        shapes = {name: shape for weight in weights for name, shape in weight.parts.items()}
        return shapes | {derived.name: derived.shape for derived in self.derived}

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.stored_shapes.values()))

    @property
    def weight_bytes(self) -> int:
        """The memory that one rank's weights take, in the largest pipeline stage."""
        format_counts = Counter(
            (weight.pp_rank, self.matrix_format(weight))
            for weight in self.matrices
            if weight.is_local
        )
        stage_bytes = Counter[int]()
        for (pp_rank, matrix_format), count in format_counts.items():
            stage_bytes[pp_rank] += count * self.ops.matrix_bytes(matrix_format)
        for weight in self.tensors:
            if weight.is_local:
                stage_bytes[weight.pp_rank] += 4 * math.prod(weight.shape)
        return max(stage_bytes.values())

    def holds(self, weight: Weight) -> bool:
        """Whether this rank loads the weight."""
        return weight.is_local and weight.pp_rank == self.parallel_state.rank_info.pp_rank

    def withdraw(self, weights: Sequence[Weight]) -> None:
        """Take back the declaration of weights that will not be used."""
        self.matrices = [each for each in self.matrices if each not in weights]
        self.tensors = [each for each in self.tensors if each not in weights]

    @contextmanager
    def collect_declarations(self) -> Iterator[Declarations]:
        """Collect what the `with` block declares. The lists are filled in when it ends."""
        declared = Declarations([], [])
        first_matrix = len(self.matrices)
        first_tensor = len(self.tensors)
        first_cache = len(self.caches)
        yield declared
        declared.weights.extend(self.matrices[first_matrix:] + self.tensors[first_tensor:])
        declared.caches.extend(self.caches[first_cache:])

    def local_quant_spec(self, weight: Weight, name: str) -> QuantSpec | None:
        """The quantization of this rank's shard of a part, or None if it is loaded as floats."""
        quant_spec = self.quant_specs.get(name)
        if quant_spec is None:
            return self.online_fp8_spec(weight)
        shard = weight.shards.get(name)
        return shard_quant_spec(quant_spec, shard) if shard else quant_spec

    def online_fp8_spec(self, weight: Weight) -> QuantSpec | None:
        """What --quantization fp8 makes of a float matrix. As in vLLM, embeddings stay floats."""
        if self.online_quantization != "fp8" or weight.skip_quantization or weight.is_embedding:
            return None
        if weight.shape[1] % IN_FEATURES_MULTIPLE:
            return None
        return QuantSpec("fp8", round_up(weight.shape[1], QUANT_BLOCK))

    def matrix_format(self, weight: Weight) -> MatrixFormat:
        """The shape, dtype and quantization in which the backend stores a matrix."""
        dtype = weight.dtype or self.dtype
        weight_format: WeightFormat = dtype
        if self.online_quantization in ("w8a8", "w4a8") and not weight.skip_quantization:
            use_int4 = self.online_quantization == "w4a8" and not weight.is_embedding
            weight_format = "int4" if use_int4 else "int8"
        segments = self._quant_segments(weight)
        sensitive = (
            self._sensitive_outputs(weight) if weight_format == "int4" and not segments else ()
        )
        outputs, inputs = weight.shape
        return MatrixFormat(outputs, inputs, weight_format, segments, dtype, sensitive)

    @cached_property
    def sensitive_tensors(self) -> frozenset[str]:
        """The parts that deserve more bits than int4 has. The whole model must be declared."""
        return find_sensitive_tensors(name for weight in self.matrices for name in weight.parts)

    def _sensitive_outputs(self, weight: Weight) -> tuple[range, ...]:
        sizes = [weight.local_shape(name)[0] for name in weight.parts]
        bounds = zip(weight.parts, pairwise(accumulate(sizes, initial=0)), strict=True)
        return tuple(range(*each) for name, each in bounds if name in self.sensitive_tensors)

    def _quant_segments(self, weight: Weight) -> tuple[tuple[int, QuantSpec | None], ...]:
        """The end row and spec of each run of equally quantized parts. Empty if all are floats."""
        # Float activations make integer weights three times slower, so weight-only matmuls are
        # used only where the precision was asked for.
        wants_weight_only = weight.skip_quantization or (
            self.dtype == "float32" and not self.online_quantization
        )
        segments: list[tuple[int, QuantSpec | None]] = []
        end = 0
        for name in weight.parts:
            if quant_spec := self.local_quant_spec(weight, name):
                quant_spec = quant_spec._replace(
                    weight_only=quant_spec.weight_only and wants_weight_only,
                    panel_scales=quant_spec.panel_scales and end % PANEL == 0,
                )
            # With act_order, each part has its own permutation, so it cannot share a segment.
            can_merge = not (quant_spec and quant_spec.act_order)
            if can_merge and segments and segments[-1][1] == quant_spec:
                segments.pop()
            end += weight.local_shape(name)[0]
            segments.append((end, quant_spec))
        return tuple(segments) if any(quant_spec for _, quant_spec in segments) else ()


@dataclass(frozen=True)
class ParamScope:
    """A prefix of tensor names, under which a layer declares its weights.

    `scope / "mlp"` is the scope one level down, as in the checkpoint's dotted names.
    """

    spec: ModelSpec
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "ParamScope":
        return ParamScope(self.spec, f"{self.prefix}{name}.")

    @property
    def ops(self) -> Ops:
        return self.spec.ops

    @property
    def parallel_state(self) -> ParallelState:
        return self.spec.parallel_state

    def declare_matrix(
        self,
        out_features: dict[str, int],
        in_features: int,
        *,
        is_embedding: bool = False,
        skip_quantization: bool = False,
        dtype: Dtype | None = None,
        shards: Sequence[ShardSpec | None] = (),
    ) -> Weight:
        """Declare one matrix that concatenates the tensors named in `out_features`.

        `shards` has an entry for each of them. A matrix with its own `dtype` is never quantized
        as it is loaded.
        """
        shapes: dict[str, Shape] = {
            name: (size, in_features) for name, size in out_features.items()
        }
        weight = self._concatenate(shapes, shards)
        weight.is_embedding = is_embedding
        weight.skip_quantization = skip_quantization or dtype is not None
        weight.dtype = dtype
        self.spec.matrices.append(weight)
        return weight

    def declare_vector(
        self, sizes: dict[str, int], shards: Sequence[ShardSpec | None] = ()
    ) -> Weight:
        """Declare one float32 vector that concatenates the tensors named in `sizes`."""
        weight = self._concatenate({name: (size,) for name, size in sizes.items()}, shards)
        self.spec.tensors.append(weight)
        return weight

    def declare_tensor(
        self,
        name: str,
        stored_shape: Shape,
        transform: Callable[[Tensor], Tensor] | None = None,
        shard: ShardSpec | None = None,
    ) -> Weight:
        """Declare a contiguous float32 tensor: the stored one, or `transform` of it."""
        weight = self._concatenate({name: stored_shape}, [shard])
        weight.transform = transform
        self.spec.tensors.append(weight)
        return weight

    def declare_derived(
        self,
        name: str,
        stored_shape: Shape,
        shapes: Sequence[tuple[int, int]],
        transform: Callable[[Tensor], Sequence[Tensor]],
        shard: ShardSpec | None = None,
    ) -> list[Weight]:
        """Declare float matrices of these shapes, which `transform` computes from one tensor.

        `transform` is given this rank's shard of the stored tensor, in float32.
        """
        weights = [Weight({}, shape, skip_quantization=True) for shape in shapes]
        self.spec.matrices.extend(weights)
        derived = DerivedMatrices(self.prefix + name, stored_shape, shard, weights, transform)
        self.spec.derived.append(derived)
        return weights

    def declare_lora(
        self, kind: LoraKind, weight: Weight, modules: Sequence[str] = ()
    ) -> LoraLayer | None:
        """Declare a weight's LoRA slots, if it is to have any. Its layer must apply them."""
        return self.spec.lora.declare(kind, weight, modules) if self.spec.lora else None

    def withdraw_lora(self, weights: Iterable[Weight]) -> None:
        """Take back the slots of weights whose layers do not apply them."""
        if self.spec.lora:
            self.spec.lora.withdraw(set(weights))

    def declare_cache(self, cache: LayerCache) -> LayerCache:
        self.spec.caches.append(cache)
        return cache

    def _concatenate(self, shapes: dict[str, Shape], shards: Sequence[ShardSpec | None]) -> Weight:
        parts = {self.prefix + name: shape for name, shape in shapes.items()}
        partial_shards = {
            name: shard
            for (name, shape), shard in zip(parts.items(), shards, strict=False)
            if shard and shard.shape(shape) != shape
        }
        weight = Weight(parts, (), shards=partial_shards)
        first, *others = map(weight.local_shape, parts)
        if others:
            weight.shape = (first[0] + sum(shape[0] for shape in others), *first[1:])
        else:
            weight.shape = first
        return weight
