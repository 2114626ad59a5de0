"""The helper process that reads and checks adapters.

It is a process, so that it can be killed: a disk may stall, and a regular expression in a config
may never end, while it holds the GIL. It also keeps torch, which a pickle needs, out of the others.
"""

import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

from stoker import system
from stoker.adapters.files import find_adapter, stat_adapter
from stoker.adapters.limits import describe_lack_of_room
from stoker.adapters.packing import count_bytes, pack
from stoker.adapters.peft_config import read_peft_config
from stoker.adapters.peft_tensors import TensorMatcher
from stoker.adapters.protocol import AdapterRead, AdapterRefused, Progress, ReadAdapters
from stoker.checkpoint.tensors import StoredTensor, is_pickle, read_safetensors_header
from stoker.checks import short_repr
from stoker.errors import CheckpointError
from stoker.ipc.adapter_messages import PackedAdapter
from stoker.ipc.channel import Channel, ChannelClosed


class _Reader:
    """Does one job."""

    def __init__(self, channel: Channel[ReadAdapters]) -> None:
        self._channel = channel
        self._job = channel.receive()
        self._matcher = TensorMatcher(self._job.support, self._job.lora_config)

    def run(self) -> None:
        for path in self._job.paths:
            with open(system.create_anonymous_file("stoker-adapter"), "wb") as target:
                packed = self._read(path, target)
                target.flush()
                self._channel.send(AdapterRead(packed), [target.fileno()])

    def _read(self, path: str, target: IO[bytes]) -> PackedAdapter:
        config_path, weights_path = find_adapter(path, self._job.hub, self._before_download)
        self._report_progress()
        directory = str(config_path.parent)
        states = stat_adapter(directory)
        config = read_peft_config(config_path)
        changes = self._matcher.match(config, self._read_header(weights_path))
        self._check_fits(count_bytes(changes))
        with weights_path.open("rb") as source:
            packed = pack(changes, self._job.support, source, target, self._report_progress)
        if stat_adapter(directory) != states:
            raise CheckpointError(
                "Its files changed while they were read.", "Load it once it has been saved."
            )
        return packed

    def _read_header(self, path: Path) -> dict[str, StoredTensor]:
        if not is_pickle(path.name):
            return read_safetensors_header(path)
        from stoker.weights.pickles import read_pickle_header  # It imports torch.

        self._report_progress()
        return read_pickle_header(path)

    def _before_download(self, num_bytes: int) -> None:
        self._check_fits(num_bytes)
        self._channel.send(Progress(is_downloading=True))

    def _check_fits(self, num_bytes: int) -> None:
        if num_bytes > self._job.max_bytes:
            raise CheckpointError(describe_lack_of_room(num_bytes, self._job.max_bytes))

    def _report_progress(self) -> None:
        self._channel.send(Progress())


def main() -> None:
    """Take the fd of the channel and the parent's pid from the command line."""
    fd, parent = map(int, sys.argv[1:])
    system.die_with_parent(parent)
    system.set_process_name("stoker-adapter")
    system.prefer_oom_kill()
    channel = Channel[ReadAdapters](socket.socket(fileno=fd), ReadAdapters)
    with suppress(ChannelClosed):
        try:
            _Reader(channel).run()
            return
        except CheckpointError as error:
            reason = str(error)
        except OSError as error:
            reason = f"It cannot be read: {error}."
        except re.error as error:
            reason = f"Its config has a bad pattern, in {short_repr(error.pattern)}: {error.msg}."
        channel.send(AdapterRefused(reason.encode(errors="backslashreplace").decode()))


if __name__ == "__main__":
    main()
