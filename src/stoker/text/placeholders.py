"""Text placeholders for a conversation's images.

As text, an image's position survives the merging of messages and any chat template.

A template may put an image elsewhere than its part, such as before all of a message's text, and
may write something for every part of text. So a *detachable* placeholder leaves the messages
wherever the template takes an image part. It goes to the start of the prompt, as a *detached* one,
until `attach` puts it after the marker that the template wrote.
"""

import re
import secrets
from itertools import zip_longest
from typing import Any

from stoker.errors import RequestError

# Random, so that no client can type one.
_PREFIX = f"image{secrets.token_hex(12)}n"
_FIXED, _DETACHABLE, _DETACHED = "nad"  # A placeholder's last letter.
_PLACEHOLDER = re.compile(rf"{_PREFIX}(\d+)[{_FIXED}{_DETACHABLE}{_DETACHED}]")
_DETACHED_PLACEHOLDER = re.compile(rf"{_PREFIX}(\d+){_DETACHED}")


def placeholder(index: int, *, is_detachable: bool = False) -> str:
    """The placeholder for the conversation's image with this index."""
    return f"{_PREFIX}{index}{_DETACHABLE if is_detachable else _FIXED}"


def split(text: str) -> tuple[list[str], list[int]]:
    """The texts before, between and after the placeholders, and the index of each one's image."""
    pieces = _PLACEHOLDER.split(text)
    return pieces[::2], list(map(int, pieces[1::2]))


def without_placeholders(text: str) -> str:
    return _PLACEHOLDER.sub("", text)


def with_image_parts(content: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], str]:
    """Put an image part before each placeholder in these text parts, or in its place.

    A template may render a turn differently according to the types of its parts. Also returns the
    detached placeholders, which must begin the prompt.
    """
    texts = [part["text"] for part in content]
    if not any(_PREFIX in text for text in texts):
        return content, ""
    parts: list[dict[str, Any]] = []
    detached = ""
    for text in texts:
        for before, found in zip_longest(split(text)[0], _PLACEHOLDER.finditer(text)):
            if before:
                parts.append({"type": "text", "text": before})
            if found and found[0].endswith(_DETACHABLE):
                parts.append({"type": "image"})
                detached += f"{_PREFIX}{found[1]}{_DETACHED}"
            elif found:
                parts += [{"type": "image"}, {"type": "text", "text": found[0]}]
    return parts, detached


def attach(text: str, marker: str) -> str:
    """Move a prompt's detached placeholders to the markers that the chat template wrote."""
    indices = _DETACHED_PLACEHOLDER.findall(text)
    if not indices:
        return text
    first, *rest = _DETACHED_PLACEHOLDER.sub("", text).split(marker)
    if len(rest) != len(indices):
        raise RequestError(
            f"The prompt has {marker} {len(rest)} times, for {len(indices)} images.",
            "The chat template must write it once for each image, and no message may contain it.",
            param="messages",
        )
    pieces = zip(indices, rest, strict=True)
    return first + "".join(marker + placeholder(int(index)) + after for index, after in pieces)
