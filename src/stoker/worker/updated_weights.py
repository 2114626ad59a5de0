"""Opens the weights of an update in a weight holder, and checks what they take from the disk."""

import mmap
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from stoker.checkpoint import checksums
from stoker.checkpoint.files import read_json_object
from stoker.checkpoint.hf_config import Json
from stoker.errors import StokerError
from stoker.ipc import child
from stoker.ipc.channel import ChannelClosed
from stoker.ipc.control_messages import Checksums, UpdatedWeights
from stoker.weights import loader
from stoker.weights.headers import read_headers
from stoker.weights.sources import CheckpointSource, WeightSource
from stoker.weights.staged import open_updated_weights
from stoker.worker.config_changes import require_same_model
from stoker.worker.setup import WorkerSetup

IMPORT_SECONDS = 120  # For transformers, on a busy machine.
_DROPPED_KEYS = ("vision_config", "architectures")  # Declaring a model may take these out.


class WeightUpdate:
    """The sources of a rank's updated weights."""

    def __init__(
        self,
        setup: WorkerSetup,
        weights: UpdatedWeights,
        model_dirs: list[str],
    ) -> None:
        served, *drafts = setup.declared_models
        self._setup = setup
        self._directory = Path(model_dirs[0])
        self._source = open_updated_weights(
            weights, self._directory, served.spec, served.quant_config
        )
        self.sources: list[WeightSource] = [self._source]
        self.sources += replace(setup, declared_models=drafts).open_weights(model_dirs[1:])
        setup.check_weights_fit()
        staged = {Path(file.path) for files in weights.updates for file in files}
        self._checkpoint_files = self._source.used_files - staged
        self._staged_files = self._source.used_files & staged

    @property
    def used_paths(self) -> list[str]:
        """The staged files that hold at least one of the weights."""
        return sorted(map(str, self._staged_files))

    @property
    def uses_checkpoint(self) -> bool:
        return bool(self._checkpoint_files)

    def verify_checkpoint(self, first_load: Checksums, tick: Callable[[], None]) -> None:
        """After loading: raise FilesChanged unless the tensors from the disk are the first load's.

        The first load's checksums are of whole files, so the whole checkpoint is read again.
        """
        if not self._checkpoint_files:
            return
        served, *drafts = self._setup.declared_models
        # A copy, since reading replaces a spec's small tensors and its digests.
        spec = replace(
            served.spec,
            tensors=[replace(weight) for weight in served.spec.tensors],
            stored_digests={},
            computed_digests={},
        )
        with checksums.report_errors_as_changes():
            source = CheckpointSource(read_headers(self._directory), spec, served.quant_config)
            loader.read_tensors(spec, source, tick)
            loader.digest_matrices(spec, source, tick)
        original = replace(self._setup, declared_models=[served._replace(spec=spec), *drafts])
        checksums.compare(first_load, original.tensor_checksums([source, *self.sources[1:]]))
        for key, digest in served.spec.stored_digests.items():
            name, _ = key
            is_from_disk = self._source.files_of(name) <= self._checkpoint_files
            if is_from_disk and digest != spec.stored_digests.get(key):
                raise checksums.FilesChanged(f"{name} was written during the load.")

    def map_staged_files(self) -> list[mmap.mmap]:
        """Map the staged files, so that their memory shows in a process's size."""
        mappings = []
        for path in self._staged_files:
            with path.open("rb") as file:
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                mappings.append(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
        return mappings


def adopt_config(setup: WorkerSetup, path: Path, link: child.SupervisorLink) -> None:
    """Check the update's config, and hash it from now on, as a fresh server on its folder would."""
    served = setup.declared_models[0]
    hf_config = {
        key: value
        for key, value in read_json_object(path).items()
        if key in served.hf_config or key not in _DROPPED_KEYS
    }
    if setup.placement.rank == 0 and hf_config != served.hf_config:  # One refusal is enough.
        _compare_in_fork(served.hf_config, hf_config, link)
    setup.declared_models[0] = served._replace(hf_config=hf_config)


def _compare_in_fork(served: Json, new: Json, link: child.SupervisorLink) -> None:
    """A fork takes transformers' memory away with it. It sends any refusal to the supervisor."""

    def compare(link: child.SupervisorLink) -> None:
        with link.heartbeat.keep_alive(IMPORT_SECONDS):
            require_same_model(served, new)

    parent_pid = os.getpid()
    if (pid := os.fork()) == 0:
        child.run(compare, os.dup(link.control.fileno()), link.heartbeat.fd, parent_pid)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if exit_code > 0:
        raise ChannelClosed
    if exit_code < 0:
        raise StokerError(f"The process that checks its config.json died of signal {-exit_code}.")
