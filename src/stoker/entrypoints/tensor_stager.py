"""Writes a trainer's tensors into the parts of an open update, on the trainer's own thread."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, BinaryIO, NamedTuple

from stoker.engine.training.control import TrainingControl
from stoker.engine.training.part_writer import PartWriter
from stoker.errors import InvalidArgument, Unavailable, as_invalid_argument
from stoker.ipc.weight_stream import split_tensor

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


class _OpenPart(NamedTuple):
    """A part that is being written."""

    staging: AbstractAsyncContextManager[BinaryIO]
    file: BinaryIO
    writer: PartWriter
    earlier_names: set[str]  # Those that earlier calls of `add` wrote to it.


class TensorStager:
    """Fills one part after another, so that their number does not grow with that of the calls.

    Tensors are read on the caller's thread, since an iterator may gather them from other ranks.
    """

    def __init__(
        self, control: TrainingControl, wait_for: Callable[[Coroutine[Any, Any, Any]], Any]
    ) -> None:
        """`wait_for` runs a coroutine on the engine's loop."""
        self._control = control
        self._wait_for = wait_for
        self._part: _OpenPart | None = None

    def add(self, tensors: NamedTensors) -> set[str]:
        """Write tensors, and return their names. If that fails, the update is dropped."""
        names = set()
        try:
            with as_invalid_argument():
                for name, tensor in tensors.items() if isinstance(tensors, Mapping) else tensors:
                    header, data = split_tensor(name, tensor)
                    part = self._part_for(name)
                    part.writer.add_tensor(header)
                    part.file.write(data)
                    names.add(name)
        except BaseException:
            self.drop_update()
            raise
        if self._part:
            self._part.earlier_names.update(names)
        return names

    def flush(self) -> None:
        """Hand over the last part. Until then, the update cannot be finished."""
        part, self._part = self._part, None
        if part:
            part.writer.write_header()
            self._wait_for(part.staging.__aexit__(None, None, None))

    def drop_update(self) -> None:
        part, self._part = self._part, None
        with suppress(Unavailable):
            if part:
                failure = InvalidArgument("A part of the update failed.")
                self._wait_for(part.staging.__aexit__(type(failure), failure, None))
            self._wait_for(self._control.cancel_update())

    def _part_for(self, name: str) -> _OpenPart:
        """A tensor that an earlier call gave too goes into a later part, which then counts."""
        if self._part and (self._part.writer.is_full or name in self._part.earlier_names):
            self.flush()
        if self._part is None:
            staging = self._control.stage_part()
            file = self._wait_for(staging.__aenter__())
            self._part = _OpenPart(staging, file, PartWriter(file), set())
        return self._part
