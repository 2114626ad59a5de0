"""Faults of processes. Each waits for the recovery, and returns whether it hit work in flight."""

import asyncio
import ctypes
import signal
from contextlib import suppress

import psutil

from chaos_run.server import Failed, children_named, is_alive, shared_mappings
from chaos_run.target import Target

MAX_PAUSE_SECONDS = 0.2  # Far below any stall timeout.

WORKER = ("stoker-holder", "stoker-worker")
WORKER_FORK_SERVER = (*WORKER, "stoker-grammar")
API_FORK_SERVER = ("stoker-api", "stoker-grammar")


async def signal_worker(number: signal.Signals, target: Target) -> bool:
    worker = target.choose_worker()
    target.signal(worker, number)
    return (await target.wait_for_recovery(worker)).has_resumed_requests


async def overwrite_cache_and_crash(target: Target) -> bool:
    worker = target.choose_worker()
    await _overwrite_cache_and_crash(target, worker)
    return (await target.wait_for_recovery(worker)).has_resumed_requests


async def kill_during_recovery(target: Target, *, overwrites_cache: bool) -> bool:
    """End a worker, and kill its successor, which counts as a hit if that has yet to serve.

    After a crash, the third worker must not trust the KV cache, although the second was only killed.
    """
    first = target.choose_worker()
    holder = first.parent()
    if overwrites_cache:
        await _overwrite_cache_and_crash(target, first)
    else:
        target.signal(first, signal.SIGKILL)
    (second,) = await target.server.wait_until(
        lambda: [child for child in holder.children() if child != first], "a new worker"
    )
    await asyncio.sleep(0.02 * target.rng.random() ** 2)
    target.signal(second, signal.SIGKILL)
    report = await target.wait_for_recovery(second)
    await target.wait_for_requests()
    return report.has_resumed_requests and report.was_starting


async def _overwrite_cache_and_crash(target: Target, worker: psutil.Process) -> None:
    """Fill a worker's KV cache and its record with random bytes, and then crash the worker."""
    await target.stop(worker)
    mappings = shared_mappings(worker)
    if not mappings:
        raise Failed("The worker has no shared memory to overwrite.")
    noise = target.rng.randbytes(1 << 16)
    with open(f"/proc/{worker.pid}/mem", "wb", buffering=0) as memory:
        for addresses in mappings.values():
            for address in addresses[:: len(noise)]:
                memory.seek(address)
                memory.write(noise[: addresses.stop - address])
    # The signal goes to the main thread, which therefore computes nothing more.
    ctypes.CDLL(None).tgkill(worker.pid, worker.pid, int(signal.SIGSEGV))
    worker.resume()


async def kill_holder(target: Target) -> bool:
    holder = target.choose_worker().parent()
    target.signal(holder, signal.SIGKILL)
    return (await target.wait_for_recovery(holder)).has_resumed_requests


async def end_api_server(target: Target, *, is_killed: bool) -> bool:
    """Stop an API server, and kill it or leave that to the supervisor.

    A stopped process accepts nothing, so its sockets are exactly the connections that may be lost.
    The supervisor resumes it briefly for its stack, so no connection is opened until it is gone.
    """
    api_server = await target.choose_process("stoker-api")
    target.client.next_victim = api_server
    await target.wait_for_requests()  # Those that follow note whether it runs them.
    with target.client.no_new_connections():
        await target.stop(api_server)
        num_doomed = target.client.excuse_victim()
        if is_killed:
            api_server.kill()
        await target.server.wait_until(lambda: not is_alive(api_server), "the API server's end")
    await target.wait_for_recovery(api_server)
    return num_doomed > 0


async def signal_store(number: signal.Signals, target: Target) -> bool:
    """Its restart is not waited for, since requests must go on without it."""
    store = await target.choose_process("stoker-store")
    is_hit = bool(target.load.in_flight)
    target.signal(store, number)
    await target.server.wait_until(lambda: target.server.report_on(store.pid), "the store's report")
    return is_hit


async def signal_grammar_process(number: signal.Signals, target: Target, *names: str) -> bool:
    """Signal a grammar helper or a fork server. One that is stopped is replaced when next used."""
    process = await target.choose_process(*names)
    is_hit = any(exchange.has_grammar for exchange in target.load.in_flight.values())
    with suppress(psutil.NoSuchProcess):  # Its pool may just have stopped it.
        process.send_signal(number)
        await target.wait_for_requests()
        process.resume()  # If it was not used, it must not fail a later fault's wait.
    return is_hit


async def signal_grammar_helper(number: signal.Signals, target: Target) -> bool:
    fork_server = target.rng.choice([WORKER_FORK_SERVER, WORKER_FORK_SERVER, API_FORK_SERVER])
    return await signal_grammar_process(number, target, *fork_server, "stoker-grammar")


async def signal_fork_server(number: signal.Signals, target: Target) -> bool:
    fork_server = target.rng.choice([WORKER_FORK_SERVER, API_FORK_SERVER])
    return await signal_grammar_process(number, target, *fork_server)


async def kill_image_helper(target: Target) -> bool:
    helper = await target.choose_process("stoker-api", "stoker-images")
    api_server = helper.parent()
    is_hit = bool(target.load.in_flight)
    helper.kill()
    await target.server.wait_until(
        lambda: set(children_named(api_server, "stoker-images")) - {helper}, "a new image helper"
    )
    await target.wait_for_requests()  # An image that outlives two helpers is refused.
    return is_hit


async def pause_process(target: Target) -> bool:
    """Stop the supervisor or any other process for a moment. Nothing may be reported."""
    processes = target.server.processes
    process = processes[int(target.rng.random() * len(processes))]
    is_hit = bool(target.load.in_flight)
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        try:
            await asyncio.sleep(target.rng.uniform(0, MAX_PAUSE_SECONDS))
        finally:
            process.resume()
    return is_hit
