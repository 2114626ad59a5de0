"""Settings for the whole test session, and the checkpoints and servers that its tests share."""

import gc
import os
import signal
from functools import cache

import pytest
from hypothesis import settings

from tests.support import script
from tests.support.real_models import find_real_model
from tests.support.server import Server

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Only `make gpu-check` uses an accelerator. Triton reads its variable when it is first imported.
if not os.environ.get("ON_GPU"):
    os.environ.update(CUDA_VISIBLE_DEVICES="", ASCEND_RT_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
# Keep `torch.cuda.is_available` from initializing the driver, which no later fork could then use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

# Tests run offline. Only `find_real_model` may download, in a subprocess, what is not cached.
# The caller's setting is kept in a variable, as xdist's workers inherit the changed environment.
os.environ.setdefault("CALLER_HF_HUB_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "0"))
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

# A shell starts background jobs with Ctrl-C ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_addoption(parser):
    parser.addoption(
        "--record-digests",
        action="store_true",
        help="Rewrite tests/surface/digests.json from what the server computes",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Import the tests with the garbage collector off, and then freeze what they imported.

    Otherwise each full garbage collection would walk all of torch and transformers.
    """
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports what is not collected at exit as a leak.


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function from a family to its tiny checkpoint's directory. Copy that before changing it."""
    from tests.support import tiny, traced

    def write(family="llama"):
        writer = tiny if family in tiny.FAMILIES else traced
        return writer.write_checkpoint(tmp_path_factory.mktemp(family), family)

    return cache(write)


@pytest.fixture(scope="session")
def server(tiny):
    """A server of the tiny llama, shared by tests that leave it as they found it."""
    with Server(tiny(), "--max-model-len", 1024, "--enable-prompt-tokens-details") as running:
        yield running


@pytest.fixture(scope="session")
def real_model():
    """The directory of a small model with trained weights."""
    return find_real_model(REAL_MODEL)


@pytest.fixture(scope="session")
def real_server(real_model):
    """A shared server of the model with trained weights."""
    with Server(REAL_MODEL, "--max-model-len", 2048) as running:
        yield running


@pytest.fixture(scope="session")
def agent_server(tiny):
    """A shared server of the tiny llama with tool calls, reasoning and an API key."""
    with Server(tiny(), *script.FLAGS) as running:
        yield running
