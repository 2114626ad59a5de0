"""The keys inside JSON flags: each is used, named in a log line, or refused as a mistake."""

import difflib
import re
from contextlib import suppress
from typing import Any

from stoker.cli import json_values, kinds
from stoker.cli.flags import FLAGS, GROUPS
from stoker.cli.refused_keys import check_refused_keys
from stoker.cli.rows import BadValue, Flag
from stoker.errors import UsageError
from stoker.setting_checks import (
    KeyPath,
    Origin,
    Schema,
    check_settings,
    fold,
    has_variable,
    is_variable,
    key_name,
    unexpanded_variable,
    walk,
)


def _leaves(names: str) -> dict[str, Schema | None]:
    return dict.fromkeys(names.split())


_ROPE_KEYS = _leaves(
    "rope_type type rope_theta partial_rotary_factor original_max_position_embeddings factor "
    "low_freq_factor high_freq_factor beta_fast beta_slow truncate attention_factor mscale "
    "mscale_all_dim"
)
# The model refuses any other key that it does not read.
_ROPE = Schema(_ROPE_KEYS, others="use")
_ROPE_BY_LAYER = Schema(
    _ROPE_KEYS | {"full_attention": _ROPE, "sliding_attention": _ROPE}, others="use"
)
_TEXT_MODEL = {"rope_scaling": _ROPE, "rope_parameters": _ROPE_BY_LAYER} | _leaves(
    "rope_theta partial_rotary_factor original_max_position_embeddings max_position_embeddings "
    "dtype"
)

SCHEMAS = {
    "--override-generation-config": Schema(
        _leaves(
            "temperature top_p top_k min_p repetition_penalty frequency_penalty presence_penalty "
            "max_new_tokens eos_token_id suppress_tokens begin_suppress_tokens bad_words_ids "
            "sequence_bias no_repeat_ngram_size min_new_tokens min_length stop_strings"
        ),
        ("bos_token_id", "encoder_repetition_penalty", "seed"),
        dict.fromkeys(
            ("max_tokens", "max_completion_tokens", "max_output_tokens"), "max_new_tokens"
        ),
    ),
    "--rope-scaling": _ROPE,
    "--hf-overrides": Schema(
        _TEXT_MODEL | {"text_config": Schema(_TEXT_MODEL, others="use")}, others="use"
    ),
    "--default-chat-template-kwargs": Schema(
        _leaves("enable_thinking reasoning_effort"),
        ("chat_template", "messages", "add_generation_prompt", "tokenize"),
        others="use",
    ),
    "--speculative-config": Schema(
        _leaves("method model revision num_speculative_tokens prompt_lookup_min prompt_lookup_max"),
    ),
    "--structured-outputs-config": Schema(
        _leaves(
            "disable_any_whitespace disable_additional_properties enable_in_reasoning "
            "reasoning_parser reasoning_parser_plugin"
        ),
        ("backend", "disable_fallback"),
        others="refuse",
    ),
    "--reasoning-config": Schema(
        _leaves("reasoning_parser reasoning_start_str reasoning_end_str"), others="refuse"
    ),
    "--logging-config": Schema(
        _leaves("log_level formatter"),
        ("configure_logging", "pylogging_config_file"),
        others="refuse",
    ),
    "--limit-mm-per-prompt": Schema(
        {"image": Schema(_leaves("count"), ("width", "height"), others="refuse")},
        ("video", "audio", "vision_chunk"),
        {"img": "image"},
    ),
}

# Keys that are another spelling of a flag. The flag itself wins.
KEYS_FOR_FLAGS = {
    "--logging-config": {"log_level": "--log-level", "formatter": "--log-format"},
    "--reasoning-config": {"reasoning_parser": "--reasoning-parser"},
    "--structured-outputs-config": {
        "reasoning_parser": "--reasoning-parser",
        "reasoning_parser_plugin": "--reasoning-parser-plugin",
    },
}

_FLAGS = {fold(name): flag for flag in FLAGS for name in flag.names if name.startswith("--")}
_SECURITY = {
    name: flag for name, flag in _FLAGS.items() if flag in GROUPS["security"] or flag.kind.secret
}
# Names of flags that config.json, templates and connectors also have as keys.
_ALSO_KEYS = {
    *("model", "revision", "dtype", "quantization", "tokenizer", "device", "seed", "task"),
    *("config", "block_size", "max_model_len", "rope_theta", "rope_scaling"),
}
# Refused as flags, and ordinary keys of config.json.
_CONFIG_KEYS = {"quantization_config", "mamba_ssm_cache_dtype"}
_BOOLEAN_KEY = re.compile(r"(enable|disable|use|add|is|keep|clear|preserve)_\w+|thinking")
_KEY_LINE = re.compile(r"\s*(?:--)?([\w-]+):")


def check_json_flag(flag: Flag, text: str, origin: Origin) -> list[str]:
    """Raises UsageError, or returns the lines to log."""
    value, schema = _parse(flag, text), SCHEMAS.get(flag.name)
    notices = _check_holds_no_flags(flag, value, origin)
    check_refused_keys(flag.name, value, origin)
    # An ignored flag's values are never read, and the store checks those of its own.
    if flag.notice or flag.sets == "store.transfer":
        return notices
    for path, leaf in walk(value):
        if isinstance(leaf, str):
            _check_text(flag, path, leaf, origin)
    return notices + (check_settings(value, schema, origin) if schema else [])


def check_overruled_json_flag(flag: Flag, text: str, origin: Origin) -> None:
    """Its own keys are meant to be lost, but not a flag that strayed among them."""
    with suppress(BadValue):
        _check_holds_no_flags(flag, _parse(flag, text), origin)


def flag_owning(key: str) -> str | None:
    """The JSON flag from which a key may have slipped out."""
    return next((name for name, schema in SCHEMAS.items() if key in schema.used), None)


def swallowed_flag(line: str) -> str | None:
    """The flag that a line of text would have set, had it been indented less."""
    match = _KEY_LINE.match(line)
    if not match or not (flag := _FLAGS.get(fold(match[1]))):
        return None
    return flag.name if "-" in match[1] or fold(match[1]) in _SECURITY else None


def is_boolean_key(key: str) -> bool:
    """Whether the name of a template's variable says that it is a switch."""
    return bool(_BOOLEAN_KEY.fullmatch(key))


def _parse(flag: Flag, text: str) -> Any:
    if flag.kind is kinds.IMAGE_LIMIT:
        return kinds.limits_by_modality(text)
    try:
        value = json_values.parse(text, unique_keys=flag.kind is not kinds.UNREAD)
        json_values.check(value)
    except BadValue:
        if flag.kind is not kinds.UNREAD:
            raise
        # It may be in any syntax, but should still hide no flag.
        return dict.fromkeys(re.findall(r"""(?<![\w-])([\w-]+)["']?\s*[:=]""", text))
    return value


def _check_holds_no_flags(flag: Flag, value: Any, origin: Origin) -> list[str]:
    schema, notices = SCHEMAS.get(flag.name), []
    for path, _ in walk(value):
        if path and isinstance(key := path[-1], str) and not (schema and schema.knows(key)):
            notices += _check_is_no_flag(flag, path, origin)
    return notices


def _check_is_no_flag(parent: Flag, path: KeyPath, origin: Origin) -> list[str]:
    name = key_name(str(path[-1]))
    near = difflib.get_close_matches(fold(name), _SECURITY, n=1, cutoff=0.9)
    flag = _SECURITY[near[0]] if near else _FLAGS.get(fold(name))
    if flag is None or name in _CONFIG_KEYS:
        return []
    if flag.notice and "-" not in name:  # If the flag was meant, nothing is lost.
        return []
    is_outermost = len(path) == 1
    if near or "-" in name or (is_outermost and flag.sets.startswith("http.")):
        refused = True
    else:
        # vLLM's own settings, and those of a draft model, repeat many names of its flags.
        repeats_flags = parent.notice or parent.only is not None or parent.sets == "speculation"
        refused = is_outermost and not repeats_flags and name not in _ALSO_KEYS
    if refused:
        remedy = "Move it to the start of its line." if origin.places else "Give it on its own."
        raise UsageError(
            f"{origin.at(*path)}{name} has no effect here. Did you mean the flag {flag.name}?",
            remedy,
        )
    # These two name every key that they ignore.
    if flag.notice or parent.sets in ("store.transfer", "speculation"):
        return []
    return [f"{origin.at(*path)}{name} does not set the flag {flag.name} here."]


def _check_text(flag: Flag, path: KeyPath, text: str, origin: Origin) -> None:
    if flag.sets != "chat.template_kwargs":
        if has_variable(text):
            raise unexpanded_variable(origin, path)
    elif is_variable(text):  # Longer text may be a prompt that speaks of one.
        raise unexpanded_variable(origin, path)
    elif is_boolean_key(str(path[-1])) and kinds.TRUTH.get(text.lower()) is False:
        raise UsageError(
            f"{origin.at(*path)}{path[-1]} is text, which a template takes for true.",
            "Write false, in lower case and without quotes.",
        )
