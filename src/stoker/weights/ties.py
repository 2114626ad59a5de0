"""Deciding from the tensors whether a head that config.json calls tied is tied.

A fine-tuning run often trains the head and leaves the config as it was. Like transformers, Stoker
then uses the stored head.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from stoker.checkpoint.tensors import FLOAT_BYTES, Stored
from stoker.weights.reading import CHUNK_BYTES, read_whole
from stoker.weights.share import Cut


def same_matrix(first: dict[str, Stored], second: dict[str, Stored]) -> bool:
    """Whether two modules hold equal floats and nothing else. It stops at the first difference."""
    if not first.keys() == second.keys() == {"weight"}:
        return False
    one, other = first["weight"], second["weight"]
    if one.shape != other.shape or len(one.shape) != 2:
        return False
    if one.dtype not in FLOAT_BYTES or other.dtype not in FLOAT_BYTES:
        return False
    return all(map(torch.equal, _chunks(one), _chunks(other)))


def _chunks(matrix: Stored) -> Iterator[Tensor]:
    """The same rows at a time, whatever the dtype."""
    rows, width = matrix.shape
    step = max(1, CHUNK_BYTES // (4 * max(width, 1)))
    for start in range(0, rows, step):
        yield read_whole(matrix, Cut(0, (range(start, min(start + step, rows)),)))
