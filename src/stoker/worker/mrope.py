"""The positions of multimodal RoPE (M-RoPE), which differ from a token's index after an image.

A token has a position on each of three axes: time, height and width. Text has the same on all
three. An image that begins at position p gives its tokens (p, p + row, p + column), and the text
after it resumes at p + max(rows, columns).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.ipc.engine_messages import MultiModalItem

NUM_AXES = 3


class _Image(NamedTuple):
    """Where an image's tokens lie in the prompt, and how they are arranged."""

    start: int
    stop: int
    num_columns: int
    delta: int  # What it adds to the position of each later token: 0 or less.


class MRopePositions:
    """One sequence's RoPE positions. They follow from its images alone, so no step changes them."""

    def __init__(self, items: Sequence[MultiModalItem]) -> None:
        self._images = [
            _Image(item.start, item.stop, item.grid[1], max(item.grid) - item.num_embeds)
            for item in items
            if item.grid
        ]
        self._text_start = self._images[-1].stop if self._images else 0
        self._text_delta = sum(image.delta for image in self._images)

    def convert(self, positions: np.ndarray, start: int) -> None:
        """Replace the indices of the tokens from `start` on, as [tokens, axes], with positions."""
        if start >= self._text_start:
            positions += self._text_delta
            return
        stop = start + len(positions)
        earlier_delta = 0
        for image in self._images:
            first, last = max(start, image.start), min(stop, image.stop)
            if first < last:
                rows, columns = np.divmod(np.arange(first, last) - image.start, image.num_columns)
                offsets = np.stack([np.zeros_like(rows), rows, columns], axis=1)
                positions[first - start : last - start] = image.start + earlier_delta + offsets
            positions[max(image.stop - start, 0) :] += image.delta
            earlier_delta += image.delta
