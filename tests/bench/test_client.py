"""The HTTP client and the load generator, against a mock server."""

import asyncio
import ssl

import pytest
import trustme

from stoker.bench.client import ApiClient
from stoker.bench.config import Endpoint, LoadConfig
from stoker.bench.load import LoadResult, run_load
from stoker.bench.request import RequestResult, SampleRequest
from tests.bench.mock_server import DONE, MockServer, Response, event, token, usage

LAST = token(finish="length")


def run(
    url: str, count: int, load: LoadConfig, seconds: float = 30, *, insecure: bool = False
) -> LoadResult:
    async def send() -> LoadResult:
        target = Endpoint(url=f"{url}/v1/completions", timeout_seconds=seconds, insecure=insecure)
        async with ApiClient(target) as client:
            return await run_load(client, [SampleRequest("w1", 2, 2)] * count, {}, load)

    return asyncio.run(send())


def result_of(server: MockServer, response: Response, seconds: float = 30) -> RequestResult:
    server.play(response)
    return run(server.url, 1, LoadConfig(), seconds).results[0]


def test_only_chunks_with_choices_are_timed(server: MockServer) -> None:
    pieces: list[bytes | float] = [b": ping\n\n", 0.1, token(""), 0.1, LAST, usage(7, 2), DONE]

    result = result_of(server, Response(pieces))

    assert result.ttft >= 0.1
    assert result.latency >= 0.2
    assert result.itls == pytest.approx([result.latency - result.ttft])
    assert (result.input_tokens, result.output_tokens, result.text) == (7, 2, " w1")


@pytest.mark.parametrize(
    "response",
    [
        Response([bytes([byte]) for byte in (token() + LAST + DONE).replace(b"\n", b"\r\n")]),
        Response([token(), LAST]),
        Response([token(), token(), DONE.strip()]),
        Response([token(), LAST, DONE], ends=False),
        Response([token(), LAST, DONE, 60.0]),
        Response([event({"choices": [{"delta": {"reasoning": " w1"}}]}), token(chat=True), DONE]),
    ],
    ids=["bytewise", "no-done", "no-finish-reason", "dropped-after-done", "held-open", "reasoning"],
)
def test_every_whole_stream_succeeds(server: MockServer, response: Response) -> None:
    result = result_of(server, response)

    assert (result.error, result.text, len(result.chunk_times)) == ("", " w1 w1", 2)


def test_usage_may_come_in_the_last_chunk(server: MockServer) -> None:
    last = event(
        {"choices": [{"text": "", "finish_reason": "stop"}], "usage": {"completion_tokens": 9}}
    )

    assert result_of(server, Response([token(), last, DONE])).output_tokens == 9


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (Response([token(), event({"error": {"message": "died"}}), DONE]), "Error event: died"),
        (Response([LAST, event({"object": "error", "message": "died"})]), "Error event: died"),
        (Response([token(), b"event: error\ndata: died\n\n", DONE]), "Error event: died"),
        (Response([token(), b'error: {"message": "died"}\n\n', DONE]), "Error event: died"),
        (Response([token(), token(finish="abort"), DONE]), "finish_reason abort"),
        (Response([token()]), "neither a finish_reason nor [DONE]"),
        (Response([token(), LAST[:20]]), "cut short"),
        (Response([token(), LAST], ends=False), "closed before the response was complete"),
        (Response([b"data: [1]\n\n"]), "not a completion chunk"),
        (Response([usage(2, 2), DONE]), "no completion chunk"),
        (Response([b'{"choices": [{"text": "not streamed"}]}']), "no completion chunk"),
        (Response([b'{"error": {"message": "too long"}}'], 400), "HTTP 400: too long"),
        (Response([b"<h1>Bad\n\x1b[2J\xff"], 502), "HTTP 502: <h1>Bad \\x1b[2J"),
        (Response([], 503), "HTTP 503: Service Unavailable"),
    ],
)
def test_a_broken_stream_fails(server: MockServer, response: Response, cause: str) -> None:
    result = result_of(server, response)

    assert cause in result.error
    assert result.output_len == 0


def test_keep_alive_comments_do_not_extend_the_deadline(server: MockServer) -> None:
    beats: list[bytes | float] = [b": ping\n\n", 0.02]

    result = result_of(server, Response(beats * 1000), seconds=0.1)

    assert result.error == "No complete response within 0.1 s."


def test_concurrency_is_capped_and_the_wait_for_a_slot_is_not_latency(server: MockServer) -> None:
    server.respond = lambda body: Response([0.05, LAST, DONE])

    replies = run(server.url, 6, LoadConfig(max_concurrency=2)).results

    open_at_start = [
        sum(o.start_time <= r.start_time < o.start_time + o.latency for o in replies)
        for r in replies
    ]
    assert max(open_at_start) == 2
    assert replies[-1].start_time - replies[0].start_time >= 0.1
    assert replies[-1].queue_time > 0


def test_requests_wait_for_their_arrival(server: MockServer) -> None:
    assert run(server.url, 4, LoadConfig(request_rate=20)).duration_seconds >= 0.19


def test_an_unknown_certificate_is_refused_unless_insecure() -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    server = MockServer()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = server.url.replace("http", "https")

    with server:
        assert "--insecure" in run(url, 1, LoadConfig()).results[0].error
        assert run(url, 1, LoadConfig(), insecure=True).results[0].output_len == 2
