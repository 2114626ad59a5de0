"""The types of value that flags and environment variables take, each with its parser."""

import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from stoker.args import json_values
from stoker.args.base import AdjustedValue, ArgType, InvalidValue
from stoker.args.error_text import join_with_or
from stoker.args.numbers import integer, number
from stoker.config import (
    PAGE_TOKENS,
    TEMPLATE_PARSER,
    CheckpointQuantization,
    OnlineQuantization,
    ReasoningParserName,
    Secret,
    StructuredOutputsConfig,
    ToolParserName,
)
from stoker.intmath import round_up

MAX_CORES = 8192
MAX_FILE_BYTES = 1 << 20
_VLLM_EXAMPLE_TEMPLATE = re.compile(r"(^|/)examples/(tool_chat_)?template_[\w.]+\.jinja$")
BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}


def choice(*names: str, aliases: Mapping[str, Any] | None = None, **values: Any) -> ArgType:
    """Make the type of a flag with a fixed set of values.

    `names` parse to themselves, and each keyword to its value. `aliases` are accepted too, but are
    not listed in help or errors.
    """
    listed = {**values, **{name: name for name in names}}
    known = {**listed, **(aliases or {})}

    def parse(text: str) -> Any:
        try:
            return known[text.strip().lower()]
        except KeyError:
            raise InvalidValue(f"not supported. Use {join_with_or(list(listed))}.") from None

    return ArgType("|".join(listed), parse)


def parser_name(*names: str, aliases: Mapping[str, str]) -> ArgType:
    """Make the type of a flag that names a parser.

    Any other name is kept too, since a parser can be derived from the chat template in its place.
    """

    def parse(text: str) -> str:
        name = text.strip().lower()
        if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", name):
            raise InvalidValue(f"not a parser's name. Use {join_with_or(names)}.")
        return aliases.get(name, name)

    return ArgType("|".join(names), parse)


def read_small_file(name: str) -> bytes:
    """Read a file that a flag names, of up to 1 MiB."""
    try:
        with open(_parse_existing_file(name), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidValue(f"cannot read the file: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidValue("the file is larger than 1 MiB. Is it the right one?")
    return data


def _read_template(name: str) -> str:
    data = read_small_file(name)
    with suppress(UnicodeDecodeError):
        if b"\0" not in data[:16]:  # UTF-16 without a BOM decodes as UTF-8, with NULs.
            return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    raise InvalidValue("the file is not UTF-8 text. Save it as UTF-8.")


def _parse_existing_file(text: str) -> str:
    path = os.path.expanduser(text)
    if not os.path.exists(path):
        raise InvalidValue("no such file.")
    if os.path.isdir(path):
        raise InvalidValue("expected a file, not a directory.")
    if not os.access(path, os.R_OK):
        raise InvalidValue("no permission to read the file.")
    return path


def _parse_bool(text: str) -> bool:
    try:
        return BOOLEANS[text.strip().lower()]
    except KeyError:
        raise InvalidValue("expected true or false (1 or 0).") from None


def _parse_model(text: str) -> str:
    if not text.strip():
        raise InvalidValue("expected a Hugging Face model id or a directory.")
    return os.path.expanduser(text.strip())


def _parse_api_key(text: str) -> Secret:
    # Keys read from files often end in a newline, which no header can carry.
    if not (key := text.strip()):
        raise InvalidValue("the key is empty. Give one, or leave the setting out to serve without.")
    if not key.isprintable():
        raise InvalidValue("the key holds a control character, which no client can send.")
    return Secret(key)


def _parse_shared_secret(text: str) -> Secret:
    if len(secret := text.strip()) < 16 or not secret.isprintable():
        raise InvalidValue("expected 16 or more printable characters. Try `openssl rand -hex 32`.")
    return Secret(secret)


def _parse_hf_token(text: str) -> Secret | None:
    token = text.strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidValue("expected printable ASCII characters.")
    # "true" asks for the stored login, which huggingface_hub uses anyway.
    return None if token.lower() in ("", "true") else Secret(token)


def _parse_host(text: str) -> str:
    host = text.strip().removeprefix("[").removesuffix("]")
    if host.count(":") == 1 or re.search(r"[\s/\]]", host):
        raise InvalidValue("expected a name or an address alone. The port goes in --port.")
    return host or "0.0.0.0"


def _parse_root_path(text: str) -> str:
    return f"/{text.strip('/')}".rstrip("/")


def _parse_max_model_len(text: str) -> Any:
    return "auto" if text.strip().lower() in ("auto", "-1") else COUNT.parse(text)


def _parse_block_size(text: str) -> int | AdjustedValue:
    requested: int = integer(1, 1 << 20).parse(text)
    size = round_up(requested, PAGE_TOKENS)
    if size == requested:
        return size
    return AdjustedValue(size, f"rounded up to {size}, a multiple of {PAGE_TOKENS}.")


def _parse_generation_config(text: str) -> str:
    path = os.path.expanduser(text)
    if text not in ("auto", "vllm") and not os.path.isdir(path):
        raise InvalidValue(
            "expected auto, vllm or the directory that holds a generation_config.json."
        )
    return path


def _parse_chat_template(text: str) -> str:
    """Return Jinja source, given either inline or as the path of a file."""
    if ("{{" in text or "{%" in text) and not os.path.exists(text):
        return text
    if _VLLM_EXAMPLE_TEMPLATE.search(text) and not os.path.exists(os.path.expanduser(text)):
        # The model's own template is no substitute: it would give other prompts.
        raise InvalidValue(
            "no such file. It is in vLLM's repository, and not in Stoker: copy it from "
            "there, or leave the flag out to use the model's own template."
        )
    if not (source := _read_template(text)).strip():
        raise InvalidValue("the file is empty.")
    return source


def _parse_structured_outputs(text: str) -> dict[str, Any]:
    settings = json_values.parse_object(text)
    for key, value in settings.items():
        if key in StructuredOutputsConfig.__struct_fields__ and not isinstance(value, bool):
            raise InvalidValue(f"{key} must be true or false.")
    return settings


def _parse_guided_decoding_backend(text: str) -> str:
    """Refuse the options that older vLLM took after a colon, as in `xgrammar:OPTION`."""
    options = set(_parse_comma_list(text.partition(":")[2]))
    if options - {"no-fallback"}:
        raise InvalidValue("its options are not supported. Use --structured-outputs-config.")
    return text


def parse_mm_limits(text: str) -> dict[str, Any]:
    """Parse `{"image": 4}`, `{"image": {"count": 4}}`, or the older `image=4`."""
    if text.lstrip().startswith("{"):
        return json_values.parse_object(text)
    pairs = [pair.split("=") for pair in text.split(",") if pair.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise InvalidValue('expected JSON such as {"image": 4}.')
    return json_values.to_unique_dict([(key.strip(), value) for key, value in pairs])


def _parse_image_limit(text: str) -> int | None:
    limit = parse_mm_limits(text).get("image")
    if isinstance(limit, dict):
        limit = limit.get("count")
    return None if limit is None else int(NATURAL.parse(str(limit)))


def _size(min_bytes: int) -> ArgType:
    """Make the type of a size in bytes, which may end in B or iB, as in 80GiB."""
    parse_integer = integer(min_bytes).parse

    def parse(text: str) -> Any:
        return parse_integer(text.removesuffix("B").removesuffix("i"))

    return ArgType("SIZE", parse, is_numeric=True)


def _parse_comma_list(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _parse_kv_cache_gib(text: str) -> int | None:
    gibibytes: float = GIB.parse(text)
    return int(gibibytes * 2**30) or None


def _parse_num_threads(text: str) -> Any:
    # OpenMP takes one count for each level of nesting; the first is the outermost.
    return integer(1, MAX_CORES).parse(text.partition(",")[0])


def _parse_cores(text: str) -> tuple[int, ...] | None:
    """Parse a list of CPU cores such as `0-7,16-23`. None leaves threads unbound."""
    if text.strip().lower() in ("auto", "nobind", "all"):
        return None
    cores: list[int] = []
    for part in re.split("[,|]", text):  # Ranks take equal parts, in this order.
        match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part.strip())
        core_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not core_range or core_range.stop > MAX_CORES:
            raise InvalidValue("expected auto, nobind or a list of cores such as 0-7,16-23.")
        cores.extend(core_range)
    return tuple(dict.fromkeys(cores))


SWITCH = ArgType("", _parse_bool, arity="switch", unset_values=())
INVERTED_SWITCH = replace(SWITCH, parse=lambda text: not _parse_bool(text))
TEXT = ArgType("TEXT", str)
WORD = ArgType("NAME", lambda text: text.strip().lower())
NAMES = ArgType("NAME", str, arity="many")
COMMA_LIST = ArgType("A,B", _parse_comma_list)
PATH = ArgType("PATH", os.path.expanduser)
DIRECTORIES = ArgType("DIR[:DIR]", str)
FILE = ArgType("FILE", _parse_existing_file)
BATCH_FILE = ArgType("FILE", str, unset_values=("",))

COUNT = integer(1)
NATURAL = integer(0)
STORE_SIZE = _size(0)
DEVICE_MEMORY = replace(_size(1 << 20), unset_values=())
SECONDS = number("SECONDS")
GIB = number("GIB")
FRACTION = number("SHARE", high=1, positive=True)

OBJECT = ArgType("JSON", json_values.parse_object, is_json=True)
STRINGS = ArgType("JSON", json_values.parse_strings, is_json=True)
# For ignored flags. Releases of vLLM disagree on their syntax, so any text is accepted.
UNCHECKED_JSON = ArgType("JSON", str.strip, is_json=True)

# An unset shell variable must not choose the model or the port, or open the server.
MODEL = ArgType("MODEL", _parse_model, unset_values=())
PORT = replace(integer(0, 65535, "PORT"), unset_values=())
API_KEY_FILE = ArgType("FILE", os.path.expanduser, unset_values=())
API_KEYS = ArgType("KEY", _parse_api_key, arity="many", unset_values=(), is_secret=True)

SHARED_SECRET = ArgType("SECRET", _parse_shared_secret, unset_values=(), is_secret=True)
HF_TOKEN = ArgType("TOKEN", _parse_hf_token, arity="optional", is_secret=True)
HOST = ArgType("HOST", _parse_host, unset_values=("None",))
ROOT_PATH = ArgType("PREFIX", _parse_root_path)
MAX_MODEL_LEN = ArgType("N|auto", _parse_max_model_len, is_numeric=True)
BLOCK_SIZE = ArgType("N", _parse_block_size, is_numeric=True)
GENERATION_CONFIG = ArgType("auto|vllm|DIR", _parse_generation_config)
CHAT_TEMPLATE = ArgType("FILE|JINJA", _parse_chat_template)
STRUCTURED_OUTPUTS = ArgType("JSON", _parse_structured_outputs, is_json=True)
GUIDED_DECODING_BACKEND = ArgType("NAME", _parse_guided_decoding_backend)
IMAGE_LIMIT = ArgType("JSON", _parse_image_limit, is_json=True)
KV_CACHE_GIB = ArgType("GIB", _parse_kv_cache_gib, is_numeric=True)
THREADS = ArgType("N", _parse_num_threads)
CORES = ArgType("LIST", _parse_cores)

DTYPE = choice(
    "bfloat16", "float16", "float32", auto=None, aliases={"half": "float16", "float": "float32"}
)
CACHE_DTYPE = choice(
    "bfloat16",
    "float16",
    "float32",
    "fp8",
    auto=None,
    aliases={"half": "float16", "float": "float32", "fp8_e4m3": "fp8", "fp8_per_token_head": "fp8"}
    | dict.fromkeys(
        ("fp8_ds_mla", "fp8_e5m2", "fp8_inc"),
        AdjustedValue("fp8", "Stoker's fp8 format is used: E4M3, with a scale for each token."),
    ),
)
QUANTIZATION = choice(
    *get_args(OnlineQuantization),
    *get_args(CheckpointQuantization),
    aliases={"awq_marlin": "awq", "gptq_marlin": "gptq", "gpt_oss_mxfp4": "mxfp4"}
    | {"fp8_per_channel": "fp8"}
    | dict.fromkeys(
        ("fp8_per_tensor", "fp8_per_block"),
        AdjustedValue("fp8", "weights that are rounded at load have a scale for each output."),
    )
    # These name one of vLLM's loaders, which reads several formats. The format is detected.
    | dict.fromkeys(("none", "auto_awq", "auto_gptq", "moe_wna16", "inc", "auto-round"))
    | dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed", "modelopt_mxfp8")),
)
TOOL_CALL_PARSER = parser_name(
    *get_args(ToolParserName),
    TEMPLATE_PARSER,
    aliases={
        "glm47": "glm45",
        "granite4": "hermes",
        "llama4_json": "llama3_json",
        "qwen3_json": "hermes",
        "qwen3_xml": "qwen3_coder",
    },
)
REASONING_PARSER = parser_name(
    *get_args(ReasoningParserName),
    TEMPLATE_PARSER,
    aliases={"glm47": "glm45", "nano_v3": "nemotron_v3"},
)
TOKENIZER_MODE = choice(
    "auto",
    "hf",
    aliases={
        "slow": "hf",
        "mistral": AdjustedValue("auto", "the model's own tokenizer and chat template are used."),
        "deepseek_v32": AdjustedValue(
            "auto",
            "the model's chat template is used, or Stoker's for DeepSeek-V3.2 if it has none.",
        ),
    }
    # In vLLM these keep the model's tokenizer, and write chat prompts in code instead of Jinja.
    | dict.fromkeys(
        ("cohere", "deepseek_v4", "deepseek_v41", "inkling", "kimi_k3"),
        AdjustedValue(
            "auto",
            "the model's own tokenizer and chat template are used, and not vLLM's prompt encoder. "
            "If the model has no template, chat requests need --chat-template.",
        ),
    ),
)
CONFIG_FORMAT = choice(
    "auto",
    "hf",
    aliases={"mistral": AdjustedValue("auto", "config.json is read, and not params.json.")},
)
LOAD_FORMAT = choice(
    auto=False,
    safetensors=False,
    dummy=True,
    aliases=dict.fromkeys(
        ("hf", "fastsafetensors", "instanttensor", "ipc_cache", "mistral", "pt", "runai_streamer"),
        AdjustedValue(False, "the weight files are read by Stoker's own loader."),
    ),
)
LOG_LEVEL = choice(
    debug="DEBUG",
    info="INFO",
    warning="WARNING",
    error="ERROR",
    critical="CRITICAL",
    aliases={"trace": "DEBUG", "notset": "DEBUG", "warn": "WARNING", "fatal": "CRITICAL"},
)
