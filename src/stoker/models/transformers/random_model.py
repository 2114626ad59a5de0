"""Builds a small transformers model for a config, with random weights that make a fault show."""

import copy
import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from stoker.checkpoint.hf_config import Json
from stoker.errors import CheckpointError
from stoker.models.recording import transformers_logits
from stoker.models.transformers.hf_model import describe, load_config, model_class
from stoker.models.transformers.small_config import shrink_config

MAX_PARAMETERS = 250_000_000  # Most small copies have a few million.
_TRIAL_TOKENS = range(64, 88)
# The standard deviation of attention scores. With less, a cap on them hides. With much more, each
# layer multiplies the rounding errors, until transformers differs from itself in float64.
_SCORE_DEVIATION = 2.0
_QUERY_NORM = re.compile(r"(q|query)_(layer_?)?norm\.weight")
_QUERY_PROJECTION = re.compile(r"(q_proj|q_b_proj|query)\.(weight|bias)")


def build_small_model(
    hf_config: Json, seed: int, min_window: int = 0
) -> tuple[Json, PreTrainedModel]:
    """Return a small copy of the config, and its model, which runs in transformers.

    A family may relate its sizes in a way that `shrink_config` does not know, and that transformers
    then rejects. So the next attempts shrink less.
    """
    errors = []
    for options in ({}, {"keep_towers": True}, {"keep_layers": True}, {"keep_heads": True}):
        try:
            small = shrink_config(hf_config, min_window=min_window, **options)
            return small, build_random_model(small, seed, with_towers="keep_towers" not in options)
        except Exception as error:
            errors.append(error)
    first = errors[0]
    reason = str(first) if isinstance(first, CheckpointError) else describe(first)
    raise CheckpointError("The copy does not run in transformers itself.", reason) from first


def build_random_model(
    small_config: Json, seed: int, *, with_towers: bool = True
) -> PreTrainedModel:
    """Build the model as transformers itself does, with none of its optimized kernels.

    Without towers, the encoders of images and audio stay on the meta device.
    """
    config = load_config(small_config)
    cls: Any = model_class(config)
    if cls.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()

    def construct() -> PreTrainedModel:
        model: PreTrainedModel = cls._from_config(
            copy.deepcopy(config),
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        ).eval()
        return model

    with torch.device("meta"):
        outline = construct()
    towers = [] if with_towers else _find_towers(outline)
    unallocated = {id(each) for tower in towers for each in tower.parameters()}
    tensors = chain(outline.parameters(), outline.buffers())
    num_parameters = sum(each.numel() for each in tensors if id(each) not in unallocated)
    if num_parameters > MAX_PARAMETERS:
        raise CheckpointError(f"It would still have {num_parameters:,} parameters.")
    with torch.random.fork_rng(devices=[]), ExitStack() as patches:
        for tower_class in set(map(type, towers)):
            patches.enter_context(patch.object(tower_class, "__init__", _on_meta(tower_class)))
        torch.manual_seed(seed)
        model = construct()
    randomize(model, seed)
    for attention, deviation in _ScoreMeter(model).deviations.items():
        if deviation > 0.01:
            _scale_queries(attention, _SCORE_DEVIATION / deviation)
    return model


def _find_towers(model: PreTrainedModel) -> list[PreTrainedModel]:
    """The models within this one that take no part in text."""
    text_types = type(model.config), type(model.config.get_text_config())
    parts = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    return [each for each in parts if type(each.config) not in text_types]


def _on_meta(module_class: type[nn.Module]) -> Callable[..., None]:
    """A constructor for the class that allocates nothing."""
    initialize = module_class.__init__

    def initialize_on_meta(*args: Any, **kwargs: Any) -> None:
        with torch.device("meta"):
            initialize(*args, **kwargs)

    return initialize_on_meta


class _ScoreMeter(TorchFunctionMode):
    """Runs a model on a few tokens, and measures the scores of each attention module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.deviations: dict[nn.Module, float] = {}
        self._running: list[nn.Module] = []
        with ExitStack() as hooks, self:
            for module in model.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._exit))
            transformers_logits(model, _TRIAL_TOKENS)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_softmax = func in (functional.softmax, torch.softmax, Tensor.softmax) and args
        if is_softmax and args[0].ndim == 4 and args[0].shape[2] == len(_TRIAL_TOKENS):
            scores = args[0][0, :, -1, : len(_TRIAL_TOKENS)]  # The last token's, without sinks.
            if scores.min() > -1e4:  # None is masked.
                self.deviations[self._running[-1]] = float(scores.std(dim=1).mean())
        return func(*args, **(kwargs or {}))

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        self._running.append(module)

    def _exit(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self._running.pop()


@torch.no_grad()
def _scale_queries(attention: nn.Module, factor: float) -> None:
    """Scale the queries' norm, or else their projection, if they have one of their own."""
    parameters = dict(attention.named_parameters())
    norms = [each for name, each in parameters.items() if _QUERY_NORM.fullmatch(name)]
    for weight in norms:
        offset = float(weight.mean() < 0.5)  # Some norms multiply by 1 + weight.
        weight.copy_((weight + offset) * factor - offset)
    for name, parameter in parameters.items():
        if not norms and _QUERY_PROJECTION.fullmatch(name):
            parameter.mul_(factor)


@torch.no_grad()
def randomize(model: nn.Module, seed: int) -> None:
    """Give a newly initialized model weights with which every part of it affects the logits.

    transformers' own leave norms at one, biases at zero and attention almost uniform, so a model
    that ignored any of them would still agree.
    """
    generator = torch.Generator().manual_seed(seed)
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (
            id(tensor) in seen
            or tensor.is_meta
            or not tensor.is_floating_point()
            or not tensor.numel()
        ):
            continue
        seen.add(id(tensor))
        module = model.get_submodule(name.rpartition(".")[0])
        noise = torch.randn(tensor.shape, generator=generator)
        tensor.copy_(_random_value(name, tensor, module, noise))


def _random_value(name: str, default: Tensor, module: nn.Module, noise: Tensor) -> Tensor:
    leaf = name.rpartition(".")[2]
    if leaf == "A_log":  # With the next, a state that lasts for tens of tokens.
        return 0.5 * noise - 1
    if leaf == "dt_bias":
        return 0.5 * noise - 2
    if "sink" in leaf:
        return noise + 2
    is_matrix = default.squeeze().ndim > 1 and "bias" not in leaf
    if is_matrix and default.requires_grad and "Norm" not in type(module).__name__:
        # `_scale_queries` cannot enlarge queries that share a matrix with the keys and values.
        gain = 1.4 if re.search(r"qkv|query_key_value|c_attn", name) else 1.0
        return noise.mul_(gain / math.sqrt(_fan_in(default, module)))
    is_constant = bool((default == default.flatten()[0]).all())
    if not default.requires_grad and not is_constant:
        return default  # A table that the model computes, such as sinusoidal positions.
    if is_constant and default.any():
        return default * (1 + 0.2 * noise)
    return default + 0.2 * noise


def _fan_in(matrix: Tensor, module: nn.Module) -> int:
    if isinstance(module, Conv1D) or getattr(module, "is_transposed", False):
        return matrix.shape[-2]
    if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        return matrix[0].numel()
    return matrix.shape[-1]
