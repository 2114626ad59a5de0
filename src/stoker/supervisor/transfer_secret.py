"""The KV transfer secret that is kept for the user on this machine, for servers with no API key."""

import os
import re
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from stoker.config import Secret
from stoker.errors import StokerError
from stoker.supervisor.incident_files import state_directory

_LABEL = "stoker-kv-transfer-secret-v1"
_CONTENT = re.compile(rf"\s*{_LABEL} ([0-9a-f]{{64}})\s*")
_MAX_BYTES = 4096
_OR_SET_IT = "Or give every server the same STOKER_KV_TRANSFER_SECRET."


def secret_path() -> Path:
    return state_directory() / "kv-transfer-secret"


def read_or_create_secret(path: Path) -> Secret:
    """Read the secret, after creating it if there is none. Raises StokerError."""
    try:
        if not os.path.lexists(path):
            _create(path)
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            content = file.read(_MAX_BYTES) if stat.S_ISREG(status.st_mode) else b""
    except OSError as error:
        raise StokerError(
            f"The KV transfer secret {path} cannot be created or read: {error.strerror}.",
            f"Set XDG_STATE_HOME to a directory of your own. {_OR_SET_IT}",
        ) from None
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise StokerError(
            f"The KV transfer secret {path} is another user's, or is open to others.",
            f"It must be yours, with mode 600. {_OR_SET_IT}",
        )
    if not (match := _CONTENT.fullmatch(content.decode("utf-8-sig", errors="replace"))):
        raise StokerError(
            f"The KV transfer secret {path} is damaged, or is from a later version of Stoker.",
            f"Delete it and restart every server that uses it. {_OR_SET_IT}",
        )
    return Secret(match[1])


def _create(path: Path) -> None:
    """Link a complete file into place. Of servers that start together, the first one wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as file:  # With mode 600.
        file.write(f"{_LABEL} {secrets.token_hex(32)}\n")
        file.flush()
        os.fsync(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)
