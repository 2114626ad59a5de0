"""Faults of processes. Each waits for the recovery, and returns whether it hit work in flight."""

import asyncio
import ctypes
import signal
from contextlib import suppress

import psutil

from chaos_run.server import Failed, children_named, is_alive, shared_mappings
from chaos_run.target import Target

# Far below any stall timeout. That does not run while the supervisor is stopped too.
MAX_PAUSE_SECONDS = 0.2
MAX_PAUSE_OF_ALL_SECONDS = 1
FROZEN_HELPER_SECONDS = 5  # A grammar process that has work is replaced after three.
MAX_SUCCESSOR_SECONDS = 0.02  # About as long as a new worker takes to start.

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

    After a crash, the third worker must not trust the KV cache, though the second was only killed.
    """
    first = target.choose_worker()
    holder_pid = first.ppid()
    seen_pids = set(psutil.pids())

    def find_successor() -> psutil.Process | None:
        """Look only at new processes, since reading them all would take as long as the recovery."""
        for pid in set(psutil.pids()) - seen_pids:
            seen_pids.add(pid)
            with suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(pid)).ppid() == holder_pid:
                    return process
        return None

    if overwrites_cache:
        await _overwrite_cache_and_crash(target, first)
    else:
        target.signal(first, signal.SIGKILL)
    second = await target.server.wait_until(find_successor, "a new worker")
    await asyncio.sleep(MAX_SUCCESSOR_SECONDS * target.rng.random() ** 2)
    target.signal(second, signal.SIGKILL)
    report = await target.wait_for_recovery(second)
    await target.wait_for_requests()
    return report.has_resumed_requests and report.is_during_recovery


async def _overwrite_cache_and_crash(target: Target, worker: psutil.Process) -> None:
    """Fill a worker's KV cache, and at times its record, with random bytes. Then crash it."""
    await target.stop(worker)
    mappings = sorted(shared_mappings(worker).values(), key=len)
    if not mappings:
        raise Failed("The worker has no shared memory to overwrite.")
    if target.rng.random() < 0.7:
        mappings = mappings[-1:]  # The record stays readable, so only answers can show the damage.
    noise = target.rng.randbytes(1 << 16)
    with open(f"/proc/{worker.pid}/mem", "wb", buffering=0) as memory:
        for addresses in mappings:
            for address in addresses[:: len(noise)]:
                memory.seek(address)
                memory.write(noise[: addresses.stop - address])
    # The signal goes to the main thread, which therefore computes nothing more.
    ctypes.CDLL(None).tgkill(worker.pid, worker.pid, int(signal.SIGSEGV))
    worker.resume()


async def kill_holder(target: Target) -> bool:
    holder = psutil.Process(target.choose_worker().ppid())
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


async def signal_service(name: str, number: signal.Signals, target: Target) -> bool:
    """Signal the KV store or the publisher. Requests must go on without waiting for the next."""
    service = await target.choose_process(name)
    is_hit = bool(target.load.in_flight)
    target.signal(service, number)
    await target.server.wait_until(lambda: target.server.report_on(service.pid), f"{name}'s report")
    await target.server.wait_until(lambda: not is_alive(service), f"{name}'s end")
    return is_hit


async def signal_grammar_process(number: signal.Signals, target: Target, *names: str) -> bool:
    """Signal a grammar helper or a fork server. A stopped one is replaced if it is needed."""
    process = await target.choose_process(*names)
    is_hit = any(exchange.has_grammar for exchange in target.load.in_flight.values())
    _signal_living([process], number)
    if number == signal.SIGSTOP:
        with suppress(TimeoutError):
            async with asyncio.timeout(FROZEN_HELPER_SECONDS):
                await target.server.wait_until(lambda: not is_alive(process), "its replacement")
        is_hit = not is_alive(process)
        _signal_living([process], signal.SIGCONT)
    await target.wait_for_requests()
    return is_hit


async def signal_grammar_helper(number: signal.Signals, target: Target) -> bool:
    fork_server = target.rng.choice([WORKER_FORK_SERVER, WORKER_FORK_SERVER, API_FORK_SERVER])
    return await signal_grammar_process(number, target, *fork_server, "stoker-grammar")


async def signal_fork_server(number: signal.Signals, target: Target) -> bool:
    fork_server = target.rng.choice([WORKER_FORK_SERVER, API_FORK_SERVER])
    return await signal_grammar_process(number, target, *fork_server)


async def kill_image_helper(target: Target) -> bool:
    helper = await target.choose_process("stoker-api", "stoker-images")
    api_server = psutil.Process(helper.ppid())
    is_hit = bool(target.load.in_flight)
    helper.kill()
    await target.server.wait_until(
        lambda: set(children_named(api_server, "stoker-images")) - {helper}, "a new image helper"
    )
    await target.wait_for_requests()  # An image that outlives two helpers is refused.
    return is_hit


async def pause(target: Target, *, pauses_all: bool) -> bool:
    """Stop one process or all, the supervisor included, for a moment. Nothing may be reported."""
    processes = target.server.processes
    if not pauses_all:
        processes = [processes[int(target.rng.random() * len(processes))]]
    is_hit = bool(target.load.in_flight)
    _signal_living(processes, signal.SIGSTOP)
    try:
        limit = MAX_PAUSE_OF_ALL_SECONDS if pauses_all else MAX_PAUSE_SECONDS
        await asyncio.sleep(target.rng.uniform(0, limit))
    finally:
        _signal_living(processes[::-1], signal.SIGCONT)
    return is_hit


def _signal_living(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
