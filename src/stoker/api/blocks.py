"""A reply that is a list of blocks, each opened, grown and closed. Whole or streamed, it is one."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import msgspec

from stoker.api import wire
from stoker.api.sender import Sender
from stoker.api.service import Service
from stoker.api.turn import Turn
from stoker.api.wire import Json
from stoker.engine.generation import Generation, Usage
from stoker.engine.request import Delta
from stoker.messages import Logprobs
from stoker.text.events import Arguments, CallEnd, CallStart, Content, Event, Finish, Reasoning

Kind = Literal["reasoning", "text", "call"]
Scored = list[tuple[int, Logprobs | None]]
Step = Callable[[], list[Json]]  # Makes a step's events, which a whole reply never needs.


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    scored: Scored = field(default_factory=list)
    state: Literal["open", "whole", "cut"] = "open"

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> dict[str, Any]:
        """Empty for a call that was cut off or broken."""
        try:
            return msgspec.json.decode(self.text, type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError):
            return {}


class BlockReply(Sender):
    def __init__(self, service: Service, turn: Turn, name: str, stream: bool) -> None:
        super().__init__(service, turn.job, name, stream)
        self.id, self.turn = name, turn
        self.blocks: list[Block] = []
        self.finish = Finish("stop", None)
        self._unplaced: Scored = []  # Tokens whose text is still held back.

    @abstractmethod
    def opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def grew(self, block: Block, text: str, scored: Scored) -> list[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def result(self, usage: Usage) -> Json: ...

    def frame(self, events: list[Json]) -> bytes:
        return b"".join(b"event: %b\n%b" % (e["type"].encode(), wire.event(e)) for e in events)

    def events(self, deltas: list[Delta]) -> bytes:
        return b"".join(self.frame(step()) for step in self._steps(deltas))

    async def whole(self, generation: Generation) -> bytes:
        deltas = await self.read_all(generation)

        def build() -> bytes:
            for _ in self._steps(deltas):
                pass
            return wire.encode(self.result(generation.usage))

        return await self.format(deltas, build)

    def _steps(self, deltas: list[Delta]) -> Iterator[Step]:
        for delta in deltas:
            if delta.logprobs and delta.token is not None and not self.turn.readers[0].reasoning:
                self._unplaced.append((delta.token, delta.logprobs))
            for event in self.turn.read(delta):
                yield from self._follow(event)

    def _follow(self, event: Event) -> Iterator[Step]:
        match event:
            case Reasoning(text) | Content(text) if text:
                kind: Kind = "text" if isinstance(event, Content) else "reasoning"
                if (block := self._current()) is None or block.kind != kind:
                    yield from self._open(Block(kind, len(self.blocks)))
                yield self._grow(text)
            case CallStart():
                yield from self._open(Block("call", len(self.blocks), event.id, event.name))
            case Arguments(text=text) if text:
                yield self._grow(text)
            case CallEnd():
                self._unplaced = []
                yield from self._close(whole=True)
            case Finish():
                self.finish = event
                yield from self._close(whole=False if event.reason == "length" else None)

    def _current(self) -> Block | None:
        return self.blocks[-1] if self.blocks and self.blocks[-1].state == "open" else None

    def _open(self, block: Block) -> Iterator[Step]:
        yield from self._close()
        self.blocks.append(block)
        yield partial(self.opened, block)

    def _grow(self, text: str) -> Step:
        block, scored, self._unplaced = self.blocks[-1], self._unplaced, []
        block.pieces.append(text)
        block.scored += scored
        return partial(self.grew, block, text, scored)

    def _close(self, whole: bool | None = None) -> Iterator[Step]:
        if block := self._current():
            whole = block.kind != "call" if whole is None else whole
            block.state = "whole" if whole else "cut"
            yield partial(self.closed, block)
