"""A Ray cluster of two nodes, each in network and process namespaces that have no way out."""

import http.client
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.server import STOKER, Server, clean_environment, wait_until

HOSTS = ("10.77.0.1", "10.77.0.2")
HEAD = f"{HOSTS[0]}:6379"
TOKEN = secrets.token_hex(32)
RAY = str(Path(sys.executable).with_name("ray"))
OWN_USER = ("unshare", "--user", "--map-root-user")
APART = ("--net", "--pid", "--fork", "--mount-proc", "--kill-child")
PAIR = "ip link add name wire0 type veth peer name wire1"


def why_not():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return "unshare, nsenter and ip are needed"
    return subprocess.run(
        [*OWN_USER, *APART, *PAIR.split()], capture_output=True, text=True, check=False
    ).stderr


class Node:
    """Ending it ends all that runs in it."""

    def __init__(self, host, home, command):
        self.host, self._home = host, home
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray asks which cloud this is.
        self.environment = {
            "HOME": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_ADDRESS": HEAD,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": TOKEN,
            "RAY_TMPDIR": str(home),
            "RAY_enable_worker_prestart": "0",
        }
        self._process = subprocess.Popen([*command, *APART, "sleep", "infinity"])
        outer = psutil.Process(self._process.pid)
        self.init = wait_until(lambda: [p for p in outer.children() if p.name() == "sleep"])[0]
        self.enter = (*self.entering("--net", "--pid", "--mount"), f"--wd={Path.cwd()}")

    def entering(self, *spaces):
        return "nsenter", f"--target={self.init.pid}", "--user", "--preserve-credentials", *spaces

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
        self.run(f"ip address add {self.host}/24 dev {device}")
        self.run(f"ip link set {device} up")
        self.run("ip link set lo up")
        # The wire vanishes with the other node, and must not take this one's address along.
        self.run(f"ip address add {self.host}/32 dev lo")
        assert self.run("ip route show default") == ""

    def start_ray(self, how, cores):
        self.run(
            f"{RAY} start {how} --node-ip-address {self.host} --num-cpus {cores} "
            "--object-store-memory 80000000 --disable-usage-stats"
        )

    def signal_worker(self, name):
        (worker,) = [p for p in self.init.children(recursive=True) if p.name() == "stoker-worker"]
        worker.send_signal(signal.Signals[f"SIG{name}"])

    def kill(self):
        self._process.kill()
        self._process.wait()


def join(head, other):
    head.run(f"{PAIR} netns {other.init.pid}", head.entering("--net"))
    head.connect("wire0")
    other.connect("wire1")


class ClusterServer(Server):
    """On a node, and reached by a socket file, since no network leads there."""

    def __init__(self, node, folder, model, *flags):
        self._path = str(folder / "http")
        flags = (*flags, "--uds", self._path, "--distributed-executor-backend", "ray")
        # Ending nsenter would not end what it forked, unless that asks for it.
        command = (*node.enter, "setpriv", "--pdeathsig", "KILL", *STOKER, "serve")
        super().__init__(model, *flags, env=node.environment, command=command)

    def connect(self):
        connection = http.client.HTTPConnection("localhost", timeout=120)
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(120)
        connection.sock.connect(self._path)
        return connection
