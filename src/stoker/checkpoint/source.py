"""Resolves a model's name, a hub id or a path, to a directory on this machine."""

import fnmatch
import logging
import re
import shlex
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.checkpoint import filenames
from stoker.checkpoint.files import read_json_object
from stoker.checkpoint.pooling import is_pooling_model
from stoker.checkpoint.sentence_transformers import settings_files
from stoker.checkpoint.tensors import all_weight_files, find_index, find_weight_files
from stoker.config import HubConfig, LoraConfig, ModelConfig
from stoker.errors import CheckpointError
from stoker.logs import escape_control_chars

if TYPE_CHECKING:
    from stoker.checkpoint.hub import Snapshot

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# Matches a .gguf file, a repository named *-GGUF, and llama.cpp's repository:quantization.
_GGUF_NAME = re.compile(r".*([._-]gguf(:.*)?|:(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*))", re.I)
_GGUF_MAGIC = b"GGUF"
# Matches weights in any format, but not a trainer's training_args.bin.
_WEIGHT_FILE = re.compile(
    r".*(\.(safetensors|gguf|pth?|ckpt|h5|msgpack|onnx|npz)|model.*\.bin)", re.I
)


def find_model(model: ModelConfig, *, weights: bool = True) -> Path:
    """Return the model's directory, and download what is missing from it.

    Without `weights`, only the small files are downloaded. Every call in a process returns the same
    directory.
    """
    if directory := _local_directory(model.name):
        if _is_adapter([path.name for path in directory.glob("*")]):
            raise _adapter_error(model.name, directory)
        is_dummy = model.dummy_weights and (directory / "config.json").exists()
        if not (_has_weights(directory) or is_dummy) and _holds_gguf(directory):
            raise _gguf_error(model.name)
    else:
        directory = _fetch_model(model, weights=weights and not model.dummy_weights)
    if not (directory / "config.json").exists():
        raise CheckpointError(
            f"{model.name} has no config.json.", "Name a checkpoint in the Hugging Face layout."
        )
    return directory


def find_config_only(model: ModelConfig) -> Path | None:
    """Return the directory of a model that has a config.json and no weights, for planning.

    None if it has weights in any format, locally or on a hub that can be reached.
    """
    snapshot = None
    if not (directory := _local_directory(model.name)):
        snapshot = _open_snapshot(model.name, model.revision, model.hub, partial(_all_files, model))
        directory = snapshot.directory
    online = snapshot if snapshot and not snapshot.failure else None
    files = list(online.files) if online else [path.name for path in directory.glob("*")]
    if (
        "config.json" not in files
        or any(map(_WEIGHT_FILE.fullmatch, files))
        or _holds_gguf(directory)
    ):
        return None
    if online:
        _fetch_small_files(model, online)
        online.record_revision()
    return directory


def find_tokenizer(name: str, revision: str | None = None, hub: HubConfig | None = None) -> Path:
    """Return a tokenizer's directory, and download only the tokenizer's files if needed."""
    if directory := _local_directory(name):
        return directory
    snapshot = _open_snapshot(name, revision, hub or HubConfig(), _tokenizer_files)
    if not any(file in snapshot.files for file in filenames.VOCABULARY):
        raise CheckpointError(f"{name} has no tokenizer.")
    snapshot.fetch(_tokenizer_files(snapshot))
    snapshot.record_revision()
    return snapshot.directory


def has_tokenizer(directory: Path) -> bool:
    return any((directory / name).exists() for name in filenames.VOCABULARY)


def needs_conversion(directory: Path, tokenizer_mode: str) -> bool:
    """Whether the tokenizer is built from other files, rather than read from tokenizer.json."""
    return tokenizer_mode == "hf" or not (directory / "tokenizer.json").exists()


def _has_weights(directory: Path) -> bool:
    """Whether the directory has any weight file that Stoker reads, complete or not."""
    return bool(find_weight_files([path.name for path in directory.glob("*")]))


def needs_download(model: ModelConfig) -> bool:
    """Whether some of the model's weights are still only on the hub."""
    if _local_directory(model.name):
        return False
    snapshot = _open_snapshot(model.name, model.revision, model.hub, partial(_all_files, model))
    return not snapshot.failure and bool(snapshot.missing_files(_weight_files(snapshot)))


def is_hub_id(name: str) -> bool:
    """Whether `name` has the form of a model id. A directory of that name comes first."""
    return bool(_HUB_ID.fullmatch(name)) and not name.lower().endswith(".gguf")


def _local_directory(name: str) -> Path | None:
    """The directory that `name` refers to, or None for a hub id. Anything else is refused."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if not path.exists() and is_hub_id(name):
        return None
    if _GGUF_NAME.fullmatch(name) or _has_gguf_magic(path):
        raise _gguf_error(name)
    if path.exists():
        raise CheckpointError(
            f"{name} is a file.", "Name the directory that holds config.json and the weights."
        )
    raise CheckpointError(f"There is no directory {name}, and it is not a Hugging Face model id.")


def _open_snapshot(
    name: str,
    revision: str | None,
    hub: HubConfig,
    required_files: Callable[["Snapshot"], list[str]],
) -> "Snapshot":
    # Imported here: huggingface_hub takes 0.4 s, which a start from a directory need not spend.
    from stoker.checkpoint.hub import Repository, open_snapshot

    try:
        return open_snapshot(Repository(name, revision or "main", hub), required_files)
    except CheckpointError:
        if _GGUF_NAME.fullmatch(name):
            raise _gguf_error(name) from None
        raise


def _fetch_model(model: ModelConfig, *, weights: bool) -> Path:
    snapshot = _open_snapshot(model.name, model.revision, model.hub, partial(_all_files, model))
    if _is_adapter(snapshot.files):
        snapshot.fetch([filenames.ADAPTER_CONFIG])
        raise _adapter_error(model.name, snapshot.directory)
    if not (model.dummy_weights and "config.json" in snapshot.files):
        _check_format(model.name, snapshot.files)
    _fetch_small_files(model, snapshot)
    if weights and snapshot.missing_files(_weight_files(snapshot)):
        if not snapshot.failure:
            log.info("Downloading the weights of %s", model.name)
        snapshot.fetch(_weight_files(snapshot))
        snapshot.fetch(_weight_files(snapshot))  # The first call may have fetched only the index.
    snapshot.record_revision()
    return snapshot.directory


def _fetch_small_files(model: ModelConfig, snapshot: "Snapshot") -> None:
    snapshot.fetch(_small_files(model, snapshot))
    snapshot.fetch(_small_files(model, snapshot))  # modules.json may have named more.


def _check_format(name: str, files: Collection[str]) -> None:
    """Refuse a repository that has no weights in a format that Stoker reads."""
    if find_weight_files(files) or any(file.endswith(".safetensors") for file in files):
        return
    if any(file.lower().endswith(".gguf") for file in files):
        raise _gguf_error(name)
    raise CheckpointError(
        f"{name} has no *.safetensors file, and no pytorch_model.bin.",
        "Name a copy whose weights were converted to safetensors, or pass --load-format dummy.",
    )


def _all_files(model: ModelConfig, snapshot: "Snapshot") -> list[str]:
    return _small_files(model, snapshot) + ([] if model.dummy_weights else _weight_files(snapshot))


def _small_files(model: ModelConfig, snapshot: "Snapshot") -> list[str]:
    """The files other than weights that serving this model needs."""
    files = [*filenames.MODEL, *filenames.PROCESSOR, *settings_files(snapshot.directory)]
    files += fnmatch.filter(snapshot.files, filenames.ASCEND_QUANTIZATION)
    hf_config = read_json_object(snapshot.directory / "config.json", optional=True)
    # Other programs leave these out of the cache when config.json says the same.
    if not (snapshot.failure and hf_config.get("quantization_config")):
        files += filenames.QUANTIZATION
    if not (model.skip_tokenizer_init or model.tokenizer or model.tokenizer_revision):
        files += _tokenizer_files(snapshot)
    elif hf_config and is_pooling_model(snapshot.directory, model):
        files += filenames.TOKENIZER  # They may give its length, and the tokens of its score.
    return files


def _tokenizer_files(snapshot: "Snapshot") -> list[str]:
    files = ["config.json", *filenames.TOKENIZER, *filenames.TEMPLATE]
    files += fnmatch.filter(snapshot.files, filenames.NAMED_TEMPLATES)
    if "tokenizer.json" in snapshot.files:
        return [*files, "added_tokens.json"]  # transformers reads this one too.
    return [*files, *filenames.SLOW_TOKENIZER]


def _weight_files(snapshot: "Snapshot") -> list[str]:
    """The weight files to fetch next: the index while it is missing, and then the shards."""
    index = find_index(snapshot.directory, snapshot.files)
    if index and snapshot.missing_files([index]):
        return [index]
    return all_weight_files(snapshot.directory, snapshot.files)


def _is_adapter(files: Collection[str]) -> bool:
    """Whether these are a PEFT adapter's files, with no model's weights beside them."""
    others = [file for file in files if not file.startswith("adapter_")]
    has_model = "config.json" in files and find_weight_files(others)
    return filenames.ADAPTER_CONFIG in files and not has_model


def _adapter_error(name: str, directory: Path) -> CheckpointError:
    config = read_json_object(directory / filenames.ADAPTER_CONFIG)
    base = str(config.get("base_model_name_or_path") or "BASE_MODEL")
    command = ["stoker", "serve", base, "--enable-lora", "--lora-modules", f"adapter={name}"]
    pattern = config.get("rank_pattern")
    ranks = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    rank = max((each for each in ranks if isinstance(each, int)), default=0)
    if rank > LoraConfig().max_lora_rank:
        command += ["--max-lora-rank", str(rank)]
    return CheckpointError(
        f"{name} is a LoRA adapter, and not a whole model.",
        'Serve its base with it, and name "adapter" as the model in requests:'
        f"\n{escape_control_chars(shlex.join(command))}",
    )


def _holds_gguf(directory: Path) -> bool:
    return any(directory.glob("*.gguf")) or any(directory.glob("*/*.gguf"))


def _has_gguf_magic(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC
    return False


def _gguf_error(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is a GGUF model, and GGUF is not supported.",
        "Name the safetensors model that it was made from, with --quantization w8a8 or w4a8 to "
        "make it smaller, or a GPTQ, AWQ or FP8 version of it.",
    )
