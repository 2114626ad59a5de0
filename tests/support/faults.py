"""Servers that misbehave on demand, and streams to watch while they do."""

import json
import os
import threading
from pathlib import Path

from tests.support.hooks import sitecustomize as marks
from tests.support.oracle import random_ids
from tests.support.server import wait_until

UNMARKED = list(range(marks.SEGFAULT))


def hooked(**more):
    path = [str(Path(marks.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(path)} | more


def varied(i, max_tokens=150):
    """Between them, these use everything that a replay could lose."""
    extras = [
        {"temperature": 0},
        {"frequency_penalty": 0.4, "repetition_penalty": 1.2},
        {"n": 2, "top_k": 20},
        {"stop": ["zq", "the the"], "min_tokens": max_tokens - 20},
        {"echo": True},
    ]
    common = {"seed": i, "max_tokens": max_tokens, "logprobs": 2, "ignore_eos": True}
    prompt = {"prompt": random_ids(20 + 15 * i, i), "allowed_token_ids": UNMARKED}
    return prompt | common | extras[i % len(extras)]


class Stream(threading.Thread):
    def __init__(self, server, body):
        super().__init__(daemon=True)
        self.choices, self.errors, self.heartbeats, self.done = {}, [], 0, False
        self._connection, self._response = server.open_stream(**body)
        self.start()

    def run(self):
        with self._response:
            for line in self._response:
                self.heartbeats += line.startswith(b":")
                self.done |= line == b"data: [DONE]\n"
                event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
                self.errors += [event["error"]] if "error" in event else []
                for choice in event.get("choices", ()):
                    self.choices.setdefault(choice["index"], []).append(choice)
        self._connection.close()

    def started(self):
        wait_until(lambda: self.choices)
        return self

    def result(self):
        self.join(120)
        assert self.done
        return self.choices, self.errors


def run_all(server, bodies):
    return [stream.result() for stream in [Stream(server, body) for body in bodies]]
