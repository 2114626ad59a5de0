"""What a request gets where it is silent: the model's recommendations, or the operator's."""

import logging
from pathlib import Path
from typing import TypeVar

import msgspec

from stoker.checkpoint.description import read_description, shared_value
from stoker.checkpoint.files import read_object
from stoker.config import Config
from stoker.engine import checks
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


class _Lengths(msgspec.Struct):
    max_new_tokens: int | None = None
    eos_token_id: int | list[int] = []

    @property
    def end_ids(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]


def read_defaults(config: Config, folder: Path, tokenizer_eos: int | None) -> Defaults:
    source = config.sampling.generation_config
    own = read_object(folder / FILE, optional=True)
    operators = {} if source in ("auto", "vllm") else read_object(Path(source) / FILE)
    _warn_of_unused_keys(operators)
    operators |= config.sampling.generation_overrides
    chosen = (own if source == "auto" else {}) | operators
    try:
        knobs = _parse(chosen, Knobs)
        knobs.check()
        ends = shared_value(read_description(folder, config.model), "eos_token_id")
        given = ({"eos_token_id": ends}, own, chosen, operators)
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
    ends = [tokenizer_eos, *(token for each in lengths for token in each.end_ids)]
    return Defaults(knobs, max_tokens, cap, tuple(t for t in dict.fromkeys(ends) if t is not None))


def _warn_of_unused_keys(operators_file: dict[str, object]) -> None:
    """Of those in the operator's settings that could not be checked without the files."""
    used = (*Knobs.__struct_fields__, *_Lengths.__struct_fields__)
    unused: list[KeyPath] = [(key,) for key in operators_file if key not in used]
    for warning in name_ignored(unused, Origin("--generation-config")):
        log.warning("%s", warning)


def _parse(values: dict[str, object], kind: type[_T]) -> _T:
    return msgspec.convert({k: v for k, v in values.items() if v is not None}, kind, strict=False)
