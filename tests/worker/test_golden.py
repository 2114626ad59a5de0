"""Computed bits may change only with a version number, or a KV store would serve stale blocks."""

import shutil
from pathlib import Path

import pytest

import stoker.ops
from stoker.ops import _kernels
from stoker.ops.cpu.rowwise import CpuRowwise
from stoker.worker.kv_connector.layout import StoreLayout
from tests.support import golden

DEFAULT_ISA = _kernels.supported_isas()[0]
ADVICE = (
    "If that is intended, raise the version number that docs/models.md names for it. "
    f"Then run `{golden.COMMAND}`."
)


def mismatches(checks):
    recorded = golden.read()
    found = {name: f"{compute()} with {versions}" for name, (versions, compute) in checks.items()}
    return [
        f"{name} is {now}, and was {recorded.get(name)}"
        for name, now in found.items()
        if now != recorded.get(name)
    ]


@pytest.mark.parametrize(
    "isa",
    [
        isa if isa == DEFAULT_ISA else pytest.param(isa, marks=pytest.mark.full)
        for isa in golden.ISAS
    ],
)
def test_every_family_matches_the_digest_recorded_for_its_version_numbers(isa):
    if reason := golden.cannot_run(isa):
        pytest.skip(reason)
    wrong = mismatches(golden.cpu_checks(isa))
    assert not wrong, "\n".join([*wrong, ADVICE])


def test_reference_and_triton_sources_match_their_recorded_digests():
    pytest.importorskip("triton")
    wrong = mismatches(golden.source_checks())
    advice = f"If no cached bit can have changed, run `{golden.COMMAND} --same-bits`."
    assert not wrong, "\n".join([*wrong, advice, "If one can, raise `numerics_version` first."])


def test_one_rounding_or_another_order_of_layers_changes_the_digest(monkeypatch):
    digests = {golden.blocks_digest("portable", "llama")}
    norm = CpuRowwise.rms_norm
    memories = StoreLayout._cache_tensors
    with monkeypatch.context() as patch:
        patch.setattr(CpuRowwise, "rms_norm", lambda *a: norm(*a).mul_(1 + 2**-23))
        digests.add(golden.blocks_digest("portable", "llama"))
    monkeypatch.setattr(StoreLayout, "_cache_tensors", lambda *a: memories(*a)[::-1])
    digests.add(golden.blocks_digest("portable", "llama"))
    assert len(digests) == 3


def test_the_digest_of_a_back_ends_source_follows_code_and_not_comments(tmp_path):
    original = Path(stoker.ops.__file__).parent
    for name in golden.SOURCES["triton"]:
        shutil.copytree(original / name, tmp_path / name)
    path = tmp_path / "gpu/kernels/rowwise.py"
    before = golden.source_digest("triton")
    path.write_text("# A comment.\n" + path.read_text().replace('"""', '"""More. ', 1))
    assert golden.source_digest("triton", tmp_path) == before
    path.write_text(path.read_text().replace(" + ", " - ", 1))
    assert golden.source_digest("triton", tmp_path) != before
