"""The inputs of a text encoder, for tests of its operations."""

from itertools import accumulate

import torch

from stoker.ops.interface import EncoderBatch


def make_encoder_batch(lengths, upload=lambda x: x):
    """Sequences of these lengths, in which every id and token type is 0."""
    positions = torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths])
    zeros = upload(torch.zeros_like(positions))
    starts = torch.tensor(list(accumulate(lengths, initial=0)), dtype=torch.int32)
    return EncoderBatch(zeros, upload(positions), zeros, upload(starts), lengths)
