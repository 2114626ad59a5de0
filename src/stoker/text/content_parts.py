"""Extracts the text from a chat message's content parts."""

from typing import Any

from stoker.errors import RequestError

# These stand in for parts that the model cannot take. An agent cannot withdraw a tool's result, so
# refusing one would end its conversation.
IMAGE_NOTE = "[An image, which this model cannot see.]"
FILE_NOTE = "[A file, which this model cannot read.]"

_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_IMAGE_TYPES = ("image", "image_url", "input_image", "image_pil", "image_embeds")
_FILE_TYPES = (
    "file",
    "input_file",
    "document",
    "input_audio",
    "audio_url",
    "audio_embeds",
    "video_url",
)


def read_parts(content: list[Any], where: str, role: str, is_newest: bool) -> tuple[list[str], str]:
    """The texts of a message's content parts, and an assistant's reasoning among them.

    An unsupported part becomes a note in the text. In the user's newest turn it is refused instead:
    the user can still remove it, and an answer that ignored it would mislead.
    """
    texts: list[str] = []
    reasoning: list[str] = []
    for index, part in enumerate(content):
        part_path = f"{where}[{index}]"
        if isinstance(part, str):
            texts.append(part)
            continue
        if not isinstance(part, dict):
            raise RequestError(f"{part_path} must be an object.", param="messages")
        part_type = str(part.get("type") or next(iter(part), "text"))[:40]
        if part_type in _TEXT_KEYS:
            texts.append(_read_text(part, _TEXT_KEYS[part_type], part_path))
        elif part_type in _REASONING_TYPES:
            (reasoning if role == "assistant" else texts).append(_read_reasoning(part))
        elif part_type == "tool_reference":
            texts.append(f"The tool {part.get('name') or part.get('tool_name')} can be called.")
        elif is_newest:
            raise RequestError(
                f"{part_path} is of type {part_type!r}, which this server's model does not take.",
                param="messages",
            )
        elif part_type in _IMAGE_TYPES + _FILE_TYPES:
            texts.append(IMAGE_NOTE if part_type in _IMAGE_TYPES else FILE_NOTE)
        else:
            texts.append(f"[A part of type {part_type!r}, which this model cannot read.]")
    return texts, "\n".join(filter(None, reasoning))


def plain_text(content: Any) -> str:
    """The text of a message's content, which `read_parts` has accepted."""
    if isinstance(content, list):
        return "\n".join(read_parts(content, "content", "assistant", is_newest=False)[0])
    return content or ""


def _read_text(part: dict[str, Any], key: str, part_path: str) -> str:
    text = part.get(key)
    if not isinstance(text, str):
        raise RequestError(f"{part_path}.{key} must be a string.", param="messages")
    return text


def _read_reasoning(part: dict[str, Any]) -> str:
    """The text of a reasoning part, which Mistral's clients send as a list of text parts."""
    given = part.get("thinking") or part.get("text") or part.get("reasoning")
    pieces = given if isinstance(given, list) else [given]
    texts = (piece.get("text") if isinstance(piece, dict) else piece for piece in pieces)
    return "".join(text for text in texts if isinstance(text, str))
