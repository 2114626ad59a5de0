"""From a hub id or a folder to a folder on this machine."""

import re
from collections.abc import Callable
from pathlib import Path

from stoker.checkpoint.tensors import has_shards
from stoker.config import HubConfig, ModelConfig
from stoker.errors import CheckpointError

TOKENIZER_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", "merges.txt")

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def find_model(model: ModelConfig, *, weights: bool = True) -> Path:
    needs_tokenizer = not (model.skip_tokenizer or model.tokenizer)

    def complete(folder: Path) -> bool:
        return (
            (folder / "config.json").exists()
            and (not needs_tokenizer or has_tokenizer(folder))
            # Weights are fetched last, so without them the small files may be incomplete too.
            and (model.dummy_weights or has_shards(folder))
        )

    folder = _find(model.name, model.revision, model.hub, complete, weights=weights)
    if not (folder / "config.json").exists():
        raise CheckpointError(
            f"{model.name} has no config.json.", "Name a checkpoint in the Hugging Face layout."
        )
    return folder


def find_tokenizer(name: str, revision: str | None = None, hub: HubConfig | None = None) -> Path:
    return _find(name, revision, hub or HubConfig(), has_tokenizer, weights=False)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in TOKENIZER_FILES)


def has_weights(folder: Path) -> bool:
    """Whether any are here, which is not to say that they are whole."""
    return any(folder.glob("*.safetensors"))


def _find(
    name: str,
    revision: str | None,
    hub: HubConfig,
    complete: Callable[[Path], bool],
    *,
    weights: bool,
) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if path.exists():
        raise CheckpointError(
            f"{name} is a file.", "Name the folder that holds config.json and *.safetensors."
        )
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"There is no folder {name}, and that is no Hugging Face model id.")
    # A whole copy is used without asking the hub, so that a start never waits on the network.
    cached = _cached_snapshot(name, revision or "main", hub)
    if cached is not None and complete(cached):
        return cached

    from stoker.checkpoint.hub import download

    try:
        return download(name, revision, hub, weights=weights)
    except CheckpointError:
        if not weights and cached is not None and (cached / "config.json").exists():
            return cached  # Enough to plan with.
        raise


def _cached_snapshot(name: str, revision: str, hub: HubConfig) -> Path | None:
    # The cache's layout is documented, and the library's own look-up takes 0.5 s to import.
    from huggingface_hub import constants

    cache = Path(hub.download_dir or constants.HF_HUB_CACHE).expanduser().absolute()
    repository = cache / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshot = repository / "snapshots" / commit
    return snapshot if commit and snapshot.is_dir() else None
