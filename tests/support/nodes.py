"""A Ray cluster of two nodes, each in network and process namespaces with no route out."""

import http.client
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.faults import slow_steps_env
from tests.support.server import STOKER, Server, clean_environment, wait_until

HOSTS = ("10.77.0.1", "10.77.0.2")
HEAD = f"{HOSTS[0]}:6379"
TOKEN = secrets.token_hex(32)
RAY = str(Path(sys.executable).with_name("ray"))
NEW_USER_NAMESPACE = ("unshare", "--user", "--map-root-user")
NEW_NAMESPACES = ("--net", "--pid", "--fork", "--mount-proc", "--kill-child")
ADD_VETH_PAIR = "ip link add name veth0 type veth peer name veth1"


def unavailable_reason():
    """Why the namespaces cannot be made here, or "" if they can."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return "unshare, nsenter and ip are needed"
    return subprocess.run(
        [*NEW_USER_NAMESPACE, *NEW_NAMESPACES, *ADD_VETH_PAIR.split()],
        capture_output=True,
        text=True,
        check=False,
    ).stderr


class Node:
    """One node's namespaces. Killing it kills every process in them."""

    def __init__(self, host, home, command):
        self.host = host
        self._home = home
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud this is.
        self.environment = slow_steps_env() | {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ADDRESS": HEAD,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_TMPDIR": str(home),
            "RAY_enable_worker_prestart": "0",
            # Five unanswered checks make a node dead. With Ray's defaults, that takes 65 s.
            "RAY_health_check_period_ms": "1000",
            "RAY_health_check_timeout_ms": "3000",
        }
        self._process = subprocess.Popen([*command, *NEW_NAMESPACES, "sleep", "infinity"])
        outer = psutil.Process(self._process.pid)
        self.init = wait_until(lambda: [p for p in outer.children() if p.name() == "sleep"])[0]
        self.enter = (*self.enter_command("--net", "--pid", "--mount"), f"--wd={Path.cwd()}")

    def enter_command(self, *namespaces):
        """The command prefix that enters these namespaces of the node."""
        return (
            "nsenter",
            f"--target={self.init.pid}",
            "--user",
            "--preserve-credentials",
            *namespaces,
        )

    def run(self, command, enter=None):
        environment = clean_environment() | self.environment
        with (self._home / "log").open("w+") as log:
            status = subprocess.call(
                [*(enter or self.enter), *command.split()], env=environment, stdout=log, stderr=log
            )
            log.seek(0)
            assert status == 0, log.read()
            return log.read()

    def connect(self, device):
        """Give the node its address on `device`, and check that it has no default route."""
        self.run(f"ip address add {self.host}/24 dev {device}")
        self.run(f"ip link set {device} up")
        self.run("ip link set lo up")
        # The link vanishes with the other node, and must not take this one's address along.
        self.run(f"ip address add {self.host}/32 dev lo")
        assert self.run("ip route show default") == ""

    def start_ray(self, role_flags, cores):
        self.run(
            f"{RAY} start {role_flags} --node-ip-address {self.host} --num-cpus {cores} "
            "--object-store-memory 80000000 --disable-usage-stats"
        )

    def signal_worker(self, name):
        (worker,) = [p for p in self.init.children(recursive=True) if p.name() == "stoker-worker"]
        worker.send_signal(signal.Signals[f"SIG{name}"])

    def kill(self):
        self._process.kill()
        self._process.wait()


def join(head, other):
    """Link two nodes with a veth pair."""
    head.run(f"{ADD_VETH_PAIR} netns {other.init.pid}", head.enter_command("--net"))
    head.connect("veth0")
    other.connect("veth1")


class ClusterServer(Server):
    """A server on a node. It is reached by a Unix socket, since no network leads there."""

    def __init__(self, node, directory, model, *flags, env=None):
        self._path = str(directory / "http")
        flags = (*flags, "--uds", self._path, "--distributed-executor-backend", "ray")
        # Without a parent death signal, the server would outlive a killed nsenter.
        command = (*node.enter, "setpriv", "--pdeathsig", "KILL", *STOKER, "serve")
        super().__init__(model, *flags, env=node.environment | (env or {}), command=command)

    def connect(self):
        connection = http.client.HTTPConnection("localhost", timeout=120)
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(120)
        connection.sock.connect(self._path)
        return connection
