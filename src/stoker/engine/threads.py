"""Runs work in a thread, and lets it defer a slow wait to the event loop to free the thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

_Deferred = list[tuple[Future[Any], Callable[[Any], None]]]
_deferred: ContextVar[_Deferred] = ContextVar("deferred")


async def run_in_executor(executor: Executor, work: Callable[[], T]) -> T:
    """Run `work` in a thread, await the futures that it gave `finish_with`, and return its result.

    If this fails or is cancelled, those futures are cancelled, also any that `work` adds later.
    """
    deferred: _Deferred = []
    context = copy_context()
    context.run(_deferred.set, deferred)
    work_future = executor.submit(context.run, work)

    def cancel_deferred(_: Future[T]) -> None:
        for future, _callback in deferred:
            future.cancel()

    try:
        result = await asyncio.wrap_future(work_future)
        for future, callback in deferred:
            callback(await asyncio.wrap_future(future))
        return result
    finally:
        work_future.add_done_callback(cancel_deferred)


def finish_with(future: Future[T], callback: Callable[[T], None]) -> None:
    """Call `callback` with the future's result.

    Inside `run_in_executor`, that happens on the event loop after the work has returned. Anywhere
    else, this blocks. Nobody else may need the future: it is cancelled if the caller gives up.
    """
    deferred = _deferred.get(None)
    if deferred is not None:
        deferred.append((future, callback))
        return
    try:
        callback(future.result())
    finally:
        future.cancel()
