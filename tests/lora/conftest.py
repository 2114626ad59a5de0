"""Adapters that the tests of this directory share. Copy one before changing it."""

import shutil

import pytest

from tests.support.adapters import write_adapter


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """Three different adapters of the tiny llama."""
    return [write_adapter(tmp_path_factory.mktemp("adapter"), tiny(), seed) for seed in range(3)]


@pytest.fixture
def adapter(adapters, tmp_path):
    """A copy of the first adapter."""
    return shutil.copytree(adapters[0], tmp_path / "adapter")
