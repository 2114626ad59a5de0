"""A message, its stream, and errors as Anthropic's clients read them."""

import hashlib
import uuid

from stoker.api.blocks import Block, BlockReply, Scored
from stoker.api.service import Service
from stoker.api.turn import Turn
from stoker.api.wire import Json
from stoker.engine.generation import Usage
from stoker.errors import ContextExceeded, RequestError

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOPS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERRORS = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    # Claude Code looks for these words, to know that it should shorten the conversation.
    message = f"prompt is too long: {error}" if isinstance(error, ContextExceeded) else str(error)
    kind = _ERRORS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageReply(BlockReply):
    def __init__(self, service: Service, turn: Turn, name: str | None, stream: bool) -> None:
        super().__init__(service, turn, f"msg_{name or uuid.uuid4().hex}", stream)

    def result(self, usage: Usage) -> Json:
        return self._message(usage) | {"content": list(map(_content, self.blocks))} | self._stop()

    def opening(self) -> bytes:
        message = self._message(Usage(len(self.job.prompts[0]), 0, 0))
        return self.frame([{"type": "message_start", "message": message}])

    def opened(self, block: Block) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, text: str, scored: Scored) -> list[Json]:
        return [_delta(block, *_DELTAS[block.kind], text)]

    def closed(self, block: Block) -> list[Json]:
        events: list[Json] = [{"type": "content_block_stop", "index": block.index}]
        if block.kind == "reasoning":
            events.insert(0, _delta(block, "signature_delta", "signature", _signature(block)))
        return events

    def heartbeat(self) -> bytes:
        return self.frame([{"type": "ping"}])

    def closing(self, usage: Usage) -> bytes:
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage(usage)}
        return self.frame([last, {"type": "message_stop"}])

    def failure(self, error: RequestError) -> bytes:
        return self.frame([error_body(error)])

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


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block)}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments()}


def _signature(block: Block) -> str:
    """Nothing checks it, but clients drop thinking that has none from the next turn."""
    return "" if block.state == "open" else hashlib.sha256(block.text.encode()).hexdigest()


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
