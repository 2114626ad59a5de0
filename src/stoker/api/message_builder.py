"""Builds chat messages from the items of a Responses request or the blocks of a Messages request.

A client sends its whole history with every request, so refusing one item of it would end the
conversation for good. Whatever the model cannot be given is replaced by a short note instead.
"""

from typing import Any

from stoker import checks
from stoker.api.nested import Nested, Variant, parse_nested
from stoker.multimodal.inputs import ImageUrl
from stoker.text.content_parts import FILE_NOTE, IMAGE_NOTE
from stoker.text.template import Message

Part = dict[str, Any]

INSTRUCTION_ROLES = ("system", "developer")
COMPACTED_NOTE = "[Earlier turns were compacted into a form that this model cannot read.]"


class MessageBuilder:
    """Collects text, reasoning, tool calls and tool results into chat-completions messages."""

    def __init__(self, supports_images: bool, text_only_reason: str = "") -> None:
        self._supports_images = supports_images
        self._text_only_reason = text_only_reason
        self._messages: list[Message] = []
        # The first unreadable attachment since the last assistant message, and its problem.
        self._pending_refusal: tuple[Nested, str] | None = None
        self._is_after_tool_result = False

    def build(self) -> list[Message]:
        """Return the messages.

        An unreadable attachment in the newest turn is refused, as the user can still change it.
        """
        if self._pending_refusal:
            attachment, problem = self._pending_refusal
            attachment.refuse(problem)
        for message in self._messages:
            if "reasoning" in message:
                message["reasoning"] = "\n".join(message["reasoning"])
        return self._messages

    def add_content(self, role: str, parts: list[Part]) -> None:
        if role == "assistant":
            self._assistant_message()["content"] += parts
        else:
            self._messages.append({"role": role, "content": parts})

    def add_reasoning(self, text: str) -> None:
        if text:
            self._assistant_message().setdefault("reasoning", []).append(text)

    def add_tool_call(self, call_id: str, name: str, arguments: object) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._assistant_message().setdefault("tool_calls", []).append(call)

    def add_tool_result(self, call_id: str, parts: list[Part]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})
        self._is_after_tool_result = True

    def add_note(self, text: str) -> None:
        """Append a note to the last message, as a new one could split a call from its result."""
        if not self._messages or self._messages[-1]["role"] in INSTRUCTION_ROLES:
            self.add_content("user", [])
        self._messages[-1]["content"].append(text_part(text))

    def image_part(self, image: Nested, url: str, role: str) -> Part:
        """Make the content part for an image, which is a note if the model takes no images."""
        if self._supports_images:
            return {"type": "image_url", "image_url": ImageUrl(url, image.location)}
        problem = "is an image, which this server's model does not take"
        if self._text_only_reason:
            problem += f". {self._text_only_reason.removesuffix('.')}"
        return self.unreadable_part(image, role, problem, IMAGE_NOTE)

    def unreadable_part(
        self, attachment: Nested, role: str, problem: str, note: str = FILE_NOTE
    ) -> Part:
        """Make the note that replaces an attachment, and remember to refuse it if a user sent it.

        One that follows a tool result is not the user's: agents put a tool's output there too.
        """
        if role not in ("tool", "assistant") and not self._is_after_tool_result:
            self._pending_refusal = self._pending_refusal or (attachment, problem)
        return text_part(note)

    def replace_with_summary(self, summary: str) -> None:
        """Replace everything but the opening instructions with a summary of it."""
        del self._messages[count_instructions(self._messages) :]
        self._pending_refusal = None
        self.add_content("user", [text_part(f"A summary of the conversation so far:\n{summary}")])

    def clear_reasoning(self, kept_turns: int) -> None:
        """Keep the reasoning of only the last turns that have any. A user message begins a turn."""
        has_reasoning = False
        for message in reversed(self._messages):
            if "reasoning" in message:
                has_reasoning = True
                if kept_turns <= 0:
                    del message["reasoning"]
            elif message["role"] == "user" and has_reasoning:
                kept_turns -= 1
                has_reasoning = False

    def clear_earlier_reasoning(self) -> None:
        """Keep only the reasoning that follows the last user message."""
        is_earlier = False
        for message in reversed(self._messages):
            is_earlier = is_earlier or message["role"] == "user"
            if is_earlier:
                message.pop("reasoning", None)

    def _assistant_message(self) -> Message:
        """Get or start the assistant message that consecutive reasoning, text and calls share."""
        self._pending_refusal = None
        self._is_after_tool_result = False
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]


def count_instructions(messages: list[Message]) -> int:
    """Count the system and developer messages that open a conversation."""
    others = (i for i, message in enumerate(messages) if message["role"] not in INSTRUCTION_ROLES)
    return next(others, len(messages))


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def unknown_type_note(content: Variant) -> str:
    """Make the note that replaces an item, block or part of a type that Stoker does not know."""
    if content.raw.get("type") is None:
        content.refuse("must be a string", "type")
    return f"[Content of type {checks.short_repr(content.type)}, which this model cannot read.]"


def unavailable_tool_note(tool: Variant) -> str:
    """Make the note for a tool that the history adds and that the model cannot be offered."""
    name: str | None = parse_nested(tool.raw.get("name"), str | None, f"{tool.location}.name")
    return f"[The tool {checks.short_repr(name or tool.type)} is not available.]"
