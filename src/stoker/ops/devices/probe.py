"""Probing a device without initializing its driver in this process, which must fork workers."""

import os
from collections.abc import Callable
from typing import Any

import msgspec
import torch

from stoker import system
from stoker.errors import StokerError, UsageError
from stoker.ops.devices.accelerator import DeviceInfo


def probe_in_subprocess(device_type: str, probe: Callable[[], DeviceInfo]) -> DeviceInfo:
    """Runs `probe` in a short-lived fork, and returns its result or raises its error.

    CUDA cannot be used in the fork of a process that has initialized it.
    """
    module: Any = torch.get_device_module(device_type)
    if module.is_initialized():
        return probe()
    reader, writer = os.pipe()
    parent = os.getpid()
    if (pid := os.fork()) == 0:
        try:
            system.die_with_parent(parent)
            os.write(writer, msgspec.json.encode(_run_probe(probe)))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.readline()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if not answer:
        raise StokerError(
            f"A process that opened the {device_type} device died with status {status}.",
            "Check its driver. Or pass --device cpu.",
        )
    found: DeviceInfo | str = msgspec.json.decode(answer, type=DeviceInfo | str)
    if isinstance(found, str):
        raise UsageError(found)
    return found


def _run_probe(probe: Callable[[], DeviceInfo]) -> DeviceInfo | str:
    """The probe's result, or its error as a message for the operator."""
    try:
        return probe()
    except StokerError as error:
        return str(error)
    except Exception as error:
        return f"The device cannot be used: {error!r}. Check its driver. Or pass --device cpu."
