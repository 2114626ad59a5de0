"""Builds one Config from the command line, the config file and the environment.

The command line wins over the file, and the file over the environment.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from stoker.args import json_values
from stoker.args.arg_types import BATCH_FILE, CHAT_TEMPLATE, DIRECTORIES
from stoker.args.base import AdjustedValue, Flag, InvalidValue
from stoker.args.envs import (
    CPU_KVCACHE_SPACE,
    ENV_VARS,
    describe_kernel_env_vars,
    describe_unknown_env_vars,
)
from stoker.args.error_text import excerpt
from stoker.args.external_launcher import place_launched_engine
from stoker.args.flags import (
    CONFIG,
    DATA_PARALLEL_SIZE,
    DATA_PARALLEL_SIZE_LOCAL,
    DEFAULT_MODEL,
    FAIL_ON_ENVIRON_VALIDATION,
    FLAGS,
    MODEL,
)
from stoker.args.json_keys import KEYS_FOR_FLAGS, check_json_flag, check_overridden_json_flag
from stoker.args.lora import resolve_lora
from stoker.args.observability import build_kv_events_config, build_tracing_config
from stoker.args.parser import SERVE_PARSER, FlagParser, ParsedArgv, RawArg
from stoker.args.pooling import resolve_runner
from stoker.args.speculative import build_speculative_config
from stoker.config import ChatConfig, Config, HttpConfig
from stoker.config.key_file import parse_keys, read_key_file
from stoker.config.validation import Origin, has_variable
from stoker.errors import UsageError

# Pairs of a flag and one that it requires. Alone, the first does nothing or locks every client out.
_REQUIREMENTS = (
    ("--ssl-keyfile", "--ssl-certfile"),
    ("--ssl-ca-certs", "--ssl-certfile"),
    ("--ssl-cert-reqs", "--ssl-ca-certs"),
    ("--kv-store-size", "--kv-store"),
    ("--lora-modules", "--enable-lora"),
    ("--enable-log-outputs", "--enable-log-requests"),
)
# The first of these that is set sizes the KV cache.
_KV_CACHE_SIZE_FLAGS = (
    "--num-gpu-blocks-override",
    CPU_KVCACHE_SPACE.name,
    "--kv-cache-memory-bytes",
    "--gpu-memory-utilization",
)


class ResolvedArgs(NamedTuple):
    """A Config, the warnings to log about it, and the parsed value of each flag that was given."""

    config: Config
    notices: list[str]
    values: Mapping[Flag, Any]


def resolve(
    argv: Sequence[str],
    environ: Mapping[str, str],
    *,
    command_flags: Sequence[Flag] = (),
    expect_model_flag: bool = False,
) -> ResolvedArgs:
    """Parse and validate a command line. Reads the files that it names, and changes nothing.

    `command_flags` are accepted besides those of `stoker serve`. Unless `expect_model_flag` is
    set, `--model` draws a notice that the model is usually positional.
    """
    parser = FlagParser((*FLAGS, *command_flags)) if command_flags else SERVE_PARSER
    return resolve_parsed(parser.parse(argv), environ, expect_model_flag=expect_model_flag)


def resolve_parsed(
    parsed: ParsedArgv, environ: Mapping[str, str], *, expect_model_flag: bool
) -> ResolvedArgs:
    """Do what `resolve` does, for arguments that are already split into flags."""
    resolver = _Resolver()
    cli_args = list(parsed.args)
    file_args = _read_config_flag(cli_args, resolver.notices)
    if not expect_model_flag and any(arg.flag is MODEL for arg in cli_args):
        resolver.notices.append("--model works, but the usual form is `stoker serve MODEL`.")
    if parsed.model is not None:
        cli_args.append(RawArg(MODEL, (parsed.model,)))
    if not any(arg.flag is MODEL for arg in (*file_args, *cli_args)):
        _check_no_list_took_the_model(cli_args)
        resolver.notices.append(f"No model is named, so {DEFAULT_MODEL} is served.")
        cli_args.append(RawArg(MODEL, (DEFAULT_MODEL,)))

    resolver.read_flags([*file_args, *cli_args])
    resolver.read_environment(environ)
    resolver.check_combinations()
    if resolver.errors:
        raise UsageError("\n        ".join(resolver.errors))
    config = _build_config(resolver.values, resolver.origins, resolver.notices)
    config = place_launched_engine(config, environ)
    _check_shutdown_times(config.http)
    return ResolvedArgs(config, resolver.notices, resolver.values)


def _check_shutdown_times(http: HttpConfig) -> None:
    delay, timeout = http.shutdown_delay_seconds, http.shutdown_timeout_seconds
    if delay and delay >= timeout:
        raise UsageError(
            f"--shutdown-delay {delay:g} leaves the last requests no time to finish.",
            f"--shutdown-timeout, which is {timeout:g}, includes the delay: raise it.",
        )


def _read_config_flag(cli_args: list[RawArg], notices: list[str]) -> list[RawArg]:
    """Return the flags in the file that `--config` names, if it names one."""
    names = [arg.values[0] for arg in cli_args if arg.flag is CONFIG]
    if len(names) > 1:
        # Dropping one of the files could drop its API key.
        raise UsageError("--config is given more than once.", "Merge the files into one.")
    if not names or names[0] in CONFIG.arg_type.unset_values:
        return []
    from stoker.args.config_file import read_config_file  # PyYAML is slow to import.

    return read_config_file(names[0], notices)


def _check_no_list_took_the_model(cli_args: list[RawArg]) -> None:
    """Refuse `--api-key KEY MODEL` and the like, where the model's name would be a valid key."""
    for arg in cli_args:
        if len(arg.values) > 1:
            raise UsageError(
                f"No model is named, and {arg.flag.name} takes every argument that follows it.",
                "Put the model first: `stoker serve MODEL [flags]`.",
            )


class _Resolver:
    """Parses each flag's value. It collects errors, so that one run reports all of them."""

    def __init__(self) -> None:
        self.values: dict[Flag, Any] = {}
        self.origins: dict[str, Origin] = {}  # Of JSON flags, by config path.
        self.notices: list[str] = []
        self.errors: list[str] = []

    def read_flags(self, args: list[RawArg]) -> None:
        for flag in dict.fromkeys(arg.flag for arg in args):
            occurrences = [arg for arg in args if arg.flag is flag]
            self.notices += _describe_repeats(occurrences)
            try:
                if flag.arg_type.is_json and len(occurrences) > 1:
                    _check_overridden(occurrences)
                self._read_arg(_merge_occurrences(occurrences))
            except UsageError as error:
                self.errors.append(str(error))
            except InvalidValue as error:
                self.errors.append(f"{occurrences[-1].location}{flag.name}: {error}")
        self._read_keys_for_flags()

    def read_environment(self, environ: Mapping[str, str]) -> None:
        set_by_flags = {flag.config_path for flag in self.values if flag.config_path}
        for variable in ENV_VARS:
            text = environ.get(variable.name)
            # An empty variable is unset, but an empty key is a mistake that would open the server.
            if text is None or not (text.strip() or variable.arg_type.is_secret):
                continue
            if variable is CPU_KVCACHE_SPACE or variable.config_path not in set_by_flags:
                self._read_arg(RawArg(variable, (text,)))
        self.notices += describe_kernel_env_vars(environ)
        if self.values.get(FAIL_ON_ENVIRON_VALIDATION):
            self.errors += describe_unknown_env_vars(environ)
        else:
            self.notices += describe_unknown_env_vars(environ)

    def check_combinations(self) -> None:
        if self.errors:  # A flag with a bad value would look absent.
            return
        names = {flag.name for flag, value in self.values.items() if value}
        for name, required in _REQUIREMENTS:
            if name in names and required not in names:
                self.errors.append(f"{name} needs {required}.")
        if "--api-key-file" in names:
            for name in names & {"--api-key", "VLLM_API_KEY"}:
                self.errors.append(
                    f"{name} cannot be used with --api-key-file. Move its keys into the file."
                )
        num_local = self.values.get(DATA_PARALLEL_SIZE_LOCAL, 1)  # 1 is vLLM's default.
        if num_local not in (1, self.values.get(DATA_PARALLEL_SIZE)):
            self.errors.append(
                f"{DATA_PARALLEL_SIZE_LOCAL.name} {num_local} is not supported. One command starts "
                f"all of {DATA_PARALLEL_SIZE.name}: leave it out, and use Ray to span machines."
            )
        sizes = [name for name in _KV_CACHE_SIZE_FLAGS if name in names]
        self.notices += [f"{name} is ignored: {sizes[0]} sizes the KV cache." for name in sizes[1:]]

    def _read_keys_for_flags(self) -> None:
        """Apply the keys of JSON flags that stand for another flag, unless that one is given."""
        for parent, settings in list(self.values.items()):
            for key, name in KEYS_FOR_FLAGS.get(parent.name, {}).items():
                flag = SERVE_PARSER.find(name).flag
                value = settings.pop(key, None)
                if value is not None and flag not in self.values:
                    self._read_arg(RawArg(flag, (str(value),), location=f"{parent.name}: "))

    def _read_arg(self, arg: RawArg) -> None:
        """Record the flag's value, or the error that it causes."""
        flag = arg.flag
        texts = [text for text in arg.values if text not in flag.arg_type.unset_values]
        if not texts:
            return
        try:
            value = self._parse(arg, texts)
        except UsageError as error:
            self.errors.append(str(error))
            return
        except InvalidValue as error:
            self.errors.append(f"{_describe_arg(arg)}: {error}")
            return
        if flag.allowed_values is not None and value not in flag.allowed_values:
            hide_value = flag.arg_type.arity == "switch" or not flag.allowed_values
            label = _describe_arg(arg, hide_value=hide_value)
            self.errors.append(f"{label} is not supported. {flag.help}.")
            return
        if isinstance(value, AdjustedValue):
            self.notices.append(f"{_describe_arg(arg)}: {value.notice}")
            value = value.value
        if flag.ignore_reason:
            self.notices.append(f"{flag.name} is ignored: {flag.ignore_reason}.")
        if value is not None:
            self.values[flag] = value

    def _parse(self, arg: RawArg, texts: list[str]) -> Any:
        arg_type = arg.flag.arg_type
        for text in texts:
            if arg_type is not BATCH_FILE:  # Not sent to another process, so any bytes will do.
                json_values.check_unicode(text)
            if "\0" in text:
                raise InvalidValue("holds a NUL character.")
            _check_no_unexpanded_variable(arg, text)
        if arg_type.is_json:
            origin = _origin_of(arg)
            self.notices += check_json_flag(arg.flag, texts[0], origin)
            self.origins[arg.flag.config_path] = origin
        if arg_type.arity == "many":
            return tuple(map(arg_type.parse, texts))
        return arg_type.parse(texts[0])


def _check_no_unexpanded_variable(arg: RawArg, text: str) -> None:
    """Refuse a literal `$NAME`, as a config file, quotes or a container's exec form leave it."""
    flag = arg.flag
    arg_type = flag.arg_type
    if arg_type.is_secret and has_variable(text.strip(), is_secret=True):
        variable = "VLLM_API_KEY" if flag.config_path == "http.api_keys" else "HF_TOKEN"
        ending = "." if flag.name == variable else ", and leave this out."
        raise InvalidValue(
            "holds a variable that nothing has expanded, so its name would be the secret. "
            f"Set {variable} to the value itself in the environment{ending}"
            " If this is the value itself, choose one that does not look like a variable."
        )
    if arg_type.is_secret or arg_type.is_json or arg_type is CHAT_TEMPLATE or flag.ignore_reason:
        return
    if (arg.location or arg_type is DIRECTORIES) and has_variable(text):
        raise InvalidValue("holds a variable that nothing has expanded. Write the value itself.")


def _check_overridden(occurrences: list[RawArg]) -> None:
    """Check that no occurrence of a repeated JSON flag has another flag nested in it."""
    for arg in occurrences:
        if arg.values:
            text = _merge_occurrences([arg]).values[0]
            check_overridden_json_flag(arg.flag, text, _origin_of(arg))


def _origin_of(arg: RawArg) -> Origin:
    return Origin(arg.flag.name, {(): arg.location, **arg.key_locations})


def _describe_arg(arg: RawArg, *, hide_value: bool = False) -> str:
    """Name a flag with its value, unless that is a secret or JSON, which may hold one."""
    flag = arg.flag
    if hide_value or flag.arg_type.is_secret or flag.arg_type.is_json:
        return f"{arg.location}{flag.name}"
    separator = " " if flag.name.startswith("-") else "="
    return f"{arg.location}{flag.name}{separator}{excerpt(' '.join(arg.values))}"


def _merge_occurrences(occurrences: list[RawArg]) -> RawArg:
    """Return the last occurrence of a flag, or all of its dotted keys as one JSON value."""
    if not _uses_dotted_keys(occurrences):
        return occurrences[-1]
    dotted = [arg for arg in occurrences if arg.dotted_key is not None]
    text = json_values.join_dotted_keys((arg.dotted_key or "", arg.values[0]) for arg in dotted)
    locations = {path: where for arg in dotted for path, where in arg.key_locations.items()}
    return RawArg(dotted[0].flag, (text,), location=dotted[-1].location, key_locations=locations)


def _describe_repeats(occurrences: list[RawArg]) -> Iterator[str]:
    """Yield a warning if an occurrence is dropped. Overriding the config file draws none."""
    name = occurrences[0].flag.name
    targets = [
        (bool(arg.location), arg.dotted_key)
        for arg in occurrences
        if not (arg.dotted_key or "").endswith("+")
    ]
    if len(set(targets)) < len(targets):
        yield f"{name} is given more than once; the last one wins."
    if any(arg.dotted_key is None for arg in occurrences) and _uses_dotted_keys(occurrences):
        yield f"{name} is given whole and as dotted keys; only the dotted keys are used."


def _uses_dotted_keys(occurrences: list[RawArg]) -> bool:
    """Whether dotted keys give the flag's value. The command line decides, if it has the flag."""
    cli_args = [arg for arg in occurrences if not arg.location]
    return any(arg.dotted_key is not None for arg in cli_args or occurrences)


def _build_config(
    values: Mapping[Flag, Any], origins: Mapping[str, Origin], notices: list[str]
) -> Config:
    """Put each value at its flag's config path, and derive the fields that several flags set."""
    tree: dict[str, Any] = {}
    # A whole field goes in before a key inside it. The sort is stable, so variables stay last.
    for flag in sorted(values, key=lambda flag: flag.config_path.count(".")):
        if not flag.config_path:
            continue
        *parents, field = flag.config_path.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        if flag.name.startswith("-") and node.get(field, values[flag]) != values[flag]:
            notices.append(f"{flag.name} overrides the key {field}, which is also given.")
        node[field] = values[flag]
    if "certfile" not in tree.get("http", {}).get("tls", {}):
        tree.get("http", {}).pop("tls", None)  # `--ssl-cert-reqs 0` alone asks for nothing.
    if (path := tree.get("http", {}).get("api_key_file")) is not None:
        tree["http"]["api_keys"] = parse_keys(path, read_key_file(path))
    tree["model"] = resolve_runner(tree["model"])
    scheduler = tree.get("scheduler", {})
    if max_active := scheduler.pop("max_num_active_seqs", None):
        scheduler["max_num_seqs"] = min(max_active, scheduler.get("max_num_seqs", max_active))
    # `convert` would look for this struct's encoded keys, which differ from its field names.
    tree["chat"] = ChatConfig(**tree.get("chat", {}))
    if settings := tree.pop("speculative", None):
        tree["speculative"] = build_speculative_config(settings, notices)
    if settings := tree.pop("kv_store", None):
        from stoker.args.kv_store import build_kv_store_config  # PyYAML is slow to import.

        origin = origins.get("kv_store.transfer", Origin())
        tree["kv_store"] = build_kv_store_config(settings, origin, notices)
    tree["lora"] = resolve_lora(tree.get("lora", {}), values, notices)
    tree["tracing"] = build_tracing_config(tree.get("tracing", {}))
    host = tree.get("http", {}).get("host", HttpConfig().host)
    num_replicas = values.get(DATA_PARALLEL_SIZE, 1)
    events = tree.get("kv_events", {})
    tree["kv_events"] = build_kv_events_config(events, host, num_replicas, notices)
    return msgspec.convert(tree, Config)
