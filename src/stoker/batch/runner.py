"""Runs a batch's lines through the server's own routes, a bounded number at a time."""

import asyncio
import gc
import logging
import random
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from starlette.types import ASGIApp, Message

from stoker.api.app import build_app
from stoker.api.body import MAX_BODY_BYTES
from stoker.api.metrics.exporter import Exporter
from stoker.batch.index import input_changed_error
from stoker.batch.input_file import InputFile, Line, open_input
from stoker.batch.records import BatchRequestOutput, result_id, setup_digest
from stoker.batch.request import InvalidLine
from stoker.batch.results import ResultWriter, open_results
from stoker.config import Config
from stoker.engine.engine_thread import EngineThread
from stoker.engine.input_processor import request_seeds
from stoker.engine.lora.adapter import Adapter
from stoker.errors import StokerError, Unavailable
from stoker.logs import escape_control_chars
from stoker.progress import count_progress

log = logging.getLogger(__name__)

MAX_LOGGED_FAILURES = 20
MAX_IN_FLIGHT_BYTES = 2 * MAX_BODY_BYTES
# More objects than a pooling model's lines in flight hold. At Python's default of 700, walking
# those takes a quarter of this process's time, and finds no garbage.
POOLING_GC_THRESHOLD = 50_000


class _Task(NamedTuple):
    """A line that is ready to be sent."""

    number: int
    id: str
    custom_id: str | int
    path: str
    payload: bytes
    seed_text: str | None = None  # With --seed, what the request's seeds are derived from.


class _Response(NamedTuple):
    """The HTTP response to a line."""

    status: int
    body: bytes


def run_batch(config: Config, input_name: str, output_name: str) -> int:
    """Run a batch, and return the exit status. As in vLLM, it is 0 unless every line fails."""
    # There is no client to authenticate.
    http = replace(config.http, api_keys=(), api_key_file=None)
    config = replace(
        config, http=http, log=replace(config.log, enable_access_log=False, log_stats=False)
    )
    if config.lora:  # A line must not change what another line's model means.
        config = replace(config, lora=replace(config.lora, allow_runtime_updates=False))
    with open_input(input_name) as input_file:
        _check_is_a_batch(input_file)
        with open_results(output_name) as results:
            return _BatchRunner(config, input_file, results).run()


def _check_is_a_batch(input_file: InputFile) -> None:
    """Refuse an input without one valid line, before the output is touched."""
    first_error = ""
    for line in input_file:
        try:
            line.parse()
            return
        except InvalidLine as error:
            if not first_error:
                first_error = f" Line {line.number}: {escape_control_chars(str(error))}"
    raise StokerError(
        f"{input_file.name} holds no request.{first_error}",
        '\nEach line must be like {"custom_id": "1", "url": "/v1/chat/completions", "body": {...}}',
    )


class _BatchRunner:
    """One run of a batch: indexes the input, resumes the output, and runs the lines left."""

    def __init__(self, config: Config, input_file: InputFile, results: ResultWriter) -> None:
        self._config = config
        self._input = input_file
        self._results = results
        self._index = results.index
        self._num_lines = self._num_failed = 0

    def run(self) -> int:
        start = time.monotonic()
        has_adapters = bool(self._config.lora and self._config.lora.modules)
        if not has_adapters:
            self._index_input({})
        # The setup digest needs the loaded weights, so the engine starts before resuming.
        with closing(EngineThread(self._config)) as engine_thread:
            context = engine_thread.context
            if has_adapters:  # A line's digest needs its adapter's.
                self._index_input(context.engine.adapters.by_name)
            replica = context.engine.incidents.latest_replica
            assert replica
            setup = setup_digest(
                engine_thread.startup_info, engine_thread.input_processor.defaults, replica
            )
            self._results.resume(self._input, self._config.model, setup)
            if done := self._index.count_results():
                log.info("%s of %s lines were done before", f"{done:,}", f"{self._num_lines:,}")
            if replica.model_info.pooling:
                gc.set_threshold(POOLING_GC_THRESHOLD)
            app = build_app(context, Exporter(context.config, context.engine))
            with count_progress("Lines", self._num_lines, done + self._num_failed) as advance:
                for task, response in _run_tasks(engine_thread, app, self._pending_tasks(setup)):
                    self._write_response(task, response)
                    advance(1)
        if self._index.count_results() != self._num_lines:
            raise input_changed_error()
        self._results.finish()
        self._summarize(time.monotonic() - start)
        return 1 if self._num_failed == self._num_lines else 0

    def _index_input(self, adapters: Mapping[str, Adapter]) -> None:
        """Index the input, and log its invalid lines."""
        config = self._config
        for line in self._input:
            self._num_lines += 1
            try:
                request = line.parse()
            except InvalidLine as error:
                self._index.add_line(line, None, None)
                self._count_failure(line.number, str(error))
                continue
            served = request.model in config.served_model_names or not config.http.check_model_name
            if adapter := adapters.get(request.model or ""):
                served = True
                request = request._replace(adapter_digest=adapter.digest.hex())
            self._index.add_line(line, request, None if served else request.model)

    def _pending_tasks(self, setup: str) -> Iterator[_Task]:
        """Yield the lines that have no result. An invalid line gets its error result here."""
        run_seed = self._config.sampling.seed
        for line in self._input:
            if (digest := self._index.pending_digest(line)) is None:
                continue
            name = result_id(line.number, digest, setup)
            try:
                request = line.parse()
            except InvalidLine as error:
                self._write_invalid(line, name, str(error))
                continue
            seed_text = None if run_seed is None else f"{run_seed} {digest}"
            payload = request.payload()
            yield _Task(line.number, name, request.custom_id, request.path, payload, seed_text)

    def _write_invalid(self, line: Line, name: str, problem: str) -> None:
        error = _error_body("invalid_line", line.number, problem)
        self._results.add(line.number, BatchRequestOutput(name, line.likely_custom_id, None, error))

    def _write_response(self, task: _Task, response: _Response) -> None:
        body = msgspec.Raw(response.body)
        error = None
        details = {"status_code": response.status, "request_id": task.id, "body": body}
        if response.status != 200:
            problem = msgspec.json.decode(response.body)["error"]["message"]
            error = _error_body("request_failed", task.number, problem)
            self._count_failure(task.number, problem)
        self._results.add(task.number, BatchRequestOutput(task.id, task.custom_id, details, error))

    def _count_failure(self, number: int, problem: str) -> None:
        self._num_failed += 1
        if self._num_failed <= MAX_LOGGED_FAILURES:
            log.warning("Line %d: %s", number, escape_control_chars(problem))
        elif self._num_failed == MAX_LOGGED_FAILURES + 1:
            log.warning("More lines failed; the output has the error of each")

    def _summarize(self, seconds: float) -> None:
        """Log totals for the whole output, including the results of earlier runs."""
        truncated = self._index.count_truncated()
        repeats = self._index.repeated_custom_ids()
        num_succeeded = self._num_lines - self._num_failed
        parts = [f"{num_succeeded:,} lines succeeded and {self._num_failed:,} failed"]
        if truncated:
            parts.append(f"{truncated:,} were cut short by max_tokens")
        if repeats.lines:
            parts.append(f"{repeats.lines:,} repeat a custom_id, first on line {repeats.first}")
        level = logging.WARNING if self._num_failed or repeats.lines else logging.INFO
        log.log(level, "%s; this run took %.1f s", "; ".join(parts), seconds)


def _error_body(code: str, number: int, problem: str) -> dict[str, Any]:
    return {"code": code, "message": f"Line {number}: {problem}", "line": number}


def _run_tasks(
    engine_thread: EngineThread, app: ASGIApp, tasks: Iterator[_Task]
) -> Iterator[tuple[_Task, _Response]]:
    """Send the tasks, and yield each with its response as it finishes.

    A 503 from a live engine means that the batch's other lines fill some queue. The line is then
    retried with a smaller window, and fails only if it is refused alone.
    """
    running: dict[Future[_Response], tuple[_Task, int]] = {}  # With the window that it was sent in.
    finished_futures: SimpleQueue[Future[_Response]] = SimpleQueue()
    retries: deque[_Task] = deque()
    window = engine_thread.max_in_flight  # How many requests may be in flight.
    in_flight_bytes = 0
    try:
        while True:
            # Finished results are written before more lines are read, since a kill would lose them.
            while (
                finished_futures.empty()
                and len(running) < window
                and in_flight_bytes < MAX_IN_FLIGHT_BYTES
            ):
                if (task := retries.popleft() if retries else next(tasks, None)) is None:
                    break
                future = engine_thread.submit(_post(app, task))
                running[future] = task, window
                future.add_done_callback(finished_futures.put)
                in_flight_bytes += len(task.payload)
            if not running:
                return
            future = finished_futures.get()
            task, window_at_send = running.pop(future)
            in_flight_bytes -= len(task.payload)
            if future.cancelled() or future.result().status == Unavailable.status:
                engine_thread.check_alive()  # If the engine has stopped, the line is not to blame.
                if window_at_send > 1:
                    window = max(1, min(window - 1, len(running)))
                    retries.append(task)
                    continue
            window = min(window + 1, engine_thread.max_in_flight)
            yield task, future.result()
    except (KeyboardInterrupt, StokerError):
        for future, (task, _) in running.items():
            finished = future.done() and not future.cancelled() and not future.exception()
            if finished and future.result().status == 200:
                yield task, future.result()
        raise


async def _post(app: ASGIApp, task: _Task) -> _Response:
    """Make one request to the ASGI application, as the HTTP server would."""
    if task.seed_text:
        request_seeds.set(random.Random(task.seed_text))
    unread: list[Message] = [{"type": "http.request", "body": task.payload}]
    sent: list[Message] = []

    async def receive() -> Message:
        return unread.pop() if unread else await asyncio.Future()  # It never disconnects.

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": task.path, "query_string": b""}
    await app(scope | {"headers": headers}, receive, send)
    return _Response(
        sent[0]["status"], b"".join(message["body"] for message in sent[1:]) or b"null"
    )
