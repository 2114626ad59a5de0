"""The base of the Responses and Messages writers, whose output is a list of content blocks.

Each block is started, appended to and ended. A streamed and a non-streamed reply go through the
same steps, so they have the same blocks.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import msgspec

from stoker.api import wire
from stoker.api.context import ServingContext
from stoker.api.openai.logprobs import TokenLogprobs
from stoker.api.streaming.engine_response import EngineResponse
from stoker.api.wire import Json
from stoker.engine.chat.turn import ChatTurn
from stoker.engine.request import ChoiceDelta
from stoker.engine.request_stream import RequestStream, Usage
from stoker.text.events import (
    Content,
    Event,
    Finish,
    Reasoning,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)

BlockKind = Literal["reasoning", "text", "call"]
# Builds the stream events for one change to a block. A non-streamed reply never calls it.
LazyEvents = Callable[[], list[Json]]


@dataclass
class ContentBlock:
    """A run of reasoning, a run of text or one tool call in a reply."""

    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""  # Of the function that is called.
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def parse_arguments(self) -> dict[str, Any]:
        """Decode a tool call's arguments. They are empty if the call was cut off or is invalid."""
        try:
            return msgspec.json.decode(self.text, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return {}


class BlockWriter(EngineResponse):
    """Groups a chat turn's events into blocks. A subclass writes them in its protocol's form."""

    def __init__(
        self, context: ServingContext, turn: ChatTurn, response_id: str, stream: bool
    ) -> None:
        super().__init__(context, turn.request, response_id, stream)
        self.turn = turn
        self.blocks: list[ContentBlock] = []
        self.finish = Finish("stop", None)
        self.version_fields: Json = {}  # Those of `weight_version_fields`, once it has finished.
        self._pending_logprobs: list[TokenLogprobs] = []  # Of tokens whose text is still held back.

    @abstractmethod
    def block_started(self, block: ContentBlock) -> list[Json]:
        """Return the stream events that announce a block."""

    @abstractmethod
    def block_delta(
        self, block: ContentBlock, text: str, logprobs: list[TokenLogprobs]
    ) -> list[Json]:
        """Return the stream events for text that was appended to a block."""

    @abstractmethod
    def block_ended(self, block: ContentBlock) -> list[Json]:
        """Return the stream events that end a block."""

    @abstractmethod
    def final_object(self, usage: Usage) -> Json:
        """Return the finished response or message."""

    def encode_events(self, events: list[Json]) -> bytes:
        return b"".join(map(wire.encode_named_event, events))

    def stream_deltas(self, deltas: list[ChoiceDelta]) -> bytes:
        return b"".join(self.encode_events(events()) for events in self._apply_deltas(deltas))

    async def build_body(self, generation: RequestStream) -> bytes:
        deltas = await self.read_all(generation)

        def build() -> bytes:
            for _ in self._apply_deltas(deltas):
                pass
            return wire.encode(self.final_object(generation.usage) | self.kv_transfer_fields())

        return await self.run_formatter(deltas, build)

    def _apply_deltas(self, deltas: list[ChoiceDelta]) -> Iterator[LazyEvents]:
        """Update the blocks, and pause after each change so that its events can be built."""
        parser = self.turn.parsers[0]
        for delta in deltas:
            if delta.logprobs and delta.token is not None and not parser.in_reasoning:
                self._pending_logprobs.append((delta.token, delta.logprobs))
            self.version_fields = self.weight_version_fields(delta)
            events = parser.parse(delta)
            if parser.in_header and delta.text:
                self._pending_logprobs = []
            for event in events:
                yield from self._apply_event(event)

    def _apply_event(self, event: Event) -> Iterator[LazyEvents]:
        match event:
            case Reasoning(text) | Content(text) if text:
                kind: BlockKind = "text" if isinstance(event, Content) else "reasoning"
                if (block := self._current_block()) is None or block.kind != kind:
                    yield from self._start_block(ContentBlock(kind, len(self.blocks)))
                yield self._append(text)
            case ToolCallStart():
                call = ContentBlock("call", len(self.blocks), event.id, event.name)
                yield from self._start_block(call)
            case ToolCallArguments(text=text) if text:
                yield self._append(text)
            case ToolCallEnd():
                self._pending_logprobs = []
                yield from self._end_block(is_complete=True)
            case Finish():
                self.finish = event
                if event.reason in ("length", "abort"):
                    yield from self._end_block(is_complete=False)
                else:
                    yield from self._end_block()

    def _current_block(self) -> ContentBlock | None:
        if self.blocks and self.blocks[-1].status == "in_progress":
            return self.blocks[-1]
        return None

    def _start_block(self, block: ContentBlock) -> Iterator[LazyEvents]:
        yield from self._end_block()
        self.blocks.append(block)
        yield partial(self.block_started, block)

    def _append(self, text: str) -> LazyEvents:
        block = self.blocks[-1]
        logprobs = self._pending_logprobs
        self._pending_logprobs = []
        block.pieces.append(text)
        block.logprobs += logprobs
        return partial(self.block_delta, block, text, logprobs)

    def _end_block(self, is_complete: bool | None = None) -> Iterator[LazyEvents]:
        """End the current block. By default text is complete, and a call that is open is not."""
        if block := self._current_block():
            if is_complete is None:
                is_complete = block.kind != "call"
            block.status = "completed" if is_complete else "incomplete"
            yield partial(self.block_ended, block)
