"""The fork server, which holds the tokenizer's trie and forks, kills and reaps a pool's helpers.

llguidance overflows its stack on a long chain of references, and its own limits do not bound the
time that a bitmask takes. It therefore runs in disposable helper processes, which a fork replaces.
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
from stoker.structured_output.compiler import GrammarCompiler
from stoker.structured_output.protocol import (
    ForkHelper,
    HelperExit,
    HelperForked,
    KillHelper,
    Ping,
    describe_shortage,
)

HELPER_MEMORY_BYTES = 2 << 30

_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT, signal.SIGPROF)

ControlChannel = Channel[ForkHelper | KillHelper | Ping]


class _Child(NamedTuple):
    """A running helper, with the shared memory in which it records what it is doing."""

    helper_id: int
    activity: helper.Activity


class ForkServer:
    """Loads the tokenizer once, and then serves a pool's control messages."""

    def __init__(self, control: ControlChannel, vocabulary: Vocabulary) -> None:
        self._control = control
        self._children: dict[int, _Child] = {}  # By pid.
        self._compiler: GrammarCompiler | str
        try:
            self._compiler = GrammarCompiler(vocabulary)
        except Exception as error:  # Every request then fails with this reason.
            if describe_shortage(error):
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
                if isinstance(message, ForkHelper):
                    self._control.send(self._fork(message.helper_id))
                elif isinstance(message, KillHelper):
                    for pid, child in self._children.items():
                        if child.helper_id == message.helper_id:
                            os.kill(pid, signal.SIGKILL)
                else:
                    self._control.send(message)

    def _fork(self, helper_id: int) -> HelperForked | HelperExit:
        try:
            if not self._control.has_fd:
                raise OSError(errno.EMFILE, "The kernel dropped the descriptor")
            with socket.socket(fileno=self._control.take_fd()) as connection:
                activity = helper.Activity()
                parent_pid = os.getpid()
                if (pid := os.fork()) == 0:
                    self._become_helper(parent_pid, connection, activity)
        except OSError as error:
            return HelperExit(helper_id, describe_shortage(error) or str(error))
        self._children[pid] = _Child(helper_id, activity)
        return HelperForked(helper_id, pid)

    def _become_helper(
        self, parent_pid: int, connection: socket.socket, activity: helper.Activity
    ) -> NoReturn:
        """Run in the forked child: drop the server's sockets, set resource limits and serve."""
        try:
            system.die_with_parent(parent_pid)
            signal.set_wakeup_fd(-1)
            for inherited in (self._control, self._signals, self._wakeup):
                inherited.close()
            system.prefer_oom_kill()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            with suppress(ValueError):  # The limit is already lower.
                resource.setrlimit(resource.RLIMIT_DATA, (HELPER_MEMORY_BYTES, HELPER_MEMORY_BYTES))
            helper.Helper(connection, self._compiler, activity).serve()
        except MemoryError:
            os._exit(helper.EXIT_NO_MEMORY)
        finally:
            os._exit(1)

    def _reap(self) -> None:
        for pid in list(self._children):
            reaped_pid, status = os.waitpid(pid, os.WNOHANG)
            if reaped_pid:
                self._control.send(_describe_exit(self._children.pop(pid), status))


def _describe_exit(child: _Child, status: int) -> HelperExit:
    """Build the exit report of a helper from its wait status."""
    code = os.waitstatus_to_exitcode(status)
    if code == helper.EXIT_NO_THREAD:
        return HelperExit(child.helper_id, str(describe_shortage(OSError(errno.EAGAIN, ""))))
    if code == helper.EXIT_DONE:
        return HelperExit(child.helper_id, "the helper was replaced")
    if code == -signal.SIGKILL:
        cause = "the helper was killed, as happens when the system runs out of memory"
    elif code < 0:
        cause = f"the helper ended with signal {-code}"
    else:
        cause = f"the helper ended with status {code}"
    has_crashed = -code in _CRASH_SIGNALS or code == helper.EXIT_NO_MEMORY
    return HelperExit(
        child.helper_id, cause, child.activity.running, child.activity.timed_out_id, has_crashed
    )


def main(fd: int, parent_pid: int, vocabulary: Vocabulary) -> None:
    system.die_with_parent(parent_pid)
    system.set_process_name("stoker-grammar")
    control = ControlChannel(socket.socket(fileno=fd), ForkHelper | KillHelper | Ping)
    with suppress(ChannelClosed):
        try:
            ForkServer(control, vocabulary).serve()
        except Exception as error:
            control.send(
                HelperExit(0, describe_shortage(error) or f"the fork server failed with {error!r}")
            )


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), msgspec.json.decode(sys.argv[3], type=Vocabulary))
    os._exit(0)
