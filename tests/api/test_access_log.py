"""The access log records each request's outcome, and escapes any text from a client."""

import json
import socket
from contextlib import suppress

import pytest

from stoker.api.connection import MAX_PIPELINED
from tests.support.faults import HARMLESS_TOKEN_IDS, fault_hooks_env, marks
from tests.support.server import CHAT, COMPLETIONS, JSON, Server, wait_until

HELLO = [{"role": "user", "content": "hello"}]
LONG = {"max_tokens": 1900, "ignore_eos": True, "allowed_token_ids": HARMLESS_TOKEN_IDS}


@pytest.fixture(scope="module")
def logging_server(tiny):
    flags = ["--log-format", "json", "--enable-log-requests", "--enable-prompt-tokens-details"]
    with Server(tiny(), *flags, env=fault_hooks_env(VLLM_LOGGING_LEVEL="debug")) as running:
        yield running


def wait_for_line(server, key, **fields):
    """Wait for the one JSON log line that has this key and these fields."""

    def find():
        lines = map(json.loads, server.log.splitlines())
        return [line for line in lines if key in line and fields.items() <= line.items()]

    (line,) = wait_until(find)
    return line


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (COMPLETIONS, {"prompt": "hello"}),
        (CHAT, {"messages": HELLO}),
        ("/v1/messages", {"messages": HELLO}),
        ("/v1/responses", {"input": "hello"}),
    ],
)
def test_an_access_line_has_the_reply_s_id_and_counts_as_fields(logging_server, route, body):
    body = body | LONG | {"max_tokens": 5}
    reply = logging_server.post(route, body, headers=JSON | {"X-Request-Id": route}).json
    line = wait_for_line(logging_server, "status", request_id=reply["id"])
    prompt = reply["usage"].get("prompt_tokens") or reply["usage"]["input_tokens"]
    assert (line["method"], line["path"], line["status"]) == ("POST", route, 200)
    assert (line["prompt_tokens"], line["completion_tokens"]) == (prompt, 5)
    assert (line["x_request_id"], line["error"]) == (route, None)
    assert line["duration_seconds"] > 0


def test_a_refusal_is_logged_with_its_reason(logging_server):
    reply = logging_server.post(COMPLETIONS, {"prompt": "a", "top_p": 7})
    assert (
        wait_for_line(logging_server, "status", error=reply.json["error"]["message"])["status"]
        == 400
    )
    with socket.create_connection(("127.0.0.1", logging_server.port), 30) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nX: " + b"a" * 66000)
        assert "headers are larger" in wait_for_line(logging_server, "status", status=431)["error"]


def test_a_disconnected_or_failed_stream_is_not_logged_as_200(logging_server):
    logging_server.worker.suspend()
    connection, response = logging_server.open_stream([1, 2], request_id="left", **LONG)
    response.close()
    connection.close()
    left = wait_for_line(logging_server, "status", request_id="cmpl-left")
    logging_server.worker.resume()
    assert (left["status"], left["prompt_tokens"]) == (499, 2)

    body = {"prompt": [1, marks.INVALID_TOKEN], "stream": True, "request_id": "cut"}
    error = logging_server.ask(COMPLETIONS, body)[-1]["error"]
    cut = wait_for_line(logging_server, "status", request_id="cmpl-cut")
    assert (cut["status"], cut["error"]) == (500, error["message"])


def raw_request(**body):
    data = json.dumps(body)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("late", [True, False])
def test_a_disconnect_cancels_pipelined_requests(logging_server, stream, late):
    name = f"pipelined-{stream}-{late}"
    first, second = raw_request(prompt="a", stream=stream, request_id=name), raw_request(prompt="b")
    logging_server.worker.suspend()
    try:
        with socket.create_connection(("127.0.0.1", logging_server.port), 30) as connection:
            connection.sendall(first if late else first + second)
            wait_until(lambda: logging_server.get("/load").json["server_load"] == 1)
            if late:
                connection.sendall(second)
                logging_server.get("/health")
        wait_until(lambda: logging_server.get("/load").json["server_load"] == 0, 10)
    finally:
        logging_server.worker.resume()
    assert wait_for_line(logging_server, "status", request_id=f"cmpl-{name}")["status"] == 499


@pytest.mark.parametrize("count", [MAX_PIPELINED, MAX_PIPELINED + 1])
def test_pipelined_requests_are_answered_up_to_a_limit(logging_server, count):
    request = b"GET /ready HTTP/1.1\r\n"
    replies = b""
    with socket.create_connection(("127.0.0.1", logging_server.port), 30) as connection:
        connection.sendall(
            (request + b"\r\n") * (count - 1) + request + b"Connection: close\r\n\r\n"
        )
        with suppress(ConnectionResetError):
            while data := connection.recv(1 << 16):
                replies += data
    assert replies.count(b"200 OK") == (count if count <= MAX_PIPELINED else 0)


@pytest.mark.parametrize(
    "sent",
    [
        b"\x16\x03\x01\x02\x00",  # The start of a TLS handshake.
        b"CONNECT a:1 HTTP/1.1\r\n\r\n",
        b"POST /tokenize HTTP/1.1\r\nContent-Type: application/json\r\n"
        b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
)
def test_broken_http_is_logged_as_a_400_with_its_reason(logging_server, sent):
    logged_as = '"error": "The request is not valid HTTP/1.1."'
    before = logging_server.log.count(logged_as)
    with socket.create_connection(("127.0.0.1", logging_server.port), 30) as connection:
        connection.sendall(sent)
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")
    wait_until(lambda: logging_server.log.count(logged_as) == before + 1, 10)


def test_a_logged_seed_reproduces_its_request(logging_server):
    sampled = LONG | {"max_tokens": 20}
    for number in range(8):  # Half of all seeds are above 2**63.
        first = logging_server.complete("steam", request_id=f"seed{number}", **sampled)
        (seed,) = wait_for_line(logging_server, "seeds", request_id=f"cmpl-seed{number}")["seeds"]
        assert logging_server.complete("steam", seed=seed, **sampled) == first
    assert logging_server.complete("steam", seed=16835683026018096234, **sampled)


def test_prompts_are_logged_only_at_debug_level(logging_server, server):
    for each in (logging_server, server):
        each.complete("private\nwords", max_tokens=1, allowed_token_ids=[5])
    assert "private\\\\nwords" in logging_server.log
    assert "private" not in server.log


def test_control_characters_in_a_forwarded_address_are_escaped(server):
    server.get("/forwarded", headers={"X-Forwarded-For": "a\x9b31m\x85FORGED" + "b" * 9000})
    (line,) = wait_until(lambda: [x for x in server.log.split("\n") if "GET /forwarded" in x])
    assert "a\\x9b31m\\x85FORGED" in line
    assert len(line) < 2000
