"""The process that holds the weights. It never runs the model: it forks workers that do.

A fork has the imports done and the weights in place, read-only and on huge pages. So a new worker
is ready in milliseconds, whatever the model's size, and never touches the checkpoint. Weights on an
accelerator are with one more child, the vault.
"""

import gc
import os
import select
import signal
from dataclasses import replace
from functools import partial

import torch

from stoker import child, system
from stoker.control import Exited, Fork, Forked, Load, Loaded, Planned, Start
from stoker.ops.cards.accelerator import Accelerator
from stoker.pulse import Phase
from stoker.replica import worker
from stoker.replica.startup import Prepared, prepare
from stoker.replica.vault import Vault
from stoker.replica.verifier import Verifier
from stoker.weights.sources import Source


def main(start: Start, link: child.Link) -> None:
    system.name_process("stoker-holder")
    torch.set_num_threads(1)  # The kernels have their own pool, and two would fight.
    verifier = Verifier(start)
    with verifier.reading():
        prepared = prepare(start.config, start.folders, start.post, patient=start.again)
    link.control.send(Planned(prepared.facts, prepared.plan))
    load = link.expect(Load)
    prepared = prepared.under(load.plan) if load.plan else prepared
    verifier.downloaded(load.folders)
    with verifier.reading():
        if load.only_check:
            _check_headers(prepared, load)
            loaded, vault = Loaded(), None
        else:
            loaded, vault = _load(prepared, prepared.open_weights(load.folders), verifier, link)
    gc.freeze()  # Or each collection would walk all of torch, and copy the pages that it touched.
    link.pulse.enter(Phase.WAITING)
    link.control.send(loaded)
    _hold(prepared, vault, link)


def _check_headers(prepared: Prepared, load: Load) -> None:
    present = [index for index in range(len(load.folders)) if index not in load.absent]
    parts = [prepared.parts[index] for index in present]
    replace(prepared, parts=parts).open_weights([load.folders[index] for index in present])


def _load(
    prepared: Prepared, sources: list[Source], verifier: Verifier, link: child.Link
) -> tuple[Loaded, Vault | None]:
    link.pulse.enter(Phase.LOADING)
    vault, card, tick = None, prepared.model.ops.card, link.pulse.tick
    prepared.read_tensors(sources, tick)
    if isinstance(card, Accelerator):
        vault = Vault(prepared, card, sources, verifier, link)
        identity, tensors = vault.identity, vault.tensors
    else:
        identity = prepared.load_matrices(sources, tick)
        tensors = prepared.tensor_checksums(sources)
    shards = verifier.confirm(prepared, sources, tensors, tick)
    return Loaded(identity.store, identity.fingerprint, shards, identity.model), vault


def _hold(prepared: Prepared, vault: Vault | None, link: child.Link) -> None:
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children = {vault.pid} if vault else set()
    while True:
        for message in link.control.pending():
            assert isinstance(message, Fork), message
            ties, holder = (link.control.descriptor(), link.control.descriptor()), os.getpid()
            if (pid := os.fork()) == 0:
                link.control.close()
                child.run(partial(worker.main, prepared, vault), *ties, parent=holder)
            children.add(pid)
            for descriptor in ties:
                os.close(descriptor)
            link.control.send(Forked(message.serial, pid))
        # Without waiting: a worker that will not die must not hold up its successor.
        for pid in list(children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                children.remove(pid)
                if vault and pid == vault.pid:
                    vault.ended(os.waitstatus_to_exitcode(status))
                else:
                    link.control.send(Exited(pid, os.waitstatus_to_exitcode(status)))
        if woken in select.select([woken, link.control.fileno()], [], [])[0]:
            os.read(woken, 4096)
