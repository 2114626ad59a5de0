"""Running a batch's lines through the server's own routes, a bounded number at a time."""

import asyncio
import logging
import random
import time
from collections import deque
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
from stoker.engine.seeds import request_seeds
from stoker.errors import StokerError, Unavailable
from stoker.logs import printable
from stoker.offline.batch.index import input_changed
from stoker.offline.batch.lines import Line, Source, open_source
from stoker.offline.batch.records import Result, result_id, setup_digest
from stoker.offline.batch.request import BadLine
from stoker.offline.batch.results import Results, open_results
from stoker.offline.host import Host
from stoker.progress import count_progress

log = logging.getLogger(__name__)

LOGGED_FAILURES = 20
HELD_BYTES = 2 * MAX_BODY_BYTES  # Of requests in flight.


class _Task(NamedTuple):
    number: int
    id: str
    custom_id: str | int
    path: str
    payload: bytes
    seed_text: str | None = None  # What its seeds follow from, under --seed.


class _Reply(NamedTuple):
    status: int
    body: bytes


def run_batch(config: Config, input_name: str, output_name: str) -> int:
    """The exit status: as in vLLM, lines that fail do not fail the run, unless all of them do."""
    http = replace(config.http, api_keys=())  # There is no client to check.
    config = replace(config, http=http, log=replace(config.log, access=False, stats=False))
    with open_source(input_name) as source:
        _check_is_a_batch(source)
        with open_results(output_name) as results:
            return _Batch(config, source, results).run()


def _check_is_a_batch(source: Source) -> None:
    first = ""
    for line in source:
        try:
            line.request()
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
        self._index = results.index
        self._total = self._failed = 0

    def run(self) -> int:
        began = time.monotonic()
        self._survey()
        # Only the loaded model can say whether the earlier results are its own.
        with closing(Host(self._config)) as host:
            replica = host.service.engine.incidents.worker
            assert replica
            setup = setup_digest(host.start, host.admission.defaults, replica)
            self._results.resume(self._source, self._config.model, setup)
            if done := self._index.count_results():
                log.info("%s of %s lines were done before", f"{done:,}", f"{self._total:,}")
            with count_progress("Lines", self._total, done + self._failed) as advance:
                for task, reply in _replies(host, self._tasks(setup)):
                    self._answer(task, reply)
                    advance(1)
        if self._index.count_results() != self._total:
            raise input_changed()
        self._results.finish()
        self._summarize(time.monotonic() - began)
        return int(self._failed == self._total)

    def _survey(self) -> None:
        """Indexes the input. Bad lines are logged now, before the wait for the model."""
        config = self._config
        for line in self._source:
            self._total += 1
            try:
                request = line.request()
            except BadLine as error:
                self._index.add_line(line, None, None)
                self._count_failure(line.number, str(error))
                continue
            served = request.model in config.served_names or not config.http.check_model_name
            self._index.add_line(line, request, None if served else request.model)

    def _tasks(self, setup: str) -> Iterator[_Task]:
        """The lines that have no result. One that cannot be read gets its result here."""
        run_seed = self._config.sampling.seed
        for line in self._source:
            if (digest := self._index.due_digest(line)) is None:
                continue
            name = result_id(line.number, digest, setup)
            try:
                request = line.request()
            except BadLine as error:
                self._reject(line, name, str(error))
                continue
            seed_text = None if run_seed is None else f"{run_seed} {digest}"
            payload = request.payload()
            yield _Task(line.number, name, request.custom_id, request.path, payload, seed_text)

    def _reject(self, line: Line, name: str, problem: str) -> None:
        error = _error("invalid_line", line.number, problem)
        self._results.add(line.number, Result(name, line.likely_id, None, error))

    def _answer(self, task: _Task, reply: _Reply) -> None:
        body, error = msgspec.Raw(reply.body), None
        response = {"status_code": reply.status, "request_id": task.id, "body": body}
        if reply.status != 200:
            problem = msgspec.json.decode(reply.body)["error"]["message"]
            error = _error("request_failed", task.number, problem)
            self._count_failure(task.number, problem)
        self._results.add(task.number, Result(task.id, task.custom_id, response, error))

    def _count_failure(self, number: int, problem: str) -> None:
        self._failed += 1
        if self._failed <= LOGGED_FAILURES:
            log.warning("Line %d: %s", number, printable(problem))
        elif self._failed == LOGGED_FAILURES + 1:
            log.warning("More lines failed; the output has the error of each")

    def _summarize(self, seconds: float) -> None:
        """Of the whole output, with the results of earlier runs."""
        truncated, repeats = self._index.count_truncated(), self._index.repeated_custom_ids()
        parts = [f"{self._total - self._failed:,} lines succeeded and {self._failed:,} failed"]
        if truncated:
            parts.append(f"{truncated:,} were cut short by max_tokens")
        if repeats.lines:
            parts.append(f"{repeats.lines:,} repeat a custom_id, first on line {repeats.first}")
        level = logging.WARNING if self._failed or repeats.lines else logging.INFO
        log.log(level, "%s; this run took %.1f s", "; ".join(parts), seconds)


def _error(code: str, number: int, problem: str) -> dict[str, Any]:
    return {"code": code, "message": f"Line {number}: {problem}", "line": number}


def _replies(host: Host, tasks: Iterator[_Task]) -> Iterator[tuple[_Task, _Reply]]:
    """Each task with its reply, as they finish.

    A 503 from a live engine means that the batch's other lines fill some queue. The line is sent
    again with fewer beside it, and fails only if it is refused alone.
    """
    service = host.service
    app = build_app(service, Exporter(service.config, service.engine))
    running: dict[Future[_Reply], tuple[_Task, int]] = {}  # With the window that it was sent in.
    ended: SimpleQueue[Future[_Reply]] = SimpleQueue()
    refused: deque[_Task] = deque()
    window, held = host.window, 0
    try:
        while True:
            # Reading is for when no result waits, since a kill would lose one that does.
            while ended.empty() and len(running) < window and held < HELD_BYTES:
                if (task := refused.popleft() if refused else next(tasks, None)) is None:
                    break
                running[future := host.submit(_post(app, task))] = task, window
                future.add_done_callback(ended.put)
                held += len(task.payload)
            if not running:
                return
            task, sent_in = running.pop(future := ended.get())
            held -= len(task.payload)
            if future.cancelled() or future.result().status == Unavailable.status:
                host.check()  # If the engine has stopped, the line is not to blame.
                if sent_in > 1:
                    window = max(1, min(window - 1, len(running)))
                    refused.append(task)
                    continue
            window = min(window + 1, host.window)
            yield task, future.result()
    except (KeyboardInterrupt, StokerError):
        for future, (task, _) in running.items():
            finished = future.done() and not future.cancelled() and not future.exception()
            if finished and future.result().status == 200:
                yield task, future.result()
        raise


async def _post(app: ASGIApp, task: _Task) -> _Reply:
    """One request to the application, as the HTTP server would make it."""
    if task.seed_text:
        request_seeds.set(random.Random(task.seed_text))
    unread: list[Message] = [{"type": "http.request", "body": task.payload}]
    sent: list[Message] = []

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()  # This client never leaves.

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": task.path, "query_string": b""}
    await app(scope | {"headers": headers}, receive, send)
    return _Reply(sent[0]["status"], b"".join(message["body"] for message in sent[1:]) or b"null")
