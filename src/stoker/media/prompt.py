"""A prompt's text with its images, and from that its token ids with their pictures."""

from collections.abc import Callable, Sequence

from msgspec import Struct, structs

from stoker.errors import RequestError
from stoker.messages import Picture
from stoker.text import placeholders


class Tile(Struct, frozen=True):
    """One input of the vision tower."""

    digest: bytes
    pixels: bytes


class Cut(Struct, frozen=True):
    """An image as the model takes it. Its text has one image token for each tile."""

    text: str
    tiles: tuple[Tile, ...]

    @property
    def size(self) -> int:
        return sum(len(tile.pixels) for tile in self.tiles)


class ImageToken(Struct, frozen=True):
    text: str
    id: int
    run: int  # How many of them a tile fills.


class Illustrated(Struct, frozen=True):
    """A text in which each tile is still one token, so that tokenizing it stays cheap."""

    text: str
    token: ImageToken
    # One for each image token in the text. None: somebody typed it, and it is only a token.
    slots: list[Tile | None]

    def place(self, ids: list[int]) -> tuple[list[int], list[Picture]]:
        """Widen the ids of the text to the model's prompt."""
        found = [i for i, token in enumerate(ids) if token == self.token.id]
        if len(found) != len(self.slots):
            raise RequestError(
                f"The images cannot be placed: some text reads as the token {self.token.text}.",
                param="messages",
            )
        prompt: list[int] = []
        pictures, done = [], 0
        for position, tile in zip(found, self.slots, strict=True):
            if tile is not None:
                prompt += ids[done:position]
                start, done = len(prompt), position + 1
                prompt += [self.token.id] * self.token.run
                pictures.append(Picture(start, len(prompt), tile.digest, tile.pixels))
        return prompt + ids[done:], pictures


Illustrator = Callable[[str], Illustrated]


def illustrate(rendered: str, cuts: Sequence[Cut], token: ImageToken, marker: str) -> Illustrated:
    """Puts each image at its placeholder, and over the `marker` that a template wrote for it."""
    texts, numbers = placeholders.split(rendered)
    if sorted(numbers) != list(range(len(cuts))):
        raise RequestError(
            "The chat template leaves out or repeats a message that has an image.", param="messages"
        )
    texts[:-1] = [text.removesuffix(marker) for text in texts[:-1]]
    pieces, slots = [], list[Tile | None]()
    for text, cut in zip(texts, [*(cuts[n] for n in numbers), Cut("", ())], strict=True):
        pieces += [text, cut.text]
        slots += [None] * text.count(token.text)
        slots += cut.tiles
    return Illustrated("".join(pieces), token, slots)


def window(
    ids: list[int], pictures: Sequence[Picture], start: int, stop: int
) -> tuple[list[int], list[Picture]]:
    """`ids[start:stop]`, less any picture that this would cut, or leave without a token after."""
    for picture in pictures:
        if picture.start < start < picture.stop:
            start = picture.stop
        if picture.start < stop <= picture.stop:
            stop = picture.start
    kept = [p for p in pictures if start <= p.start and p.stop < stop]
    moved = [structs.replace(p, start=p.start - start, stop=p.stop - start) for p in kept]
    return ids[start:stop], moved
