"""`stoker store prune` takes no size or age without its unit."""

import pytest

from stoker.cli.main import main
from stoker.kv_store.directory import ROOT_NAME


def prune(directory, *flags):
    (directory / ROOT_NAME).mkdir()
    return main(["store", "prune", str(directory), *flags])


@pytest.mark.parametrize("size", ["100", " 100 ", "1_000", "+5", "0.5", "1e9", "100i", "100iB", ""])
def test_a_size_needs_a_unit(tmp_path, capsys, size):
    assert prune(tmp_path, "--size", size) == 2
    assert "a number and a unit" in capsys.readouterr().err


@pytest.mark.parametrize("age", ["7", "0", "1M", ""])
def test_an_age_needs_a_unit(tmp_path, capsys, age):
    assert prune(tmp_path, "--older-than", age) == 2
    assert "s, m (minutes), h or d" in capsys.readouterr().err


@pytest.mark.parametrize("size", ["100G", "100GB", "100GiB", "1.5t", "4096B", "0"])
def test_a_size_with_a_unit_is_taken(tmp_path, size):
    assert prune(tmp_path, "--size", size) == 0
