"""Bodies, headers and the request queue are bounded, and slow clients time out."""

import asyncio
import json
import socket
from contextlib import closing

import pytest
import uvicorn
from uvicorn.server import ServerState

from stoker.api import connection as connection_module
from stoker.api.body import MAX_BODY_BYTES
from tests.support.server import COMPLETIONS, JSON, Server, in_parallel, wait_until

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Type: application/json\r\n"


def exchange(server, data):
    """Send raw bytes, and return the status and the message of the error that they get."""
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(data)
        reply = b""
        while not reply.endswith(b"}}"):
            more = connection.recv(4096)
            assert more, reply
            reply += more
    return int(reply.split()[1]), json.loads(reply.partition(b"\r\n\r\n")[2])["error"]["message"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    status, message = exchange(server, HEAD + b"Content-Length: 100000000\r\n\r\n")
    assert (status, "16 MiB" in message) == (413, True)


def test_a_large_body_is_refused_in_chunks_too(server):
    connection = server.connect()
    connection.request("POST", COMPLETIONS, (b" " * (1 << 20) for _ in range(40)), JSON)
    assert connection.getresponse().status == 413
    connection.close()
    assert server.post(COMPLETIONS, b'{"prompt": "a"}'.ljust(MAX_BODY_BYTES)).status == 200


@pytest.mark.parametrize("flood", [b"X: " + b"a" * 66000, b"X: a\r\n" * 11000], ids=["one", "many"])
def test_large_headers_are_refused(server, flood):
    assert exchange(server, HEAD + flood)[0] == 431
    assert server.get("/health", headers={"X": "a" * 60000}).status == 200


@pytest.mark.parametrize(
    ("sent", "status_line"), [(HEAD, b"HTTP/1.1 408 Request Timeout"), (b"", b"")]
)
def test_unfinished_headers_get_a_408_and_a_silent_connection_is_closed(
    monkeypatch, sent, status_line
):
    monkeypatch.setattr(connection_module, "HEADER_TIMEOUT_SECONDS", 0.2)

    async def app(scope, receive, send):
        raise AssertionError("No request is complete.")

    async def read_until_closed():
        config = uvicorn.Config(app, log_config=None, ws="none")
        client_end, server_end = socket.socketpair()
        client_end.sendall(sent)
        await asyncio.get_running_loop().connect_accepted_socket(
            lambda: connection_module.Connection(config, ServerState(), {}), server_end
        )
        reader, writer = await asyncio.open_connection(sock=client_end)
        with closing(writer):
            return await asyncio.wait_for(reader.read(), 30)

    assert asyncio.run(read_until_closed()).partition(b"\r\n")[0] == status_line


@pytest.mark.full
def test_a_real_server_applies_the_header_timeout(server):
    with socket.create_connection(("127.0.0.1", server.port), 30) as silent:
        assert exchange(server, HEAD)[0] == 408
        assert silent.recv(1) == b""


def test_a_full_queue_answers_503_and_what_it_accepted_finishes(tiny):
    flags = ["--max-num-queued-reqs", 4, "--max-num-queued-tokens", 500]
    with Server(tiny(), *flags) as server:
        for prompt, fit in (([1] * 9, 4), ([1] * 300, 2)):
            body = {"prompt": prompt, "max_tokens": 5, "ignore_eos": True}
            server.worker.suspend()
            held = [server.open_stream(**body) for _ in range(fit)]
            refused = in_parallel(lambda _, body=body: server.post(COMPLETIONS, body), range(20))
            assert server.get("/health").status == 200
            server.worker.resume()

            assert {(r.status, r.headers["retry-after"]) for r in refused} == {(503, "1")}
            for connection, response in held:
                assert response.read().count(b'"choices"') == 5
                connection.close()
            wait_until(lambda body=body: server.post(COMPLETIONS, body).status == 200)


@pytest.mark.parametrize(("kind", "status"), [("application/json", 413), ("text/plain", 400)])
def test_an_early_refusal_reaches_a_client_that_asked_to_close(server, kind, status):
    """The client reads only after it has sent the whole body, as urllib does."""
    with closing(server.connect()) as connection:
        headers = {"Content-Type": kind, "Connection": "close"}
        connection.request("POST", COMPLETIONS, bytes(40 << 20), headers)
        response = connection.getresponse()
        assert response.status == status
        assert json.loads(response.read())["error"]["message"]
