"""Resolves a Hugging Face Hub revision to a commit, and falls back to the local cache."""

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

from stoker.checkpoint.download import DownloadRequest, HubFailure, SilentBar, download
from stoker.checkpoint.tensors import all_weight_files, has_shards
from stoker.config import HubConfig
from stoker.errors import CheckpointError
from stoker.progress import byte_progress

log = logging.getLogger(__name__)

# How long to wait for the hub, depending on whether the cache could serve without it.
CACHED_TIMEOUT_SECONDS = 3.0
UNCACHED_TIMEOUT_SECONDS = 60.0
RETRY_DELAYS_SECONDS = (1.0, 2.0, 4.0)  # After a 429 or a 5xx, if the model is not cached.

_COMMIT = re.compile(r"[0-9a-f]{40}")
# Nearly every model has these, and without them it would run with other settings.
_USUAL_FILES = ("config.json", "generation_config.json", "tokenizer_config.json")
_MAX_FILES_SHOWN = 4


@dataclass(frozen=True)
class Repository:
    """A hub repository and the requested revision, with the settings to reach it."""

    name: str
    revision: str
    hub: HubConfig

    @property
    def token(self) -> str | None:
        return self.hub.token.value if self.hub.token else None


@dataclass
class Snapshot:
    """One commit's directory in the model cache, which may hold only some of its files."""

    repository: Repository
    directory: Path
    files: dict[str, int]  # Every file of the commit, with its size in bytes.
    failure: HubFailure | None = None  # Set if the hub is unavailable, so only the cache serves.

    @property
    def commit(self) -> str:
        return self.directory.name

    def missing_files(self, files: Iterable[str]) -> list[str]:
        """Those of `files` that the commit has, but the cache does not."""
        listed = sorted(self.files.keys() & set(files))
        return [file for file in listed if not (self.directory / file).exists()]

    def fetch(self, files: Iterable[str]) -> None:
        """Download those of `files` that the commit has and that are not yet cached."""
        repository = self.repository
        missing = self.missing_files(files)
        if not missing:
            return
        if self.failure:
            shown = ", ".join(missing[:_MAX_FILES_SHOWN])
            if len(missing) > _MAX_FILES_SHOWN:
                shown += ", ..."
            raise CheckpointError(
                f"The cached copy of {repository.name} in {self.directory} lacks {shown}.",
                f"\n{_hub_error(repository, self.failure)}",
            )
        cache_dir = repository.hub.download_dir
        request = DownloadRequest(
            repository.name, self.commit, missing, cache_dir, repository.token
        )
        with byte_progress("Downloading", sum(self.files[file] for file in missing)) as advance:
            failure = download(request, advance)
        if failure:
            raise _hub_error(repository, failure)

    def record_revision(self) -> None:
        """Point the cache's ref for the revision at this commit, for later offline starts.

        huggingface_hub does not do that for a download by commit. Until this commit has its
        weights, the ref stays with an older commit that has them.
        """
        revision = self.repository.revision
        previous = _cached_directory(self.repository)
        if _COMMIT.fullmatch(revision) or previous == self.directory:
            return
        with suppress(CheckpointError):
            if previous and has_shards(previous) and not has_shards(self.directory):
                return
        reference = self.directory.parents[1] / "refs" / revision
        temporary = self.directory.parents[1] / f"ref.{os.getpid()}.tmp"
        with suppress(OSError):  # The cache may be read-only.
            reference.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(self.commit)
            temporary.replace(reference)


# A process resolves each revision once, so that a push to the hub cannot give it a model and a
# tokenizer from different commits.
_snapshots: dict[Repository, Snapshot] = {}


def open_snapshot(
    repository: Repository, required_files: Callable[[Snapshot], list[str]]
) -> Snapshot:
    """Return the revision's commit on the hub, or the cached commit if the hub fails.

    The wait for the hub is short if the cache has every file that `required_files` lists.
    """
    if repository not in _snapshots:
        # Failures are reported here, and the library's handler does not use our log format.
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
        _snapshots[repository] = _resolve_snapshot(repository, required_files)
    return _snapshots[repository]


def _resolve_snapshot(
    repository: Repository, required_files: Callable[[Snapshot], list[str]]
) -> Snapshot:
    name = repository.name
    cached = None
    is_complete = False
    if directory := _cached_directory(repository):
        with suppress(CheckpointError):  # A newer commit may fix an unreadable config.
            cached = Snapshot(repository, directory, _cached_files(repository, directory))
            is_complete = not cached.missing_files(required_files(cached))
    answer = _query_with_timeout(repository, is_cached=is_complete)
    if isinstance(answer, Snapshot):
        log.info("Using commit %s of %s", answer.commit, name)
        return answer
    if not cached:
        raise _hub_error(repository, answer)
    cached.failure = answer
    commit = cached.commit
    if constants.HF_HUB_OFFLINE:
        log.info("Using commit %s of %s from the cache: HF_HUB_OFFLINE is set", commit, name)
    else:
        reason = f"{answer.error_type}: {answer.reason}"
        log.warning(
            "Using commit %s of %s from the cache. The hub failed: %s", commit, name, reason
        )
    return cached


def _query_with_timeout(repository: Repository, *, is_cached: bool) -> Snapshot | HubFailure:
    """Query the hub on a thread, which is abandoned if it takes too long.

    huggingface_hub has no timeout for listing files or for looking up a host.
    """
    timeout = CACHED_TIMEOUT_SECONDS if is_cached else UNCACHED_TIMEOUT_SECONDS
    retry_delays = () if is_cached else RETRY_DELAYS_SECONDS
    answers: queue.SimpleQueue[Snapshot | HubFailure] = queue.SimpleQueue()

    def query() -> None:
        try:
            answers.put(_query_hub(repository, retry_delays))
        except Exception as error:  # huggingface_hub lets its HTTP library's errors through.
            answers.put(HubFailure.from_exception(error))

    threading.Thread(target=query, name="hub", daemon=True).start()
    try:
        return answers.get(timeout=timeout)
    except queue.Empty:
        return HubFailure("TimeoutError", f"no answer in {timeout:g} s")


def _query_hub(repository: Repository, retry_delays: Iterable[float]) -> Snapshot:
    """Resolve the commit, list its files, and check that they can be read."""
    name = repository.name
    cache = repository.hub.download_dir
    token = repository.token
    commit = repository.revision
    if not _COMMIT.fullmatch(commit):
        commit = _resolve_revision(repository, retry_delays)
    # With no file to fetch, this stores the commit's list of files, unless that is there already.
    directory = huggingface_hub.snapshot_download(
        name, revision=commit, cache_dir=cache, token=token, allow_patterns=[], tqdm_class=SilentBar
    )
    files = _listed_files(repository, commit)
    if "config.json" in files:  # Anyone may list a gated repository; this shows that we may read.
        huggingface_hub.hf_hub_download(
            name, "config.json", revision=commit, cache_dir=cache, token=token, tqdm_class=SilentBar
        )
    return Snapshot(repository, Path(directory), files)


def _resolve_revision(repository: Repository, retry_delays: Iterable[float]) -> str:
    """The commit that a branch or a tag names.

    This retries, because huggingface_hub retries every request but this one.
    """
    api = huggingface_hub.HfApi(token=repository.token)
    for delay in retry_delays:
        try:
            return str(api.model_info(repository.name, revision=repository.revision).sha)
        except errors.HfHubHTTPError as error:
            if error.response.status_code != 429 and error.response.status_code < 500:
                raise
        time.sleep(delay)
    return str(api.model_info(repository.name, revision=repository.revision).sha)


def _listed_files(repository: Repository, commit: str) -> dict[str, int]:
    listed = huggingface_hub.get_cached_repo_tree(
        repository.name, revision=commit, cache_dir=repository.hub.download_dir
    )
    return {file.path: file.size or 0 for file in listed}


def _cached_directory(repository: Repository) -> Path | None:
    """The snapshot directory that the cache has for the revision, if any."""
    try:
        directory = huggingface_hub.snapshot_download(
            repository.name,
            revision=repository.revision,
            cache_dir=repository.hub.download_dir,
            local_files_only=True,
            allow_patterns=[],
        )
    except (OSError, errors.HFValidationError):
        return None
    return Path(directory)


def _cached_files(repository: Repository, directory: Path) -> dict[str, int]:
    """The files that a cached commit should have, as far as the cache can tell."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return _listed_files(repository, directory.name)
    # transformers and older clients store no list, but they do note each file that was not found.
    name = repository.name
    cache = repository.hub.download_dir
    files = [str(path.relative_to(directory)) for path in directory.rglob("*")]
    files += [
        file
        for file in _USUAL_FILES
        if huggingface_hub.try_to_load_from_cache(name, file, cache, directory.name) is None
    ]
    return dict.fromkeys(files + all_weight_files(directory), 0)


def _hub_error(repository: Repository, failure: HubFailure) -> CheckpointError:
    """Turn a hub failure into an error that says what to do."""
    name = repository.name
    if constants.HF_HUB_OFFLINE:
        return CheckpointError(
            f"{name} is neither a directory nor complete in the model cache, "
            "and HF_HUB_OFFLINE is set.",
            "Unset it to download the model, name the cache with --download-dir, "
            "or name a directory.",
        )
    match failure.error_type:
        case "GatedRepoError":
            return CheckpointError(
                f"{name} is gated.", "Accept its terms on huggingface.co, and set HF_TOKEN."
            )
        case "RevisionNotFoundError":
            return CheckpointError(f"{name} has no revision {repository.revision}.")
        case "RepositoryNotFoundError" | "HFValidationError":
            return CheckpointError(
                f"{name} is neither a directory nor a model on the hub.",
                "Check the spelling; for a private model, set HF_TOKEN.",
            )
    return CheckpointError(
        f"{name} is not a directory, and downloading it failed: "
        f"{failure.error_type}: {failure.reason}",
        "\nCheck the name, the network and the free space, or name a local directory.",
    )
