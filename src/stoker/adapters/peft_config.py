"""adapter_config.json: which modules an adapter changes, with what rank and scaling."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stoker.checkpoint.files import read_json_object
from stoker.checks import short_repr
from stoker.errors import CheckpointError

MAX_CONFIG_BYTES = 4 << 20
MERGE_REMEDY = "Merge the adapter into the model with PEFT's merge_and_unload, and serve that."

# These describe the adapter or its training, and change nothing once it is loaded.
_INERT_KEYS = frozenset(
    """
    astra_config auto_mapping base_model_name_or_path corda_config eva_config fan_in_fan_out
    inference_mode loftq_config lora_dropout lora_ga_config megatron_config megatron_core
    modules_to_tie peft_version qalora_group_size revision runtime_config target_modules_to_tie
    task_type
    """.split()  # noqa: SIM905
)
_UNSUPPORTED_FEATURES = {
    "alora_invocation_tokens": "activated LoRA (aLoRA)",
    "layer_replication": "repeating layers",
    "lora_bias": "a bias in lora_B",
    "target_parameters": "LoRA on experts or other bare parameters",
    "trainable_token_indices": "training single tokens",
    "use_dora": "DoRA",
}
# The others subtract the initial adapter from the base weights, or quantize them.
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "eva", "gaussian", "mica", "nora", "orthogonal")

_Rank = Annotated[int, Meta(gt=0)]


class PeftConfig(Struct, kw_only=True):
    """The keys of PEFT's `LoraConfig` that affect a loaded adapter, with its defaults."""

    peft_type: str
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] | None = None  # A string is a regular expression.
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    layers_pattern: str | list[str] = []
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False
    bias: str = "none"
    init_lora_weights: bool | str = True

    def get_rank(self, module: str) -> int:
        return int(_look_up(self.rank_pattern, module, self.r))

    def get_scaling(self, module: str) -> float:
        rank = self.get_rank(module)
        alpha = _look_up(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def is_saved(self, module: str) -> bool:
        """Whether the adapter has its own copy of the module, or of one that contains it."""
        return any(re.match(rf"(^|.*\.){name}($|\..*)", module) for name in self.modules_to_save)

    def is_targeted(self, module: str, *, is_linear: bool) -> bool:
        """Whether PEFT gives the module a low-rank update. The LM head does not count as linear."""
        targets = self.target_modules
        assert targets is not None
        if _is_selected(self.exclude_modules, module) or self.is_saved(module):
            return False
        if isinstance(targets, str):
            if targets.lower() != "all-linear":
                return _is_selected(targets, module)
            return is_linear
        return module in targets or (_is_selected(targets, module) and self._is_in_layers(module))

    def _is_in_layers(self, module: str) -> bool:
        layers = self.layers_to_transform
        if layers == []:
            return True
        names = self.layers_pattern
        prefixes = [
            rf"(?:^|.*?\.){name}" for name in ([names] if isinstance(names, str) else names)
        ]
        for prefix in prefixes if names else [r".*?\.[^.]*"]:
            if match := re.match(rf"{prefix}\.(?P<layer>\d+)\.", module):
                return int(match["layer"]) in ([layers] if isinstance(layers, int) else layers)
        return False


def read_peft_config(path: Path) -> PeftConfig:
    """Read an adapter's config, and refuse one with a feature that is not implemented."""
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise CheckpointError(f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB.")
    keys = {key: value for key, value in read_json_object(path).items() if value is not None}
    if keys.get("peft_type") != "LORA":
        raise CheckpointError(
            f"The peft_type in {path} is {short_repr(keys.get('peft_type'))}, and only LORA is "
            "supported."
        )
    _check_other_keys(path, keys)
    try:
        config = msgspec.convert(keys, PeftConfig)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"{path} is not valid: {error}.") from None
    if config.bias != "none":
        raise CheckpointError(
            f"{path} sets bias to {short_repr(config.bias)}, and trained biases are not supported.",
            MERGE_REMEDY,
        )
    init = config.init_lora_weights
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        raise CheckpointError(
            f"{path} sets init_lora_weights to {short_repr(init)}, so the adapter was trained on "
            "other base weights than the model's.",
            "Save it as a plain LoRA adapter, with path_initial_model_for_weight_conversion. If "
            "the served model has those weights, set init_lora_weights to true.",
        )
    return config


def _check_other_keys(path: Path, keys: dict[str, Any]) -> None:
    """Refuse any other key that is switched on, since each new variant of LoRA adds one."""
    for key, value in keys.items():
        if not value or key in _INERT_KEYS or key in PeftConfig.__struct_fields__:
            continue
        if feature := _UNSUPPORTED_FEATURES.get(key):
            raise CheckpointError(
                f"{path} sets {key}, and {feature} is not supported.", MERGE_REMEDY
            )
        raise CheckpointError(
            f"{path} sets {short_repr(key)}, which is not supported.",
            f"Remove the key if it only affects training. Otherwise: {MERGE_REMEDY}",
        )


def _is_selected(selection: str | list[str], module: str) -> bool:
    """A string must match the whole name, and an item of a list its last parts."""
    if isinstance(selection, str):
        return bool(re.fullmatch(selection, module))
    return f".{module}".endswith(tuple(f".{name}" for name in selection))


def _look_up(patterns: dict[str, Any], module: str, default: float) -> float:
    """The value of the first pattern that matches the last parts of the module's name."""
    matches = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
    return float(next(matches, patterns.get(module, default)))
