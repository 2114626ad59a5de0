"""What a request gets where it is silent: the model's recommendations, or the operator's."""

import logging
from pathlib import Path
from typing import TypeVar

import msgspec

from stoker.checkpoint.description import Json, read_description, shared_value
from stoker.checkpoint.files import read_object
from stoker.config import Config
from stoker.engine import checks
from stoker.engine.generation_config import NOT_APPLIED, REFUSED, Processors, in_effect
from stoker.errors import CheckpointError, RequestError, UsageError
from stoker.setting_checks import KeyPath, Origin, name_ignored

log = logging.getLogger(__name__)

FILE = "generation_config.json"

_T = TypeVar("_T")


class Knobs(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings that a generation config may give."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    def check(self) -> None:
        checks.within("temperature", self.temperature, 0, 2)
        checks.within("top_p", self.top_p, 0, 1, above=True)
        checks.within("top_k", self.top_k, -1, checks.INT64[1])
        checks.within("min_p", self.min_p, 0, 1)
        checks.within("repetition_penalty", self.repetition_penalty, 0, above=True)
        checks.within("frequency_penalty", self.frequency_penalty, -2, 2)
        checks.within("presence_penalty", self.presence_penalty, -2, 2)


class Defaults(msgspec.Struct, frozen=True):
    knobs: Knobs = Knobs()
    max_tokens: int | None = None
    max_tokens_cap: int | None = None  # The operator's max_new_tokens binds; the model's does not.
    end_ids: tuple[int, ...] = ()  # The ordinary end of text comes first.
    # Unset if there are none, so that they are then no part of a fingerprint.
    processors: Processors | msgspec.UnsetType = msgspec.UNSET


class _Lengths(msgspec.Struct):
    max_new_tokens: int | None = None
    eos_token_id: int | list[int] = []

    @property
    def end_ids(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]


_USED = (*Knobs.__struct_fields__, *_Lengths.__struct_fields__, *Processors.__struct_fields__)
# vLLM takes no sampling defaults from config.json. Old versions of transformers wrote their own
# defaults there, which are these values, and say nothing about the model.
_NOT_FROM_CONFIG_JSON: dict[str, object] = {
    "do_sample": False,
    "max_length": 20,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
}


def read_defaults(config: Config, folder: Path, tokenizer_eos: int | None) -> Defaults:
    source, description = config.sampling.generation_config, read_description(folder, config.model)
    own, origin = _models_own(folder, description)
    operators = {} if source in ("auto", "vllm") else read_object(Path(source) / FILE)
    _warn_of_unused_keys(operators)
    operators |= config.sampling.generation_overrides
    if source == "auto":
        chosen = _usable({k: v for k, v in own.items() if k not in operators}, origin) | operators
    else:  # Like its ends of text, the tokens that a model must never write are no mere default.
        chosen = {"suppress_tokens": own.get("suppress_tokens")} | operators
    try:
        knobs, processors = _parse(chosen, Knobs), _parse(chosen, Processors)
        knobs.check()
        given = (
            {"eos_token_id": shared_value(description, "eos_token_id")},
            own,
            chosen,
            operators,
        )
        lengths = [_parse(each, _Lengths) for each in given]
        max_tokens, cap = lengths[2].max_new_tokens, lengths[3].max_new_tokens
        if max_tokens is not None:
            checks.within("max_new_tokens", max_tokens, 1)
    except (msgspec.ValidationError, RequestError) as error:
        raise (UsageError if operators else CheckpointError)(
            f"The generation config is not usable: {error}",
            "\nIt comes from the model, --generation-config and --override-generation-config.",
        ) from None
    if changed := msgspec.to_builtins(knobs):
        log.info("Sampling defaults: %s", ", ".join(f"{k} {v}" for k, v in changed.items()))
    if applied := [name for name, value in msgspec.structs.asdict(processors).items() if value]:
        log.info("Every request gets the generation config's %s.", ", ".join(applied))
    ends = [tokenizer_eos, *(token for each in lengths for token in each.end_ids)]
    end_ids = tuple(token for token in dict.fromkeys(ends) if token is not None)
    return Defaults(knobs, max_tokens, cap, end_ids, processors if applied else msgspec.UNSET)


def _models_own(folder: Path, description: Json) -> tuple[Json, str]:
    """With the name of their file. As in transformers, config.json stands in for a missing one."""
    if (folder / FILE).exists():
        return read_object(folder / FILE), FILE
    names = (*_USED, *REFUSED, *NOT_APPLIED)
    return {name: shared_value(description, name) for name in names}, "config.json"


def _usable(settings: Json, origin: str) -> Json:
    """Refuses or names those of the model's settings that Stoker does not apply."""
    if refused := in_effect(settings, REFUSED):
        raise CheckpointError(
            f"The model's {origin} sets {', '.join(refused)}, which Stoker does not support.",
            "To serve it without its generation config, pass --generation-config vllm.",
        )
    neutral = NOT_APPLIED if origin == FILE else NOT_APPLIED | _NOT_FROM_CONFIG_JSON
    if ignored := in_effect(settings, neutral):
        log.warning(
            "The model's %s sets %s, which Stoker does not apply: each request chooses how to "
            "sample and where to stop.",
            origin,
            ", ".join(ignored),
        )
    return {name: value for name, value in settings.items() if name not in neutral}


def _warn_of_unused_keys(operators_file: dict[str, object]) -> None:
    """Of those in the operator's settings that could not be checked without the files."""
    unused: list[KeyPath] = [(key,) for key in operators_file if key not in _USED]
    for warning in name_ignored(unused, Origin("--generation-config")):
        log.warning("%s", warning)


def _parse(values: dict[str, object], kind: type[_T]) -> _T:
    return msgspec.convert({k: v for k, v in values.items() if v is not None}, kind, strict=False)
