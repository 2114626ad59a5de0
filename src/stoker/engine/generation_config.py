"""Reads the defaults of requests from the model's generation config and the operator's flags.

Each field of transformers' `GenerationConfig` that could change a reply is applied, refused at
start-up, or named in a warning.
"""

import logging
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from stoker import checks
from stoker.checkpoint.files import read_json_object
from stoker.checkpoint.hf_config import Json, get_shared_value, read_hf_config
from stoker.config import Config
from stoker.config.validation import KeyPath, Origin, describe_ignored_keys
from stoker.errors import CheckpointError, RequestError, UsageError
from stoker.sampling_params import SamplingDefaults

log = logging.getLogger(__name__)

FILE_NAME = "generation_config.json"

T = TypeVar("T")

TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
TokenIds = Annotated[tuple[TokenId, ...], msgspec.Meta(min_length=1)]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Bias = Annotated[float, msgspec.Meta(le=1e30)]


class LogitsProcessorConfig(msgspec.Struct, frozen=True, omit_defaults=True):
    """The logits processors and stopping criteria that Stoker applies as transformers does."""

    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[TokenIds, ...] = ()
    sequence_bias: tuple[tuple[TokenIds, Bias], ...] = ()
    no_repeat_ngram_size: Count = 0
    min_new_tokens: Count | None = None
    min_length: Count = 0  # It counts the prompt too. min_new_tokens overrides it.
    stop_strings: str | tuple[str, ...] = ()


class GenerationDefaults(msgspec.Struct, frozen=True):
    """What the generation config and the operator's overrides give every request.

    The encoded field names are hashed into `system_fingerprint` and the ids of batch results.
    """

    sampling: SamplingDefaults = msgspec.field(default=SamplingDefaults(), name="knobs")
    max_tokens: int | None = None
    max_tokens_cap: int | None = None  # The operator's max_new_tokens is a cap; the model's is not.
    eos_token_ids: tuple[int, ...] = msgspec.field(default=(), name="end_ids")  # Tokenizer's first.
    # UNSET if there are none, which leaves the field out of the hash.
    processors: LogitsProcessorConfig | msgspec.UnsetType = msgspec.UNSET


class _StopSettings(msgspec.Struct):
    """The fields of a generation config that say where a reply ends."""

    max_new_tokens: int | None = None
    eos_token_id: int | list[int] = []

    @property
    def eos_token_ids(self) -> list[int]:
        return self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]


_APPLIED = (
    *SamplingDefaults.__struct_fields__,
    *_StopSettings.__struct_fields__,
    *LogitsProcessorConfig.__struct_fields__,
)

# The tables below map each field to its neutral value, with which it changes nothing.

# These change even a greedy reply, and no request could turn them on or off.
REFUSED: dict[str, object] = {
    "constraints": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "token_healing": False,
    "watermarking_config": None,
}
# These choose a way to search or sample, or where to cut a reply. As in vLLM, the request does
# that. Published checkpoints set them, so they are named in the log and do not stop the start.
NOT_APPLIED: dict[str, object] = {
    "do_sample": True,
    "dola_layers": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "forced_bos_token_id": None,  # It acts only after a prompt of one token.
    "forced_eos_token_id": None,  # It would make a truncated reply look complete.
    "max_length": None,
    "max_time": None,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,  # Logits that are not finite are an error.
    "top_h": None,
    "typical_p": 1,
}
# vLLM takes no sampling defaults from config.json. Old versions of transformers wrote their own
# defaults there, which are these values, and say nothing about the model.
_NOT_APPLIED_FROM_CONFIG_JSON: dict[str, object] = {
    "do_sample": False,
    "max_length": 20,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
}


def read_defaults(
    config: Config, model_dir: Path, tokenizer_eos_id: int | None
) -> GenerationDefaults:
    """Merge the model's settings with --generation-config and --override-generation-config."""
    source = config.sampling.generation_config
    hf_config = read_hf_config(model_dir, config.model)
    from_model, file_name = _read_model_settings(model_dir, hf_config)
    from_operator = {} if source in ("auto", "vllm") else read_json_object(Path(source) / FILE_NAME)
    _warn_of_unused_keys(from_operator)
    from_operator |= config.sampling.override_generation_config
    if source == "auto":
        not_overridden = {k: v for k, v in from_model.items() if k not in from_operator}
        merged = _drop_unsupported(not_overridden, file_name) | from_operator
    else:  # The tokens that a model must never write apply even so, as its EOS tokens do.
        merged = {"suppress_tokens": from_model.get("suppress_tokens")} | from_operator

    try:
        sampling = _convert(merged, SamplingDefaults)
        processors = _convert(merged, LogitsProcessorConfig)
        sampling.check_ranges()
        from_hf_config = {"eos_token_id": get_shared_value(hf_config, "eos_token_id")}
        hf_stop, model_stop, merged_stop, operator_stop = (
            _convert(settings, _StopSettings)
            for settings in (from_hf_config, from_model, merged, from_operator)
        )
        if merged_stop.max_new_tokens is not None:
            checks.require_range("max_new_tokens", merged_stop.max_new_tokens, 1)
    except (msgspec.ValidationError, RequestError) as error:
        error_type = UsageError if from_operator else CheckpointError
        raise error_type(
            f"The generation config is not usable: {error}",
            "\nIt comes from the model, --generation-config and --override-generation-config.",
        ) from None

    if changed := msgspec.to_builtins(sampling):
        log.info("Sampling defaults: %s", ", ".join(f"{k} {v}" for k, v in changed.items()))
    if applied := [name for name, value in msgspec.structs.asdict(processors).items() if value]:
        log.info("Every request gets the generation config's %s.", ", ".join(applied))
    eos_token_ids = [] if tokenizer_eos_id is None else [tokenizer_eos_id]
    for stop in (hf_stop, model_stop, merged_stop, operator_stop):
        eos_token_ids += stop.eos_token_ids
    return GenerationDefaults(
        sampling=sampling,
        max_tokens=merged_stop.max_new_tokens,
        max_tokens_cap=operator_stop.max_new_tokens,
        eos_token_ids=tuple(dict.fromkeys(eos_token_ids)),
        processors=processors if applied else msgspec.UNSET,
    )


def _read_model_settings(model_dir: Path, hf_config: Json) -> tuple[Json, str]:
    """The model's generation settings, and the name of the file that they come from.

    As in transformers, that is config.json if there is no generation_config.json.
    """
    if (model_dir / FILE_NAME).exists():
        return read_json_object(model_dir / FILE_NAME), FILE_NAME
    names = (*_APPLIED, *REFUSED, *NOT_APPLIED)
    return {name: get_shared_value(hf_config, name) for name in names}, "config.json"


def _drop_unsupported(settings: Json, file_name: str) -> Json:
    """Raise for a setting in `REFUSED`. Warn of those in `NOT_APPLIED`, and return the rest."""
    if refused := _non_neutral_fields(settings, REFUSED):
        raise CheckpointError(
            f"The model's {file_name} sets {', '.join(refused)}, which Stoker does not support.",
            "To serve it without its generation config, pass --generation-config vllm.",
        )
    not_applied = NOT_APPLIED
    if file_name != FILE_NAME:
        not_applied = NOT_APPLIED | _NOT_APPLIED_FROM_CONFIG_JSON
    if ignored := _non_neutral_fields(settings, not_applied):
        log.warning(
            "The model's %s sets %s, which Stoker does not apply: each request chooses how to "
            "sample and where to stop.",
            file_name,
            ", ".join(ignored),
        )
    return {name: value for name, value in settings.items() if name not in not_applied}


def _non_neutral_fields(settings: dict[str, Any], neutral: dict[str, object]) -> list[str]:
    return [name for name, value in neutral.items() if settings.get(name) not in (None, value)]


def _warn_of_unused_keys(settings: dict[str, object]) -> None:
    """Warn of keys in the --generation-config file, which flag parsing has not seen."""
    unused: list[KeyPath] = [(key,) for key in settings if key not in _APPLIED]
    for warning in describe_ignored_keys(unused, Origin("--generation-config")):
        log.warning("%s", warning)


def _convert(settings: dict[str, object], kind: type[T]) -> T:
    given = {name: value for name, value in settings.items() if value is not None}
    return msgspec.convert(given, kind, strict=False)
