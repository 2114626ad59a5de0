"""Text placeholders for a conversation's images.

As text, an image's position survives the merging of messages and any chat template.
"""

import re
import secrets
from typing import Any

# Random, so that no client can type one.
_PREFIX = f"image{secrets.token_hex(12)}n"
_PLACEHOLDER = re.compile(rf"{_PREFIX}(\d+)n")


def placeholder(index: int) -> str:
    """The placeholder for the conversation's image with this index."""
    return f"{_PREFIX}{index}n"


def split(text: str) -> tuple[list[str], list[int]]:
    """The texts before, between and after the placeholders, and the index of each one's image."""
    pieces = _PLACEHOLDER.split(text)
    return pieces[::2], list(map(int, pieces[1::2]))


def without_placeholders(text: str) -> str:
    return _PLACEHOLDER.sub("", text)


def with_image_parts(content: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put an image part before each placeholder in these text parts.

    A template may render a turn differently according to the types of its parts.
    """
    texts = [part["text"] for part in content]
    if not any(_PREFIX in text for text in texts):
        return content
    parts: list[dict[str, Any]] = []
    for text in texts:
        around, indices = split(text)
        for before, index in zip(around, [*indices, None], strict=True):
            if before:
                parts.append({"type": "text", "text": before})
            if index is not None:
                parts += [{"type": "image"}, {"type": "text", "text": placeholder(index)}]
    return parts
