"""Runs the multimodal encoder between steps, and holds the embeddings of the encoder cache."""

import time
from collections.abc import Generator, Iterable

from torch import Tensor

from stoker.ipc.engine_messages import MultiModalItem
from stoker.models.interfaces import MultiModalEncoder
from stoker.scheduler.output import EncoderInput


class EncoderRunner:
    """Encodes one image at a time, in slices of time, so that other requests keep decoding.

    The scheduler's `EncoderCacheManager` decides what to encode and what to free.
    """

    def __init__(self, encoder: MultiModalEncoder) -> None:
        self.key_in_progress: bytes | None = None
        self._encoder = encoder
        self._layers: Generator[None, None, Tensor] | None = None  # Of the image in progress.
        self._embeddings: dict[bytes, Tensor] = {}

    def encode(self, key: bytes, item: MultiModalItem, seconds: float) -> bool:
        """Start or continue an image for about this long, and return whether it is finished."""
        if self._layers is None or key != self.key_in_progress:
            self.key_in_progress = key
            self._layers = self._encoder.encode(item)
        deadline = time.monotonic() + seconds
        try:
            while time.monotonic() < deadline:
                next(self._layers)
        except StopIteration as finished:
            self._embeddings[key] = finished.value
            self.cancel()
            return True
        return False

    def cancel(self) -> None:
        """Give up the image in progress, if there is one."""
        self.key_in_progress = None
        self._layers = None

    def free(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            del self._embeddings[key]

    def gather(self, inputs: list[EncoderInput]) -> list[tuple[int, Tensor]]:
        """A batch's runs of embeddings, each with the index of the first token that it replaces."""
        return [(each.token_index, self._embeddings[each.key][each.embeddings]) for each in inputs]
