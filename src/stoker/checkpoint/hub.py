"""Downloading from the Hugging Face hub into its ordinary cache."""

import logging
from multiprocessing.dummy import Pool
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from stoker.checkpoint.tensors import shard_names
from stoker.config import HubConfig
from stoker.errors import CheckpointError, StokerError
from stoker.progress import Advance, byte_progress

log = logging.getLogger(__name__)

SMALL_FILES = (".json", ".jinja", "tokenizer.model", "merges.txt")
PARALLEL_FILES = 4
TIMEOUT_SECONDS = 30


def download(name: str, revision: str | None, hub: HubConfig, *, weights: bool) -> Path:
    try:
        return _download(name, revision, hub, weights)
    except StokerError:
        raise
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{name} is gated.", "Accept its terms on huggingface.co, and set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{name} has no revision {revision}.") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(
            f"{name} is neither a folder nor a model on the hub.",
            "Check the spelling; for a private model, set HF_TOKEN.",
        ) from None
    except errors.OfflineModeIsEnabled:
        raise CheckpointError(
            f"{name} is neither a folder nor whole in the model cache, and HF_HUB_OFFLINE is set.",
            "Unset it to download the model, or name the cache with --download-dir.",
        ) from None
    except Exception as error:  # The hub's client lets its HTTP library's own errors through.
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"{name} is not a folder, and downloading it failed: {type(error).__name__}: {reason}",
            "\nCheck the name, the network and the free space, or name a local folder.",
        ) from None


def _download(name: str, revision: str | None, hub: HubConfig, weights: bool) -> Path:
    token = hub.token.value if hub.token else None
    info = HfApi(token=token).model_info(
        name, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS
    )
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def fetch(files: list[str], revision: str | None) -> list[str]:
        with byte_progress("Downloading", sum(sizes[f] for f in files)) as advance:
            counter = _counter(advance)

            def one(file: str) -> str:
                return hf_hub_download(
                    name,
                    file,
                    revision=revision,
                    cache_dir=hub.download_dir,
                    token=token,
                    tqdm_class=counter,
                )

            # Daemon threads, so that Ctrl-C does not wait for a download to end.
            with Pool(PARALLEL_FILES) as pool:
                return list(pool.imap(one, files))

    small = [file for file in sizes if "/" not in file and file.endswith(SMALL_FILES)]
    if not small:
        raise CheckpointError(f"{name} has neither a config.json nor a tokenizer.")
    # The weights come last, so that an interrupted download never looks whole.
    folder = Path(fetch(small, revision)[0]).parent.absolute()
    if weights:
        shards = [file for file in shard_names(folder) if file in sizes]
        # Quantizers give a lone file names of their own.
        shards = shards or [f for f in sizes if "/" not in f and f.endswith(".safetensors")]
        if shards:
            log.info("Downloading the weights of %s", name)
            fetch(shards, folder.name)  # By commit: the branch may move during a long download.
    return folder


def _counter(advance: Advance) -> type[tqdm]:
    """A bar for the hub's client that draws nothing and reports to ours."""

    class Counter(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
            advance(options.get("initial", 0))

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

    return Counter
