"""A log or an incident directory that takes no writes holds up nothing."""

import fcntl
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading

import pytest

from stoker import log_relay
from tests.support.faults import Stream, stream_all, varied_body
from tests.support.metrics import Scrape
from tests.support.mounts import Mount, can_mount
from tests.support.server import JSON, Server, wait_until

# The longest access line that a client can cause, so that few requests fill every buffer.
LONG_HEADERS = {"X-Request-Id": "é" * 256, "X-Forwarded-For": "é" * 300}


def read_until(descriptor, wanted):
    text = b""
    while not re.search(wanted, text):
        assert select.select([descriptor], [], [], 100)[0], text[-2000:]
        text += os.read(descriptor, 1 << 20)
    return text


def log_long_lines(server, count):
    for _ in range(count):
        assert server.get("/" + "%01" * 300, headers=LONG_HEADERS).status == 404


def test_with_a_log_that_nobody_reads_it_serves_recovers_counts_and_exits(tiny):
    source, sink = os.pipe()
    fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, 4096)
    with Server(tiny(), "--log-format", "json", wait=False, log=sink) as server:
        server.port = int(re.search(rb"1:(\d+) ", read_until(source, rb"Ready in.*\n"))[1])
        body = varied_body(1, max_tokens=600)
        (expected,) = stream_all(server, [body])

        log_long_lines(server, 300)
        for role in ("worker", "weight holder"):
            stream = Stream(server, body).wait_started()
            holder = server.child("weight holder")
            assert holder.num_threads() == 1  # It forks, so it must have no thread for the log.
            victim = holder.children()[0] if role == "worker" else holder
            victim.kill()
            assert stream.result() == expected
        wait_until(lambda: Scrape(server)("stoker_log_lines_dropped_total") > 0)

        # Nor does anything wait for the process that relays the log.
        server.process.send_signal(signal.SIGSTOP)
        log_long_lines(server, 200)
        server.process.send_signal(signal.SIGCONT)

        text = b""
        # Until the backlog is out, new lines may be dropped too.
        while b'"path": "/v1/models"' not in text:
            server.get("/v1/models", headers=JSON)
            while select.select([source], [], [], 0.5)[0]:
                text += os.read(source, 1 << 20)
        server.get("/last")
        text += read_until(source, rb"(?s)/last.*\n\Z")
        lines = [json.loads(line) for line in text.splitlines()]
        kept = sum(line.get("status") == 404 for line in lines) - 1
        dropped = sum(line.get("dropped_lines", 0) for line in lines)
        assert 0 < kept < 500 <= kept + dropped < 600

        log_long_lines(server, 300)
        server.process.terminate()
        assert server.process.wait(30) == 0
    os.close(source)
    os.close(sink)


def test_the_relay_keeps_or_drops_whole_lines_however_they_are_cut(monkeypatch):
    monkeypatch.setattr(log_relay, "BUFFER_BYTES", 1000)
    monkeypatch.setattr(log_relay, "PIPE_BYTES", 37)
    source, sink = os.pipe()
    stuck, target = os.pipe()
    fcntl.fcntl(target, fcntl.F_SETPIPE_SZ, 4096)
    relay = log_relay.Relay(source, target, lambda count: f"dropped {count}")
    sent = [f"line {number} {'x' * (number % 90)}" for number in range(2000)]
    with open(sink, "w") as file:
        file.write("".join(f"{line}\n" for line in sent))
    received = []
    reader = threading.Thread(target=lambda: received.extend(open(stuck).read().splitlines()))  # noqa: SIM115
    wait_until(lambda: relay.dropped_lines > 1000)
    reader.start()
    reader.join(60)

    kept = [line for line in received if not line.startswith("dropped")]
    assert kept == [line for line in sent if line in set(kept)]
    assert len(kept) + relay.dropped_lines == len(sent)
    assert sum(int(line.split()[1]) for line in received if line not in kept) == relay.dropped_lines


FILLS_THE_DISK = """
import resource, sys, time
from stoker import log_relay, logs

resource.setrlimit(resource.RLIMIT_FSIZE, (15, -1))
with logs.relay_stderr():
    sys.stderr.write("first line\\nsecond line\\nthird line\\n")
    while not log_relay.dropped_lines():
        time.sleep(0.01)
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    sys.stderr.write("fourth line\\n")
"""


def test_a_line_that_a_full_disk_cut_is_finished_once_there_is_room(tmp_path):
    with (tmp_path / "log").open("w") as log:
        subprocess.run(
            [sys.executable, "-B", "-c", FILLS_THE_DISK], stderr=log, timeout=60, check=True
        )
    *lines, notice = (tmp_path / "log").read_text().splitlines()
    assert lines == ["first line", "second line", "fourth line"]
    assert notice.startswith("1 log lines were dropped")


WITHOUT_STREAMS = """
import socket
from stoker import logs, progress

with logs.relay_stderr(), socket.socket() as listener, progress.byte_progress("Downloading", 1):
    assert listener.fileno() > 2
"""


@pytest.mark.parametrize("closed", ["2>&-", "<&- >&- 2>&-"])
def test_no_socket_takes_the_place_of_a_closed_standard_stream(closed):
    command = ["sh", "-c", f'exec "$@" {closed}', "sh", sys.executable, "-c", WITHOUT_STREAMS]
    subprocess.run(command, timeout=60, check=True)


@pytest.mark.full
@pytest.mark.skipif(not can_mount(), reason="needs bindfs")
def test_a_frozen_incident_directory_holds_up_no_recovery(tiny, tmp_path):
    with (
        Mount(tmp_path) as mount,
        Server(tiny(), env={"XDG_STATE_HOME": str(mount.path)}) as server,
    ):
        with mount.frozen():
            for _ in range(23):
                server.complete("a", max_tokens=1)
                server.kill_worker()
            assert "Incident file: none, as earlier ones still wait" in server.log
            assert len(os.listdir(f"/proc/{server.process.pid}/task")) <= 6
            wait_until(lambda: Scrape(server)("stoker_incident_files_dropped_total") == 2)
        wait_until(lambda: len(list(mount.behind.rglob("incident-*.json"))) == 20)
