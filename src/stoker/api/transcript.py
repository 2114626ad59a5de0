"""Chat messages, gathered from a protocol that tells a conversation piece by piece."""

from typing import Any

from stoker.api.nodes import Node
from stoker.media.parts import ImageUrl
from stoker.text.template import Message

Part = dict[str, Any]

# An agent cannot take a tool's result back, so refusing one would end its conversation.
UNSEEN = "[An image, which this model cannot see.]"
UNREAD = "[A file, which this model cannot read.]"


class Transcript:
    def __init__(self, sees: bool) -> None:
        self._sees = sees
        self._messages: list[Message] = []

    def messages(self) -> list[Message]:
        for message in self._messages:
            if "reasoning" in message:
                message["reasoning"] = "\n".join(message["reasoning"])
        return self._messages

    def say(self, role: str, parts: list[Part]) -> None:
        if role == "assistant":
            self._assistant()["content"] += parts
        else:
            self._messages.append({"role": role, "content": parts})

    def think(self, text: str) -> None:
        if text:
            self._assistant().setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: object) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._assistant().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, parts: list[Part]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})

    def image(self, node: Node, url: str, role: str) -> Part:
        if self._sees:
            return {"type": "image_url", "image_url": ImageUrl(url, node.where)}
        if role != "tool":
            node.refuse("is an image, which this server's model does not take")
        return text_part(UNSEEN)

    def _assistant(self) -> Message:
        """Reasoning, text and calls that follow each other were one turn."""
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None
) -> dict[str, Any]:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}
