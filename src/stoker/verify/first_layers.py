"""Cuts a model down to its first layers, for one that is too large to hold twice.

The layers are written as a checkpoint of their own, which both sides then load like any other.
"""

import json
import math
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from stoker.checkpoint.files import read_json_object
from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.tensors import SINGLE_FILE, StoredTensor
from stoker.errors import CheckpointError, StokerError
from stoker.intmath import round_up
from stoker.logs import format_bytes
from stoker.weights.headers import read_headers
from stoker.weights.reading import CHUNK_BYTES, read_tensor, tensor_bytes

LAYERS_PER_KIND = 2
_INDEXED_NAME = re.compile(r"(.*?)\.(\d+)\.")


class LayerStack(NamedTuple):
    """The sizes and kinds of a model's decoder layers."""

    config_key: str  # The key of config.json that counts them.
    kinds: list[Hashable]  # Equal for layers with the same type of attention and the same weights.
    parameters: list[int]
    other_parameters: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> "LayerStack":
        config = model.config.get_text_config(decoder=True)
        count = getattr(config, "num_hidden_layers", 0)
        lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count]
        layers = max(lists, key=_count_parameters, default=nn.ModuleList())
        layer_types = getattr(config, "layer_types", None) or [None] * count
        kinds: list[Hashable] = [
            (layer_type, *((name, each.shape) for name, each in layer.named_parameters()))
            for layer_type, layer in zip(layer_types, layers, strict=False)
        ]
        parameters = list(map(_count_parameters, layers))
        key = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
        return cls(key, kinds, parameters, _count_parameters(model) - sum(parameters))

    @property
    def num_layers(self) -> int:
        return len(self.kinds)

    def num_parameters(self, num_layers: int) -> int:
        return self.other_parameters + sum(self.parameters[:num_layers])

    def num_kinds(self, num_layers: int) -> int:
        return len(set(self.kinds[:num_layers]))

    def choose_first_layers(self, max_parameters: int) -> int:
        """How many layers hold a few of each kind, or of as many kinds as fit. 0 if none fits."""
        seen = Counter[Hashable]()
        chosen = 0
        for count, kind in enumerate(self.kinds, 1):
            seen[kind] += 1
            if seen[kind] <= LAYERS_PER_KIND and self.num_parameters(count) <= max_parameters:
                chosen = count
        return chosen

    def cut_config(self, hf_config: Json, num_layers: int) -> Json:
        """The config, or overrides of it, with the count and each per-layer list cut short."""

        def cut(key: str, value: Any) -> Any:
            if key == "text_config" and isinstance(value, dict):
                return self.cut_config(value, num_layers)
            if key in (self.config_key, "num_hidden_layers"):
                return num_layers
            is_sequence = isinstance(value, list) or (isinstance(value, str) and "pattern" in key)
            is_per_layer = is_sequence and len(value) == self.num_layers
            return value[:num_layers] if is_per_layer and "token" not in key else value

        return {key: cut(key, value) for key, value in hf_config.items()}


def write_first_layers(source: Path, target: Path, stack: LayerStack, num_layers: int) -> None:
    """Write a checkpoint of the first layers. Its small files are links to the source's."""
    target.mkdir()
    for path in source.iterdir():
        if ".safetensors" not in path.name and path.name != "config.json":
            (target / path.name).symlink_to(path)
    hf_config = stack.cut_config(read_json_object(source / "config.json"), num_layers)
    hf_config.pop("transformers_weights", None)
    hf_config.get("text_config", hf_config)[stack.config_key] = num_layers
    (target / "config.json").write_text(json.dumps(hf_config))

    headers = read_headers(source)
    prefix = _find_layers_prefix(headers, stack.num_layers)
    kept = {}
    for name, tensor in headers.items():
        match = _INDEXED_NAME.match(name)
        if not (match and match[1] == prefix and int(match[2]) >= num_layers):
            kept[name] = tensor
    _write_tensors(kept, target / SINGLE_FILE)


def _count_parameters(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _find_layers_prefix(headers: dict[str, StoredTensor], num_layers: int) -> str:
    """The stored name of the list of decoder layers: the largest list that is long enough."""
    indices = defaultdict(set)
    sizes = Counter[str]()
    for name, tensor in headers.items():
        if match := _INDEXED_NAME.match(name):
            indices[match[1]].add(int(match[2]))
            sizes[match[1]] += math.prod(tensor.shape)
    for prefix, _ in sizes.most_common():
        if num_layers - 1 in indices[prefix]:
            return prefix
    raise CheckpointError(f"The checkpoint has no list of {num_layers} layers to cut short.")


def _write_tensors(tensors: dict[str, StoredTensor], path: Path) -> None:
    """Copy tensors into one safetensors file, a chunk at a time."""
    header: Json = {"__metadata__": {"format": "pt"}}
    # The widest types go first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensor_bytes(tensors[name]._replace(shape=())))
    size = 0
    for name in names:
        tensor = tensors[name]
        offsets = [size, size + tensor_bytes(tensor)]
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        size = offsets[1]
    if size > (free := shutil.disk_usage(path.parent).free):
        raise StokerError(
            f"A copy of the first layers takes {format_bytes(size)}, and {path.parent} has "
            f"{format_bytes(free)} free.",
            "Set TMPDIR to a larger disk.",
        )
    encoded = json.dumps(header).encode()
    encoded = encoded.ljust(round_up(len(encoded), 8))
    with path.open("wb") as output:
        output.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in names:
            tensor = tensors[name]
            num_bytes = tensor_bytes(tensor)
            if tensor.strides:
                output.write(read_tensor(tensor).view(torch.uint8).numpy().data)
                continue
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset)
                for done in range(0, num_bytes, CHUNK_BYTES):
                    output.write(file.read(min(CHUNK_BYTES, num_bytes - done)))
