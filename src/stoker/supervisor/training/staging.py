"""The files of weight updates, which the supervisor keeps in anonymous memory.

They stay for as long as they hold a weight in use. So a new weight holder gets the updated weights,
and an update need not name every tensor.
"""

import os
from collections.abc import Collection
from dataclasses import dataclass, field

from stoker import system
from stoker.errors import RequestError
from stoker.ipc.control_messages import StagedFile, UpdatedWeights
from stoker.ipc.training_messages import StagePart

MAX_FILES = 4096  # So that their list fits in a socket's buffer.


@dataclass
class StagedUpdate:
    """An update whose files are still arriving."""

    update_id: int
    is_complete: bool  # If so, it takes no tensor from the current weights.
    files: list[StagedFile] = field(default_factory=list)
    config_path: str | None = None
    num_missing_parts: int = 0  # Those that were begun, and have not arrived.


class StagedFiles:
    """Owns the fds of all staged files, and knows which of them make up the current weights."""

    def __init__(self, *, uses_checkpoint: bool) -> None:
        self.current = UpdatedWeights(uses_checkpoint, updates=[])
        self._fds: dict[str, int] = {}  # By path.

    def add(self, update: StagedUpdate, part: StagePart, fd: int) -> None:
        """Keep a copy of `fd` as a part of the update."""
        if len(self._fds) >= MAX_FILES or system.is_reserved_fd(fd):
            raise RequestError(
                f"The server holds {len(self._fds):,} parts of updates, and can take no more.",
                "Send more tensors in each part.",
            )
        own_fd = os.dup(fd)
        path = str(system.path_of_fd(own_fd))
        self._fds[path] = own_fd
        if part.is_config:
            update.config_path = path
        else:
            update.files.append(StagedFile(path, part.name_prefix))
        update.num_missing_parts -= 1

    def with_update(self, update: StagedUpdate) -> UpdatedWeights:
        """Where the weights would be after this update."""
        current = self.current
        config_path = update.config_path or current.config_path
        if update.is_complete:
            return UpdatedWeights(False, [update.files], config_path)
        return UpdatedWeights(
            current.uses_checkpoint, [*current.updates, update.files], config_path
        )

    def commit(
        self, weights: UpdatedWeights, used_paths: Collection[str], uses_checkpoint: bool
    ) -> None:
        """Make these the current weights, and close the files that they have superseded."""
        before = self.current
        updates = [[file for file in files if file.path in used_paths] for files in weights.updates]
        self.current = UpdatedWeights(
            uses_checkpoint, list(filter(None, updates)), weights.config_path
        )
        self._close_unless_current(before)

    def discard_current(self) -> None:
        self.commit(self.current, (), uses_checkpoint=False)

    def drop(self, update: StagedUpdate) -> None:
        """Close an update's files, except those that have been committed."""
        self._close_unless_current(UpdatedWeights(False, [update.files], update.config_path))

    def _close_unless_current(self, weights: UpdatedWeights) -> None:
        for path in _list_paths(weights) - _list_paths(self.current):
            os.close(self._fds.pop(path))


def _list_paths(weights: UpdatedWeights) -> set[str]:
    paths = {file.path for files in weights.updates for file in files}
    return paths | {weights.config_path} if weights.config_path else paths
