"""Fixtures for the tests that run models in process."""

import pytest
import torch


@pytest.fixture(autouse=True)
def single_threaded_torch():
    """Run torch on one thread: on models this small, further threads only spin."""
    num_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(num_threads)
