"""A message, its stream, and errors as Anthropic's clients read them."""

import uuid

from starlette.types import Send

from stoker.api.anthropic.signatures import sign
from stoker.api.anthropic.tools import Toolbox
from stoker.api.anthropic.unsupported import ThreadUnsupported
from stoker.api.blocks import Block, BlockReply, Scored
from stoker.api.service import Service
from stoker.api.turn import Turn
from stoker.api.wire import Json
from stoker.engine.generation import Generation, Usage
from stoker.engine.request import Delta
from stoker.errors import ContextExceeded, RequestError

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOPS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# Claude Code looks for these words, to know that it should shorten the conversation.
_TOO_LONG = "prompt is too long"
_ERRORS = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    message = str(error)
    if isinstance(error, ContextExceeded) and _TOO_LONG not in message:
        message = f"{_TOO_LONG}: {message}"
    kind = _ERRORS.get(error.status, "invalid_request_error")
    details = {"details": error.details} if isinstance(error, ThreadUnsupported) else {}
    return {"type": "error", "error": {"type": kind, "message": message} | details}


class MessageReply(BlockReply):
    def __init__(
        self,
        service: Service,
        turn: Turn,
        toolbox: Toolbox,
        name: str | None,
        stream: bool,
        *,
        omit_thinking: bool,
    ) -> None:
        super().__init__(service, turn, f"msg_{name or uuid.uuid4().hex}", stream)
        self._toolbox, self._omit_thinking = toolbox, omit_thinking
        self._started = False

    def result(self, usage: Usage) -> Json:
        content = list(map(self._content, self.blocks))
        return self._message(usage) | {"content": content} | self._stop()

    async def _stream(self, generation: Generation, send: Send) -> None:
        self._generation = generation
        await super()._stream(generation, send)

    def opening(self) -> bytes:
        # How much of the prompt was cached is known only with the first token.
        return b"" if self.service.config.http.prompt_tokens_details else self._start()

    def events(self, deltas: list[Delta]) -> bytes:
        return self._start() + super().events(deltas)

    def opened(self, block: Block) -> list[Json]:
        content = self._content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, text: str, scored: Scored) -> list[Json]:
        if block.kind == "reasoning" and self._omit_thinking:
            return []
        return [_delta(block, *_DELTAS[block.kind], text)]

    def closed(self, block: Block) -> list[Json]:
        events: list[Json] = [{"type": "content_block_stop", "index": block.index}]
        if block.kind == "reasoning":
            signature = sign(block.text, self._omit_thinking)
            events.insert(0, _delta(block, "signature_delta", "signature", signature))
        return events

    def heartbeat(self) -> bytes:
        return self.frame([{"type": "ping"}])

    def closing(self, usage: Usage) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage(usage)}
        return self.frame([last, {"type": "message_stop"}])

    def failure(self, error: RequestError) -> bytes:
        return self.frame([error_body(error)])

    def _start(self) -> bytes:
        """`message_start`, unless it has been sent."""
        if self._started:
            return b""
        self._started = True
        message = self._message(self._generation.usage._replace(completion=0))
        return self.frame([{"type": "message_start", "message": message}])

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            thinking = "" if self._omit_thinking else block.text
            signature = "" if block.state == "open" else sign(block.text, self._omit_thinking)
            return {"type": "thinking", "thinking": thinking, "signature": signature}
        name, toolset = self._toolbox.origin(block.name)
        call = {"type": "tool_use", "id": block.call_id, "name": name, "input": block.arguments()}
        return call | ({"toolset_name": toolset} if toolset else {})

    def _message(self, usage: Usage) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.service.config.served_names[0],
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(usage),
        }

    def _stop(self) -> Json:
        reason, matched = self.finish.reason, self.finish.stop_reason
        if reason == "stop" and isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {"stop_reason": _STOPS[reason], "stop_sequence": None}

    def _usage(self, usage: Usage) -> Json:
        if not self.service.config.http.prompt_tokens_details:
            return {"input_tokens": usage.prompt, "output_tokens": usage.completion}
        return {
            "input_tokens": usage.prompt - usage.cached,
            "output_tokens": usage.completion,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
        }


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
