"""Behind a real nginx with deploy/nginx.conf, servers restart in turn and no request fails."""

import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openai
import pytest

from tests.support.faults import slow_steps, slow_steps_env
from tests.support.server import CHAT, Server, wait_until

SHIPPED = Path(__file__).parents[2] / "deploy/nginx.conf"
NUM_CLIENTS = 6
MESSAGES = [{"role": "user", "content": "Tell me a story."}]
# What a distribution's nginx.conf provides, with every path in the test's directory.
MAIN_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
error_log error.log;
events {}
http {
    log_format tries $upstream_status;
    access_log tries.log tries;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    include stoker.conf;
}
"""


@contextmanager
def reserved_port():
    """A port that refuses connections, and that only a server which asks for it can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def nginx(directory, ports):
    """Run the shipped config, with `ports` in place of 8000, 8001 and 8002."""
    config = SHIPPED.read_text()
    for shipped_port, port in enumerate(ports, 8000):
        config = config.replace(f"127.0.0.1:{shipped_port}", f"127.0.0.1:{port}")
    (directory / "stoker.conf").write_text(config)
    (directory / "nginx.conf").write_text(MAIN_CONFIG)
    with subprocess.Popen(["nginx", "-p", directory, "-c", "nginx.conf"]) as process:
        try:
            wait_until(lambda: is_listening(ports[0]) or process.poll() is not None)
            assert process.poll() is None
            yield
        finally:
            process.kill()


def complete(client, number):
    """Make one of a few requests, streamed if its number is odd, and return its text."""
    body = {"model": "m", "messages": MESSAGES, "seed": number // 2 % 3, "max_tokens": 8}
    if number % 2:
        chunks = list(client.chat.completions.create(**body, stream=True))
        assert chunks[-1].choices[0].finish_reason
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return client.chat.completions.create(**body).choices[0].message.content or ""


@contextmanager
def steady_load(port):
    """Keep clients busy that never retry. The block gets a function that awaits more replies."""
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    expected = [complete(client, number) for number in range(6)]
    stopped = threading.Event()
    finished = []

    def run(number):
        while not stopped.is_set():
            assert complete(client, number) == expected[number % 6]
            finished.append(number)
            number += 1

    def wait_for_replies():
        target = len(finished) + 4 * NUM_CLIENTS
        wait_until(lambda: len(finished) >= target or any(each.done() for each in clients))

    with client, ThreadPoolExecutor(NUM_CLIENTS) as pool:
        clients = [pool.submit(run, number) for number in range(NUM_CLIENTS)]
        try:
            yield wait_for_replies
        finally:
            stopped.set()
    for each in clients:
        each.result()


@pytest.mark.full
def test_a_loading_server_does_not_hold_a_request_that_prefers_not_to_wait(tiny):
    with reserved_port() as port, Server(tiny(), "--port", port, wait=False) as server:
        server.port = port
        (holder := wait_until(lambda: server.child("weight holder"))).suspend()
        try:
            headers = {"Prefer": "respond-async, wait=0"}
            reply = server.get("/v1/models", headers=headers)
            assert (reply.status, server.get("/metrics", headers=headers).status) == (503, 200)
        finally:
            holder.resume()
        server.wait_ready()  # A request that was held would have outlasted the stall timeout.
        assert server.get("/v1/models", headers=headers).status == 200


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not on PATH")
def test_two_servers_restart_in_turn_and_no_request_fails(tiny, tmp_path):
    with ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in range(3)]

        def start(port, delay):
            flags = "--port", port, "--shutdown-delay", delay, "--shutdown-timeout", 600
            return stack.enter_context(Server(tiny(), *flags, env=slow_steps_env(), wait=False))

        settings = [(ports[1], 0), (ports[2], 1)]
        servers = [start(*each) for each in settings]
        for server in servers:
            server.wait_ready()
        with nginx(tmp_path, ports), slow_steps(), steady_load(ports[0]) as wait_for_replies:
            wait_for_replies()
            for old, each in zip(servers, settings, strict=True):
                old.process.terminate()
                assert old.process.wait(120) == 0
                wait_for_replies()
                new = start(*each)
                new.wait_ready()
            wait_until(lambda new=new: CHAT in new.log)
    assert "502, 200" in (tmp_path / "tries.log").read_text()
