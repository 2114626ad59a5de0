"""Writes a response, its output items and its event stream in the form of the Responses API."""

import time
from itertools import count

from stoker.api.context import ServingContext
from stoker.api.openai.logprobs import LogprobWriter, TokenLogprobs
from stoker.api.responses.background import failure_fields
from stoker.api.responses.calls import call_item_fields
from stoker.api.responses.store import Record
from stoker.api.responses.stored_items import item_id, output_lines
from stoker.api.responses.tools import ResponsesToolMap
from stoker.api.streaming.blocks import BlockWriter, ContentBlock
from stoker.api.wire import Json, encode
from stoker.engine.chat.turn import ChatTurn
from stoker.engine.request import ChoiceDelta
from stoker.engine.request_stream import Usage
from stoker.engine.stats import arrival_time
from stoker.errors import RequestError

_ITEM_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class _Progress:
    """Counts and times a response's tokens, for a client that reads their events only later."""

    def __init__(self) -> None:
        self._start_time = arrival_time.get(time.monotonic())
        self._num_tokens = 0
        self._first_token_seconds: float | None = None

    def report(self, deltas: list[ChoiceDelta], events: list[Json]) -> None:
        """Count the deltas, and add `progress` to the last of their events."""
        seconds = round(time.monotonic() - self._start_time, 4)
        self._num_tokens += sum(delta.token is not None for delta in deltas)
        if self._first_token_seconds is None:
            self._first_token_seconds = seconds
        if events:
            events[-1]["progress"] = {
                "output_tokens": self._num_tokens,
                "first_token_seconds": self._first_token_seconds,
                "last_token_seconds": seconds,
            }


class ResponsesWriter(BlockWriter):
    """Writes one response, with an output item for each block, and stores it if asked to."""

    def __init__(
        self,
        context: ServingContext,
        turn: ChatTurn,
        tool_map: ResponsesToolMap,
        echoed_fields: Json,
        input_lines: bytes | None,
        stream: bool,
        reports_progress: bool,
    ) -> None:
        """`echoed_fields` are copied into the response. It is stored if there are `input_lines`."""
        # The id is never the client's X-Request-Id, as whoever knows it can read the conversation.
        super().__init__(context, turn, context.responses.new_id(), stream)
        self._tool_map = tool_map
        self._echoed_fields = echoed_fields
        self._input_lines = input_lines
        self._created = int(time.time())
        self._progress = _Progress() if reports_progress else None
        self._sequence_numbers = count()
        self._items_done = 0  # The items whose last event has been streamed.
        self._logprob_writer = LogprobWriter(
            context.engine.tokenizer, context.config.http.return_tokens_as_token_ids
        )

    def encode_events(self, events: list[Json]) -> bytes:
        named = [event | {"type": f"response.{event['type']}"} for event in events]
        return super().encode_events(
            [event | {"sequence_number": next(self._sequence_numbers)} for event in named]
        )

    def stream_deltas(self, deltas: list[ChoiceDelta]) -> bytes:
        # They are numbered only once all are built, so that an error among them leaves no gap.
        events = [event for build in self._apply_deltas(deltas) for event in build()]
        if self._progress:
            self._progress.report(deltas, events)
        data = self.encode_events(events)
        self._items_done = sum(block.status != "in_progress" for block in self.blocks)
        return data

    def final_object(self, usage: Usage) -> Json:
        """Return the finished response, and store it."""
        response = self._finished_response(usage)
        if self._input_lines is not None:
            record = Record(self._input_lines, output_lines(response["output"]), encode(response))
            response["store"] = self.context.responses.put(self.response_id, record)
        return response

    def stream_start(self) -> bytes:
        created = {"type": "created", "response": self._response("in_progress")}
        return self.encode_events([created]) + self.keep_alive()

    def keep_alive(self) -> bytes:
        return self.encode_events(
            [{"type": "in_progress", "response": self._response("in_progress")}]
        )

    def stream_end(self, usage: Usage) -> bytes:
        # As in vLLM, a cut response ends so too: the openai client raises on any other last event.
        return self.encode_events([{"type": "completed", "response": self.final_object(usage)}])

    def stream_error(self, error: RequestError) -> bytes:
        response = self._unfinished_response("failed") | failure_fields(error) | {"store": False}
        return self.encode_events([{"type": "failed", "response": response}])

    def block_started(self, block: ContentBlock) -> list[Json]:
        if not self._is_streamed(block):
            return []
        item = self._item(block)
        if block.kind == "call":
            return [_item_added_event(block, item)]
        part = self._item_event(block, "content_part.added", part=item["content"].pop())
        return [_item_added_event(block, item), part]

    def block_delta(
        self, block: ContentBlock, text: str, logprobs: list[TokenLogprobs]
    ) -> list[Json]:
        if block.kind == "text":
            entries = self._format_logprobs(logprobs)
            return [self._item_event(block, "output_text.delta", delta=text, logprobs=entries)]
        if block.kind == "reasoning":
            return [self._item_event(block, "reasoning_text.delta", delta=text)]
        if self._is_streamed(block):
            return [self._item_event(block, "function_call_arguments.delta", delta=text)]
        return []

    def block_ended(self, block: ContentBlock) -> list[Json]:
        if not self._has_item(block):
            return []
        item = self._item(block)
        events: list[Json] = []

        def add(kind: str, **fields: object) -> None:
            events.append(self._item_event(block, kind, **fields))

        if not self._is_streamed(block):
            empty = {"input": ""} if "input" in item else {}
            events.append(_item_added_event(block, item | {"status": "in_progress"} | empty))
        match item["type"]:
            case "message":
                add("output_text.done", text=block.text, logprobs=item["content"][0]["logprobs"])
            case "reasoning":
                add("reasoning_text.done", text=block.text)
            case "function_call" if block.status == "completed":
                add("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
            case "custom_tool_call":
                add("custom_tool_call_input.delta", delta=item["input"])
                add("custom_tool_call_input.done", input=item["input"])
        if block.kind != "call":
            add("content_part.done", part=item["content"][0])
        return [*events, {"type": "output_item.done", "output_index": block.index, "item": item}]

    def _is_streamed(self, block: ContentBlock) -> bool:
        """Whether a block is streamed as it grows.

        Of the tool calls, only a function call has an item that can hold partial arguments.
        """
        return block.kind != "call" or self._tool_map.origin(block.name).type == "function"

    def _has_item(self, block: ContentBlock) -> bool:
        """Whether a block appears in the output. A cut call with no partial form is left out."""
        return block.status == "completed" or self._is_streamed(block)

    def _finished_response(self, usage: Usage) -> Json:
        is_cut = self.finish.reason == "length"
        status = {"length": "incomplete", "abort": "cancelled"}.get(self.finish.reason, "completed")
        return self._response(status) | {
            **self.version_fields,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": self._format_usage(usage),
        }

    def _unfinished_response(self, status: str) -> Json:
        """Return a response that ended early. Items whose end was not streamed are incomplete."""
        for block in self.blocks[self._items_done :]:
            block.status = "incomplete"
        return self._response(status)

    def _format_usage(self, usage: Usage) -> Json:
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.turn.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _response(self, status: str) -> Json:
        return self._echoed_fields | {
            "id": self.response_id,
            "object": "response",
            "created_at": self._created,
            "model": self.model_name,
            "status": status,
            "store": self._input_lines is not None,
            "output": [self._item(block) for block in self.blocks if self._has_item(block)],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _item(self, block: ContentBlock) -> Json:
        item: Json = {"id": self._item_id(block), "status": block.status}
        if block.kind == "reasoning":
            part: Json = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        if block.kind == "text":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            part["logprobs"] = self._format_logprobs(block.logprobs)
            return item | {"type": "message", "role": "assistant", "content": [part]}
        return item | call_item_fields(self._tool_map.origin(block.name), block)

    def _item_id(self, block: ContentBlock) -> str:
        return item_id(_ITEM_ID_PREFIXES[block.kind], self.response_id, block.index)

    def _item_event(self, block: ContentBlock, kind: str, **fields: object) -> Json:
        event: Json = {"type": kind, "item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            event["content_index"] = 0
        return event | fields

    def _format_logprobs(self, logprobs: list[TokenLogprobs]) -> list[Json]:
        return (
            list(self._logprob_writer.format_chat(logprobs, False)["content"]) if logprobs else []
        )


def _item_added_event(block: ContentBlock, item: Json) -> Json:
    return {"type": "output_item.added", "output_index": block.index, "item": item}
