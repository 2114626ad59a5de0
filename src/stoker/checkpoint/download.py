"""Downloads files from the hub by running `snapshot_download` in a child process.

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
from stoker.logs import escape_control_chars
from stoker.progress import Advance

log = logging.getLogger(__name__)

PARALLEL_FILES = 4
_MAX_REASON_CHARACTERS = 300
# Matches a password in the endpoint's URL, a signed URL's query, and a bearer token.
_SECRETS = re.compile(r"(?<=//)[^/\s]*@|(?<=\S)\?[^\s'\"]+|(?<=Bearer )\S+")


class DownloadRequest(msgspec.Struct):
    """The files to download. It is sent on standard input, which keeps the token out of `ps`."""

    name: str
    commit: str
    files: list[str]
    cache_dir: str | None
    token: str | None


class HubFailure(msgspec.Struct):
    """An error from huggingface_hub, reduced to one line without secrets."""

    error_type: str  # The name of the exception's class.
    reason: str

    @classmethod
    def from_exception(cls, error: BaseException) -> "HubFailure":
        return cls(type(error).__name__, _sanitize(str(error)))


class SilentBar(tqdm):
    """A progress bar that draws nothing, to replace huggingface_hub's own."""

    monitor_interval = 0

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def download(request: DownloadRequest, advance: Advance) -> HubFailure | None:
    """Download the files, and call `advance` with each count of bytes. None means success."""
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid())]
    failure = None
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as child:
        assert child.stdin
        assert child.stdout
        try:
            child.stdin.write(msgspec.json.encode(request))
            child.stdin.close()
            for line in child.stdout:
                try:
                    event = msgspec.json.decode(line, type=int | HubFailure)
                except (msgspec.DecodeError, UnicodeDecodeError):  # A warning of the library.
                    log.warning("%s", _sanitize(line.decode(errors="replace")))
                    continue
                if isinstance(event, HubFailure):
                    failure = event
                else:
                    advance(event)
            status = child.wait()
        finally:
            child.kill()
    if status and not failure:
        return HubFailure("ChildProcessError", f"the download ended with status {status}")
    return failure


def _sanitize(text: str) -> str:
    """Remove secrets and control characters, and shorten the text to one line for the log."""
    return escape_control_chars(" ".join(_SECRETS.sub("", text).split())[:_MAX_REASON_CHARACTERS])


def _send_event(event: int | HubFailure) -> None:
    os.write(1, msgspec.json.encode(event) + b"\n")  # One write, since several threads report.


class _ReportingBar(SilentBar):
    """Sends the download's progress to the parent process."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        # huggingface_hub makes two other bars, for files and for the same bytes in transit.
        self._counts_bytes = options.get("name") == "huggingface_hub.snapshot_download"

    def update(self, n: float | None = 1) -> None:
        if self._counts_bytes and n:
            _send_event(int(n))


def main() -> None:
    """The child process: download what standard input asks for, and report on standard output."""
    system.die_with_parent(int(sys.argv[1]))
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=DownloadRequest)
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
    except Exception as error:  # huggingface_hub lets its HTTP library's errors through.
        _send_event(HubFailure.from_exception(error))


if __name__ == "__main__":
    main()
