"""Runs `snapshot_download` in a child process.

Its threads cannot be cancelled, and Python waits for them at exit. In the server's own process,
Ctrl-C would wait for a download of many gigabytes to end.
"""

import glob
import logging
import os
import re
import subprocess
import sys
from typing import Any

import msgspec
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from stoker import system
from stoker.logs import printable
from stoker.progress import Advance

log = logging.getLogger(__name__)

PARALLEL_FILES = 4
_REASON_CHARACTERS = 300
# A password in the endpoint's address, the signature of a link, and a token.
_SECRETS = re.compile(r"(?<=//)[^/\s]*@|(?<=\S)\?[^\s'\"]+|(?<=Bearer )\S+")


class Request(msgspec.Struct):
    name: str
    commit: str
    files: list[str]
    cache_dir: str | None
    token: str | None


class Failure(msgspec.Struct):
    kind: str  # The name of the exception's class.
    reason: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(type(error).__name__, _one_line(str(error)))


class SilentBar(tqdm):
    """For the hub's client, which would otherwise draw its own."""

    monitor_interval = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def download(request: Request, advance: Advance) -> Failure | None:
    """Calls `advance` with each count of bytes that is written."""
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
    pipe, failure = subprocess.PIPE, None
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
    ) as child:
        assert child.stdin
        assert child.stdout
        try:
            child.stdin.write(msgspec.json.encode(request))
            child.stdin.close()
            for line in child.stdout:
                try:
                    event = msgspec.json.decode(line, type=int | Failure)
                except (msgspec.DecodeError, UnicodeDecodeError):  # The client's own warnings.
                    log.warning("%s", _one_line(line.decode(errors="replace")))
                    continue
                if isinstance(event, Failure):
                    failure = event
                else:
                    advance(event)
            status = child.wait()
        finally:
            child.kill()
    if status and not failure:
        return Failure("ChildProcessError", f"the download ended with status {status}")
    return failure


def _one_line(text: str) -> str:
    return printable(" ".join(_SECRETS.sub("", text).split())[:_REASON_CHARACTERS])


def _report(event: int | Failure) -> None:
    os.write(1, msgspec.json.encode(event) + b"\n")  # One write, since several threads report.


class _ReportingBar(SilentBar):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # The client has two more bars: one counts files, and one the same bytes in transit.
        self._counts = options.get("name") == "huggingface_hub.snapshot_download"

    def update(self, n: float | None = 1) -> None:
        if self._counts and n:
            _report(int(n))


def main() -> None:
    system.die_with_parent(int(sys.argv[1]))
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=Request)
    try:
        snapshot_download(
            request.name,
            revision=request.commit,
            cache_dir=request.cache_dir,
            token=request.token,
            allow_patterns=[glob.escape(file) for file in request.files],
            max_workers=PARALLEL_FILES,
            tqdm_class=_ReportingBar,
        )
    except Exception as error:  # The client lets its HTTP library's own errors through.
        _report(Failure.of(error))


if __name__ == "__main__":
    main()
