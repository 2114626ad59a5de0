"""Checks that a rank loads one version of the checkpoint, and the same one at every later load.

Content decides. A file's times and inode only tell when a first load must be read a second time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from stoker.checkpoint import checksums
from stoker.checkpoint.checksums import FilesChanged
from stoker.checkpoint.tensors import all_weight_files
from stoker.ipc.control_messages import Checksums, ShardChecksums, StartupInfo
from stoker.weights import loader
from stoker.weights.digest import json_digest
from stoker.weights.headers import read_headers
from stoker.weights.sources import CheckpointSource, WeightSource
from stoker.worker.setup import WorkerSetup

_FileStat = tuple[int, int, int, int]  # Inode, size, modification time and change time.


class CheckpointVerifier:
    """Watches a rank's checkpoint files from before it plans memory until they are loaded.

    No rank loads until all have planned. So if each finds its files untouched at the end of its
    load, all have read the same version.
    """

    def __init__(self, start: StartupInfo) -> None:
        self._start = start
        self._expected = (
            start.shard_checksums
        )  # From the server's first load. None during that load.
        self._directories = [] if start.config.model.dummy_weights else start.model_dirs
        self._stats: dict[Path, _FileStat] = {}
        with self.reading():
            if self._expected:
                # Early, before changed shapes can cause an error that names no file.
                checksums.compare(self._expected.headers, _header_checksums(self._directories))
            else:
                self._stats = _stat_files(self._directories)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap code that reads the checkpoint, so that a changed file is reported as such."""
        rereading = checksums.report_errors_as_changes() if self._expected else nullcontext()
        with checksums.verify_after_reading(self._start.model_checksums), rereading:
            yield

    def check_download(self, directories: Sequence[str]) -> None:
        """Check that the weights were downloaded where planned, and start watching new files."""
        for planned, found in zip(self._start.model_dirs, directories, strict=True):
            if planned != found:
                raise FilesChanged(f"the model was in {planned}, and is now in {found}.")
        if not self._expected:
            self._stats = _stat_files(self._directories) | self._stats

    def confirm(
        self,
        setup: WorkerSetup,
        sources: list[WeightSource],
        loaded: Checksums,
        tick: Callable[[], None],
    ) -> ShardChecksums:
        """Check the checksums of the tensors just loaded, and return what later loads must find."""
        if self._expected:
            checksums.compare(self._expected.tensors, loaded)
            return self._expected
        with checksums.report_errors_as_changes():
            headers = _header_checksums(self._directories)
            stats = _stat_files(self._directories)
            touched = [path for path, stat in self._stats.items() if stats.get(path) != stat]
            if touched and not self._rereads_the_same(setup, sources, loaded, tick):
                changes = [f"{path} was written during the load" for path in touched]
                raise FilesChanged(checksums.format_changes(changes))
        return ShardChecksums(headers, loaded)

    def _rereads_the_same(
        self,
        setup: WorkerSetup,
        sources: list[WeightSource],
        loaded: Checksums,
        tick: Callable[[], None],
    ) -> bool:
        """Whether a second read of the checkpoint gives the checksums that were loaded."""
        parallel = setup.config.parallel
        if parallel.world_size > 1 or parallel.uses_dp_with_ep:
            return False  # Another rank may have finished reading before the change.
        for path, declared, source in zip(
            self._directories, setup.declared_models, sources, strict=True
        ):
            if isinstance(source, CheckpointSource) and read_headers(Path(path)) != source.headers:
                return False
            loader.read_tensors(declared.spec, source, tick)
            loader.digest_matrices(declared.spec, source, tick)
        return setup.tensor_checksums(sources) == loaded


def _header_checksums(directories: Sequence[str]) -> Checksums:
    """For each checkpoint file, a checksum of its tensors' names, dtypes and shapes."""
    tensors_by_file: dict[str, dict[str, object]] = defaultdict(dict)
    for directory in directories:
        for name, stored in read_headers(Path(directory)).items():
            tensors_by_file[str(stored.path)][name] = [stored.dtype, stored.shape]
    return {path: json_digest(tensors) for path, tensors in tensors_by_file.items()}


def _stat_files(directories: Sequence[str]) -> dict[Path, _FileStat]:
    """Stat the checkpoint files that exist. The change time is one that no program can set."""
    stats = {}
    for directory in map(Path, directories):
        for name in all_weight_files(directory):
            with suppress(OSError):
                stat = (directory / name).stat()
                stats[directory / name] = (
                    stat.st_ino,
                    stat.st_size,
                    stat.st_mtime_ns,
                    stat.st_ctime_ns,
                )
    return stats
