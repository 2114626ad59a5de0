"""Matches an adapter's tensors to the model's modules, as `PeftModel.from_pretrained` does."""

import math
import re
from collections import defaultdict
from typing import NamedTuple, NoReturn

from stoker.adapters.peft_config import MERGE_REMEDY, PeftConfig
from stoker.checkpoint.tensors import FLOAT_DTYPES, StoredTensor
from stoker.config import LoraConfig
from stoker.errors import CheckpointError
from stoker.ipc.lora_messages import LoraSupport

_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\.(?P<role>lora_[AB]\.weight|lora_embedding_[AB]"
    r"|(?:base_layer\.|original_module\.|modules_to_save\.)?weight)"
)
_EXPERTS = re.compile(r"(^|\.)experts(\.|$)")
_VISION = re.compile(r"vision|visual|projector|connector")
_MAX_SCALING = 1e30  # Well within float32, in which it is applied.


class NamedTensor(NamedTuple):
    """A tensor in the adapter's file."""

    name: str
    stored: StoredTensor


class Factors(NamedTuple):
    """The two matrices of a low-rank update, and its scaling."""

    a: NamedTensor
    b: NamedTensor
    scaling: float


class Changes(NamedTuple):
    """What an adapter does, by the keys of `LoraSupport.targets`."""

    updates: dict[str, Factors]
    replacements: dict[str, NamedTensor]


class TensorMatcher:
    """Checks adapters against one model."""

    def __init__(self, support: LoraSupport, lora_config: LoraConfig) -> None:
        self._targets = support.targets
        self._lora_config = lora_config
        self._modules_by_alias = {
            alias: module
            for module, target in support.targets.items()
            for alias in (*target.aliases, module)
        }
        # The embeddings come first, as they do when PEFT loads them.
        self._tied_modules = [
            module
            for kind in ("embedding", "head")
            for module, target in support.targets.items()
            if target.kind == kind and support.is_head_tied
        ]

    def match(self, config: PeftConfig, tensors: dict[str, StoredTensor]) -> Changes:
        """Account for every tensor, or raise a CheckpointError that names one."""
        if not tensors:
            raise CheckpointError("It has no tensors.", "Save it again, with its weights gathered.")
        by_module: dict[str, dict[str, NamedTensor]] = defaultdict(dict)  # And then by role.
        names: dict[str, str] = {}  # The adapter's name for each module, which patterns go by.
        for name, stored in sorted(tensors.items()):
            parts = _TENSOR_NAME.fullmatch(name)
            if not parts or parts["module"] not in self._modules_by_alias:
                self._refuse_unknown(name, has_known_role=bool(parts))
            if stored.dtype not in FLOAT_DTYPES:
                raise CheckpointError(f"{name} is {stored.dtype}, and must be F32, BF16 or F16.")
            module = self._modules_by_alias[parts["module"]]
            if names.setdefault(module, parts["module"]) != parts["module"]:
                raise CheckpointError(f"{name} is for {names[module]}, which has other tensors.")
            if other := by_module[module].get(parts["role"]):
                raise CheckpointError(f"{name} repeats {other.name}.")
            by_module[module][parts["role"]] = NamedTensor(name, stored)

        updates = {}
        for module, roles in by_module.items():
            if factors := {role: each for role, each in roles.items() if role.startswith("lora_")}:
                updates[module] = self._match_factors(config, module, names[module], factors)
        changes = Changes(updates, self._match_replacements(config, by_module, names))
        self._check_nothing_is_missing(config, changes)
        if not (changes.updates or changes.replacements):
            raise CheckpointError(f"It changes nothing: PEFT would not load {min(tensors)}.")
        return changes

    def _match_factors(
        self, config: PeftConfig, module: str, name: str, factors: dict[str, NamedTensor]
    ) -> Factors:
        target = self._targets[module]
        first = next(iter(factors.values())).name
        roles = _factor_roles(target.kind)
        for role, tensor in factors.items():
            if target.kind == "norm" or role not in roles:
                raise CheckpointError(f"{tensor.name} does not fit this {target.kind} layer.")
        for role in roles:
            if role not in factors:
                raise CheckpointError(f"It has {first}, but not {name}.{role}.")
        is_tied_update = config.ensure_weight_tying and module in self._tied_modules
        if not (is_tied_update or self._may_be_targeted(config, module, name)):
            raise CheckpointError(
                f"It has {first}, but its config does not target {name}, so PEFT would skip that.",
                "Correct target_modules, exclude_modules or layers_to_transform.",
            )
        rank = config.get_rank(name)
        if rank > (limit := self._lora_config.max_lora_rank):
            raise CheckpointError(
                f"{first} has rank {rank}, and the limit is {limit}.",
                f"Start with --max-lora-rank {max([config.r, *config.rank_pattern.values()])}.",
            )
        outputs, inputs = target.shape[::-1] if target.kind == "embedding" else target.shape
        a, b = (factors[role] for role in roles)
        self._check_shape(module, a, (rank, inputs))
        self._check_shape(module, b, (outputs, rank))
        scaling = config.get_scaling(name)
        if math.isnan(scaling) or abs(scaling) > _MAX_SCALING:
            raise CheckpointError(f"The alpha of {first} gives it a scaling of {scaling}.")
        return Factors(a, b, scaling)

    def _may_be_targeted(self, config: PeftConfig, module: str, name: str) -> bool:
        if config.target_modules is None:  # PEFT then has a default for each architecture.
            return True
        return config.is_targeted(name, is_linear=self._targets[module].kind == "linear")

    def _match_replacements(
        self,
        config: PeftConfig,
        by_module: dict[str, dict[str, NamedTensor]],
        names: dict[str, str],
    ) -> dict[str, NamedTensor]:
        """Find the whole weights that take the place of the model's.

        A module in `modules_to_save` gets a copy of its own. Any other weight is written over the
        model's, so with tied embeddings it changes both them and the LM head.
        """
        copies: dict[str, NamedTensor] = {}
        overwritten: dict[str, NamedTensor] = {}
        has_tied_copy = config.ensure_weight_tying and any(
            config.is_saved(names.get(module, module)) for module in self._tied_modules
        )
        for module, roles in by_module.items():
            is_copied = config.is_saved(names[module]) or (
                has_tied_copy and module in self._tied_modules
            )
            for role, tensor in roles.items():
                if role.startswith("lora_"):
                    continue
                if self._targets[module].kind == "linear":
                    raise CheckpointError(
                        f"{tensor.name} replaces a whole linear layer, which is not supported.",
                        MERGE_REMEDY,
                    )
                self._check_shape(module, tensor, self._targets[module].shape)
                if role == "weight" and is_copied:
                    copies[module] = tensor
                elif role != "modules_to_save.weight":  # That repeats `weight`, and PEFT skips it.
                    overwritten[module] = tensor
        return self._tie(overwritten) | (self._tie(copies) if has_tied_copy else copies)

    def _tie(self, weights: dict[str, NamedTensor]) -> dict[str, NamedTensor]:
        """Give the tied modules one weight: the last that is loaded into either."""
        loaded = [weights[module] for module in self._tied_modules if module in weights]
        return weights | dict.fromkeys(self._tied_modules, loaded[-1]) if loaded else weights

    def _check_nothing_is_missing(self, config: PeftConfig, changes: Changes) -> None:
        """Refuse an incomplete adapter, or one for a model with fewer layers."""
        has_tied_update = config.ensure_weight_tying and changes.updates.keys() & self._tied_modules
        for module, target in self._targets.items():
            if module in changes.updates:
                continue
            names = (module, *target.aliases)
            if module not in changes.replacements and all(map(config.is_saved, names)):
                raise CheckpointError(f"Its modules_to_save has {module}, but it lacks its weight.")
            if target.kind == "norm" or config.target_modules is None:
                continue
            is_targeted = all(self._may_be_targeted(config, module, name) for name in names)
            if is_targeted or (has_tied_update and module in self._tied_modules):
                raise CheckpointError(
                    f"Its config targets {module}, but it lacks "
                    f"{module}.{_factor_roles(target.kind)[0]}.",
                    "Is it for this model? If the module was not trained, add it to "
                    "exclude_modules.",
                )

    def _check_shape(self, module: str, tensor: NamedTensor, expected: tuple[int, ...]) -> None:
        shape = tensor.stored.shape
        if shape == expected:
            return
        target = self._targets[module]
        remedy = "Is it for this model, and is r in its config right?"
        if target.kind in ("embedding", "head") and len(shape) == len(expected):
            wrong = [size for size, actual in zip(expected, shape, strict=True) if size != actual]
            if wrong == [target.shape[0]]:
                remedy = f"A resized vocabulary is not supported. {MERGE_REMEDY}"
        raise CheckpointError(
            f"{tensor.name} has the shape {list(shape)}, and must have {list(expected)}.", remedy
        )

    def _refuse_unknown(self, name: str, *, has_known_role: bool) -> NoReturn:
        remedy = f"Train it without that module. Or: {MERGE_REMEDY}"
        if _EXPERTS.search(name):
            problem = "is on experts, which is not supported"
        elif _VISION.search(name):
            problem = "is on the vision encoder, which is not supported"
        elif not has_known_role:
            problem, remedy = "is neither a LoRA matrix nor a module's weight", MERGE_REMEDY
        else:
            problem = "is for a module that this model lacks, or that takes no adapter"
            remedy = (
                "Routers, MLA's kv_b_proj, LayerNorms and the Transformers backend's norms take "
                f"none. If the adapter is for this model: {MERGE_REMEDY}"
            )
            if allowed := self._lora_config.target_modules:
                remedy = f"--lora-target-modules allows only {', '.join(allowed)}."
        raise CheckpointError(f"{name[:300]} {problem}.", remedy)


def _factor_roles(kind: str) -> tuple[str, str]:
    """How the names of a module's A and B end."""
    if kind == "embedding":
        return "lora_embedding_A", "lora_embedding_B"
    return "lora_A.weight", "lora_B.weight"
