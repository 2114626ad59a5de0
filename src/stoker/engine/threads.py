"""Work off the event loop that can wait for something slow without keeping a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

_Owed = list[tuple[Future[Any], Callable[[Any], None]]]
_owed: ContextVar[_Owed] = ContextVar("owed")


async def run(threads: Executor, work: Callable[[], T]) -> T:
    """The result of `work`, once all that it passed to `finish_with` is done too.

    If this fails or is cancelled, those futures are cancelled, also any that `work` passes later.
    """
    context, owed = copy_context(), _Owed()
    context.run(_owed.set, owed)
    working = threads.submit(context.run, work)

    def cancel_owed(_: Future[T]) -> None:
        for future, _then in owed:
            future.cancel()

    try:
        result = await asyncio.wrap_future(working)
        for future, then in owed:
            then(await asyncio.wrap_future(future))
        return result
    finally:
        working.add_done_callback(cancel_owed)


def finish_with(future: Future[T], then: Callable[[T], None]) -> None:
    """Call `then` with the future's result: at the end of `run`, or outside one, here.

    The future must be the caller's own, since it is cancelled once the caller stops waiting.
    """
    owed = _owed.get(None)
    if owed is not None:
        owed.append((future, then))
        return
    try:
        then(future.result())
    finally:
        future.cancel()
