"""A chat message's content, as the texts that a prompt can hold."""

from typing import Any

from stoker.errors import RequestError

# An agent cannot take back a tool's result, so refusing one would end its conversation.
UNSEEN = "[An image, which this model cannot see.]"
UNREAD = "[A file, which this model cannot read.]"

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_IMAGES = ("image", "image_url", "input_image", "image_pil", "image_embeds")
_FILES = ("file", "input_file", "document", "input_audio", "audio_url", "audio_embeds", "video_url")


def read_parts(content: list[Any], where: str, role: str, newest: bool) -> tuple[list[str], str]:
    """The texts of a message's parts, and an assistant's reasoning among them.

    What cannot be read becomes a note, unless it is in the `newest` turn: a user can still take
    that back, and an answer that ignored it would mislead.
    """
    texts: list[str] = []
    reasoning: list[str] = []
    for index, part in enumerate(content):
        place = f"{where}[{index}]"
        if isinstance(part, str):
            texts.append(part)
            continue
        if not isinstance(part, dict):
            raise RequestError(f"{place} must be an object.", param="messages")
        kind = str(part.get("type") or next(iter(part), "text"))[:40]
        if kind in _TEXT_KEYS:
            texts.append(_text(part, _TEXT_KEYS[kind], place))
        elif kind in _REASONING:
            (reasoning if role == "assistant" else texts).append(_reasoning(part))
        elif kind == "tool_reference":
            texts.append(f"The tool {part.get('name') or part.get('tool_name')} can be called.")
        elif newest:
            raise RequestError(
                f"{place} is of type {kind!r}, which this server's model does not take.",
                param="messages",
            )
        elif kind in _IMAGES + _FILES:
            texts.append(UNSEEN if kind in _IMAGES else UNREAD)
        else:
            texts.append(f"[A part of type {kind!r}, which this model cannot read.]")
    return texts, "\n".join(filter(None, reasoning))


def plain_text(content: Any) -> str:
    """The text of a message's content, which `read_parts` has accepted."""
    if isinstance(content, list):
        return "\n".join(read_parts(content, "content", "assistant", newest=False)[0])
    return content or ""


def _text(part: dict[str, Any], key: str, place: str) -> str:
    text = part.get(key)
    if not isinstance(text, str):
        raise RequestError(f"{place}.{key} must be a string.", param="messages")
    return text


def _reasoning(part: dict[str, Any]) -> str:
    """Mistral's clients send it as a list of text parts."""
    given = part.get("thinking") or part.get("text") or part.get("reasoning")
    pieces = given if isinstance(given, list) else [given]
    texts = (piece.get("text") if isinstance(piece, dict) else piece for piece in pieces)
    return "".join(text for text in texts if isinstance(text, str))
