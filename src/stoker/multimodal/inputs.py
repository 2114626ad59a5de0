"""Multimodal prompts: extracts images from messages, and places them among the token ids."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from stoker.errors import RequestError
from stoker.ipc.engine_messages import Array, MultiModalItem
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


class ProcessedItem(Struct, frozen=True):
    """One input of the multimodal encoder, such as an image or a tile, before it has a position."""

    digest: bytes  # A SHA-256 of the arrays.
    arrays: dict[str, Array]
    run_lengths: tuple[int, ...]  # Of its runs of placeholders. Ordinary tokens lie between them.
    grid: tuple[int, int] | None = None  # As in `MultiModalItem`.


class ProcessedImage(Struct, frozen=True):
    """An image after preprocessing: its items, and text with one image token for each run."""

    text: str
    items: tuple[ProcessedItem, ...]

    @property
    def num_bytes(self) -> int:
        return sum(len(array.data) for item in self.items for array in item.arrays.values())

    @property
    def num_embeds(self) -> int:
        return sum(sum(item.run_lengths) for item in self.items)


class ImageToken(Struct, frozen=True):
    """A model's placeholder token for image embeddings."""

    text: str
    id: int


class MultiModalPrompt(Struct, frozen=True):
    """A prompt's text with its images.

    Each run of placeholders is still one token, so that tokenizing stays cheap.
    """

    text: str
    token: ImageToken
    # In order, they account for the text's image tokens: an item for one in each of its runs, and
    # None for one that the user typed, which is an ordinary token.
    items: list[ProcessedItem | None]

    def expand_placeholders(self, token_ids: list[int]) -> tuple[list[int], list[MultiModalItem]]:
        """Expand each run's token in the tokenized text. Return the prompt and its items."""
        positions = [index for index, token_id in enumerate(token_ids) if token_id == self.token.id]
        if len(positions) != sum(len(item.run_lengths) if item else 1 for item in self.items):
            raise RequestError(
                f"The images cannot be placed: some text reads as the token {self.token.text}.",
                param="messages",
            )
        prompt: list[int] = []
        mm_items = []
        num_consumed = 0
        remaining = iter(positions)
        for item in self.items:
            if item is None:
                next(remaining)
                continue
            runs = []
            for length in item.run_lengths:
                position = next(remaining)
                prompt += token_ids[num_consumed:position]
                num_consumed = position + 1
                runs.append(range(len(prompt), len(prompt) + length))
                prompt += [self.token.id] * length
            mm_items.append(MultiModalItem.from_runs(runs, item.digest, item.arrays, item.grid))
        return prompt + token_ids[num_consumed:], mm_items


# Inserts a request's processed images into its rendered prompt.
ImageInserter = Callable[[str], MultiModalPrompt]


def extract_images(
    messages: Sequence["Message"], *, follows_markers: bool = False
) -> list[ImageUrl]:
    """Remove the images from the messages, leave a placeholder for each, and return them.

    `follows_markers` is that of the model's `ImageProcessor`.
    """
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
                content[part_index] = placeholders.placeholder(
                    len(images), is_detachable=follows_markers
                )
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
    texts, image_indices = placeholders.split(placeholders.attach(rendered, marker))
    if sorted(image_indices) != list(range(len(images))):
        raise RequestError(
            "The chat template leaves out or repeats a message that has an image.", param="messages"
        )
    pieces = []
    items: list[ProcessedItem | None] = []
    for text_with_marker, index in zip(texts[:-1], image_indices, strict=True):
        text = text_with_marker.removesuffix(marker)
        pieces += [text, images[index].text]
        items += [None] * text.count(token.text)
        items += images[index].items
    pieces.append(texts[-1])
    items += [None] * texts[-1].count(token.text)
    return MultiModalPrompt("".join(pieces), token, items)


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
