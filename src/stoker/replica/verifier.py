"""Checks that a rank loads one version of the checkpoint, and the same one at every later load.

Content decides. A file's times and inode only tell when a first load must be read a second time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from stoker.checkpoint import checksums
from stoker.checkpoint.checksums import FilesChanged
from stoker.checkpoint.tensors import read_headers, shard_names
from stoker.control import Checksums, ShardChecksums, Start
from stoker.replica.startup import Prepared
from stoker.weights import loader
from stoker.weights.digest import digest_of
from stoker.weights.sources import Checkpoint, Source

Stat = tuple[int, int, int, int]


class Verifier:
    """Made before the rank says that it has planned.

    No rank loads until all have said that. So if each finds its files untouched from here to the
    end of its load, all have read the same version.
    """

    def __init__(self, start: Start) -> None:
        self._start, self._expected = start, start.shards
        self._folders = [] if start.config.model.dummy_weights else start.folders
        self._stats: dict[Path, Stat] = {}
        with self.reading():
            if self._expected:  # Before other shapes can cause an error that names no file.
                checksums.compare(self._expected.headers, _header_checksums(self._folders))
            else:
                self._stats = _stats(self._folders)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For each block that reads the checkpoint."""
        again = checksums.read_before() if self._expected else nullcontext()
        with checksums.unchanged(self._start.model_files), again:
            yield

    def downloaded(self, folders: Sequence[str]) -> None:
        """The weights are now in these folders."""
        for planned, found in zip(self._start.folders, folders, strict=True):
            if planned != found:
                raise FilesChanged(f"the model was in {planned}, and is now in {found}.")
        if not self._expected:
            self._stats = _stats(self._folders) | self._stats

    def confirm(
        self, prepared: Prepared, sources: list[Source], loaded: Checksums, tick: Callable[[], None]
    ) -> ShardChecksums:
        """`loaded` is of the tensors that have just been read. Gives what later loads must find."""
        if self._expected:
            checksums.compare(self._expected.tensors, loaded)
            return self._expected
        with checksums.read_before():
            headers = _header_checksums(self._folders)
            stats = _stats(self._folders)
            touched = [path for path, stat in self._stats.items() if stats.get(path) != stat]
            if touched and not self._reads_the_same(prepared, sources, loaded, tick):
                changes = [f"{path} was written during the load" for path in touched]
                raise FilesChanged(checksums.listed(changes))
        return ShardChecksums(headers, loaded)

    def _reads_the_same(
        self, prepared: Prepared, sources: list[Source], loaded: Checksums, tick: Callable[[], None]
    ) -> bool:
        layout = prepared.config.parallel
        if layout.replica_ranks > 1 or layout.lockstep:
            return False  # Another rank may have finished reading before the change.
        for folder, part, source in zip(self._folders, prepared.parts, sources, strict=True):
            if isinstance(source, Checkpoint) and read_headers(Path(folder)) != source.headers:
                return False
            loader.read_tensors(part.blueprint, source, tick)
            loader.digest_matrices(part.blueprint, source, tick)
        return prepared.tensor_checksums(sources) == loaded


def _header_checksums(folders: Sequence[str]) -> Checksums:
    """Of each shard's names, types and shapes."""
    shards: dict[str, dict[str, object]] = defaultdict(dict)
    for folder in folders:
        for name, stored in read_headers(Path(folder)).items():
            shards[str(stored.path)][name] = [stored.dtype, stored.shape]
    return {path: digest_of(tensors) for path, tensors in shards.items()}


def _stats(folders: Sequence[str]) -> dict[Path, Stat]:
    """Of the shards that are there. No program can set the inode's time of change."""
    stats = {}
    for folder in map(Path, folders):
        for path in (folder / name for name in shard_names(folder)):
            with suppress(OSError):
                stat = path.stat()
                stats[path] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return stats
