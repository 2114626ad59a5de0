"""The kinds of value that flags and environment variables take."""

import io
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from stoker.checkpoint.files import encoding_of
from stoker.cli import json_values
from stoker.cli.numbers import integer, number
from stoker.cli.rows import BadValue, Kind, Noted
from stoker.cli.wording import alternatives
from stoker.config import (
    PAGE_TOKENS,
    GrammarConfig,
    Quantization,
    ReasoningFormat,
    Secret,
    StoredQuantization,
    ToolFormat,
)

MAX_CORES = 8192
MAX_FILE_BYTES = 1 << 20
TRUTH = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}


def choice(*names: str, also: Mapping[str, Any] | None = None, **values: Any) -> Kind:
    """`names` stand for themselves and `values` for something else; `also` is not advertised."""
    listed = {**values, **{name: name for name in names}}
    known = {**listed, **(also or {})}

    def read(text: str) -> Any:
        try:
            return known[text.strip().lower()]
        except KeyError:
            raise BadValue(f"not supported. Use {alternatives(list(listed))}.") from None

    return Kind("|".join(listed), read)


def read_bytes(name: str) -> bytes:
    try:
        with open(_existing_file(name), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadValue(f"cannot read the file: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise BadValue("the file is larger than 1 MiB. Is it the right one?")
    return data


def _read_template(name: str) -> str:
    data = read_bytes(name)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read()
    except UnicodeDecodeError:
        raise BadValue("the file is not UTF-8 text. Save it as UTF-8.") from None


def _existing_file(text: str) -> str:
    path = os.path.expanduser(text)
    if not os.path.exists(path):
        raise BadValue("no such file.")
    if os.path.isdir(path):
        raise BadValue("expected a file, not a folder.")
    if not os.access(path, os.R_OK):
        raise BadValue("no permission to read the file.")
    return path


def _truth(text: str) -> bool:
    try:
        return TRUTH[text.strip().lower()]
    except KeyError:
        raise BadValue("expected true or false (1 or 0).") from None


def _model(text: str) -> str:
    if not text.strip():
        raise BadValue("expected a hub id or a folder.")
    return os.path.expanduser(text.strip())


def _api_key(text: str) -> Secret:
    # Keys read from files often end in a newline, which no header can carry.
    if not (key := text.strip()):
        raise BadValue("the key is empty. Give one, or leave the setting out to serve without.")
    if not key.isprintable():
        raise BadValue("the key holds a control character, which no client can send.")
    return Secret(key)


def _hub_token(text: str) -> Secret | None:
    token = text.strip()
    if not (token.isascii() and token.isprintable()):
        raise BadValue("expected printable ASCII characters.")
    # "true" asks for the stored login, which the hub library uses anyway.
    return None if token.lower() in ("", "true") else Secret(token)


def _host(text: str) -> str:
    host = text.strip().removeprefix("[").removesuffix("]")
    if host.count(":") == 1 or re.search(r"[\s/\]]", host):
        raise BadValue("expected a name or an address alone. The port goes in --port.")
    return host or "0.0.0.0"


def _root_path(text: str) -> str:
    return f"/{text.strip('/')}".rstrip("/")


def _context_length(text: str) -> Any:
    return "auto" if text.strip().lower() in ("auto", "-1") else COUNT.read(text)


def _block_size(text: str) -> int | Noted:
    asked: int = integer(1, 1 << 20).read(text)
    size = -(-asked // PAGE_TOKENS) * PAGE_TOKENS
    if size == asked:
        return size
    return Noted(size, f"rounded up to {size}, a multiple of {PAGE_TOKENS}.")


def _generation_config(text: str) -> str:
    path = os.path.expanduser(text)
    if text not in ("auto", "vllm") and not os.path.isdir(path):
        raise BadValue("expected auto, vllm or the folder that holds a generation_config.json.")
    return path


def _chat_template(text: str) -> str:
    if ("{{" in text or "{%" in text) and not os.path.exists(text):
        return text
    if not (source := _read_template(text)).strip():
        raise BadValue("the file is empty.")
    return source


def _structured_outputs(text: str) -> dict[str, Any]:
    settings = json_values.read_object(text)
    for key, value in settings.items():
        if key in GrammarConfig.__struct_fields__ and not isinstance(value, bool):
            raise BadValue(f"{key} must be true or false.")
    return settings


def _grammar_backend(text: str) -> str:
    """Options came after a colon, as in `xgrammar:disable-any-whitespace`."""
    options = set(_comma_list(text.partition(":")[2]))
    if options - {"no-fallback"}:
        raise BadValue("its options are not supported. Use --structured-outputs-config.")
    return text


def limits_by_modality(text: str) -> dict[str, Any]:
    """`{"image": 4}`, `{"image": {"count": 4}}`, or the older `image=4`."""
    if text.lstrip().startswith("{"):
        return json_values.read_object(text)
    pairs = [pair.split("=") for pair in text.split(",") if pair.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise BadValue('expected JSON such as {"image": 4}.')
    return json_values.without_repeats([(key.strip(), value) for key, value in pairs])


def _images_in_prompt(text: str) -> int | None:
    given = limits_by_modality(text).get("image")
    given = given.get("count") if isinstance(given, dict) else given
    return None if given is None else int(NATURAL.read(str(given)))


def _comma_list(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _pool_bytes(text: str) -> int | None:
    gibibytes: float = GIB.read(text)
    return int(gibibytes * 2**30) or None


def _threads(text: str) -> Any:
    # OpenMP takes one count for each level of nesting; the first is the outermost.
    return integer(1, MAX_CORES).read(text.partition(",")[0])


def _cores(text: str) -> tuple[int, ...] | None:
    if text.strip().lower() in ("auto", "nobind", "all"):
        return None
    cores: list[int] = []
    for part in re.split("[,|]", text):  # Ranks take equal parts, in this order.
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span.stop > MAX_CORES:
            raise BadValue("expected auto, nobind or a list of cores such as 0-7,16-23.")
        cores.extend(span)
    return tuple(dict.fromkeys(cores))


SWITCH = Kind("", _truth, takes="switch", unset=())
OFF_SWITCH = replace(SWITCH, read=lambda text: not _truth(text))
TEXT = Kind("TEXT", str)
WORD = Kind("NAME", lambda text: text.strip().lower())
NAMES = Kind("NAME", str, takes="many")
COMMA_LIST = Kind("A,B", _comma_list)
PATH = Kind("PATH", os.path.expanduser)
DIRECTORIES = Kind("DIR[:DIR]", str)
FILE = Kind("FILE", _existing_file)

COUNT = integer(1)
NATURAL = integer(0)
STORE_SIZE = Kind(
    "SIZE", lambda text: NATURAL.read(text.removesuffix("B").removesuffix("i")), numeric=True
)
SECONDS = number("SECONDS")
GIB = number("GIB")
SHARE = number("SHARE", high=1, positive=True)

OBJECT = Kind("JSON", json_values.read_object, json=True)
STRINGS = Kind("JSON", json_values.read_strings, json=True)
# For flags that are not used: releases of vLLM disagree on their syntax, so any is taken.
UNREAD = Kind("JSON", str.strip, json=True)

# An unset shell variable must not choose the model or the port, or open the server.
MODEL = Kind("MODEL", _model, unset=())
PORT = replace(integer(0, 65535, "PORT"), unset=())
API_KEYS = Kind("KEY", _api_key, takes="many", unset=(), secret=True)

HUB_TOKEN = Kind("TOKEN", _hub_token, takes="optional", secret=True)
HOST = Kind("HOST", _host, unset=("None",))
ROOT_PATH = Kind("PREFIX", _root_path)
CONTEXT_LENGTH = Kind("N|auto", _context_length, numeric=True)
BLOCK_SIZE = Kind("N", _block_size, numeric=True)
GENERATION_CONFIG = Kind("auto|vllm|FOLDER", _generation_config)
CHAT_TEMPLATE = Kind("FILE|JINJA", _chat_template)
STRUCTURED_OUTPUTS = Kind("JSON", _structured_outputs, json=True)
GRAMMAR_BACKEND = Kind("NAME", _grammar_backend)
IMAGE_LIMIT = Kind("JSON", _images_in_prompt, json=True)
POOL_GIB = Kind("GIB", _pool_bytes, numeric=True)
THREADS = Kind("N", _threads)
CORES = Kind("LIST", _cores)

DTYPE = choice(
    "bfloat16", "float16", "float32", auto=None, also={"half": "float16", "float": "float32"}
)
CACHE_DTYPE = choice(
    "bfloat16",
    "float16",
    "float32",
    "fp8",
    auto=None,
    also={"half": "float16", "float": "float32", "fp8_e4m3": "fp8", "fp8_per_token_head": "fp8"},
)
QUANTIZATION = choice(
    *get_args(Quantization),
    *get_args(StoredQuantization),
    also={"awq_marlin": "awq", "gptq_marlin": "gptq"}
    # These name one of vLLM's readers, which takes several formats. The format is detected.
    | dict.fromkeys(
        ("none", "auto_awq", "auto_gptq", "moe_wna16", "inc", "auto-round", "modelopt")
    ),
)
TOOL_FORMAT = choice(
    *get_args(ToolFormat),
    also={
        "glm47": "glm45",
        "llama4_json": "llama3_json",
        "qwen3_json": "hermes",
        "qwen3_xml": "qwen3_coder",
    },
)
REASONING_FORMAT = choice(*get_args(ReasoningFormat), also={"glm47": "glm45"})
TOKENIZER_MODE = choice(
    "auto",
    "hf",
    also={
        "slow": "hf",
        "mistral": Noted("auto", "the model's own tokenizer and chat template are used."),
    },
)
CONFIG_FORMAT = choice(
    "auto", "hf", also={"mistral": Noted("auto", "config.json is read, and not params.json.")}
)
LOAD_FORMAT = choice(
    auto=False,
    safetensors=False,
    dummy=True,
    also=dict.fromkeys(
        ("hf", "fastsafetensors", "instanttensor", "mistral", "runai_streamer"),
        Noted(False, "the safetensors files are read by Stoker's own loader."),
    ),
)
LOG_LEVEL = choice(
    debug="DEBUG",
    info="INFO",
    warning="WARNING",
    error="ERROR",
    critical="CRITICAL",
    also={"trace": "DEBUG", "notset": "DEBUG", "warn": "WARNING", "fatal": "CRITICAL"},
)
