"""The supervisor as a child of a program that is its own front, and keeps its own signals."""

import socket

from stoker import logs, system
from stoker.child import Link
from stoker.control import Start
from stoker.supervisor.processes import Process
from stoker.supervisor.server import Supervisor


def main(start: Start, link: Link) -> None:
    """Only the config of `start` is filled in. The channel to the front travels with it."""
    system.name_process("stoker-super")
    front = Process("front", socket.socket(fileno=link.control.descriptor()))
    with logs.relayed():
        logs.configure(start.config.log)
        Supervisor(start.config, front).run()
