import gc
import os
import signal
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import script
from tests.support.server import Server

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# Only `make gpu-check` uses an accelerator. Triton reads its variable when it is first imported.
if not os.environ.get("ON_GPU"):
    os.environ.update(CUDA_VISIBLE_DEVICES="", ASCEND_RT_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
# Or `torch.cuda.is_available` would start the driver, and no later fork could use it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

# Tests ask no hub. Only `real_model` may, from a child, and only while its model is not cached.
ONLINE = dict(os.environ)
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

# A shell starts background jobs with Ctrl-C ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOWNLOAD = f"""
from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig
print(find_model(ModelConfig(name="{REAL_MODEL}")))
"""


def pytest_addoption(parser):
    parser.addoption(
        "--record-digests",
        action="store_true",
        help="Rewrite tests/surface/digests.json from what the server computes",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Or every full collection would walk all of torch and transformers."""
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
    """The folder of a family's tiny checkpoint. Copy it before changing it."""
    from tests.support.tiny import write_checkpoint

    return cache(lambda family="llama": write_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def server(tiny):
    """The tiny llama, for tests that leave it as they found it."""
    with Server(tiny(), "--max-model-len", 1024, "--enable-prompt-tokens-details") as running:
        yield running


@pytest.fixture(scope="session")
def real_model():
    from stoker.checkpoint.source import find_model
    from stoker.config import ModelConfig
    from stoker.errors import CheckpointError

    try:
        return find_model(ModelConfig(name=REAL_MODEL))
    except CheckpointError:
        environment = ONLINE | {"HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", DOWNLOAD]
        return Path(subprocess.check_output(command, env=environment, text=True).strip())


@pytest.fixture(scope="session")
def real_server(real_model):
    with Server(REAL_MODEL, "--max-model-len", 2048) as running:
        yield running


@pytest.fixture(scope="session")
def agent_server(tiny):
    """The tiny llama with tools, reasoning and a key."""
    with Server(tiny(), *script.FLAGS) as running:
        yield running
