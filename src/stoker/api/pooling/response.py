"""Runs a pooling request on the engine, and sends its outputs.

A short query takes the model less than a millisecond, so its path has no thread and no task of its
own. A large request is tokenized and written in a thread.
"""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from typing import ClassVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.api import access_log, wire
from stoker.api.context import ServingContext
from stoker.api.pooling.protocol import InputsRequest, PairsRequest
from stoker.api.request_log import RequestLog
from stoker.engine.pooling.request import ProcessedPoolingRequest
from stoker.ipc.engine_messages import Array

# Up to these sizes, the event loop does the work in about the time that a thread would add.
MAX_INLINE_INPUTS = 32
MAX_INLINE_CHARACTERS = 8 << 10
MAX_INLINE_OUTPUT_BYTES = 64 << 10
UNWATCHED_SECONDS = 0.05  # A request that ends sooner is not worth aborting if its client leaves.

_random = random.Random()  # Its own, since a program may seed the module's.


def _make_request_id() -> str:
    """As long as a UUID, without that system call. Nothing can be fetched by this id."""
    return _random.randbytes(16).hex()


class PoolingResponse(ABC):
    """An ASGI response that computes its content. Call `prepare` first.

    Each route subclasses it to say what to run, and to write the outputs.
    """

    id_prefix: ClassVar[str]

    def __init__(
        self, context: ServingContext, body: InputsRequest | PairsRequest, headers: Headers
    ) -> None:
        context.check_model(body.model)
        self.context = context
        self.processor = context.engine.pooling_processor
        request_id = headers.get("x-request-id") or body.request_id or _make_request_id()
        self.response_id = f"{self.id_prefix}-{request_id}"
        self.model_name = context.config.served_model_names[0]
        self.weight_version = ""  # Known once it has run.

    @property
    @abstractmethod
    def is_small(self) -> bool:
        """Whether `prepare` is quick enough for the event loop."""

    @abstractmethod
    def process(self) -> ProcessedPoolingRequest:
        """Check and tokenize the inputs."""

    @abstractmethod
    def build_reply(self, outputs: list[Array]) -> Response:
        """Write the reply. It may be called off the event loop."""

    def prepare(self) -> None:
        self.request = self.process()
        if self.context.config.log.enable_log_requests:
            request_log = RequestLog(self.context.config.log, self.response_id)
            request_log.log_pooling_request(self.request)
            if request_log.shows_prompts:
                request_log.log_prompts(self.request.prompts, self.context.engine.tokenizer)

    def build_envelope(self, data: list[wire.Json]) -> wire.Json:
        """The body of a reply that is a list with an item for each input."""
        num_tokens = self.request.num_tokens
        return {
            "id": self.response_id,
            "object": "list",
            "created": int(time.time()),
            "model": self.model_name,
            "system_fingerprint": self.context.fingerprint,
            **self.context.label_reply(self.weight_version),
            "data": data,
            "usage": {
                "prompt_tokens": num_tokens,
                "total_tokens": num_tokens,
                "completion_tokens": 0,
                "prompt_tokens_details": None,
            },
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        engine = self.context.engine
        record = access_log.current_record()
        record.response_id = self.response_id
        with engine.add_pooling_request(self.request) as job:
            try:
                await job.wait(UNWATCHED_SECONDS)
                if not job.is_finished:
                    await wire.while_connected(job.wait(), receive)
                outputs = job.outputs
                self.weight_version = job.weight_version
                if sum(len(output.data) for output in outputs) <= MAX_INLINE_OUTPUT_BYTES:
                    reply = self.build_reply(outputs)
                else:
                    reply = await engine.run_in_thread(lambda: self.build_reply(outputs))
                await reply(scope, receive, send)
                await asyncio.sleep(0)  # The loop writes the reply before it is counted and logged.
            finally:
                record.usage = job.usage
