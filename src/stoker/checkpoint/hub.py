"""Choosing the commit of a hub repository that a start uses, and fetching its files."""

import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from stoker.checkpoint.download import Failure, Request, SilentBar, download
from stoker.checkpoint.tensors import has_shards, shard_names
from stoker.config import HubConfig
from stoker.errors import CheckpointError
from stoker.progress import byte_progress

log = logging.getLogger(__name__)

BRIEF_SECONDS = 3.0  # The wait for the hub's answer, when the cache could serve without it.
PATIENT_SECONDS = 60.0
RETRY_PAUSES = (1.0, 2.0, 4.0)  # After a 429 or a 5xx, when the cache could not.

_COMMIT = re.compile(r"[0-9a-f]{40}")
# Nearly every model has these, and without them it would run with other settings.
_USUAL_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")
_MAX_NAMED = 4


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    hub: HubConfig

    @property
    def token(self) -> str | None:
        return self.hub.token.value if self.hub.token else None


@dataclass
class Snapshot:
    """One commit's folder in the model cache, which may hold only some of its files."""

    repository: Repository
    folder: Path
    files: dict[str, int]  # All that the commit has, with their sizes.
    failure: Failure | None = None  # Why the hub cannot be asked for more.

    def missing(self, files: Iterable[str]) -> list[str]:
        """Those that the commit has and the cache does not."""
        listed = sorted(self.files.keys() & set(files))
        return [file for file in listed if not (self.folder / file).exists()]

    def fetch(self, files: Iterable[str]) -> None:
        repository, missing = self.repository, self.missing(files)
        if missing and self.failure:
            named = ", ".join(missing[:_MAX_NAMED]) + (", ..." if missing[_MAX_NAMED:] else "")
            raise CheckpointError(
                f"The cached copy of {repository.name} in {self.folder} lacks {named}.",
                f"\n{_explain(repository, self.failure)}",
            )
        if missing:
            cache = repository.hub.download_dir
            request = Request(repository.name, self.folder.name, missing, cache, repository.token)
            with byte_progress("Downloading", sum(self.files[f] for f in missing)) as advance:
                failure = download(request, advance)
            if failure:
                raise _explain(repository, failure)

    def record_revision(self) -> None:
        """Points the cache's name for the revision at this commit, for starts without the hub.

        The client does not do that for a download by commit. Until this commit has its weights,
        the name stays with an older one that does.
        """
        revision, commit = self.repository.revision, self.folder.name
        before = _cached_folder(self.repository)
        if _COMMIT.fullmatch(revision) or before == self.folder:
            return
        with suppress(CheckpointError):
            if before and has_shards(before) and not has_shards(self.folder):
                return
        reference = self.folder.parents[1] / "refs" / revision
        temporary = self.folder.parents[1] / f"ref.{os.getpid()}.tmp"
        with suppress(OSError):  # The cache may be read-only.
            reference.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(commit)
            temporary.replace(reference)


# A process chooses once, so a push cannot give it a model and a tokenizer from two commits.
_chosen: dict[Repository, Snapshot] = {}


def open_snapshot(repository: Repository, needs: Callable[[Snapshot], list[str]]) -> Snapshot:
    """The revision's commit on the hub, or the cached one if the hub gives no answer.

    The hub has only a moment to answer if the cache has every file that `needs` names.
    """
    if repository not in _chosen:
        # Failures are reported here, and the client's handler would not write in our format.
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        _chosen[repository] = _choose(repository, needs)
    return _chosen[repository]


def _choose(repository: Repository, needs: Callable[[Snapshot], list[str]]) -> Snapshot:
    name, folder = repository.name, _cached_folder(repository)
    cached, whole = None, False
    if folder:
        with suppress(CheckpointError):  # A newer commit may mend a config that cannot be read.
            cached = Snapshot(repository, folder, _cached_files(repository, folder))
            whole = not cached.missing(needs(cached))
    answer = _ask_in_time(repository, brief=whole)
    if isinstance(answer, Snapshot):
        log.info("Using commit %s of %s", answer.folder.name, name)
        return answer
    if not cached:
        raise _explain(repository, answer)
    cached.failure, commit = answer, cached.folder.name
    if constants.HF_HUB_OFFLINE:
        log.info("Using commit %s of %s from the cache: HF_HUB_OFFLINE is set", commit, name)
    else:
        why = f"{answer.kind}: {answer.reason}"
        log.warning("Using commit %s of %s from the cache. The hub failed: %s", commit, name, why)
    return cached


def _ask_in_time(repository: Repository, *, brief: bool) -> Snapshot | Failure:
    """On a thread, since the client has no time-out for listing files or for looking up a host."""
    seconds, pauses = (BRIEF_SECONDS, ()) if brief else (PATIENT_SECONDS, RETRY_PAUSES)
    answers: queue.SimpleQueue[Snapshot | Failure] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(_ask(repository, pauses))
        except Exception as error:  # The client lets its HTTP library's own errors through.
            answers.put(Failure.of(error))

    threading.Thread(target=ask, name="hub", daemon=True).start()
    try:
        return answers.get(timeout=seconds)
    except queue.Empty:
        return Failure("TimeoutError", f"no answer in {seconds:g} s")


def _ask(repository: Repository, pauses: Iterable[float]) -> Snapshot:
    name, cache, token = repository.name, repository.hub.download_dir, repository.token
    commit = repository.revision
    if not _COMMIT.fullmatch(commit):
        commit = _head(repository, pauses)
    # With no file to fetch, this stores the commit's list of files, unless that is there already.
    folder = huggingface_hub.snapshot_download(
        name, revision=commit, cache_dir=cache, token=token, allow_patterns=[], tqdm_class=SilentBar
    )
    files = _listed_files(repository, commit)
    if "config.json" in files:  # Anyone may list a gated repository; this shows that we may read.
        huggingface_hub.hf_hub_download(
            name, "config.json", revision=commit, cache_dir=cache, token=token, tqdm_class=SilentBar
        )
    return Snapshot(repository, Path(folder), files)


def _head(repository: Repository, pauses: Iterable[float]) -> str:
    """The commit that a branch or a tag names. The client retries every request but this one."""
    api = huggingface_hub.HfApi(token=repository.token)
    for pause in pauses:
        try:
            return str(api.model_info(repository.name, revision=repository.revision).sha)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 429 and error.response.status_code < 500:
                raise
        time.sleep(pause)
    return str(api.model_info(repository.name, revision=repository.revision).sha)


def _listed_files(repository: Repository, commit: str) -> dict[str, int]:
    listed = huggingface_hub.get_cached_repo_tree(
        repository.name, revision=commit, cache_dir=repository.hub.download_dir
    )
    return {file.path: file.size or 0 for file in listed}


def _cached_folder(repository: Repository) -> Path | None:
    try:
        folder = huggingface_hub.snapshot_download(
            repository.name,
            revision=repository.revision,
            cache_dir=repository.hub.download_dir,
            local_files_only=True,
            allow_patterns=[],
        )
    except (OSError, errors.HFValidationError):
        return None
    return Path(folder)


def _cached_files(repository: Repository, folder: Path) -> dict[str, int]:
    with suppress(errors.CachedRepoTreeNotFoundError):
        return _listed_files(repository, folder.name)
    # transformers and older clients store no list, but they do note each file that was not found.
    name, cache = repository.name, repository.hub.download_dir
    files = [str(path.relative_to(folder)) for path in folder.rglob("*")]
    files += [
        file
        for file in _USUAL_FILES
        if huggingface_hub.try_to_load_from_cache(name, file, cache, folder.name) is None
    ]
    return dict.fromkeys(files + shard_names(folder), 0)


def _explain(repository: Repository, failure: Failure) -> CheckpointError:
    name = repository.name
    if constants.HF_HUB_OFFLINE:
        return CheckpointError(
            f"{name} is neither a folder nor whole in the model cache, and HF_HUB_OFFLINE is set.",
            "Unset it to download the model, name the cache with --download-dir, or name a folder.",
        )
    match failure.kind:
        case "GatedRepoError":
            return CheckpointError(
                f"{name} is gated.", "Accept its terms on huggingface.co, and set HF_TOKEN."
            )
        case "RevisionNotFoundError":
            return CheckpointError(f"{name} has no revision {repository.revision}.")
        case "RepositoryNotFoundError" | "HFValidationError":
            return CheckpointError(
                f"{name} is neither a folder nor a model on the hub.",
                "Check the spelling; for a private model, set HF_TOKEN.",
            )
    return CheckpointError(
        f"{name} is not a folder, and downloading it failed: {failure.kind}: {failure.reason}",
        "\nCheck the name, the network and the free space, or name a local folder.",
    )
