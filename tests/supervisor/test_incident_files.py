"""Incident files keep their format, are rotated, and never hold up the supervisor."""

import json
import threading
from contextlib import closing

import pytest

from stoker import __version__
from stoker.ipc.control_messages import InFlightRange, ProcessFailure, RecoveryReport
from stoker.ipc.model_info import KVCacheGroupPlan, MemoryPlan
from stoker.supervisor import incident_files
from stoker.supervisor.failure import FailureReporter
from tests.support.server import wait_until

FAILURE = ProcessFailure(
    role="API server",
    rank=None,
    pid=77,
    kind="hang",
    description="made no progress for 60 s",
    phase="serving",
    in_flight=[InFlightRange(5, 16, 32)],
    stack="a stack",
    waiting_ranks=[1],
)
PLAN = MemoryPlan(
    device="cpu",
    dtype="float32",
    quantization=None,
    cache_dtype="float32",
    num_parameters=1,
    memory_bytes=2,
    weight_bytes=3,
    activation_bytes=4,
    runtime_bytes=5,
    block_size=6,
    kv_cache_groups=[
        KVCacheGroupPlan(sliding_window=7, block_bytes=8, num_blocks=9, blocks_per_request=10)
    ],
    max_model_len=11,
    max_num_batched_tokens=12,
)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "stoker" / "incidents"


@pytest.fixture
def reporter(directory):
    reporter = FailureReporter()
    with closing(reporter.incident_writer):
        yield reporter


def report(reporter, directory, recovery=None):
    """Report FAILURE, and return the incident file once it is written."""
    text = reporter.report(FAILURE, recovery, "an outcome")
    assert text.startswith("The API server (pid 77) made no progress")
    path = directory / text.rpartition("/")[2]
    wait_until(path.exists)
    return path


def test_version_1_has_these_keys_and_values(reporter, directory):
    reporter.plan = PLAN
    incident = json.loads(
        report(reporter, directory, RecoveryReport(3, 2, True, False, True)).read_text()
    )

    assert incident.pop("time").endswith("Z")
    assert incident == {
        "format_version": 1,
        "stoker_version": __version__,
        "failure": {
            "role": "front",
            "rank": None,
            "pid": 77,
            "kind": "hang",
            "what": "made no progress for 60 s",
            "phase": "serving",
            "in_flight": [{"id": 5, "start": 16, "stop": 32}],
            "stack": "a stack",
            "machine": None,
            "waiting": [1],
        },
        "requests": {
            "type": "Judged",
            "resumed": 3,
            "suspects": 2,
            "convicted": True,
            "advanced": False,
            "narrowed": True,
        },
        "outcome": "an outcome",
        "plan": {
            "device": "cpu",
            "dtype": "float32",
            "quantization": None,
            "cache_dtype": "float32",
            "parameters": 1,
            "memory": 2,
            "weights": 3,
            "activations": 4,
            "runtime": 5,
            "block_size": 6,
            "pools": [
                {
                    "window": 7,
                    "chunked": False,
                    "recurrent": False,
                    "unit_bytes": 8,
                    "units": 9,
                    "request_units": 10,
                }
            ],
            "max_len": 11,
            "step_tokens": 12,
        },
    }


def test_only_the_newest_twenty_are_kept(reporter, directory):
    paths = [report(reporter, directory) for _ in range(22)]
    wait_until(lambda: sorted(directory.iterdir()) == paths[2:])


def test_a_stalled_disk_blocks_no_report_and_the_excess_is_counted(reporter, monkeypatch):
    stalled, released, written = threading.Event(), threading.Event(), []

    def stall(path, _):
        stalled.set()
        released.wait()
        written.append(path)

    monkeypatch.setattr(incident_files, "_write", stall)
    reporter.report(FAILURE, None, "an outcome")
    stalled.wait()
    reports = [reporter.report(FAILURE, None, "an outcome") for _ in range(22)]
    released.set()

    assert ["Incident file: none" in text for text in reports] == [False] * 20 + [True] * 2
    assert reporter.incident_writer.num_dropped == 2
    wait_until(lambda: len(written) == 21)
