"""What every front does, be it the server's own process or a program that holds an `LLM`."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from stoker.api.chat_prompt import ChatPrompter
from stoker.api.responses.store import Store
from stoker.api.service import Service
from stoker.channel import Channel
from stoker.checkpoint.checksums import unchanged
from stoker.config import ChatConfig
from stoker.control import Attach, Drain, Lost, Serving, Start, ToChild
from stoker.engine.commons import Commons
from stoker.engine.defaults import read_defaults
from stoker.engine.engine import Engine
from stoker.engine.fingerprint import front_digest
from stoker.media.loading import load_images
from stoker.messages import StoreReport
from stoker.pulse import IDLE_TICK_SECONDS
from stoker.text.template import load_template
from stoker.text.tokenizer import Tokenizer

EXTRA_SPARES = 4  # Beyond one for each replica, since a thread may open a file meanwhile.


def load(start: Start, common_memory: int | None = None) -> Service:
    config, folder = start.config, start.tokenizer_folder
    with unchanged(start.front_files):
        mode = config.model.tokenizer_mode
        tokenizer = Tokenizer(Path(folder), start.front_files, mode) if folder else None
        prompter = load_prompter(config.chat, folder, tokenizer)
        defaults = read_defaults(
            config, Path(start.folders[0]), tokenizer.eos_id if tokenizer else None
        )
        images = load_images(config, Path(start.folders[0]), tokenizer)
    commons = Commons(common_memory, start.seat, config.parallel.fronts)
    engine = Engine(config, tokenizer, defaults, commons, start.serial)
    return Service(
        config,
        engine,
        prompter,
        Store(commons, config.http),
        images,
        front_digest=front_digest(start, defaults),
    )


def load_prompter(
    chat: ChatConfig, folder: str | None, tokenizer: Tokenizer | None
) -> ChatPrompter:
    template = None
    if folder and tokenizer:
        template = load_template(Path(folder), tokenizer.variables, chat.template)
    return ChatPrompter(chat, tokenizer, template)


def check_template(start: Start) -> None:
    """Refuses what `load` would, without the tokenizer that gives the template its variables."""
    chat, variables = start.config.chat, {"bos_token": "<s>", "eos_token": "</s>"}
    ChatPrompter(chat, None, load_template(Path(start.folders[0]), variables, chat.template))


async def obey(
    service: Service,
    control: Channel[ToChild],
    on_drain: Callable[[Drain], None],
    on_tick: Callable[[], None],
) -> None:
    """Do as the supervisor says, until its channel closes. Ticks follow messages and silence."""
    engine, readable, loop = service.engine, asyncio.Event(), asyncio.get_running_loop()
    loop.add_reader(control.fileno(), readable.set)
    spares = _SpareDescriptors(control.fileno(), service.config.parallel.data + EXTRA_SPARES)
    try:
        while True:
            spares.release()
            messages = control.pending()
            spares.hold()
            for message in messages:
                if isinstance(message, Attach):
                    await engine.attach(message, socket.socket(fileno=control.descriptor()))
                    control.send(Serving())
                elif isinstance(message, Lost):
                    control.send(await engine.detach(message))
                elif isinstance(message, StoreReport):
                    engine.metrics.store = message
                elif isinstance(message, Drain):
                    on_drain(message)
            on_tick()
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_TICK_SECONDS):
                    await readable.wait()
            readable.clear()
    finally:
        spares.release()
        loop.remove_reader(control.fileno())


class _SpareDescriptors:
    """Room for the sockets of new workers, which the kernel discards at the limit of open files."""

    def __init__(self, original: int, count: int) -> None:
        self._original, self._count = original, count
        self._held: list[int] = []

    def hold(self) -> None:
        with suppress(OSError):
            while len(self._held) < self._count:
                self._held.append(os.dup(self._original))

    def release(self) -> None:
        while self._held:
            os.close(self._held.pop())
