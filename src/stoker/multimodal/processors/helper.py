"""The image helper: a process that decodes images and runs transformers' processor on them.

That code imports torch, holds the GIL, and takes whatever time and memory its options ask for. So
it runs apart from the API server, under limits that the kernel enforces.
"""

import hashlib
import os
import re
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from stoker import system
from stoker.checkpoint.checksums import verify_after_reading
from stoker.checkpoint.hf_processor import HfProcessor
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.palette import pack_arrays
from stoker.multimodal.image.decoding import decode
from stoker.multimodal.inputs import InvalidImage, ProcessedImage, ProcessedItem
from stoker.multimodal.processors.transformers import (
    MAX_CPU_SECONDS,
    MAX_MEMORY_BYTES,
    HelperReply,
    HelperRequest,
    HelperSettings,
)

# Far above any normalized pixel, and low enough that a tower's sums of squares stay finite.
MAX_PIXEL_VALUE = 1e6


def process(
    processor: HfProcessor, request: HelperRequest, settings: HelperSettings
) -> ProcessedImage:
    """Turn a file into one item, or raise InvalidImage."""
    support = settings.support
    image = decode(request.data)
    try:
        output = processor(processor.marker, [image], msgspec.json.decode(request.options))
    except MemoryError:
        raise
    except Exception as error:  # Processors raise nearly every type of exception.
        problem = " ".join(str(error).split())[:200].rstrip(".")
        raise InvalidImage(f"is refused by the model's processor: {problem}.") from None

    token = support.token_text
    runs = re.compile(f"(?:{re.escape(token)})+")
    run_lengths = tuple(len(run) // len(token) for run in runs.findall(output.text))
    if not run_lengths:
        raise InvalidImage("is too small for the model's processor.")
    num_tokens = output.text_inputs["input_ids"].numel()
    num_values = sum(each.numel() for each in output.image_inputs.values())
    if num_tokens > support.max_item_tokens or num_values > support.max_item_values:
        raise InvalidImage(
            f"would become {num_tokens:,} tokens and {num_values:,} values, and the server takes "
            f"at most {support.max_item_tokens:,} and {support.max_item_values:,}. Ask for less "
            "in mm_processor_kwargs, or give the server the same --mm-processor-kwargs."
        )
    for values in output.image_inputs.values():
        if values.is_floating_point() and not (values.abs() <= MAX_PIXEL_VALUE).all():
            raise InvalidImage(
                "would have pixel values that are out of range. Check rescale_factor, image_mean "
                "and image_std in mm_processor_kwargs."
            )
    arrays = pack_arrays({name: each.numpy() for name, each in output.image_inputs.items()})
    digest = hashlib.sha256(msgspec.msgpack.encode([arrays, run_lengths], order="sorted")).digest()
    text = runs.sub(lambda _: token, output.text)
    return ProcessedImage(text, (ProcessedItem(digest, arrays, run_lengths),))


def main(fd: int, parent_pid: int) -> None:
    system.die_with_parent(parent_pid)
    system.set_process_name("stoker-images")
    system.prefer_oom_kill()
    system.release_large_blocks_when_freed()
    messages = HelperSettings | HelperRequest
    channel = Channel[HelperSettings | HelperRequest](socket.socket(fileno=fd), messages)
    settings = channel.receive()
    assert isinstance(settings, HelperSettings), settings
    with verify_after_reading(settings.checksums):
        processor = HfProcessor(Path(settings.directory))
    max_bytes = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES
    with suppress(ValueError):  # It has inherited a lower limit.
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    while isinstance(request := channel.receive(), HelperRequest):
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # Its signal ends the process.
        try:
            reply = HelperReply(process(processor, request, settings))
        except InvalidImage as error:
            reply = HelperReply(problem=str(error))
        except MemoryError:
            reply = HelperReply(problem=f"takes over {MAX_MEMORY_BYTES >> 30} GiB to preprocess.")
        channel.send(reply)
        del request, reply


if __name__ == "__main__":
    with suppress(ChannelClosed):
        main(int(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)
