"""A response, its items and its stream."""

import time
from itertools import count

from stoker.api.blocks import Block, BlockReply, Scored
from stoker.api.logprobs import LogprobWriter
from stoker.api.responses.calls import call_fields
from stoker.api.responses.recall import item_id, output_lines
from stoker.api.responses.store import Record
from stoker.api.responses.tools import Toolbox
from stoker.api.service import Service
from stoker.api.turn import Turn
from stoker.api.wire import Json, encode
from stoker.engine.generation import Usage
from stoker.engine.request import Delta
from stoker.errors import RequestError

_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STATUS = {"open": "in_progress", "whole": "completed", "cut": "incomplete"}


class ResponseReply(BlockReply):
    def __init__(
        self,
        service: Service,
        turn: Turn,
        toolbox: Toolbox,
        settings: Json,
        inputs: bytes | None,
        stream: bool,
    ) -> None:
        """`settings` are repeated to the client. With `inputs`, the response is stored."""
        # Never the client's X-Request-Id: whoever knows this id can read the conversation.
        super().__init__(service, turn, service.responses.new_id(), stream)
        self._toolbox, self._settings, self._inputs = toolbox, settings, inputs
        self._created, self._numbers = int(time.time()), count()
        self._items_done = 0  # Of a stream.
        self._logprobs = LogprobWriter(service.engine.tokenizer, service.config.http.tokens_as_ids)

    def frame(self, events: list[Json]) -> bytes:
        named = [event | {"type": f"response.{event['type']}"} for event in events]
        return super().frame([event | {"sequence_number": next(self._numbers)} for event in named])

    def events(self, deltas: list[Delta]) -> bytes:
        # Numbered together, so that a failure among them leaves no gap.
        data = self.frame([event for step in self._steps(deltas) for event in step()])
        self._items_done = sum(block.state != "open" for block in self.blocks)
        return data

    def result(self, usage: Usage) -> Json:
        cut = self.finish.reason == "length"
        response: Json = self._response("incomplete" if cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": self.turn.reasoning_tokens},
                "total_tokens": usage.prompt + usage.completion,
            },
        }
        if self._inputs is not None:
            record = Record(self._inputs, output_lines(response["output"]), encode(response))
            response["store"] = self.service.responses.put(self.id, record)
        return response

    def opening(self) -> bytes:
        created = {"type": "created", "response": self._response("in_progress")}
        return self.frame([created]) + self.heartbeat()

    def heartbeat(self) -> bytes:
        return self.frame([{"type": "in_progress", "response": self._response("in_progress")}])

    def closing(self, usage: Usage) -> bytes:
        # Even if it was cut, as vLLM does: the openai client raises on any other last event.
        return self.frame([{"type": "completed", "response": self.result(usage)}])

    def failure(self, error: RequestError) -> bytes:
        for block in self.blocks[self._items_done :]:
            block.state = "cut"
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"store": False}
        response["error"] = {"code": code, "message": str(error)}
        return self.frame([{"type": "failed", "response": response}])

    def opened(self, block: Block) -> list[Json]:
        if not self._is_streamed(block):
            return []
        item = self._item(block)
        if block.kind == "call":
            return [_added(block, item)]
        part = self._about(block, "content_part.added", part=item["content"].pop())
        return [_added(block, item), part]

    def grew(self, block: Block, text: str, scored: Scored) -> list[Json]:
        if block.kind == "text":
            logprobs = self._scores(scored)
            return [self._about(block, "output_text.delta", delta=text, logprobs=logprobs)]
        if block.kind == "reasoning":
            return [self._about(block, "reasoning_text.delta", delta=text)]
        if self._is_streamed(block):
            return [self._about(block, "function_call_arguments.delta", delta=text)]
        return []

    def closed(self, block: Block) -> list[Json]:
        if not self._is_shown(block):
            return []
        item, events = self._item(block), list[Json]()

        def add(kind: str, **fields: object) -> None:
            events.append(self._about(block, kind, **fields))

        if not self._is_streamed(block):
            empty = {"input": ""} if "input" in item else {}
            events.append(_added(block, item | {"status": "in_progress"} | empty))
        match item["type"]:
            case "message":
                add("output_text.done", text=block.text, logprobs=item["content"][0]["logprobs"])
            case "reasoning":
                add("reasoning_text.done", text=block.text)
            case "function_call" if block.state == "whole":
                add("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
            case "custom_tool_call":
                add("custom_tool_call_input.delta", delta=item["input"])
                add("custom_tool_call_input.done", input=item["input"])
        if block.kind != "call":
            add("content_part.done", part=item["content"][0])
        return [*events, {"type": "output_item.done", "output_index": block.index, "item": item}]

    def _is_streamed(self, block: Block) -> bool:
        """Of calls, only a function's item can hold arguments that are not complete."""
        return block.kind != "call" or self._toolbox.origin(block.name).kind == "function"

    def _is_shown(self, block: Block) -> bool:
        return block.state == "whole" or self._is_streamed(block)

    def _response(self, status: str) -> Json:
        return self._settings | {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "model": self.service.config.served_names[0],
            "status": status,
            "store": self._inputs is not None,
            "output": [self._item(block) for block in self.blocks if self._is_shown(block)],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._id_of(block), "status": _STATUS[block.state]}
        if block.kind == "reasoning":
            part: Json = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        if block.kind == "text":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            part["logprobs"] = self._scores(block.scored)
            return item | {"type": "message", "role": "assistant", "content": [part]}
        return item | call_fields(self._toolbox.origin(block.name), block)

    def _id_of(self, block: Block) -> str:
        return item_id(_PREFIXES[block.kind], self.id, block.index)

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        place = {"type": kind, "item_id": self._id_of(block), "output_index": block.index}
        return place | ({} if block.kind == "call" else {"content_index": 0}) | fields

    def _scores(self, scored: Scored) -> list[Json]:
        return list(self._logprobs.chat(scored, False)["content"]) if scored else []


def _added(block: Block, item: Json) -> Json:
    return {"type": "output_item.added", "output_index": block.index, "item": item}
