"""Where a conversation's images stand, as text, so that they survive whatever is done to it."""

import re
import secrets
from typing import Any

# Random, so that no client can type one.
_OPENING = f"image{secrets.token_hex(12)}n"
_PLACEHOLDER = re.compile(rf"{_OPENING}(\d+)n")


def placeholder(number: int) -> str:
    return f"{_OPENING}{number}n"


def split(text: str) -> tuple[list[str], list[int]]:
    """The texts before, between and after the images, and the images' numbers."""
    pieces = _PLACEHOLDER.split(text)
    return pieces[::2], list(map(int, pieces[1::2]))


def without_placeholders(text: str) -> str:
    return _PLACEHOLDER.sub("", text)


def with_image_parts(content: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A template may word a turn by its parts' types. Each placeholder follows its image."""
    texts = [part["text"] for part in content]
    if not any(_OPENING in text for text in texts):
        return content
    parts: list[dict[str, Any]] = []
    for text in texts:
        around, numbers = split(text)
        for before, number in zip(around, [*numbers, None], strict=True):
            parts += [{"type": "text", "text": before}] if before else []
            if number is not None:
                parts += [{"type": "image"}, {"type": "text", "text": placeholder(number)}]
    return parts
