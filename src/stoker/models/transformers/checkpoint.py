"""Maps a checkpoint's tensors to the weights that the Transformers backend declares.

The names and layouts follow transformers' own conversion tables, as in `from_pretrained`. A
*parameter* here is any entry of the model's `state_dict()`, so a persistent buffer is one too.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    apply_converters,
    apply_renamings,
    dot_natural_key,
    rename_source_key,
)

from stoker.errors import CheckpointError
from stoker.models.transformers.checkpoint_ops import compute_initial_value, convert_views
from stoker.weights.mismatches import Mismatches
from stoker.weights.sharding import Shape
from stoker.weights.spec import ModelSpec
from stoker.weights.views import Conversion, ConversionCache, QuantizedOrigin, TensorView
from stoker.weights.weight_map import CheckpointConverter, ConvertedTensors

_EXPERT_MATRIX = re.compile(r"(.+)\.(\d+)\.(gate|up|down)_proj\.weight")
# Buffers that older versions of transformers saved, and that are computed from the config.
_OLD_BUFFERS = (
    r"(attn|attention)\.(bias|masked_bias|causal_mask)$",
    r"rotary_emb\.\w+$",
    r"(^|\.)(inv_freq|position_ids)$",
)
_MTP_MODULES = r"(^|\.)mtp\."


def map_checkpoint(hf_model: PreTrainedModel, spec: ModelSpec, transposed: set[str]) -> None:
    """Have `spec`'s weights read from any checkpoint that transformers loads into `hf_model`.

    `transposed` has the declared names whose parameter is [in, out]. Nothing is converted until a
    checkpoint is opened, so weights may still be declared after this call.
    """
    spec.weight_map.converter = _Converter(hf_model, transposed)


def select_declared(spec: ModelSpec, parameters: dict[str, Tensor], name: str) -> Tensor:
    """The value of a declared weight, from the `state_dict()` of a model that has its weights."""
    converter = spec.weight_map.converter
    assert isinstance(converter, _Converter)
    location = converter.locate(name)
    tensor = parameters[location.parameter]
    if location.expert is not None:
        tensor = tensor[location.expert]
    if location.is_transposed:
        tensor = tensor.T
    return tensor if location.half is None else tensor.chunk(2)[location.half]


class _Location(NamedTuple):
    """Where a declared weight is among the model's parameters."""

    parameter: str
    is_transposed: bool
    expert: int | None = None
    half: int | None = None  # Of the outputs of a gate_up_proj: 0 for the gate.


class _Converter(CheckpointConverter):
    """What the model and its conversion tables say about any checkpoint."""

    def __init__(self, hf_model: PreTrainedModel, transposed: set[str]) -> None:
        self.hf_model = hf_model
        self.parameters = hf_model.state_dict(keep_vars=True)
        self._modules = dict(hf_model.named_modules(remove_duplicate=False))
        self._transposed = transposed
        self._saved_names: dict[str, list[list[str]]] = {}

    def convert(
        self, stored: dict[str, TensorView], declared: Collection[str], cache: ConversionCache
    ) -> ConvertedTensors:
        return _ConvertedTensors(self, stored, declared, cache)

    def stored_names(self, name: str) -> list[str]:
        location = self.locate(name)
        if location.parameter not in self._saved_names:
            self._saved_names[location.parameter] = self._revert_name(location.parameter)
        names = []
        for sources in self._saved_names[location.parameter]:
            if location.half is not None and len(sources) == 2:
                sources = [sources[location.half]]
            names += [source.replace("*", str(location.expert or 0)) for source in sources]
        prefix = f"{self.hf_model.base_model_prefix}."
        return names + [each.removeprefix(prefix) for each in names if each.startswith(prefix)]

    def parameter_name(self, name: str) -> str:
        return self.locate(name).parameter

    def tied_names(self, name: str) -> list[str]:
        return [other for other in self._tied_groups.get(name, ()) if other != name]

    def is_integer(self, name: str) -> bool:
        return name in self.parameters and not self.parameters[name].is_floating_point()

    def locate(self, name: str) -> _Location:
        match = _EXPERT_MATRIX.fullmatch(name)
        if name in self.parameters or not match:
            return _Location(name, name in self._transposed)
        module, expert, projection = match.groups()
        experts = self._modules[module]
        is_transposed = name in self._transposed or getattr(experts, "is_transposed", False)
        if projection == "down" or f"{module}.gate_up_proj" not in self.parameters:
            return _Location(f"{module}.{projection}_proj", is_transposed, int(expert))
        half = 0 if projection == "gate" else 1
        return _Location(f"{module}.gate_up_proj", is_transposed, int(expert), half)

    def is_interleaved(self, location: _Location) -> bool:
        """Whether a weight is half of a gate_up_proj whose gate and up outputs alternate."""
        if location.half is None:
            return False
        experts = self._modules[location.parameter.rpartition(".")[0]]
        return not getattr(experts, "is_concatenated", True)

    @cached_property
    def transforms(self) -> list[WeightTransform]:
        return get_model_conversion_mapping(self.hf_model)

    @cached_property
    def ignored_pattern(self) -> re.Pattern[str]:
        """Finds the names of tensors that the model does not hold, but a checkpoint may."""
        patterns = [*_OLD_BUFFERS, _MTP_MODULES]
        patterns += self.hf_model._keys_to_ignore_on_load_unexpected or ()
        config = self.hf_model.config.get_text_config()
        for index in range(getattr(config, "num_nextn_predict_layers", None) or 0):
            patterns.append(rf"(^|\.)layers\.{config.num_hidden_layers + index}\.")
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))

    @cached_property
    def _tied_groups(self) -> dict[str, list[str]]:
        """For each tied parameter, all the names that it has."""
        groups = defaultdict(list)
        sources = self.hf_model.all_tied_weights_keys
        for name, parameter in self.parameters.items():
            source = self.parameters.get(sources.get(name, name), parameter)
            groups[id(source)].append(name)
        return {name: names for names in groups.values() if len(names) > 1 for name in names}

    @cached_property
    def _reverse_transforms(self) -> list[WeightTransform]:
        transforms = get_model_conversion_mapping(self.hf_model, add_legacy=False)
        return [transform.reverse_transform() for transform in reversed(transforms)]

    def _revert_name(self, parameter: str) -> list[list[str]]:
        """For each known layout, the tensors that make up a parameter. `*` is an expert's index."""
        renamings, converters = _split_transforms(self._reverse_transforms)
        name, pattern = apply_converters(parameter, converters)
        sources = [name]
        if pattern is not None:
            targets = next(c.target_patterns for c in converters if pattern in c.source_patterns)
            sources = [name.replace(targets[0], target) for target in targets]
        same_prefix = [each for each in renamings if not isinstance(each, PrefixChange)]
        return [
            [apply_renamings(source, layout) for source in sources]
            for layout in (same_prefix, renamings, [])
        ]


@dataclass
class _Group:
    """The stored tensors that one converter turns into parameters."""

    converter: WeightConverter
    inputs: list[tuple[str, TensorView]] = field(default_factory=list)  # With source patterns.


class _ConvertedTensors(ConvertedTensors):
    """One checkpoint's tensors, as views under the names of the model's parameters."""

    def __init__(
        self,
        model: _Converter,
        stored: dict[str, TensorView],
        declared: Collection[str],
        cache: ConversionCache,
    ) -> None:
        self._model = model
        self._stored = stored
        self._cache = cache
        self._views: dict[str, TensorView] = {}
        self._failures: dict[str, str] = {}  # Why a parameter's conversion failed.
        locations = {name: model.locate(name) for name in declared}
        self._used = {location.parameter for location in locations.values()}
        self._used.update(tied for name in declared for tied in model.tied_names(name))

        # Quantizers store experts one by one, even where transformers has no rule to stack them.
        known = dict.fromkeys(model.parameters, True)
        known |= dict.fromkeys(locations, True)
        unexpected = []
        groups: dict[str, _Group] = {}
        for name, target, converter, pattern in self._rename_all(known):
            if target not in known:
                if not (self._is_ignored(name) or self._is_ignored(target)):
                    unexpected.append(name)
            elif converter and pattern:
                groups.setdefault(target, _Group(converter)).inputs.append((pattern, stored[name]))
            else:
                self._views.setdefault(target, stored[name])
        for name in locations.keys() & self._views.keys():
            if model.is_interleaved(locations[name]):
                raise CheckpointError(
                    "The checkpoint stores each expert's gate_proj and up_proj apart, which Stoker "
                    "cannot read for a model that interleaves their rows.",
                    "Use a checkpoint whose experts are stacked, as the original's are.",
                )
        self.unexpected = unexpected
        for target, group in groups.items():
            self._convert(target, group)

    def find(self, name: str) -> TensorView | None:
        location = self._model.locate(name)
        if location.expert is not None and name in self._views:
            return self._views[name]
        view = self._views.get(location.parameter)
        if view is None:
            return None
        if location.expert is not None:
            if view.shape != self._model.parameters[location.parameter].shape:
                return None
            view = view.select(0, location.expert)
        # A quantizer treats a matrix as [out, in], however the model holds it.
        is_repacked = location.expert is None and isinstance(view.origins[0], QuantizedOrigin)
        if location.is_transposed and len(view.shape) == 2 and not is_repacked:
            view = view.transpose(0, 1)
        if location.half is not None:
            size = view.shape[0] // 2
            view = view.narrow(0, range(location.half * size, (location.half + 1) * size))
        return view

    def require(self, name: str, shape: Shape, mismatches: Mismatches) -> TensorView | None:
        view = self.find(name) or self._find_tied(name) or self._find_default(name)
        if view and view.shape == shape:
            return view
        location = self._model.locate(name)
        expected_name = self._guess_stored_name(name)
        whole = self._views.get(location.parameter)
        is_converted = whole is not None or location.parameter in self._failures
        is_one_by_one = location.expert is not None and f".{location.expert}." in expected_name
        is_absent = not is_converted or (is_one_by_one and expected_name not in self._stored)
        if not view and is_absent:
            mismatches.missing.append(expected_name)
        elif location.parameter in self._failures:
            mismatches.misshapen.append(self._failures[location.parameter])
        elif whole and location.parameter in self._model.parameters:
            expected = self._model.parameters[location.parameter].shape
            mismatches.misshapen.append(_describe_shape(whole, tuple(expected)))
        elif view:
            mismatches.misshapen.append(_describe_shape(view, shape))
        return None

    def _find_tied(self, name: str) -> TensorView | None:
        for tied_name in self._model.tied_names(name):
            if view := self._views.get(tied_name):
                is_transposed = self._model.locate(name).is_transposed
                return view.transpose(0, 1) if is_transposed else view
        return None

    def _find_default(self, name: str) -> TensorView | None:
        """The initial value of a parameter that the model lets a checkpoint leave out."""
        hf_model = self._model.hf_model
        patterns = hf_model._keys_to_ignore_on_load_missing or ()
        if name not in self._model.parameters or not any(re.search(p, name) for p in patterns):
            return None
        value = compute_initial_value(hf_model, name)
        if value is None:
            return None
        return Conversion([], lambda _: {name: value}, self._cache).view_outputs()[name]

    def _rename_all(
        self, known: dict[str, bool]
    ) -> Iterator[tuple[str, str, WeightConverter | None, str | None]]:
        """Yield each stored name, its target, and any converter with the pattern that matched.

        The order matters: it is that of the experts in a stack, and some renamings keep state.
        """
        renamings, converters = _split_transforms(deepcopy(self._model.transforms))
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = self._model.hf_model.base_model_prefix
        for name in sorted(self._stored, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, known)
            if target not in known and name in known:
                target, pattern = name, None
            yield name, target, by_pattern[pattern] if pattern else None, pattern

    def _convert(self, target: str, group: _Group) -> None:
        first, *others = group.converter.target_patterns
        outputs = [target, *(target.replace(first, other) for other in others)]
        if self._used.isdisjoint(outputs) and self._is_in_unused_module(target):
            return
        hf_model, cache = self._model.hf_model, self._cache
        try:
            self._views |= convert_views(hf_model, group.converter, target, group.inputs, cache)
        except (ValueError, RuntimeError, IndexError) as error:
            name = group.inputs[0][1].origins[0].name
            self._failures |= dict.fromkeys(outputs, f"{name} does not make {target}: {error}")

    def _is_ignored(self, name: str) -> bool:
        prefixed = f"{self._model.hf_model.base_model_prefix}.{name}"
        return any(
            self._model.ignored_pattern.search(each)
            or each in self._buffer_names
            or self._is_in_unused_module(each)
            for each in (name, prefixed)
        )

    def _is_in_unused_module(self, name: str) -> bool:
        """Whether a name lies in a module none of whose parameters is declared."""
        return not self._unused_modules.isdisjoint(_parent_modules(name))

    @cached_property
    def _unused_modules(self) -> set[str]:
        modules = {module for name in self._model.parameters for module in _parent_modules(name)}
        return modules - {module for name in self._used for module in _parent_modules(name)}

    @cached_property
    def _buffer_names(self) -> set[str]:
        return {name for name, _ in self._model.hf_model.named_buffers(remove_duplicate=False)}

    @cached_property
    def _stored_modules(self) -> set[str]:
        return {module for name in self._stored for module in _parent_modules(name)}

    def _guess_stored_name(self, name: str) -> str:
        """The name that this checkpoint should have for a weight, judged by its other names."""

        def count_unknown_parts(candidate: str) -> int:
            parts = [*_parent_modules(candidate), candidate]
            return sum(
                each not in self._stored and each not in self._stored_modules for each in parts
            )

        return min([*self._model.stored_names(name), name], key=count_unknown_parts)


def _split_transforms(
    transforms: list[WeightTransform],
) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    return renamings, [each for each in transforms if isinstance(each, WeightConverter)]


def _parent_modules(name: str) -> list[str]:
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def _describe_shape(view: TensorView, expected: Shape) -> str:
    first, *others = view.origins
    if others:
        subject = f"{first.name} and {len(others)} more make"
    else:
        subject = f"{first.name} {'is' if first.tensors[0].shape == view.shape else 'makes'}"
    return f"{subject} {list(view.shape)}, not {list(expected)}"
