"""The entry point of the supervisor's child processes, spawned or forked.

Usage: python -m stoker.ipc.child MODULE CONTROL_FD HEARTBEAT_FD PARENT_PID
"""

import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple, NoReturn, TypeVar

from stoker import logs, system
from stoker.errors import StokerError, UsageError
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.control_messages import FatalError, StartupInfo, ToChild
from stoker.ipc.heartbeat import Heartbeat

T = TypeVar("T")


class SupervisorLink(NamedTuple):
    """A child process's control channel to the supervisor, and its heartbeat."""

    control: Channel[ToChild]
    heartbeat: Heartbeat

    def expect(self, message_type: type[T]) -> T:
        """Receive the next message, which must be of this type."""
        message = self.control.receive()
        assert isinstance(message, message_type), message
        return message


class Entry(NamedTuple):
    """A main function, and what links its process to the supervisor.

    A fork may return one from its parent's main function, and so start again from an empty stack.
    """

    main: Callable[[SupervisorLink], "Entry | None"]
    control_fd: int
    heartbeat_fd: int
    parent: int


def run(
    main: Callable[[SupervisorLink], Entry | None], control_fd: int, heartbeat_fd: int, parent: int
) -> NoReturn:
    """Run `main`, send any exception to the supervisor as a FatalError, and exit."""
    status = 1
    try:
        link = _link_to_supervisor(control_fd, heartbeat_fd, parent)
        try:
            while entry := main(link):
                main = entry.main
                link = _link_to_supervisor(entry.control_fd, entry.heartbeat_fd, entry.parent)
            status = 0
        except ChannelClosed:
            status = 0
        except BaseException as error:
            with suppress(ChannelClosed):
                link.control.send(_to_fatal_error(error))
        sys.stderr.flush()
    finally:
        os._exit(status)  # Skip the clean-up: none is needed, and unloading torch takes a second.


def _link_to_supervisor(control_fd: int, heartbeat_fd: int, parent: int) -> SupervisorLink:
    system.die_with_parent(parent)
    # A signal to the whole group must not cut off the replies that the supervisor is draining.
    for number in system.STOP_SIGNALS | system.USER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    link = SupervisorLink(
        Channel(socket.socket(fileno=control_fd), ToChild), Heartbeat(heartbeat_fd)
    )
    link.heartbeat.enable_stack_dumps()
    return link


def _to_fatal_error(error: BaseException) -> FatalError:
    if isinstance(error, StokerError):
        return FatalError(
            logs.escape_surrogates(str(error)), is_usage_error=isinstance(error, UsageError)
        )
    summary = "".join(traceback.format_exception_only(error)).strip()
    stack = logs.escape_surrogates(traceback.format_exc().rstrip())
    return FatalError(
        logs.escape_surrogates(summary), stack, is_out_of_memory=isinstance(error, MemoryError)
    )


def _run_module(link: SupervisorLink) -> Entry | None:
    """Import the module named on the command line, and call its `main` with the StartupInfo.

    The slow imports come first, so that they run while the supervisor is still finding the model.
    """
    gc.disable()  # Imports make little garbage, and looking for it takes a sixth of their time.
    module = import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    startup = link.expect(StartupInfo)
    logs.configure(startup.config.log)
    entry: Entry | None = module.main(startup, link)
    return entry


if __name__ == "__main__":
    run(_run_module, *map(int, sys.argv[2:]))
