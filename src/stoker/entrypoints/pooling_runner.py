"""Runs the requests of a pooling call on the engine's thread, a bounded number at a time."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import CancelledError, Future

from stoker.engine.engine import Engine
from stoker.engine.engine_thread import EngineThread
from stoker.engine.pooling.job import PoolingJob
from stoker.engine.pooling.request import ProcessedPoolingRequest
from stoker.errors import RequestError, Unavailable


def submit_request(
    engine_thread: EngineThread, request: ProcessedPoolingRequest
) -> Future[PoolingJob]:
    """Start a request, and return a future of its finished job. Cancelling that aborts it."""
    return engine_thread.submit(_run(engine_thread.context.engine, request))


def run_requests(
    engine_thread: EngineThread, requests: Iterable[ProcessedPoolingRequest]
) -> Generator[PoolingJob, None, None]:
    """Yield each request's finished job, in order. Closing the generator aborts the rest."""
    waiting = deque(requests)
    running: deque[Future[PoolingJob]] = deque()
    num_free_slots = engine_thread.max_in_flight
    num_finished = 0
    try:
        while waiting or running:
            # There are two at least, so that the worker has one while the other is collected.
            while waiting and (num_free_slots > 0 or len(running) < 2):
                num_free_slots -= len(waiting[0].prompts)
                running.append(submit_request(engine_thread, waiting.popleft()))
            job = _wait_for(engine_thread, running[0], num_finished)
            running.popleft()
            num_free_slots += len(job.request.prompts)
            num_finished += len(job.request.prompts) - job.request.num_queries
            yield job
    finally:
        for future in running:
            future.cancel()


async def _run(engine: Engine, request: ProcessedPoolingRequest) -> PoolingJob:
    with engine.add_pooling_request(request) as job:
        await job.wait()
    return job


def _wait_for(engine_thread: EngineThread, future: Future[PoolingJob], start: int) -> PoolingJob:
    """Wait for the job of the part of a call that begins at prompt `start`."""
    try:
        return future.result()
    except CancelledError:
        engine_thread.check_alive()
        raise
    except Unavailable as error:
        # Raise a copy: the caller attaches its outputs, and other threads may get this error.
        raise Unavailable(str(error)) from None
    except RequestError as error:
        prefix = f"Counting from prompt {start}: " if start else ""
        raise type(error)(f"{prefix}{error}") from None
