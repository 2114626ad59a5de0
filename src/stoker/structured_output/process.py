"""The fork server: it holds the tokenizer's trie, and forks, kills and reaps a pool's helpers.

llguidance overflows its stack on a long chain of references, and its own limits do not bound the
time of a mask. So it runs in helpers that may be lost at any time, and a fork replaces them.
"""

import errno
import gc
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from typing import NamedTuple, NoReturn

import msgspec

from stoker import system
from stoker.ipc.channel import Channel, ChannelClosed, wait_readable
from stoker.ipc.engine_messages import Vocabulary
from stoker.structured_output import helper
from stoker.structured_output.compiler import Compiler
from stoker.structured_output.protocol import Exit, Fork, Forked, Kill, Ping, shortage

MEMORY_BYTES = 2 << 30

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT, signal.SIGPROF)

Control = Channel[Fork | Kill | Ping]


class _Child(NamedTuple):
    number: int
    activity: helper.Activity


class ForkServer:
    def __init__(self, control: Control, vocabulary: Vocabulary) -> None:
        self._control = control
        self._children: dict[int, _Child] = {}  # By pid.
        self._compiler: Compiler | str
        try:
            self._compiler = Compiler(vocabulary)
        except Exception as error:  # Whatever it is, each request should be told.
            if shortage(error):
                raise
            self._compiler = f"this model's tokenizer cannot be used with a grammar: {error}"
        self._signals, self._wakeup = socket.socketpair()

    def serve(self) -> NoReturn:
        gc.freeze()
        self._wakeup.setblocking(False)
        signal.set_wakeup_fd(self._wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            if self._signals.fileno() in wait_readable(
                [self._control, self._signals], helper.IDLE_SECONDS
            ):
                self._signals.recv(4096)
            self._reap()
            for message in self._control.receive_pending():
                if isinstance(message, Fork):
                    self._control.send(self._fork(message.helper))
                elif isinstance(message, Kill):
                    for pid, child in self._children.items():
                        if child.number == message.helper:
                            os.kill(pid, signal.SIGKILL)
                else:
                    self._control.send(message)

    def _fork(self, number: int) -> Forked | Exit:
        try:
            if not self._control.has_fd:
                raise OSError(errno.EMFILE, "The kernel dropped the descriptor")
            with socket.socket(fileno=self._control.take_fd()) as connection:
                activity, parent = helper.Activity(), os.getpid()
                if (pid := os.fork()) == 0:
                    self._become_helper(parent, connection, activity)
        except OSError as error:
            return Exit(number, shortage(error) or str(error))
        self._children[pid] = _Child(number, activity)
        return Forked(number, pid)

    def _become_helper(
        self, parent: int, connection: socket.socket, activity: helper.Activity
    ) -> NoReturn:
        try:
            system.die_with_parent(parent)
            signal.set_wakeup_fd(-1)
            for inherited in (self._control, self._signals, self._wakeup):
                inherited.close()
            system.prefer_oom_kill()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with suppress(ValueError):  # It is lower already.
                resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
            helper.Helper(connection, self._compiler, activity).serve()
        except MemoryError:
            os._exit(helper.NO_MEMORY)
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._children):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._control.send(_report(self._children.pop(pid), status))


def _report(child: _Child, status: int) -> Exit:
    code = os.waitstatus_to_exitcode(status)
    if code == helper.NO_THREAD:
        return Exit(child.number, str(shortage(OSError(errno.EAGAIN, ""))))
    if code == helper.DONE:
        return Exit(child.number, "the helper was replaced")
    cause = f"the helper ended with {f'signal {-code}' if code < 0 else f'status {code}'}"
    if code == -signal.SIGKILL:
        cause = "the helper was killed, as happens when the system runs out of memory"
    crashed = -code in _CRASHES or code == helper.NO_MEMORY
    return Exit(child.number, cause, child.activity.running, child.activity.overran, crashed)


def main(descriptor: int, parent: int, vocabulary: Vocabulary) -> None:
    system.die_with_parent(parent)
    system.set_process_name("stoker-grammar")
    control = Control(socket.socket(fileno=descriptor), Fork | Kill | Ping)
    with suppress(ChannelClosed):
        try:
            ForkServer(control, vocabulary).serve()
        except Exception as error:
            control.send(Exit(0, shortage(error) or f"the fork server failed with {error!r}"))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), msgspec.json.decode(sys.argv[3], type=Vocabulary))
    os._exit(0)
