"""Views of a checkpoint's tensors: slices, transposes and concatenations that are not yet read.

A view knows its shape from the headers alone. One expert out of a stack of them reduces to a view
of one stored matrix, so a model is converted to another layout without being held in memory.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from stoker.checkpoint.tensors import StoredTensor, contiguous_strides
from stoker.errors import CheckpointError
from stoker.ops.reference.quantization import dequantize
from stoker.weights.quantization.base import QuantizedLinear
from stoker.weights.reading import (
    TORCH_DTYPES,
    chunk_row_counts,
    read_row_chunks,
    read_tensor,
)
from stoker.weights.sharding import Shape, ShardSpec

# The loader's threads work on neighboring weights, which come from at most this many conversions.
_MAX_CACHED_CONVERSIONS = 2
# Those in which a weight that is not quantized may be stored.
WEIGHT_DTYPES = {torch.bfloat16, torch.float16, torch.float32, torch.float64}


class TensorView(ABC):
    """A tensor that is made of parts of a checkpoint's tensors, and is read on demand."""

    shape: Shape

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype: ...

    @property
    @abstractmethod
    def origins(self) -> list["StoredOrigin | QuantizedOrigin"]:
        """The checkpoint's tensors that the values come from."""

    @abstractmethod
    def narrow(self, axis: int, indices: range) -> "TensorView": ...

    @abstractmethod
    def select(self, axis: int, index: int) -> "TensorView": ...

    @abstractmethod
    def unsqueeze(self, axis: int) -> "TensorView": ...

    @abstractmethod
    def transpose(self, first: int, second: int) -> "TensorView": ...

    @abstractmethod
    def read(self) -> Tensor:
        """Read the values in one piece. The caller must not change them."""

    def read_chunks(self, shard: ShardSpec | None = None) -> Iterator[Tensor]:
        """Read the view or its shard in chunks of whole rows. Each is valid until the next."""
        view = self.sharded(shard)
        tensor = view.read().reshape(view.shape or (1,))
        for rows in tensor.split(chunk_row_counts(len(tensor), tensor[0].nbytes)):
            yield rows.contiguous()

    def sharded(self, shard: ShardSpec | None) -> "TensorView":
        if shard is None:
            return self
        return concatenate([self.narrow(shard.axis, each) for each in shard.ranges], shard.axis)


@dataclass(frozen=True)
class StoredOrigin:
    """A tensor in a checkpoint's file."""

    name: str
    stored: StoredTensor

    @property
    def dtype(self) -> torch.dtype:
        if self.stored.dtype not in TORCH_DTYPES:
            raise CheckpointError(
                f"The checkpoint's {self.name} is {self.stored.dtype}, which Stoker cannot read."
            )
        return TORCH_DTYPES[self.stored.dtype]

    @property
    def tensors(self) -> list[StoredTensor]:
        return [self.stored]

    def locate(self, first: int, shape: Shape) -> StoredTensor:
        """The consecutive elements that begin at element `first`, as a tensor of this shape."""
        offset = self.stored.offset + first * self.dtype.itemsize
        return self.stored._replace(shape=shape, offset=offset, strides=())

    def read_elements(self, first: int, count: int) -> Tensor:
        return read_tensor(self.locate(first, (count,)))


@dataclass(frozen=True)
class QuantizedOrigin:
    """A quantized linear layer, seen as its matrix of [out_features, in_features]."""

    name: str
    tensors: list[StoredTensor]
    # Raises if the layer is damaged, which matters only if the model uses it.
    get_linear: Callable[[], QuantizedLinear]
    dtype = torch.float32

    def read_elements(self, first: int, count: int) -> Tensor:
        return dequantize(self.get_linear().read()).flatten()[first : first + count]


class ConversionCache:
    """Holds the outputs of the last few conversions, since several weights may come from each."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._outputs: dict[Conversion, dict[str, Tensor]] = {}

    def get_outputs(self, conversion: "Conversion") -> dict[str, Tensor]:
        with self._lock:
            if conversion not in self._outputs:
                if len(self._outputs) == _MAX_CACHED_CONVERSIONS:
                    del self._outputs[next(iter(self._outputs))]
                outputs = conversion.compute([view.read() for view in conversion.inputs])
                self._outputs[conversion] = {
                    name: tensor.contiguous() for name, tensor in outputs.items()
                }
            return self._outputs[conversion]

    def clear(self) -> None:
        with self._lock:
            self._outputs.clear()


@dataclass(frozen=True, eq=False)
class Conversion:
    """A function of whole tensors that no view can express, such as a permutation of rows."""

    inputs: list[TensorView]
    compute: Callable[[list[Tensor]], dict[str, Tensor]]
    cache: ConversionCache

    def view_outputs(self) -> dict[str, TensorView]:
        """Views of the outputs, whose shapes come from a run on the meta device."""
        inputs = [torch.empty(view.shape, dtype=view.dtype, device="meta") for view in self.inputs]
        return {
            name: view_whole(_ConvertedOrigin(self, name, output.dtype), tuple(output.shape))
            for name, output in self.compute(inputs).items()
        }


@dataclass(frozen=True)
class _ConvertedOrigin:
    """One output of a conversion."""

    conversion: Conversion
    name: str
    dtype: torch.dtype

    def read_elements(self, first: int, count: int) -> Tensor:
        outputs = self.conversion.cache.get_outputs(self.conversion)
        return outputs[self.name].view(-1)[first : first + count]


_Origin = StoredOrigin | QuantizedOrigin | _ConvertedOrigin


@dataclass(frozen=True)
class StridedView(TensorView):
    """Some elements of one tensor, given by strides and an offset as in torch."""

    origin: _Origin
    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.origin.dtype

    @property
    def origins(self) -> list[StoredOrigin | QuantizedOrigin]:
        if isinstance(self.origin, _ConvertedOrigin):
            return [origin for view in self.origin.conversion.inputs for origin in view.origins]
        return [self.origin]

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return all(size == 1 or stride == expected for size, stride, expected in axes)

    def narrow(self, axis: int, indices: range) -> TensorView:
        shape = _splice(self.shape, axis, 1, len(indices))
        return replace(self, shape=shape, offset=self.offset + indices.start * self.strides[axis])

    def select(self, axis: int, index: int) -> TensorView:
        shape, strides = _splice(self.shape, axis, 1), _splice(self.strides, axis, 1)
        return StridedView(self.origin, shape, strides, self.offset + index * self.strides[axis])

    def unsqueeze(self, axis: int) -> TensorView:
        shape, strides = _splice(self.shape, axis, 0, 1), _splice(self.strides, axis, 0, 0)
        return StridedView(self.origin, shape, strides, self.offset)

    def transpose(self, first: int, second: int) -> TensorView:
        shape, strides = _swap(self.shape, first, second), _swap(self.strides, first, second)
        return StridedView(self.origin, shape, strides, self.offset)

    def read(self) -> Tensor:
        axes = zip(self.shape, self.strides, strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in axes)
        return self.origin.read_elements(self.offset, span).as_strided(self.shape, self.strides)

    def read_chunks(self, shard: ShardSpec | None = None) -> Iterator[Tensor]:
        if isinstance(self.origin, StoredOrigin) and self.is_contiguous:
            return read_row_chunks(self.origin.locate(self.offset, self.shape), shard)
        return super().read_chunks(shard)


@dataclass(frozen=True)
class _ConcatenatedView(TensorView):
    """Several views, one after another along an axis."""

    parts: list[TensorView]
    axis: int
    shape: Shape

    @property
    def dtype(self) -> torch.dtype:
        dtypes = {part.dtype for part in self.parts}
        if len(dtypes) > 1 and dtypes <= WEIGHT_DTYPES:
            return torch.float32
        return min(dtypes - WEIGHT_DTYPES or dtypes, key=str)  # One part can make it unreadable.

    @property
    def origins(self) -> list[StoredOrigin | QuantizedOrigin]:
        return [origin for part in self.parts for origin in part.origins]

    def narrow(self, axis: int, indices: range) -> TensorView:
        if axis != self.axis:
            return concatenate([part.narrow(axis, indices) for part in self.parts], self.axis)
        parts = []
        start = 0
        for part in self.parts:
            size = part.shape[axis]
            if start < indices.stop and indices.start < start + size:
                overlap = range(max(indices.start - start, 0), min(indices.stop - start, size))
                parts.append(part.narrow(axis, overlap))
            start += size
        return concatenate(parts, axis)

    def select(self, axis: int, index: int) -> TensorView:
        if axis != self.axis:
            parts = [part.select(axis, index) for part in self.parts]
            return concatenate(parts, self.axis - (axis < self.axis))
        if len(self.parts) == self.shape[axis]:  # A stack, which may have hundreds of parts.
            return self.parts[index].select(axis, 0)
        return self.narrow(axis, range(index, index + 1)).select(axis, 0)

    def unsqueeze(self, axis: int) -> TensorView:
        parts = [part.unsqueeze(axis) for part in self.parts]
        return concatenate(parts, self.axis + (axis <= self.axis))

    def transpose(self, first: int, second: int) -> TensorView:
        axis = {first: second, second: first}.get(self.axis, self.axis)
        return concatenate([part.transpose(first, second) for part in self.parts], axis)

    def read(self) -> Tensor:
        return torch.cat([part.read() for part in self.parts], self.axis)

    def read_chunks(self, shard: ShardSpec | None = None) -> Iterator[Tensor]:
        if shard:
            return self.sharded(shard).read_chunks()
        if self.axis == 0:
            return chain.from_iterable(part.read_chunks() for part in self.parts)
        return super().read_chunks()


def view_stored(name: str, stored: StoredTensor) -> TensorView:
    return StridedView(StoredOrigin(name, stored), stored.shape, stored.element_strides)


def view_whole(origin: _Origin, shape: Shape) -> TensorView:
    return StridedView(origin, shape, contiguous_strides(shape))


def concatenate(parts: Sequence[TensorView], axis: int) -> TensorView:
    """Like `torch.cat`. Raises ValueError if the parts differ along another axis."""
    if len(parts) == 1:
        return parts[0]
    if len({_splice(part.shape, axis, 1, 0) for part in parts}) != 1:
        shapes = dict.fromkeys(str(list(part.shape)) for part in parts)
        raise ValueError(f"{' and '.join(shapes)} do not fit together")
    size = sum(part.shape[axis] for part in parts)
    return _ConcatenatedView(list(parts), axis, _splice(parts[0].shape, axis, 1, size))


def _splice(values: tuple[int, ...], index: int, num_removed: int, *added: int) -> tuple[int, ...]:
    return (*values[:index], *added, *values[index + num_removed :])


def _swap(values: tuple[int, ...], first: int, second: int) -> tuple[int, ...]:
    swapped = list(values)
    swapped[first], swapped[second] = values[second], values[first]
    return tuple(swapped)
