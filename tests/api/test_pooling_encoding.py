"""A pooling model's outputs are written exactly, or rounded as torch rounds them."""

import json

import numpy as np
import pytest
import torch

from stoker.api.pooling.encoding import encode_bytes, encode_floats
from stoker.ipc.engine_messages import Array

DTYPES = {
    "float32": torch.float32,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def random_floats():
    """Finite values of every magnitude, of which many are ties in a narrower type."""
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**32, 60_000, dtype=np.uint32)
    zeros = rng.integers(0, 24, len(bits), dtype=np.uint32)
    values = (bits >> zeros << zeros).view(np.float32)
    return np.append(values[np.isfinite(values)], np.float32([0.0, -0.0]))


def as_output(values):
    return Array("float32", values.shape, values.tobytes())


def test_floats_have_the_fewest_digits_that_give_their_bits():
    values = random_floats()
    parsed = json.loads(bytes(encode_floats(as_output(values))))
    assert np.float32(parsed).tobytes() == values.tobytes()
    assert parsed == [float(str(value)) for value in values]


@pytest.mark.parametrize("name", DTYPES)
def test_bytes_are_those_of_torch_and_never_overflow(name):
    values = random_floats()
    largest = torch.finfo(DTYPES[name]).max
    expected = torch.from_numpy(values).clamp(-largest, largest).to(DTYPES[name])
    little = expected.view(torch.uint8).reshape(len(values), -1)
    assert encode_bytes(as_output(values), name, "little") == little.numpy().tobytes()
    assert encode_bytes(as_output(values), name, "big") == little.flip(1).numpy().tobytes()
