"""The front's process: HTTP on the supervisor's socket, and whatever the supervisor says."""

import asyncio
import logging
import socket
import ssl
import sys

import uvicorn
import uvloop

from stoker import system
from stoker.api import front
from stoker.api.acceptor import Acceptor
from stoker.api.app import build_app
from stoker.api.connection import OVERFLOW, Connection
from stoker.api.garbage import Collector
from stoker.api.prometheus import Exporter
from stoker.api.service import Service
from stoker.child import Link
from stoker.control import Checked, Drain, Start
from stoker.errors import UsageError
from stoker.pulse import Phase

FLUSH_SECONDS = 2  # For the last replies to leave, once the engine has drained.


def main(start: Start, link: Link) -> None:
    system.name_process("stoker-front")
    system.allow_many_files()
    system.release_large_blocks_when_freed()
    sys.setswitchinterval(0.001)  # The event loop shares the interpreter with the text threads.
    serves = link.control.has_descriptor
    service = front.load(start, link.control.descriptor() if serves else None)
    if not (start.tokenizer_folder or start.config.model.skip_tokenizer):
        front.check_template(start)  # `stoker check` has found no tokenizer.
    exporter = Exporter(service.config, service.engine)
    server = _http_server(service, exporter)
    link.control.send(Checked())
    if serves:
        listener = socket.socket(fileno=link.control.descriptor())
        uvloop.run(_run(service, exporter, server, listener, link))
    else:  # `stoker check` sends no socket, and ends this process itself.
        link.control.receive()


def _http_server(service: Service, exporter: Exporter) -> uvicorn.Server:
    http, tls = service.config.http, service.config.http.tls
    level = logging.getLevelNamesMapping()[service.config.log.http_level]
    logging.getLogger("uvicorn").setLevel(max(level, logging.WARNING))
    access = logging.getLogger("stoker.access")
    access.setLevel(max(level, access.getEffectiveLevel()))
    access.disabled = not service.config.log.access
    settings = uvicorn.Config(
        build_app(service, exporter),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=http.keep_alive_seconds,
        timeout_graceful_shutdown=FLUSH_SECONDS,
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
    def handle_exit(self, *_: object) -> None:
        """Signals are the supervisor's to act on."""


async def _run(
    service: Service,
    exporter: Exporter,
    server: uvicorn.Server,
    listener: socket.socket,
    link: Link,
) -> None:
    engine, collector = service.engine, Collector()

    def make_connection(overflow: bool) -> Connection:
        return Connection(server.config, server.server_state, {OVERFLOW: True} if overflow else {})

    acceptor = Acceptor(listener, make_connection, server.config.ssl, exporter.traffic)

    async def drain(message: Drain) -> None:
        await engine.drain(message.seconds, message.reason)
        acceptor.close()
        server.should_exit = True

    def on_drain(message: Drain) -> None:
        tasks.append(asyncio.create_task(drain(message)))

    def on_tick() -> None:
        link.pulse.enter(Phase.SERVING)
        exporter.dropped = link.pulse.dropped
        exporter.publish()
        collector.consider(engine.live)

    obeying = front.obey(service, link.control, on_drain, on_tick)
    tasks = [asyncio.create_task(server.serve(sockets=[])), asyncio.create_task(obeying)]
    done, _ = await asyncio.wait(tasks[:2], return_when=asyncio.FIRST_COMPLETED)
    done.pop().result()
