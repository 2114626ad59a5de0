"""The images that a conversation names."""

from collections.abc import Sequence

from msgspec import Struct

from stoker.errors import RequestError
from stoker.text.placeholders import placeholder
from stoker.text.template import Message

_TYPES = ("image_url", "input_image")


class ImageUrl(Struct):
    # Or the file itself. Emptied once it has been read: it is large, and a request may wait long.
    url: str | bytes
    where: str  # Its place in the request, to name in an error.


def take_images(messages: Sequence[Message]) -> list[ImageUrl]:
    """Takes them out of the messages, and leaves a placeholder for each."""
    images: list[ImageUrl] = []
    for i, message in enumerate(messages):
        content = message.get("content")
        if not isinstance(content, list):
            continue
        for j, part in enumerate(content):
            if isinstance(part, dict) and (part.get("type") or next(iter(part), "")) in _TYPES:
                given, where = part.get("image_url"), f"messages[{i}].content[{j}]"
                if not isinstance(given, ImageUrl):  # Another protocol knows its own place.
                    url = given.get("url") if isinstance(given, dict) else given
                    if not isinstance(url, str):
                        problem = f"{where}.image_url.url must be a string."
                        raise RequestError(problem, param="messages")
                    given = ImageUrl(url, where)
                content[j] = placeholder(len(images))
                images.append(given)
    return images
