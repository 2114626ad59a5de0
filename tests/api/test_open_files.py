"""At the limit of open files, new connections are refused and running requests are unaffected."""

import socket
from contextlib import ExitStack

import pytest

from tests.support.faults import Stream, stream_all, varied_body
from tests.support.metrics import Scrape
from tests.support.server import COMPLETIONS, STOKER, Server, wait_until

LIMIT = 256


@pytest.mark.full
def test_streams_probes_and_grammars_outlast_a_flood_of_connections(tiny):
    command = ("prlimit", f"--nofile={LIMIT}", *STOKER, "serve")
    with Server(tiny(), command=command) as server, ExitStack() as held:
        body = varied_body(1, max_tokens=1900)
        (expected,) = stream_all(server, [body])
        early = server.connect()
        worker = server.worker
        worker.suspend()
        stream = Stream(server, body)
        early.connect()
        for _ in range(2 * LIMIT):
            held.enter_context(socket.create_connection(("127.0.0.1", server.port), 30))

        refused = server.post(COMPLETIONS, {"prompt": "a"})
        assert (refused.status, refused.headers["retry-after"]) == (503, "1")
        assert "limit of open files" in refused.json["error"]["message"]
        assert server.get("/health").status == 200
        assert Scrape(server)("stoker_overflow_connections_total") > LIMIT
        assert server.log.count(f"at its limit of {LIMIT} open files") == 1

        worker.kill()
        guided = {"prompt": "a", "guided_regex": "ab+c", "max_tokens": 2}
        assert server.post(COMPLETIONS, guided, connection=early).status == 200
        assert stream.result() == expected
        held.close()
        wait_until(lambda: server.post(COMPLETIONS, {"prompt": "a"}).status == 200)
        assert "The API server (" not in server.log
