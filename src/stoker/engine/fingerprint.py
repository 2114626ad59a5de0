"""The `system_fingerprint` of replies."""

from stoker import __version__
from stoker.config import Config
from stoker.control import Attach


def system_fingerprint(config: Config, worker: Attach | None) -> str:
    return f"stoker-{__version__}{worker.fingerprint if worker else ''}"
