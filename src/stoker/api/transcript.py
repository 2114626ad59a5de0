"""Chat messages, gathered from a protocol that tells a conversation piece by piece.

A client sends its whole history with every request, so refusing a piece of it would end the
conversation for good. What the model cannot be given becomes a short note instead.
"""

from typing import Any

from stoker.api.nodes import Node
from stoker.engine import checks
from stoker.media.parts import ImageUrl
from stoker.text.parts import UNREAD, UNSEEN
from stoker.text.template import Message

Part = dict[str, Any]

INSTRUCTION_ROLES = ("system", "developer")
COMPACTED = "[Earlier turns were compacted into a form that this model cannot read.]"


class Transcript:
    def __init__(self, sees: bool) -> None:
        self._sees = sees
        self._messages: list[Message] = []
        # The first unreadable attachment since the assistant last spoke, and what is wrong with it.
        self._unanswered: tuple[Node, str] | None = None
        self._after_result = False

    def messages(self) -> list[Message]:
        """Refuses an unreadable attachment in the newest turn, which can still be changed."""
        if self._unanswered:
            node, problem = self._unanswered
            node.refuse(problem)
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
        self._after_result = True

    def note(self, text: str) -> None:
        """It joins the last message: a message of its own could part a call from its result."""
        if not self._messages or self._messages[-1]["role"] in INSTRUCTION_ROLES:
            self.say("user", [])
        self._messages[-1]["content"].append(text_part(text))

    def image(self, node: Node, url: str, role: str) -> Part:
        if self._sees:
            return {"type": "image_url", "image_url": ImageUrl(url, node.where)}
        problem = "is an image, which this server's model does not take"
        return self.unreadable(node, role, problem, UNSEEN)

    def unreadable(self, node: Node, role: str, problem: str, note: str = UNREAD) -> Part:
        """The note for an attachment. Agents put what a tool returned beside its result, too."""
        if role not in ("tool", "assistant") and not self._after_result:
            self._unanswered = self._unanswered or (node, problem)
        return text_part(note)

    def restart(self, summary: str) -> None:
        """Replaces everything but the opening instructions with a summary of it."""
        del self._messages[count_instructions(self._messages) :]
        self._unanswered = None
        self.say("user", [text_part(f"A summary of the conversation so far:\n{summary}")])

    def clear_reasoning(self, kept_turns: int) -> None:
        """Keeps only that of the last turns that have any. A turn begins with a user's message."""
        has_reasoning = False
        for message in reversed(self._messages):
            if "reasoning" in message:
                has_reasoning = True
                if kept_turns <= 0:
                    del message["reasoning"]
            elif message["role"] == "user" and has_reasoning:
                kept_turns, has_reasoning = kept_turns - 1, False

    def clear_earlier_reasoning(self) -> None:
        """Keeps only what follows the user's last message."""
        is_earlier = False
        for message in reversed(self._messages):
            is_earlier = is_earlier or message["role"] == "user"
            if is_earlier:
                message.pop("reasoning", None)

    def _assistant(self) -> Message:
        """Reasoning, text and calls that follow each other were one turn."""
        self._unanswered, self._after_result = None, False
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]


def count_instructions(messages: list[Message]) -> int:
    """How many system and developer messages open the conversation."""
    others = (i for i, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES)
    return next(others, len(messages))


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def unknown(node: Node) -> str:
    """The note for an item, block or part that Stoker does not translate."""
    return (
        f"[Content of type {checks.shown(node.need('type', str))}, which this model cannot read.]"
    )


def unavailable(tool: Node) -> str:
    """The note for a tool that the history adds, and that cannot be offered."""
    name = tool.get("name", str) or tool.kind()
    return f"[The tool {checks.shown(name)} is not available.]"
