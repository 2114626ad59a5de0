"""From a hub id or a folder to a folder on this machine."""

import fnmatch
import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.checkpoint import names
from stoker.checkpoint.files import read_object
from stoker.checkpoint.tensors import index_name, shard_names
from stoker.config import HubConfig, ModelConfig
from stoker.errors import CheckpointError

if TYPE_CHECKING:
    from stoker.checkpoint.hub import Snapshot

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# A file, a repository's usual suffix, or llama.cpp's way to choose one file of a repository.
_GGUF_NAME = re.compile(r".*([._-]gguf(:.*)?|:(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*))", re.I)
_GGUF_MAGIC = b"GGUF"
# In any format. A trainer's training_args.bin holds none.
_WEIGHTS = re.compile(r".*(\.(safetensors|gguf|pth?|ckpt|h5|msgpack|onnx|npz)|model.*\.bin)", re.I)


def find_model(model: ModelConfig, *, weights: bool = True) -> Path:
    """Without `weights`, only the small files are downloaded. Every call gives the same folder."""
    if folder := _local_folder(model.name):
        is_dummy = model.dummy_weights and (folder / "config.json").exists()
        if not (has_weights(folder) or is_dummy) and _holds_gguf(folder):
            raise _gguf(model.name)
    else:
        folder = _fetch_model(model, weights=weights and not model.dummy_weights)
    if not (folder / "config.json").exists():
        raise CheckpointError(
            f"{model.name} has no config.json.", "Name a checkpoint in the Hugging Face layout."
        )
    return folder


def find_config_only(model: ModelConfig) -> Path | None:
    """The folder of a model that has a config.json and no weights, which is enough to plan with.

    None if it has weights in any format, here or on a hub that answers.
    """
    snapshot = None
    if not (folder := _local_folder(model.name)):
        snapshot = _open(model.name, model.revision, model.hub, partial(_all_files, model))
        folder = snapshot.folder
    online = snapshot if snapshot and not snapshot.failure else None
    files = list(online.files) if online else [path.name for path in folder.glob("*")]
    if "config.json" not in files or any(map(_WEIGHTS.fullmatch, files)) or _holds_gguf(folder):
        return None
    if online:
        online.fetch(_small_files(model, online))
        online.record_revision()
    return folder


def find_tokenizer(name: str, revision: str | None = None, hub: HubConfig | None = None) -> Path:
    if folder := _local_folder(name):
        return folder
    snapshot = _open(name, revision, hub or HubConfig(), _tokenizer_files)
    if not any(file in snapshot.files for file in names.VOCABULARY):
        raise CheckpointError(f"{name} has no tokenizer.")
    snapshot.fetch(_tokenizer_files(snapshot))
    snapshot.record_revision()
    return snapshot.folder


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in names.VOCABULARY)


def needs_conversion(folder: Path, tokenizer_mode: str) -> bool:
    """Whether transformers builds the tokenizer, rather than Stoker reading tokenizer.json."""
    return tokenizer_mode == "hf" or not (folder / "tokenizer.json").exists()


def has_weights(folder: Path) -> bool:
    """Whether any are here, which is not to say that they are whole."""
    return any(folder.glob("*.safetensors"))


def needs_download(model: ModelConfig) -> bool:
    """Whether some of its weights are still only on the hub."""
    if _local_folder(model.name):
        return False
    snapshot = _open(model.name, model.revision, model.hub, partial(_all_files, model))
    return not snapshot.failure and bool(snapshot.missing(_weight_files(snapshot)))


def _local_folder(name: str) -> Path | None:
    """None for a hub id."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if not path.exists() and _HUB_ID.fullmatch(name) and not name.lower().endswith(".gguf"):
        return None
    if _GGUF_NAME.fullmatch(name) or _begins_as_gguf(path):
        raise _gguf(name)
    if path.exists():
        raise CheckpointError(
            f"{name} is a file.", "Name the folder that holds config.json and *.safetensors."
        )
    raise CheckpointError(f"There is no folder {name}, and that is no Hugging Face model id.")


def _open(
    name: str, revision: str | None, hub: HubConfig, needs: Callable[["Snapshot"], list[str]]
) -> "Snapshot":
    # The hub's client takes 0.4 s to import, which a start from a folder does not spend.
    from stoker.checkpoint.hub import Repository, open_snapshot

    try:
        return open_snapshot(Repository(name, revision or "main", hub), needs)
    except CheckpointError:
        if _GGUF_NAME.fullmatch(name):
            raise _gguf(name) from None
        raise


def _fetch_model(model: ModelConfig, *, weights: bool) -> Path:
    snapshot = _open(model.name, model.revision, model.hub, partial(_all_files, model))
    if not (model.dummy_weights and "config.json" in snapshot.files):
        _check_format(model.name, snapshot.files)
    snapshot.fetch(_small_files(model, snapshot))
    if weights and snapshot.missing(_weight_files(snapshot)):
        if not snapshot.failure:
            log.info("Downloading the weights of %s", model.name)
        snapshot.fetch(_weight_files(snapshot))
        snapshot.fetch(_weight_files(snapshot))  # The first may have been only the index.
    snapshot.record_revision()
    return snapshot.folder


def _check_format(name: str, files: Collection[str]) -> None:
    if any(file.endswith(".safetensors") for file in files):
        return
    if any(file.lower().endswith(".gguf") for file in files):
        raise _gguf(name)
    raise CheckpointError(
        f"{name} has no *.safetensors file.",
        "Name a copy whose weights were converted to safetensors, or pass --load-format dummy.",
    )


def _all_files(model: ModelConfig, snapshot: "Snapshot") -> list[str]:
    return _small_files(model, snapshot) + ([] if model.dummy_weights else _weight_files(snapshot))


def _small_files(model: ModelConfig, snapshot: "Snapshot") -> list[str]:
    files = [*names.MODEL, *names.PROCESSOR]
    files += fnmatch.filter(snapshot.files, names.ASCEND_QUANTIZATION)
    description = read_object(snapshot.folder / "config.json", optional=True)
    # Other programs leave these out of the cache when config.json says the same.
    if not (snapshot.failure and description.get("quantization_config")):
        files += names.QUANTIZATION
    if not (model.skip_tokenizer or model.tokenizer or model.tokenizer_revision):
        files += _tokenizer_files(snapshot)
    return files


def _tokenizer_files(snapshot: "Snapshot") -> list[str]:
    files = ["config.json", *names.TOKENIZER, *names.TEMPLATE]
    files += fnmatch.filter(snapshot.files, names.NAMED_TEMPLATES)
    if "tokenizer.json" in snapshot.files:
        return [*files, "added_tokens.json"]  # transformers reads it even so.
    return [*files, *names.OTHER_TOKENIZER]


def _weight_files(snapshot: "Snapshot") -> list[str]:
    """The index, while that is missing, and then the shards."""
    index = index_name(snapshot.folder, snapshot.files)
    if index and snapshot.missing([index]):
        return [index]
    return shard_names(snapshot.folder, snapshot.files)


def _holds_gguf(folder: Path) -> bool:
    return any(folder.glob("*.gguf")) or any(folder.glob("*/*.gguf"))


def _begins_as_gguf(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC
    return False


def _gguf(name: str) -> CheckpointError:
    return CheckpointError(
        f"{name} is a GGUF model, and GGUF is not supported.",
        "Name the safetensors model that it was made from, with --quantization w8a8 or w4a8 to "
        "make it smaller, or a GPTQ, AWQ or FP8 version of it.",
    )
