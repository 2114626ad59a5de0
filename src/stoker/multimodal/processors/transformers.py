"""The image processor of the Transformers backend: the API server's side of the image helper."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct

from stoker.errors import Unavailable
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.control_messages import Checksums
from stoker.ipc.model_info import ImageSupport
from stoker.multimodal.image.cost import Size, per_pixel_cost
from stoker.multimodal.inputs import ImageToken, InvalidImage, ProcessedImage
from stoker.multimodal.processors.base import ImagePlan, ImageProcessor, check_option_names

log = logging.getLogger(__name__)

# For one image. Only unusual mm_processor_kwargs come near these.
MAX_CPU_SECONDS = 20
MAX_MEMORY_BYTES = 2 << 30
# A helper that has not replied for this long is frozen. It may first have to import transformers.
REPLY_TIMEOUT_SECONDS = 120

# A processor copies an image into an array and back, and then resizes it.
_PIXEL_NANOSECONDS = 30
_PIXEL_BYTES = 14


class HelperSettings(Struct, tag=True):
    """The first message to a helper."""

    directory: str
    checksums: Checksums
    support: ImageSupport


class HelperRequest(Struct, tag=True):
    """An image's file, and its mm_processor_kwargs as JSON."""

    data: bytes
    options: bytes


class HelperReply(Struct):
    """The processed image, or else the message of an `InvalidImage`."""

    image: ProcessedImage | None = None
    problem: str = ""


class _Helper:
    """A helper process and the channel to it."""

    def __init__(self, settings: HelperSettings) -> None:
        parent_end, child_end = socket.socketpair()
        module = "stoker.multimodal.processors.helper"
        with parent_end, child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(child_end.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_end.fileno()],
                # One thread, so that no result depends on their number.
                env=os.environ | {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"},
                start_new_session=True,  # Only the parent should receive Ctrl-C.
            )
            connection = socket.socket(fileno=parent_end.detach())
        self.channel = Channel[HelperReply](connection, HelperReply)
        connection.settimeout(REPLY_TIMEOUT_SECONDS)
        self.stop = weakref.finalize(self, _stop, self.process, connection)
        with suppress(ChannelClosed):  # The first request finds that out too.
            self.channel.send(settings)


def _stop(process: "subprocess.Popen[bytes]", connection: socket.socket) -> None:
    connection.close()
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # It cannot die during I/O on a hung disk.
        process.wait(1)


class TransformersProcessor(ImageProcessor[bytes]):
    """Has a helper process run transformers' processor, on one image at a time.

    The options are mm_processor_kwargs as JSON. The helper starts at once, so that its imports are
    done before the first image, and is replaced when it dies.
    """

    follows_markers = True

    def __init__(self, settings: HelperSettings) -> None:
        support = settings.support
        self.marker = support.marker
        self.token = ImageToken(support.token_text, support.token_id)
        self.takes_one_image = support.takes_one_image
        self.default_options = b"{}"
        self._settings = settings
        self._lock = threading.Lock()
        self._helper: _Helper | None = None
        with suppress(OSError):  # Such as too many open files. The first image tries again.
            self._helper = _Helper(settings)

    def parse_options(self, kwargs: dict[str, Any]) -> bytes:
        check_option_names(kwargs, self._settings.support.option_names)
        given = {name: value for name, value in kwargs.items() if value is not None}
        merged = msgspec.json.decode(self.default_options) | given
        return msgspec.json.encode(merged, order="sorted")

    def plan(self, size: Size, options: bytes) -> ImagePlan:
        """Only the processor knows an image's tokens and bytes, and only once it has run."""
        cost = per_pixel_cost(size, _PIXEL_NANOSECONDS, _PIXEL_BYTES)
        return ImagePlan(cost, self.min_image_tokens, 0, partial(self._process, options=options))

    def _process(self, data: bytes, options: bytes) -> ProcessedImage:
        request = HelperRequest(data, options)
        with self._lock:
            # The second try is for a helper that died of something else than this image.
            reply = self._ask(request) or self._ask(request)
        if reply is None:
            raise Unavailable("The server's image helper failed twice.", "Its log says how.")
        if reply.image is None:
            raise InvalidImage(reply.problem)
        return reply.image

    def _ask(self, request: HelperRequest) -> HelperReply | None:
        """Send a request, and wait for the reply. None if the helper failed."""
        try:
            helper = self._helper = self._helper or _Helper(self._settings)
        except OSError as error:
            log.warning("The image helper could not start: %s", error)
            return None
        try:
            helper.channel.send(request)
            return helper.channel.receive()
        except (ChannelClosed, OSError) as error:
            self._helper = None
            helper.stop()
            status = helper.process.returncode
            if status == -signal.SIGPROF:
                problem = f"takes over {MAX_CPU_SECONDS} CPU seconds to preprocess."
                return HelperReply(problem=problem)
            cause = str(error) or f"exit status {status}"
            log.warning("The image helper failed (%s), and is replaced", cause)
            return None
