"""Looking at a card from a process that must still be able to fork workers."""

import os
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from stoker import system
from stoker.errors import StokerError, UsageError
from stoker.ops.cards.accelerator import Facts


def survey(kind: str, look: Callable[[], Facts]) -> Facts:
    """A driver that has been opened is of no use to a fork, so a fork opens it."""
    module: Any = torch.get_device_module(kind)
    if module.is_initialized():
        return look()
    (reader, writer), parent = os.pipe(), os.getpid()
    if (pid := os.fork()) == 0:
        try:
            system.die_with_parent(parent)
            os.write(writer, msgspec.json.encode(_answer(look)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.readline()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not answer:
        raise StokerError(
            f"A process that opened the {kind} device died with status {status}.",
            "Check its driver. Or pass --device cpu.",
        )
    found: Facts | str = msgspec.json.decode(answer, type=Facts | str)
    if isinstance(found, str):
        raise UsageError(found)
    return found


def _answer(look: Callable[[], Facts]) -> Facts | str:
    try:
        return look()
    except StokerError as error:
        return str(error)
    except Exception as error:
        return f"The device cannot be used: {error!r}. Check its driver. Or pass --device cpu."
