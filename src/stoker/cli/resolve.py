"""From a command line and an environment to one Config."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from stoker.cli import json_values
from stoker.cli.flags import CONFIG, DEFAULT_MODEL, MODEL, STRICT_ENVIRONMENT
from stoker.cli.json_keys import KEYS_FOR_FLAGS, check_json_flag, check_overruled_json_flag
from stoker.cli.kinds import CHAT_TEMPLATE, DIRECTORIES
from stoker.cli.rows import BadValue, Flag, Noted
from stoker.cli.speculation import read_speculation
from stoker.cli.spelling import Given, look_up, split
from stoker.cli.variables import POOL_SIZE, VARIABLES, unknown_variables
from stoker.cli.wording import excerpt
from stoker.config import Config
from stoker.errors import UsageError
from stoker.setting_checks import Origin, has_variable

# A setting that would do nothing without another, or lock every client out.
_NEEDS = (
    ("--ssl-keyfile", "--ssl-certfile"),
    ("--ssl-ca-certs", "--ssl-certfile"),
    ("--ssl-cert-reqs", "--ssl-ca-certs"),
    ("--kv-store-size", "--kv-store"),
    ("--enable-log-outputs", "--enable-log-requests"),
)
# The first of these that is set sizes the pool.
_POOL_SIZES = (
    "--num-gpu-blocks-override",
    POOL_SIZE.name,
    "--kv-cache-memory-bytes",
    "--gpu-memory-utilization",
)


def resolve(
    argv: Sequence[str], environ: Mapping[str, str], *, expect_model_flag: bool = False
) -> tuple[Config, list[str]]:
    """The Config and the lines to log about it. Reads the files named, and changes nothing."""
    return resolve_mentions(*split(argv), environ, expect_model_flag=expect_model_flag)


def resolve_mentions(
    model: str | None, typed: list[Given], environ: Mapping[str, str], *, expect_model_flag: bool
) -> tuple[Config, list[str]]:
    reading = _Reading()
    filed = _from_config_file(typed, reading.notices)
    if not expect_model_flag and any(given.flag is MODEL for given in typed):
        reading.notices.append("--model works, but the usual form is `stoker serve MODEL`.")
    if model is not None:
        typed.append(Given(MODEL, (model,)))
    if not any(given.flag is MODEL for given in (*filed, *typed)):
        _check_model_was_not_swallowed(typed)
        reading.notices.append(f"No model is named, so {DEFAULT_MODEL} is served.")
        typed.append(Given(MODEL, (DEFAULT_MODEL,)))

    reading.read_flags([*filed, *typed])
    reading.read_environment(environ)
    reading.check_combinations()
    if reading.problems:
        raise UsageError("\n        ".join(reading.problems))
    return _build(reading.values, reading.origins, reading.notices), reading.notices


def _from_config_file(typed: list[Given], notices: list[str]) -> list[Given]:
    names = [given.words[0] for given in typed if given.flag is CONFIG]
    if len(names) > 1:
        # Dropping one of the files could drop its API key.
        raise UsageError("--config is given more than once.", "Merge the files into one.")
    if not names or names[0] in CONFIG.kind.unset:
        return []
    from stoker.cli.config_file import read_config_file  # PyYAML is slow to import.

    return read_config_file(names[0], notices)


def _check_model_was_not_swallowed(typed: list[Given]) -> None:
    """After `--api-key KEY MODEL` the model's name would be a valid key."""
    for given in typed:
        if len(given.words) > 1:
            raise UsageError(
                f"No model is named, and {given.flag.name} takes every word that follows it.",
                "Put the model first: `stoker serve MODEL [flags]`.",
            )


class _Reading:
    """Gathers every problem, so that one run shows all that a command line must lose."""

    def __init__(self) -> None:
        self.values: dict[Flag, Any] = {}
        self.origins: dict[str, Origin] = {}  # Of JSON flags, by the field that they set.
        self.notices: list[str] = []
        self.problems: list[str] = []

    def read_flags(self, mentions: list[Given]) -> None:
        for flag in dict.fromkeys(given.flag for given in mentions):
            own = [given for given in mentions if given.flag is flag]
            self.notices += _overruled(own)
            try:
                if flag.kind.json and len(own) > 1:
                    _check_overruled(own)
                self._read(_winner(own))
            except UsageError as error:
                self.problems.append(str(error))
            except BadValue as error:
                self.problems.append(f"{own[-1].place}{flag.name}: {error}")
        self._read_keys_for_flags()

    def read_environment(self, environ: Mapping[str, str]) -> None:
        settled = {flag.sets for flag in self.values if flag.sets} - {POOL_SIZE.sets}
        for variable in VARIABLES:
            text = environ.get(variable.name)
            # An empty variable is unset, but an empty key is a mistake that would open the server.
            if text is None or not (text.strip() or variable.kind.secret):
                continue
            if variable.sets not in settled:
                self._read(Given(variable, (text,)))
        unknown = self.problems if self.values.get(STRICT_ENVIRONMENT) else self.notices
        unknown += unknown_variables(environ)

    def check_combinations(self) -> None:
        if self.problems:  # A flag with a bad value would look absent.
            return
        named = {flag.name for flag, value in self.values.items() if value}
        self.problems += [f"{a} needs {b}." for a, b in _NEEDS if a in named and b not in named]
        sizes = [name for name in _POOL_SIZES if name in named]
        self.notices += [f"{name} is ignored: {sizes[0]} sizes the KV pool." for name in sizes[1:]]

    def _read_keys_for_flags(self) -> None:
        for parent, settings in list(self.values.items()):
            for key, name in KEYS_FOR_FLAGS.get(parent.name, {}).items():
                flag, value = look_up(name, None).flag, settings.pop(key, None)
                if value is not None and flag not in self.values:
                    self._read(Given(flag, (str(value),), place=f"{parent.name}: "))

    def _read(self, given: Given) -> None:
        flag, kind = given.flag, given.flag.kind
        words = [word for word in given.words if word not in kind.unset]
        if not words:
            return
        try:
            for word in words:
                json_values.check_unicode(word)
                if "\0" in word:
                    raise BadValue("holds a NUL character.")
                _check_is_expanded(given, word)
            if kind.json:
                origin = _origin(given)
                self.notices += check_json_flag(flag, words[0], origin)
                self.origins[flag.sets] = origin
            value = tuple(map(kind.read, words)) if kind.takes == "many" else kind.read(words[0])
        except UsageError as error:
            self.problems.append(str(error))
            return
        except BadValue as error:
            self.problems.append(f"{_label(given)}: {error}")
            return
        if flag.only is not None and value not in flag.only:
            label = _label(given, hide=kind.takes == "switch" or not flag.only)
            self.problems.append(f"{label} is not supported. {flag.help}.")
            return
        if isinstance(value, Noted):
            self.notices.append(f"{_label(given)}: {value.notice}")
            value = value.value
        if flag.notice:
            self.notices.append(f"{flag.name} is ignored: {flag.notice}.")
        if value is not None:
            self.values[flag] = value


def _check_is_expanded(given: Given, word: str) -> None:
    """A shell has expanded the command line, unless quotes or a container's exec form kept it."""
    flag, kind = given.flag, given.flag.kind
    if kind.secret and has_variable(word.strip(), secret=True):
        variable = "VLLM_API_KEY" if flag.sets == "http.api_keys" else "HF_TOKEN"
        raise BadValue(
            "holds a variable that nothing has expanded, so its name would be the secret. "
            f"Set {variable} to the value itself in the environment"
            + ("." if flag.name == variable else ", and leave this out.")
            + " If this is the value itself, choose one that does not look like a variable."
        )
    is_plain_text = not (kind.secret or kind.json or kind is CHAT_TEMPLATE or flag.notice)
    if is_plain_text and (given.place or kind is DIRECTORIES) and has_variable(word):
        raise BadValue("holds a variable that nothing has expanded. Write the value itself.")


def _check_overruled(own: list[Given]) -> None:
    for given in own:
        if given.words:
            check_overruled_json_flag(given.flag, _winner([given]).words[0], _origin(given))


def _origin(given: Given) -> Origin:
    return Origin(given.flag.name, {(): given.place, **given.key_places})


def _label(given: Given, *, hide: bool = False) -> str:
    """Names a flag with its value, unless that is a secret or JSON, which may hold one."""
    flag = given.flag
    if hide or flag.kind.secret or flag.kind.json:
        return f"{given.place}{flag.name}"
    joint = " " if flag.name.startswith("-") else "="
    return f"{given.place}{flag.name}{joint}{excerpt(' '.join(given.words))}"


def _winner(own: list[Given]) -> Given:
    """Of one flag's mentions, the last. Dotted keys count together, and replace a whole value."""
    if not _dotted_keys_win(own):
        return own[-1]
    dotted = [given for given in own if given.key is not None]
    text = json_values.assemble((given.key or "", given.words[0]) for given in dotted)
    places = {path: place for given in dotted for path, place in given.key_places.items()}
    return Given(own[0].flag, (text,), place=dotted[-1].place, key_places=places)


def _overruled(own: list[Given]) -> Iterator[str]:
    """Warnings of mentions that are lost. The command line overrules the file in silence."""
    name = own[0].flag.name
    mentions = [(bool(g.place), g.key) for g in own if not (g.key or "").endswith("+")]
    if len(set(mentions)) < len(mentions):
        yield f"{name} is given more than once; the last one wins."
    if any(given.key is None for given in own) and _dotted_keys_win(own):
        yield f"{name} is given whole and as dotted keys; only the dotted keys are used."


def _dotted_keys_win(own: list[Given]) -> bool:
    typed = [given for given in own if not given.place]
    return any(given.key is not None for given in typed or own)


def _build(values: Mapping[Flag, Any], origins: Mapping[str, Origin], notices: list[str]) -> Config:
    tree: dict[str, Any] = {}
    # A whole field goes in before a key inside it. The sort is stable, so variables stay last.
    for flag in sorted(values, key=lambda flag: flag.sets.count(".")):
        if not flag.sets:
            continue
        *parents, field = flag.sets.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        if flag.name.startswith("-") and node.get(field, values[flag]) != values[flag]:
            notices.append(f"{flag.name} overrules the key {field}, which is also given.")
        node[field] = values[flag]
    if "certfile" not in tree.get("http", {}).get("tls", {}):
        tree.get("http", {}).pop("tls", None)  # `--ssl-cert-reqs 0` alone asks for nothing.
    if active := tree.get("scheduler", {}).pop("max_active_seqs", None):
        tree["scheduler"]["max_seqs"] = min(active, tree["scheduler"].get("max_seqs", active))
    if settings := tree.pop("speculation", None):
        tree["speculation"] = msgspec.to_builtins(read_speculation(settings, notices))
    if settings := tree.pop("store", None):
        from stoker.cli.store_settings import read_store  # PyYAML is slow to import.

        tree["store"] = msgspec.to_builtins(
            read_store(settings, origins.get("store.transfer", Origin()), notices)
        )
    return msgspec.convert(tree, Config)
