"""How every descendant of the supervisor begins and ends."""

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
from stoker.channel import Channel, Closed
from stoker.control import Failed, Start, ToChild
from stoker.errors import StokerError, UsageError
from stoker.pulse import Pulse

T = TypeVar("T")


class Link(NamedTuple):
    """A process's ties to the supervisor."""

    control: Channel[ToChild]
    pulse: Pulse

    def expect(self, kind: type[T]) -> T:
        message = self.control.receive()
        assert isinstance(message, kind), message
        return message


def run(main: Callable[[Link], None], control: int, pulse: int, parent: int) -> NoReturn:
    """Run `main` as the whole of this process, and tell the supervisor of what it raises."""
    status = 1
    try:
        system.die_with_parent(parent)
        # A signal to the whole group must not cut off the replies that the supervisor is draining.
        for number in system.STOP_SIGNALS | system.USER_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        link = Link(Channel(socket.socket(fileno=control), ToChild), Pulse(pulse))
        link.pulse.record_stacks()
        try:
            main(link)
            status = 0
        except Closed:
            status = 0
        except BaseException as error:
            with suppress(Closed):
                link.control.send(_last_words(error))
        sys.stderr.flush()
    finally:
        os._exit(status)  # There is nothing to clean up, and unloading torch takes a second.


def _last_words(error: BaseException) -> Failed:
    if isinstance(error, StokerError):
        return Failed(logs.encodable(str(error)), usage=isinstance(error, UsageError))
    summary = "".join(traceback.format_exception_only(error)).strip()
    stack = logs.encodable(traceback.format_exc().rstrip())
    return Failed(logs.encodable(summary), stack, out_of_memory=isinstance(error, MemoryError))


def _start_module(link: Link) -> None:
    # The slow imports run while the supervisor is still finding the model.
    gc.disable()  # They make little garbage, and looking for it takes a sixth of their time.
    module = import_module(sys.argv[1])
    gc.freeze()
    gc.enable()
    start = link.expect(Start)
    logs.configure(start.config.log)
    module.main(start, link)


if __name__ == "__main__":
    run(_start_module, *map(int, sys.argv[2:]))
