"""The process that keeps a rank's weights on its device, and lends them to each new worker.

The holder cannot be that process: once it had opened the device, its forks could not.
"""

import logging
import os
import socket
from contextlib import suppress
from functools import partial

from msgspec import Struct

from stoker import child, system
from stoker.channel import Channel, Closed
from stoker.checkpoint import checksums
from stoker.control import Checksums, Failed
from stoker.errors import StokerError
from stoker.ops.cards.accelerator import Accelerator, Unshared
from stoker.ops.reference.base import OPENING_SECONDS
from stoker.pulse import Pulse
from stoker.replica.identity import Identity
from stoker.replica.startup import Prepared
from stoker.replica.verifier import Verifier
from stoker.weights import loader
from stoker.weights.sources import Source

log = logging.getLogger(__name__)


class _Lent(Struct, tag=True):
    handles: list[bytes]  # Empty if the device cannot share.
    identity: Identity
    tensors: Checksums


class Vault:
    def __init__(
        self,
        prepared: Prepared,
        card: Accelerator,
        sources: list[Source],
        verifier: Verifier,
        link: child.Link,
    ) -> None:
        self._prepared, self._card, self._sources = prepared, card, sources
        (ours, theirs), holder = socket.socketpair(), os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            ours.close()
            link.control.close()
            child.run(partial(self._keep, verifier), theirs.detach(), link.pulse.descriptor, holder)
        theirs.close()
        self._channel = Channel[_Lent | Failed](ours, _Lent | Failed)
        try:
            answer = self._channel.receive()
        except Closed:
            raise _lost(os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])) from None
        if isinstance(answer, Failed):
            link.control.send(answer)
            raise Closed
        self._handles, self.identity, self.tensors = answer.handles, answer.identity, answer.tensors

    def ended(self, status: int) -> None:
        """For the holder, whose death takes the workers too: their weights would be gone."""
        self._handles = []
        if status:
            raise _lost(status)

    def furnish(self, pulse: Pulse) -> None:
        """For a worker: borrow the weights or load them, and see that the rest will fit."""
        prepared, card, plan = self._prepared, self._card, self._prepared.plan
        with pulse.vouching(OPENING_SECONDS):
            card.open()
        borrowed = self._borrow()
        card.await_memory(plan.cache + plan.activations + plan.weights * (not borrowed), pulse.tick)
        if not borrowed:
            with checksums.read_before():
                prepared.load_matrices(self._sources, pulse.tick)
            checksums.compare(self.tensors, prepared.tensor_checksums(self._sources))

    def _borrow(self) -> bool:
        try:
            with self._card.borrowing(self._handles):
                for part in self._prepared.held if self._handles else ():
                    loader.place_matrices(part.blueprint)
        except Unshared as error:
            _warn(error)
            self._channel.hang_up()  # So that the vault gives its memory back.
            return False
        return bool(self._handles)

    def _keep(self, verifier: Verifier, link: child.Link) -> None:
        system.name_process("stoker-vault")
        prepared, sources, tick = self._prepared, self._sources, link.pulse.tick
        with link.pulse.vouching(OPENING_SECONDS):
            self._card.open()
        try:
            with self._card.lending() as handles:
                with verifier.reading():
                    identity = prepared.load_matrices(sources, tick)
                link.control.send(_Lent(handles, identity, prepared.tensor_checksums(sources)))
        except Unshared as error:
            _warn(error)
            with verifier.reading():  # For each worker's own load to be compared with.
                identity = prepared.digest_matrices(sources, tick)
            link.control.send(_Lent([], identity, prepared.tensor_checksums(sources)))
        else:
            with suppress(Closed):
                link.control.receive()


def _warn(error: Unshared) -> None:
    log.warning("Each new worker will load the weights again: %s.", error)


def _lost(status: int) -> StokerError:
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return StokerError(f"The process that kept the weights on the device {how}.")
