"""Work off the event loop that can wait for something slow without keeping a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")

_owed: ContextVar[list[tuple[Future[Any], Callable[[Any], None]]]] = ContextVar("owed")


async def run(threads: Executor, work: Callable[[], T]) -> T:
    """The result of `work`, once all that it passed to `finish_with` is done too."""
    context = copy_context()
    context.run(_owed.set, [])
    result = await asyncio.get_running_loop().run_in_executor(threads, context.run, work)
    for future, then in context[_owed]:
        then(await asyncio.shield(asyncio.wrap_future(future)))  # Others may wait for it too.
    return result


def finish_with(future: Future[T], then: Callable[[T], None]) -> None:
    """Call `then` with the future's result: at the end of `run`, or outside one, here."""
    owed = _owed.get(None)
    if owed is None:
        then(future.result())
    else:
        owed.append((future, then))
