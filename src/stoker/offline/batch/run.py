"""Running a batch's lines through the server's own routes, a bounded number at a time."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from starlette.types import ASGIApp, Message

from stoker.api.app import build_app
from stoker.api.body import MAX_BODY_BYTES
from stoker.api.prometheus import Exporter
from stoker.config import Config
from stoker.errors import StokerError, Unavailable
from stoker.logs import printable
from stoker.offline.batch.lines import BadLine, Line, Order, Source, open_source
from stoker.offline.batch.results import Result, Results, open_results, result_id
from stoker.offline.host import Host
from stoker.progress import count_progress

log = logging.getLogger(__name__)

LOGGED_FAILURES = 20
HELD_BYTES = 2 * MAX_BODY_BYTES  # Of requests in flight.


class _Task(NamedTuple):
    number: int
    id: str
    order: Order


def run_batch(config: Config, input_name: str, output_name: str) -> int:
    """The exit status: as in vLLM, lines that fail do not fail the run, unless all of them do."""
    # There is no client to check, and no path to strip.
    http = replace(config.http, api_keys=(), root_path="")
    config = replace(config, http=http, log=replace(config.log, access=False, stats=False))
    with open_source(input_name) as source:
        _check_is_a_batch(source)
        with open_results(output_name) as results:
            return _Batch(config, source, results).run()


def _check_is_a_batch(source: Source) -> None:
    first = ""
    for line in source:
        try:
            line.order()
            return
        except BadLine as error:
            first = first or f" Line {line.number}: {printable(str(error))}"
    raise StokerError(
        f"{source.name} holds no request.{first}",
        '\nEach line must be like {"custom_id": "1", "url": "/v1/chat/completions", "body": {...}}',
    )


class _Batch:
    def __init__(self, config: Config, source: Source, results: Results) -> None:
        self._config, self._source, self._results = config, source, results
        name, revision = config.model.name, config.model.revision
        self._model = f"{os.path.realpath(name) if os.path.isdir(name) else name}@{revision or ''}"
        self._total = self._failed = 0

    def run(self) -> int:
        began = time.monotonic()
        done = self._results.resume(self._survey())
        if done:
            log.info("%s of %s lines were done before", f"{done:,}", f"{self._total:,}")
        for line, digest in self._due():  # Before the model loads, so that they show at once.
            try:
                line.order()
            except BadLine as error:
                self._add(line.number, result_id(line.number, digest), line.likely_id, None, error)
        if (left := self._total - done - self._failed) > 0:
            with closing(Host(self._config)) as host:
                self._generate(host, left)
        self._results.finish()
        log.log(
            logging.WARNING if self._failed else logging.INFO,
            "%s lines succeeded and %s failed; this run took %.1f s",
            *(f"{self._total - self._failed:,}", f"{self._failed:,}", time.monotonic() - began),
        )
        return int(self._failed == self._total)

    def _survey(self) -> Iterator[tuple[int, str]]:
        for line in self._source:
            self._total += 1
            yield line.number, line.digest(self._model)

    def _due(self) -> Iterator[tuple[Line, str]]:
        for line in self._source:
            if self._results.is_due(line.number, digest := line.digest(self._model)):
                yield line, digest

    def _generate(self, host: Host, left: int) -> None:
        service, due = host.service, self._due()
        app = build_app(service, Exporter(service.config, service.engine))
        running: dict[Future[tuple[int, bytes]], _Task] = {}
        ended: SimpleQueue[Future[tuple[int, bytes]]] = SimpleQueue()
        held = 0
        with count_progress("Lines", self._total, self._total - left) as advance:
            for _ in range(left):
                # Reading is for when no result waits, since a kill would lose one that does.
                while ended.empty() and len(running) < host.window and held < HELD_BYTES:
                    if (found := next(due, None)) is None:
                        break
                    line, digest = found
                    task = _Task(line.number, result_id(line.number, digest), line.order())
                    running[future := host.submit(_post(app, task.order))] = task
                    future.add_done_callback(ended.put)
                    held += len(task.order.body)
                if not running:
                    raise StokerError("The input changed during the run.", "Run it again to go on.")
                task = running.pop(future := ended.get())
                held -= len(task.order.body)
                if future.cancelled() or future.result()[0] == Unavailable.status:
                    host.check()  # If the engine has stopped, the line is not to blame.
                self._answer(task, *future.result())
                advance(1)

    def _answer(self, task: _Task, status: int, body: bytes) -> None:
        response = {"status_code": status, "request_id": task.id, "body": msgspec.Raw(body)}
        problem = None if status == 200 else msgspec.json.decode(body)["error"]["message"]
        self._add(task.number, task.id, task.order.custom_id, response, problem)

    def _add(
        self, number: int, name: str, custom_id: str | int | None, response: Any, problem: object
    ) -> None:
        error = None
        if problem is not None:
            code = "request_failed" if response else "invalid_line"
            error = {"code": code, "message": f"Line {number}: {problem}", "line": number}
            self._failed += 1
            if self._failed <= LOGGED_FAILURES:
                log.warning("Line %d: %s", number, printable(str(problem)))
            elif self._failed == LOGGED_FAILURES + 1:
                log.warning("More lines failed; the output has the error of each")
        self._results.add(number, Result(name, custom_id, response, error))


async def _post(app: ASGIApp, order: Order) -> tuple[int, bytes]:
    """One request to the application, as the HTTP server would make it."""
    unread: list[Message] = [{"type": "http.request", "body": bytes(order.body)}]
    sent: list[Message] = []

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()  # This client never leaves.

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": order.url, "query_string": b""}
    await app(scope | {"headers": headers}, receive, send)
    return sent[0]["status"], b"".join(message["body"] for message in sent[1:]) or b"null"
