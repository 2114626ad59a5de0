"""The real vllm-router, in front of servers on loopback."""

import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.server import Server, clean_environment, wait_until


class Router(Server):
    """A running router, with the client methods of a server."""

    def __init__(self, *flags, env=None):
        self._directory = tempfile.TemporaryDirectory()
        self._log = Path(self._directory.name) / "log"
        self.port, metrics_port = _find_free_ports(2)
        command = [sys.executable, "-m", "vllm_router.launch_router", "--host", "127.0.0.1"]
        command += ["--port", self.port, "--prometheus-port", metrics_port]
        command += ["--worker-startup-check-interval", 1, *flags]
        with self._log.open("w") as file:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=file,
                stderr=file,
                env=clean_environment() | (env or {}),
            )

    @property
    def log(self):
        return self._log.read_text()

    @property
    def is_listening(self):
        """Whether this very process has the port."""
        with suppress(psutil.Error):
            connections = psutil.Process(self.process.pid).net_connections()
            return any(c.status == "LISTEN" and c.laddr.port == self.port for c in connections)
        return False


@contextmanager
def run_router(*flags, env=None):
    """Start a router. It takes no port 0, so it starts again if its port was taken meanwhile."""
    for _ in range(5):
        with Router(*flags, env=env) as router:
            wait_until(
                lambda router=router: router.is_listening or router.process.poll() is not None
            )
            if router.is_listening:
                yield router
                return
            log = router.log
    raise AssertionError(log)


def _find_free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]
