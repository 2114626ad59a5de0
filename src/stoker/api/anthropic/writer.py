"""Writes a Messages reply, its event stream and its errors in the form of Anthropic's API."""

import uuid

from starlette.types import Send

from stoker.api.anthropic.signatures import sign
from stoker.api.anthropic.tools import MessagesToolMap
from stoker.api.anthropic.unsupported import ThreadUnsupported
from stoker.api.context import ServingContext
from stoker.api.openai.logprobs import TokenLogprobs
from stoker.api.streaming.blocks import BlockWriter, ContentBlock
from stoker.api.wire import Json
from stoker.engine.chat.turn import ChatTurn
from stoker.engine.request import ChoiceDelta
from stoker.engine.request_stream import RequestStream, Usage
from stoker.errors import ContextExceeded, RequestError

_DELTA_TYPE_AND_KEY = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "abort": "pause_turn",
}
# Claude Code looks for these words, to know that it should shorten the conversation.
_TOO_LONG = "prompt is too long"
_ERROR_TYPES = {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    """Return an error in Anthropic's form."""
    message = str(error)
    if isinstance(error, ContextExceeded) and _TOO_LONG not in message:
        message = f"{_TOO_LONG}: {message}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    fields: Json = {"type": kind, "message": message}
    if isinstance(error, ThreadUnsupported):
        fields["details"] = error.details
    return {"type": "error", "error": fields}


class MessageWriter(BlockWriter):
    """Writes one message, whose blocks are thinking, text and tool uses."""

    def __init__(
        self,
        context: ServingContext,
        turn: ChatTurn,
        tool_map: MessagesToolMap,
        request_id: str | None,
        stream: bool,
        *,
        omit_thinking: bool,
    ) -> None:
        super().__init__(context, turn, f"msg_{request_id or uuid.uuid4().hex}", stream)
        self._tool_map = tool_map
        self._omit_thinking = omit_thinking
        self._has_started = False

    def final_object(self, usage: Usage) -> Json:
        content = list(map(self._content, self.blocks))
        return (
            self._message(usage) | {"content": content} | self._stop_fields() | self.version_fields
        )

    async def _stream(self, generation: RequestStream, send: Send) -> None:
        self._generation = generation
        await super()._stream(generation, send)

    def stream_start(self) -> bytes:
        # How much of the prompt was cached is known only with the first token.
        return (
            b"" if self.context.config.http.enable_prompt_tokens_details else self._message_start()
        )

    def stream_deltas(self, deltas: list[ChoiceDelta]) -> bytes:
        return self._message_start() + super().stream_deltas(deltas)

    def block_started(self, block: ContentBlock) -> list[Json]:
        content = self._content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def block_delta(
        self, block: ContentBlock, text: str, logprobs: list[TokenLogprobs]
    ) -> list[Json]:
        if block.kind == "reasoning" and self._omit_thinking:
            return []
        return [_delta_event(block, *_DELTA_TYPE_AND_KEY[block.kind], text)]

    def block_ended(self, block: ContentBlock) -> list[Json]:
        events: list[Json] = [{"type": "content_block_stop", "index": block.index}]
        if block.kind == "reasoning":
            signature = sign(block.text, self._omit_thinking)
            events.insert(0, _delta_event(block, "signature_delta", "signature", signature))
        return events

    def keep_alive(self) -> bytes:
        return self.encode_events([{"type": "ping"}])

    def stream_end(self, usage: Usage) -> bytes:
        last = {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage(usage)}
        return self.encode_events([last | self.version_fields, {"type": "message_stop"}])

    def stream_error(self, error: RequestError) -> bytes:
        return self.encode_events([error_body(error)])

    def _message_start(self) -> bytes:
        """Encode the `message_start` event, or nothing if it has been sent."""
        if self._has_started:
            return b""
        self._has_started = True
        message = self._message(self._generation.usage._replace(completion_tokens=0))
        return self.encode_events([{"type": "message_start", "message": message}])

    def _content(self, block: ContentBlock) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            thinking = "" if self._omit_thinking else block.text
            signature = (
                "" if block.status == "in_progress" else sign(block.text, self._omit_thinking)
            )
            return {"type": "thinking", "thinking": thinking, "signature": signature}
        name, toolset = self._tool_map.origin(block.name)
        call = {
            "type": "tool_use",
            "id": block.call_id,
            "name": name,
            "input": block.parse_arguments(),
        }
        if toolset:
            call["toolset_name"] = toolset
        return call

    def _message(self, usage: Usage) -> Json:
        return {
            "id": self.response_id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(usage),
        }

    def _stop_fields(self) -> Json:
        reason, matched = self.finish.reason, self.finish.stop_reason
        if reason == "stop" and isinstance(matched, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": matched}
        return {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}

    def _usage(self, usage: Usage) -> Json:
        if not self.context.config.http.enable_prompt_tokens_details:
            return {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
        }


def _delta_event(block: ContentBlock, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
