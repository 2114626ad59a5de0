"""Helpers for tests that inject faults into a server, and watch its streams meanwhile."""

import json
import os
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.hooks import sitecustomize as marks
from tests.support.oracle import random_ids
from tests.support.server import wait_until

HARMLESS_TOKEN_IDS = list(range(marks.SEGFAULT))  # The token ids that cause no fault.
_SLOW_FILE = Path(tempfile.gettempdir(), f"stoker-tests-slow-steps-{os.getpid()}")


def slow_steps_env():
    """The environment of a server that obeys `slow_steps`, and has no other fault."""
    path = [str(Path(marks.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(path), "SLOW_FILE": str(_SLOW_FILE)}


def fault_hooks_env(**more):
    """The environment of a server whose workers load the fault hooks, with these variables too."""
    return slow_steps_env() | {"FAULT_MARKS": "1"} | more


@contextmanager
def slow_steps():
    """Delay every step in the block. A tiny model could finish a stream before a test's fault."""
    _SLOW_FILE.touch()
    try:
        yield
    finally:
        _SLOW_FILE.unlink()


@contextmanager
def frozen(process):
    """Stop a process for the length of the block."""
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        process.resume()


@contextmanager
def midstream(server, *bodies):
    """Start a stream for each body, and keep them all running until the block ends."""
    with slow_steps():
        streams = [Stream(server, body) for body in bodies]
        streams[-1].wait_started()
        yield streams


def varied_body(i, max_tokens=150):
    """The i-th of some completion bodies that use every setting which resubmission could lose."""
    extras = [
        {"temperature": 0},
        {"frequency_penalty": 0.4, "repetition_penalty": 1.2},
        {"n": 2, "top_k": 20},
        {"stop": ["zq", "the the"], "min_tokens": max_tokens - 20},
        {"echo": True},
    ]
    common = {"seed": i, "max_tokens": max_tokens, "logprobs": 2, "ignore_eos": True}
    prompt = {"prompt": random_ids(20 + 15 * i, i), "allowed_token_ids": HARMLESS_TOKEN_IDS}
    return prompt | common | extras[i % len(extras)]


class Stream(threading.Thread):
    """Reads one streamed completion in the background."""

    def __init__(self, server, body):
        super().__init__(daemon=True)
        self.choices = {}  # The chunks of each choice, by its index.
        self.errors = []
        self.num_keep_alives = 0  # SSE keep-alive comments.
        self.done = False
        self._connection, self._response = server.open_stream(**body)
        self.start()

    def run(self):
        with self._response:
            for line in self._response:
                if line.startswith(b":"):
                    self.num_keep_alives += 1
                elif line == b"data: [DONE]\n":
                    self.done = True
                elif line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        self.errors.append(event["error"])
                    for choice in event.get("choices", ()):
                        self.choices.setdefault(choice["index"], []).append(choice)
        self._connection.close()

    def wait_started(self):
        """Wait for the first chunk."""
        wait_until(lambda: self.choices)
        return self

    def wait_decoding(self):
        """Wait for the second chunk. By then a new worker could adopt the prompt's KV cache."""
        wait_until(lambda: len(self.choices.get(0, ())) > 1)

    def result(self):
        """Wait for the end of the stream, and return its choices and errors."""
        self.join(120)
        assert self.done
        return self.choices, self.errors


def stream_all(server, bodies):
    """Stream all the bodies at once, and return the result of each."""
    return [stream.result() for stream in [Stream(server, body) for body in bodies]]
