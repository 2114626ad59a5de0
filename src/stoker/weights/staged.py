"""The source of updated weights: staged files, laid over the weights that came before them."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from stoker.checkpoint.tensors import StoredTensor, read_safetensors_header
from stoker.errors import CheckpointError
from stoker.ipc.control_messages import StagedFile, UpdatedWeights
from stoker.ops.interface.quantization import QuantizedTensor
from stoker.weights.headers import read_headers
from stoker.weights.quantization.base import QuantConfig
from stoker.weights.sharding import Shape, ShardSpec
from stoker.weights.sources import CheckpointSource
from stoker.weights.spec import ModelSpec
from stoker.weights.stacked_experts import stack_names

_Headers = dict[str, StoredTensor]

_MUST_BE_COMPLETE = (
    "An update must have every tensor if it is a folder, or follows dummy weights or a sleep at "
    "level 2."
)


class StagedSource(CheckpointSource):
    """Like a checkpoint, but a value that is not finite is an error.

    A diverged training step must not replace weights that work.
    """

    def __init__(
        self, headers: _Headers, spec: ModelSpec, quant_config: QuantConfig | None
    ) -> None:
        super().__init__(headers, spec, quant_config)
        self._dtypes = {
            name: weight.dtype or spec.dtype for weight in spec.matrices for name in weight.parts
        }

    @property
    def used_files(self) -> set[Path]:
        return set().union(*self._files.values())

    @property
    def has_defaults(self) -> bool:
        """Whether an optional parameter is in no file, and so has its initial value."""
        return not all(self._files.values())

    def read_chunks(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> Iterator[Tensor]:
        for chunk in super().read_chunks(name, shape, shard):
            _require_finite(name, chunk, self._dtypes.get(name, "float32"))
            yield chunk

    def read_quantized(
        self, name: str, shape: Shape, shard: ShardSpec | None = None
    ) -> QuantizedTensor:
        quantized = super().read_quantized(name, shape, shard)
        _require_finite(name, quantized.scales.float(), "float32")
        return quantized


def open_updated_weights(
    weights: UpdatedWeights, directory: Path, spec: ModelSpec, quant_config: QuantConfig | None
) -> StagedSource:
    """Take each tensor from the latest update that has it, or else from the checkpoint."""
    *earlier, latest = map(_read_update_headers, weights.updates)
    tied_head = spec.tied_head
    try:
        # Alone first, since a complete update may have another layout than the earlier weights.
        source = StagedSource(latest, spec, quant_config)
        if source.has_defaults and (earlier or weights.uses_checkpoint):
            raise CheckpointError("The update leaves out a parameter that has a value.")
    except CheckpointError as error:
        if weights.uses_checkpoint:
            earlier.insert(0, read_headers(directory))
        if not earlier:
            raise CheckpointError(str(error), _MUST_BE_COMPLETE) from None
        source = StagedSource(_overlay([*earlier, latest], spec), spec, quant_config)
    if source.used_files.isdisjoint(tensor.path for tensor in latest.values()):
        raise CheckpointError(
            "It has none of the model's tensors.", "Was its iterator used up before?"
        )
    if tied_head and not spec.tied_head:
        raise CheckpointError(
            f"{tied_head.head_prefix}weight differs from {tied_head.embeddings_prefix}weight, "
            "and the model ties the two.",
            "Leave the head out, or start the server with a checkpoint in which they differ.",
        )
    return source


def _read_update_headers(files: list[StagedFile]) -> _Headers:
    return {
        file.name_prefix + name: tensor
        for file in files
        for name, tensor in read_safetensors_header(Path(file.path)).items()
    }


def _overlay(layers: list[_Headers], spec: ModelSpec) -> _Headers:
    """Merge headers, oldest first. A tensor replaces the earlier ones that hold any of its weights.

    If it leaves only a part of such a tensor, the rest is then missing, and the update is refused.
    """
    weights_by_name = _index_weights(spec)
    merged: _Headers = {}
    for layer in layers:
        replaced = set().union(*(weights_by_name.get(name, ()) for name in layer))
        merged = {
            name: tensor
            for name, tensor in merged.items()
            if replaced.isdisjoint(weights_by_name.get(name, ()))
        }
        merged |= layer
    return merged


def _index_weights(spec: ModelSpec) -> dict[str, set[str]]:
    """For each name that a stored tensor may have, the declared weights that it would hold.

    A checkpoint usually has a tensor for each expert, and a trainer one stack of them all.
    """
    weight_map, declared = spec.weight_map, spec.stored_shapes
    index = defaultdict(set, {name: {name} for name in declared})
    for name in declared:
        if converter := weight_map.converter:
            names = [*weight_map.stored_names(name), converter.parameter_name(name)]
        else:
            stacks_too = [name, *stack_names([name])]
            names = [each for whole in stacks_too for each in weight_map.stored_names(whole)]
        for stored_name in names:
            if stored_name not in declared:
                index[stored_name].add(name)
    if tied := spec.tied_head:
        for stored_name in weight_map.stored_names(f"{tied.head_prefix}weight"):
            index[stored_name] = {f"{tied.embeddings_prefix}weight"}
    return index


def _require_finite(name: str, values: Tensor, dtype: str) -> None:
    if not values.is_floating_point() or not values.numel():
        return
    extremes = torch.stack(torch.aminmax(values))
    if not extremes.to(getattr(torch, dtype)).isfinite().all():
        raise CheckpointError(f"{name} holds a value that is not finite in {dtype}.")
