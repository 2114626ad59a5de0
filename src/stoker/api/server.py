"""The API server's process. It serves HTTP on a socket that the supervisor passes to it."""

import asyncio
import gc
import logging
import socket
import ssl
import sys
import time
from typing import cast

import uvicorn
import uvloop

from stoker import system
from stoker.api.acceptor import Acceptor
from stoker.api.app import build_app
from stoker.api.connection import OVERFLOW_KEY, Connection
from stoker.api.metrics.exporter import Exporter
from stoker.engine.context import EngineContext, check_chat_template, load_engine_context
from stoker.engine.control_loop import run_control_loop
from stoker.errors import UsageError
from stoker.ipc.child import SupervisorLink
from stoker.ipc.control_messages import ApiServerChecked, Drain, StartupInfo
from stoker.ipc.heartbeat import Phase

SHUTDOWN_TIMEOUT_SECONDS = 2  # For the last replies to be sent, once the engine has drained.
# A connection that was used this recently may have a request on its way.
RECENT_USE_SECONDS = 0.25
LAST_REQUESTS_SECONDS = 0.5
# With fewer live requests than this, a full garbage collection is cheap and is run more often.
GC_QUIET_REQUESTS = 256
GC_QUIET_INTERVAL_SECONDS = 30
GC_BUSY_INTERVAL_SECONDS = 3600


def main(start: StartupInfo, link: SupervisorLink) -> None:
    """Load the tokenizer and the chat template, and serve until the supervisor says to stop."""
    system.set_process_name("stoker-api")
    system.raise_open_file_limit()
    system.release_large_blocks_when_freed()
    sys.setswitchinterval(0.001)  # The event loop shares the GIL with the tokenizer threads.
    if start.config.tracing:
        from stoker.engine.tracing.export import limit_sdk_logging

        limit_sdk_logging()
    is_serving = link.control.has_fd
    context = load_engine_context(start, link.control.take_fd() if is_serving else None)
    if not (start.tokenizer_dir or start.config.model.skip_tokenizer_init):
        check_chat_template(start)  # `stoker check` has found no tokenizer.
    exporter = Exporter(context.config, context.engine)
    server = _make_http_server(context, exporter)
    link.control.send(ApiServerChecked())
    if is_serving:
        listener = socket.socket(fileno=link.control.take_fd())
        uvloop.run(_serve(context, exporter, server, listener, link))
        if context.engine.tracer:
            context.engine.tracer.close()
    else:  # `stoker check` sends no socket, and ends this process itself.
        link.control.receive()


def _make_http_server(context: EngineContext, exporter: Exporter) -> uvicorn.Server:
    http = context.config.http
    tls = http.tls
    level = logging.getLevelNamesMapping()[context.config.log.uvicorn_log_level]
    logging.getLogger("uvicorn").setLevel(max(level, logging.WARNING))
    access = logging.getLogger("stoker.access")
    access.setLevel(max(level, access.getEffectiveLevel()))
    access.disabled = not context.config.log.enable_access_log
    settings = uvicorn.Config(
        build_app(context, exporter),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=http.keep_alive_seconds,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
        ssl_certfile=tls.certfile if tls else None,
        ssl_keyfile=tls.keyfile if tls else None,
        ssl_ca_certs=tls.ca_certs if tls else None,
        ssl_cert_reqs=tls.cert_reqs if tls else ssl.CERT_NONE,
    )
    try:
        settings.load()
    except OSError as error:
        raise UsageError(
            f"The TLS files cannot be used: {error}.",
            "--ssl-certfile and --ssl-keyfile must be a matching, unencrypted pair in PEM format.",
        ) from None
    return _Server(settings)


class _Server(uvicorn.Server):
    """uvicorn's server, without its handling of signals."""

    def handle_exit(self, *_: object) -> None:
        """Ignore the signal, as the supervisor decides when to stop."""


class _GcScheduler:
    """Takes over the timing of full garbage collections from the interpreter.

    A full collection walks every live request, and with a full queue would delay /health by over
    100 ms. Python starts one just when the queue is growing, so it is put off until that is short.
    """

    def __init__(self) -> None:
        gc.freeze()
        young, middle, _ = gc.get_threshold()
        gc.set_threshold(young, middle, 2**31 - 1)
        self._last_collected = time.monotonic()

    def collect_if_due(self, live_requests: int) -> None:
        is_quiet = live_requests < GC_QUIET_REQUESTS
        interval = GC_QUIET_INTERVAL_SECONDS if is_quiet else GC_BUSY_INTERVAL_SECONDS
        if time.monotonic() - self._last_collected > interval:
            gc.collect()
            self._last_collected = time.monotonic()


async def _wait_for_last_requests(acceptor: Acceptor, connections: set[Connection]) -> None:
    """Let requests that are on their way arrive. A client can retry a 503, but not a reset."""
    deadline = time.monotonic() + LAST_REQUESTS_SECONDS
    while (now := time.monotonic()) < deadline:
        is_any_recent = any(now - each.last_used < RECENT_USE_SECONDS for each in connections)
        if not (acceptor.is_connecting or is_any_recent):
            return
        await asyncio.sleep(0.01)


async def _serve(
    context: EngineContext,
    exporter: Exporter,
    server: uvicorn.Server,
    listener: socket.socket,
    link: SupervisorLink,
) -> None:
    """Run the HTTP server and the supervisor's control loop, until either ends."""
    engine = context.engine
    gc_scheduler = _GcScheduler()
    connections = cast(set[Connection], server.server_state.connections)

    def make_connection(is_overflow: bool) -> Connection:
        state = {OVERFLOW_KEY: True} if is_overflow else {}
        connection = Connection(server.config, server.server_state, state)
        if engine.is_stopping:
            connection.end_keep_alive()
        return connection

    acceptor = Acceptor(listener, make_connection, server.config.ssl, exporter.http_stats)

    async def drain(message: Drain) -> None:
        for connection in connections:
            connection.end_keep_alive()
        await engine.drain(message.seconds, message.reason, message.delay_seconds)
        acceptor.close()
        await _wait_for_last_requests(acceptor, connections)
        server.should_exit = True

    def on_drain(message: Drain) -> None:
        tasks.append(asyncio.create_task(drain(message)))

    def on_tick() -> None:
        link.heartbeat.set_phase(Phase.SERVING)
        exporter.dropped = link.heartbeat.dropped_counts
        exporter.publish()
        gc_scheduler.collect_if_due(engine.num_unfinished_requests)

    control_loop = run_control_loop(context, link.control, on_drain, on_tick)
    tasks = [asyncio.create_task(server.serve(sockets=[])), asyncio.create_task(control_loop)]
    done, _ = await asyncio.wait(tasks[:2], return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
