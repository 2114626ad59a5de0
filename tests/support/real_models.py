"""Finds models with trained weights in the Hugging Face cache, and downloads those not in it."""

import os
import subprocess
import sys
from pathlib import Path

DOWNLOAD_SCRIPT = """
import sys
from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig
print(find_model(ModelConfig(name=sys.argv[1])))
"""


def find_real_model(name) -> Path:
    """The model's directory. Tests run offline, so a subprocess does any download."""
    from stoker.checkpoint.source import find_model
    from stoker.config import ModelConfig
    from stoker.errors import CheckpointError

    try:
        return find_model(ModelConfig(name=name))
    except CheckpointError:
        environment = os.environ | {"HF_HUB_OFFLINE": os.environ["CALLER_HF_HUB_OFFLINE"]}
        command = [sys.executable, "-c", DOWNLOAD_SCRIPT, name]
        return Path(subprocess.check_output(command, env=environment, text=True).strip())
