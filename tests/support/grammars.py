"""Grammars that are too expensive to run, and tools for tests of the grammar helper processes."""

import json
import resource
from contextlib import contextmanager

import psutil

_AMBIGUOUS = f"s: {' | '.join('s ' * n for n in range(2, 9))} | /./\n"
SPINNING = f"start: s\n{_AMBIGUOUS}"  # Each bitmask takes longer than the last.
EXPLODING = f"start: /[ab]{{20}}/ s\n{_AMBIGUOUS}"  # The same, but only after its trial run.

_WIDE = {"properties": {f"k{i}": {"type": "string", "pattern": f"a{i}.*"} for i in range(12000)}}
SLOW_TO_COMPILE = f"start: %json {json.dumps(_WIDE)}\n"


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def no_free_descriptors():
    """Make every attempt to open a file descriptor in this process fail."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
