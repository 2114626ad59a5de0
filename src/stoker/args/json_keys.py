"""Validates the keys inside JSON flags: each is used, named in a warning, or refused."""

import difflib
import re
from contextlib import suppress
from typing import Any

from stoker.args import arg_types, json_values
from stoker.args.base import Flag, InvalidValue
from stoker.args.flags import FLAGS, GROUPS
from stoker.args.observability import KVEventsKeys
from stoker.args.pooling import RENAMED_KEYS
from stoker.args.refused_flags import check_refused_keys
from stoker.config import PoolerConfig
from stoker.config.validation import (
    KeyPath,
    KeySchema,
    Origin,
    check_settings,
    has_variable,
    is_variable,
    normalize_key,
    safe_key_name,
    unexpanded_variable,
    walk,
)
from stoker.errors import UsageError


def _leaf_keys(names: str) -> dict[str, KeySchema | None]:
    """Make schema entries for space-separated keys whose values are not checked."""
    return dict.fromkeys(names.split())


_ROPE_KEYS = _leaf_keys(
    "rope_type type rope_theta partial_rotary_factor original_max_position_embeddings factor "
    "low_freq_factor high_freq_factor beta_fast beta_slow truncate attention_factor mscale "
    "mscale_all_dim mrope_section mrope_interleaved"
)
# The model refuses any other key that it does not read.
_ROPE = KeySchema(_ROPE_KEYS, others="use")
_ROPE_BY_LAYER = KeySchema(
    _ROPE_KEYS | {"full_attention": _ROPE, "sliding_attention": _ROPE}, others="use"
)
_TEXT_MODEL = {"rope_scaling": _ROPE, "rope_parameters": _ROPE_BY_LAYER} | _leaf_keys(
    "rope_theta partial_rotary_factor original_max_position_embeddings max_position_embeddings "
    "dtype"
)

SCHEMAS = {
    "--override-generation-config": KeySchema(
        _leaf_keys(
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
    "--hf-overrides": KeySchema(
        _TEXT_MODEL | {"text_config": KeySchema(_TEXT_MODEL, others="use")}, others="use"
    ),
    "--default-chat-template-kwargs": KeySchema(
        _leaf_keys("enable_thinking reasoning_effort"),
        ("chat_template", "messages", "add_generation_prompt", "tokenize"),
        others="use",
    ),
    "--pooler-config": KeySchema(
        dict.fromkeys([*PoolerConfig.__struct_fields__, *RENAMED_KEYS])
        | _leaf_keys("tok_pooling_type")
        # refused_flags.py lets these through only where they leave their feature off.
        | _leaf_keys("enable_chunked_processing max_embed_len step_tag_id returned_token_ids"),
        ("enable_flash_late_interaction",),
        others="refuse",
    ),
    "--speculative-config": KeySchema(
        _leaf_keys(
            "method model revision num_speculative_tokens prompt_lookup_min prompt_lookup_max"
        ),
    ),
    "--structured-outputs-config": KeySchema(
        _leaf_keys(
            "disable_any_whitespace disable_additional_properties enable_in_reasoning "
            "reasoning_parser reasoning_parser_plugin"
        ),
        ("backend", "disable_fallback"),
        others="refuse",
    ),
    "--reasoning-config": KeySchema(
        _leaf_keys("reasoning_parser reasoning_start_str reasoning_end_str"), others="refuse"
    ),
    "--logging-config": KeySchema(
        _leaf_keys("log_level formatter"),
        ("configure_logging", "pylogging_config_file"),
        others="refuse",
    ),
    "--kv-events-config": KeySchema(dict.fromkeys(KVEventsKeys.__struct_fields__), others="refuse"),
    "--limit-mm-per-prompt": KeySchema(
        {"image": KeySchema(_leaf_keys("count"), ("width", "height"), others="refuse")},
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

_FLAGS_BY_KEY = {
    normalize_key(name): flag for flag in FLAGS for name in flag.names if name.startswith("--")
}
_SECURITY_FLAGS = {
    name: flag
    for name, flag in _FLAGS_BY_KEY.items()
    if flag in GROUPS["security"] or flag.arg_type.is_secret
}
# Names of flags that config.json, templates and connectors also have as keys.
_ALSO_KEYS = {
    *("model", "revision", "dtype", "quantization", "tokenizer", "device", "seed", "task"),
    *("config", "block_size", "max_model_len", "rope_theta", "rope_scaling"),
}
# Refused as flags, and ordinary keys of config.json.
_HF_CONFIG_KEYS = {"quantization_config", "mamba_ssm_cache_dtype"}
_BOOLEAN_KEY = re.compile(r"(enable|disable|use|add|is|keep|clear|preserve)_\w+|thinking")
_KEY_LINE = re.compile(r"\s*(?:--)?([\w-]+):")


def check_json_flag(flag: Flag, text: str, origin: Origin) -> list[str]:
    """Validate a JSON flag's keys and return the warnings to log. Raises UsageError."""
    value = _parse(flag, text)
    schema = SCHEMAS.get(flag.name)
    notices = _check_nested_flags(flag, value, origin)
    check_refused_keys(flag.name, value, origin)
    # An ignored flag's values are never read, and kv_store.py checks --kv-transfer-config.
    if flag.ignore_reason or flag.config_path == "kv_store.transfer":
        return notices
    for path, leaf in walk(value):
        if isinstance(leaf, str):
            _check_text(flag, path, leaf, origin)
    if schema:
        notices += check_settings(value, schema, origin)
    return notices


def check_overridden_json_flag(flag: Flag, text: str, origin: Origin) -> None:
    """Refuse a flag nested in an overridden JSON value, where it would be dropped unnoticed."""
    with suppress(InvalidValue):
        _check_nested_flags(flag, _parse(flag, text), origin)


def find_flag_with_key(key: str) -> str | None:
    """Return the name of the JSON flag that has this key, if any does."""
    return next((name for name, schema in SCHEMAS.items() if key in schema.used), None)


def find_flag_in_line(line: str) -> str | None:
    """Return the flag that a line of YAML text would have set, had it been indented less."""
    match = _KEY_LINE.match(line)
    if not match or not (flag := _FLAGS_BY_KEY.get(normalize_key(match[1]))):
        return None
    return flag.name if "-" in match[1] or normalize_key(match[1]) in _SECURITY_FLAGS else None


def is_boolean_key(key: str) -> bool:
    """Whether the name of a chat template variable suggests that it is a boolean."""
    return bool(_BOOLEAN_KEY.fullmatch(key))


def _parse(flag: Flag, text: str) -> Any:
    if flag.arg_type is arg_types.IMAGE_LIMIT:
        return arg_types.parse_mm_limits(text)
    try:
        value = json_values.parse(text, unique_keys=flag.arg_type is not arg_types.UNCHECKED_JSON)
        json_values.check(value)
    except InvalidValue:
        if flag.arg_type is not arg_types.UNCHECKED_JSON:
            raise
        # An ignored flag may use any syntax, so take whatever looks like a key.
        return dict.fromkeys(re.findall(r"""(?<![\w-])([\w-]+)["']?\s*[:=]""", text))
    return value


def _check_nested_flags(flag: Flag, value: Any, origin: Origin) -> list[str]:
    """Check each unknown key in a JSON value for being a misplaced flag. Returns warnings."""
    schema = SCHEMAS.get(flag.name)
    notices = []
    for path, _ in walk(value):
        if path and isinstance(key := path[-1], str) and not (schema and schema.has_key(key)):
            notices += _check_key_is_not_flag(flag, path, origin)
    return notices


def _check_key_is_not_flag(parent: Flag, path: KeyPath, origin: Origin) -> list[str]:
    """Refuse a key that is clearly a misplaced flag, and return a warning if it may be one."""
    name = safe_key_name(str(path[-1]))
    near_security_flags = difflib.get_close_matches(
        normalize_key(name), _SECURITY_FLAGS, n=1, cutoff=0.9
    )
    flag = (
        _SECURITY_FLAGS[near_security_flags[0]]
        if near_security_flags
        else _FLAGS_BY_KEY.get(normalize_key(name))
    )
    if flag is None or name in _HF_CONFIG_KEYS:
        return []
    if flag.ignore_reason and "-" not in name:  # If the flag was meant, nothing is lost.
        return []
    is_outermost = len(path) == 1
    if (
        near_security_flags
        or "-" in name
        or (is_outermost and flag.config_path.startswith("http."))
    ):
        is_mistake = True
    else:
        # vLLM's own settings, and those of a draft model, repeat many names of its flags.
        repeats_flags = (
            parent.ignore_reason or parent.is_refused or parent.config_path == "speculative"
        )
        is_mistake = is_outermost and not repeats_flags and name not in _ALSO_KEYS
    if is_mistake:
        remedy = "Move it to the start of its line." if origin.locations else "Give it on its own."
        raise UsageError(
            f"{origin.prefix(*path)}{name} has no effect here. Did you mean the flag {flag.name}?",
            remedy,
        )
    # These two JSON flags already warn about every key that they ignore.
    if flag.ignore_reason or parent.config_path in ("kv_store.transfer", "speculative"):
        return []
    return [f"{origin.prefix(*path)}{name} does not set the flag {flag.name} here."]


def _check_text(flag: Flag, path: KeyPath, text: str, origin: Origin) -> None:
    """Refuse an unexpanded variable, or a quoted "false" that a template would take for true."""
    if flag.config_path != "chat.default_chat_template_kwargs":
        if has_variable(text):
            raise unexpanded_variable(origin, path)
    elif is_variable(text):  # Longer text may be a prompt that only mentions a variable.
        raise unexpanded_variable(origin, path)
    elif is_boolean_key(str(path[-1])) and arg_types.BOOLEANS.get(text.lower()) is False:
        raise UsageError(
            f"{origin.prefix(*path)}{path[-1]} is text, which a template takes for true.",
            "Write false, in lower case and without quotes.",
        )
