"""Multimodal prompts: extracts images from messages, and places them among the token ids."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from stoker.errors import RequestError
from stoker.ipc.engine_messages import MultiModalItem
from stoker.text import placeholders

if TYPE_CHECKING:
    from stoker.text.template import Message

_IMAGE_PART_TYPES = ("image_url", "input_image")


class InvalidImage(Exception):
    """An image that cannot be fetched, decoded or processed.

    The message completes a sentence whose subject is the image, such as "is not valid base64."
    """


class ImageUrl(Struct):
    """An image as a request gives it."""

    # A URL, or the file's bytes. It is emptied once read: it is large, and a request may wait long.
    url: str | bytes
    location: str  # Its place in the request, such as "messages[0].content[1]", for errors.


class Tile(Struct, frozen=True):
    """One input of the vision encoder: a square of RGB bytes, and its SHA-256."""

    digest: bytes
    pixels: bytes


class ProcessedImage(Struct, frozen=True):
    """An image after preprocessing: its tiles, and prompt text with one image token for each."""

    text: str
    tiles: tuple[Tile, ...]

    @property
    def num_bytes(self) -> int:
        return sum(len(tile.pixels) for tile in self.tiles)


class ImageToken(Struct, frozen=True):
    """A model's placeholder token for image embeddings."""

    text: str
    id: int
    tokens_per_tile: int  # How many of these tokens one tile expands to.


class MultiModalPrompt(Struct, frozen=True):
    """A prompt's text with its images. Each tile is still one token, so tokenizing stays cheap."""

    text: str
    token: ImageToken
    # One for each image token in the text. None if the user typed it, so it is an ordinary token.
    tiles: list[Tile | None]

    def expand_placeholders(self, token_ids: list[int]) -> tuple[list[int], list[MultiModalItem]]:
        """Expand each tile's token in the tokenized text. Return the prompt and its items."""
        positions = [index for index, token_id in enumerate(token_ids) if token_id == self.token.id]
        if len(positions) != len(self.tiles):
            raise RequestError(
                f"The images cannot be placed: some text reads as the token {self.token.text}.",
                param="messages",
            )
        prompt: list[int] = []
        mm_items = []
        num_consumed = 0
        for position, tile in zip(positions, self.tiles, strict=True):
            if tile is not None:
                prompt += token_ids[num_consumed:position]
                num_consumed = position + 1
                start = len(prompt)
                prompt += [self.token.id] * self.token.tokens_per_tile
                mm_items.append(MultiModalItem(start, len(prompt), tile.digest, tile.pixels))
        return prompt + token_ids[num_consumed:], mm_items


# Inserts a request's processed images into its rendered prompt.
ImageInserter = Callable[[str], MultiModalPrompt]


def extract_images(messages: Sequence["Message"]) -> list[ImageUrl]:
    """Remove the images from the messages, leave a placeholder for each, and return them."""
    images: list[ImageUrl] = []
    for message_index, message in enumerate(messages):
        content = message.get("content")
        if not isinstance(content, list):
            continue
        for part_index, part in enumerate(content):
            if not isinstance(part, dict):
                continue
            part_type = part.get("type") or next(iter(part), "")  # Without a type, its first key.
            if part_type in _IMAGE_PART_TYPES:
                location = f"messages[{message_index}].content[{part_index}]"
                image = _parse_image_url(part.get("image_url"), location)
                content[part_index] = placeholders.placeholder(len(images))
                images.append(image)
    return images


def _parse_image_url(value: object, location: str) -> ImageUrl:
    if isinstance(value, ImageUrl):  # Converted from another protocol, with its location there.
        return value
    url = value.get("url") if isinstance(value, dict) else value
    if not isinstance(url, str):
        raise RequestError(f"{location}.image_url.url must be a string.", param="messages")
    return ImageUrl(url, location)


def insert_placeholders(
    rendered: str, images: Sequence[ProcessedImage], token: ImageToken, marker: str
) -> MultiModalPrompt:
    """Replace each placeholder in a rendered prompt with its image's text.

    `marker` is what the chat template writes for an image. It is replaced too.
    """
    texts, image_indices = placeholders.split(rendered)
    if sorted(image_indices) != list(range(len(images))):
        raise RequestError(
            "The chat template leaves out or repeats a message that has an image.", param="messages"
        )
    pieces = []
    tiles: list[Tile | None] = []
    for text_with_marker, index in zip(texts[:-1], image_indices, strict=True):
        text = text_with_marker.removesuffix(marker)
        pieces += [text, images[index].text]
        tiles += [None] * text.count(token.text)
        tiles += images[index].tiles
    pieces.append(texts[-1])
    tiles += [None] * texts[-1].count(token.text)
    return MultiModalPrompt("".join(pieces), token, tiles)


def slice_prompt(
    token_ids: list[int], mm_items: Sequence[MultiModalItem], start: int, stop: int
) -> tuple[list[int], list[MultiModalItem]]:
    """Truncate a prompt to `token_ids[start:stop]`, and shift its items to match.

    The slice shrinks to drop any item that it would split, or leave with no token after it.
    """
    for item in mm_items:
        if item.start < start < item.stop:
            start = item.stop
        if item.start < stop <= item.stop:
            stop = item.start
    kept = [
        structs.replace(item, start=item.start - start, stop=item.stop - start)
        for item in mm_items
        if start <= item.start and item.stop < stop
    ]
    return token_ids[start:stop], kept
