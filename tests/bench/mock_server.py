"""A scripted OpenAI server. `python mock_server.py PORT [short]` runs it as a process."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

Body = dict[str, Any]
DONE = b"data: [DONE]\n\n"


class Response(NamedTuple):
    pieces: Iterable[bytes | float]  # A number is a pause in seconds.
    status: int = 200
    ends: bool = True  # False: drop the connection in mid-body.


class Received(NamedTuple):
    path: str
    headers: dict[str, str]
    body: Body


def event(value: Body) -> bytes:
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()


def token(text: str = " w1", finish: str | None = None, *, chat: bool = False) -> bytes:
    content: Body = {"delta": {"content": text}} if chat else {"text": text}
    return event({"choices": [{"index": 0, **content, "finish_reason": finish}]})


def usage(prompt: int, completion: int) -> bytes:
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    return event({"choices": [], "usage": counts})


def complete(body: Body) -> Response:
    """As many tokens as were asked for. A word is a token, and a text prompt gains a BOS."""
    chat = "messages" in body
    prompt = body["messages"][0]["content"] if chat else body["prompt"]
    read = len(prompt) if isinstance(prompt, list) else 1 + len(prompt.split())
    count = body["max_completion_tokens" if chat else "max_tokens"]
    last = token(finish="length", chat=chat)
    return Response([token(chat=chat) * (count - 1) + last + usage(read, count) + DONE])


class MockServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.listing: Callable[[], Response] = lambda: Response([b'{"data": [{"id": "tiny"}]}'])
        self.respond: Callable[[Body], Response] = complete
        self.received: list[Received] = []

    def __enter__(self) -> "MockServer":
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def play(self, *responses: Response) -> None:
        """Give these responses in turn, and ordinary ones after them."""
        script: Iterator[Response] = iter(responses)
        self.respond = lambda body: next(script, None) or complete(body)

    @property
    def bodies(self) -> list[Body]:
        return [request.body for request in self.received]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: MockServer

    def do_GET(self) -> None:
        routes = {"/health": lambda: Response([]), "/v1/models": self.server.listing}
        self._send(routes.get(self.path, lambda: Response([], 404))(), "application/json")

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.received.append(Received(self.path, dict(self.headers), body))
        self._send(self.server.respond(body), "text/event-stream")

    def _send(self, response: Response, content_type: str) -> None:
        self.close_connection = True
        with suppress(OSError):  # The client may have given up.
            self.send_response(response.status)
            self.send_header("Content-Type", content_type)
            self.send_header("Transfer-Encoding", "chunked")
            self.send_header("Connection", "close")
            self.end_headers()
            for piece in response.pieces:
                if isinstance(piece, bytes):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                else:
                    time.sleep(piece)
            if response.ends:
                self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: object) -> None:
        pass


if __name__ == "__main__":
    server = MockServer(int(sys.argv[1]))
    if "short" in sys.argv:
        server.respond = lambda body: complete({**body, "max_tokens": body["max_tokens"] - 1})
    server.serve_forever()
