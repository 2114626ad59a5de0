"""Makes a server's model misbehave. A test puts this folder on the server's PYTHONPATH.

A step that computes one of the marked token ids does what the id says. FAULT_FILE names a file
whose existence makes every step raise. A rank skips a step for a file with its number in
SKIP_FOLDER. SIMULATED_CARD puts one of tests/support/cards.py in place of any accelerator.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

SEGFAULT, RAISE, HANG, MINUS_ONE, SLOW, GREEDY, STUCK = range(560, 567)


def install():
    import torch

    from stoker.messages import Picture
    from stoker.ops.interface import Drawn
    from stoker.replica.replica import Replica
    from stoker.replica.runner import Runner
    from stoker.replica.sampler import Sampler

    run, sample, forward = Replica._start, Sampler.sample, Runner._forward
    take = Replica.take

    def faulty_take(self, message):
        if STUCK in getattr(message, "tokens", ()):  # It waits for a picture that nothing encodes.
            at = message.tokens.index(STUCK)
            message.pictures = [Picture(at, at + 1, b"", b"")]
        take(self, message)

    def faulty_run(self, spans, **options):
        tokens = {token for s in spans for token in s.sequence.tokens[s.start : s.stop]}
        if SEGFAULT in tokens:
            ctypes.string_at(0)
        if RAISE in tokens or os.path.exists(os.environ.get("FAULT_FILE", "")):
            raise TypeError("linear() got a tuple")
        if GREEDY in tokens and sum(s.stop - s.start for s in spans) > 64:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if HANG in tokens:
            time.sleep(3600)
        deadline = time.monotonic() + 4
        while SLOW in tokens and time.monotonic() < deadline:
            self._runner.hidden(spans)  # Only the kernels themselves show that this is alive.
        return run(self, spans, **options)

    def faulty_sample(self, logits, requests, draws):
        tokens, wait = sample(self, logits, requests, draws)
        marked = [MINUS_ONE in request.tokens for request in requests]

        def choices():
            return [(-1, None) if bad else each for bad, each in zip(marked, wait(), strict=True)]

        return Drawn(tokens, choices)

    def faulty_forward(self, order, *more):
        rank = self.model.share.place.rank
        if skip := [*Path(os.environ.get("SKIP_FOLDER", "/nowhere")).glob(str(rank))]:
            skip[0].unlink()
            return self._handed
        return forward(self, order, *more)

    Replica._start, Sampler.sample, Runner._forward = faulty_run, faulty_sample, faulty_forward
    Replica.take = faulty_take


if "stoker.replica.process" in sys.orig_argv:
    install()
    if sharing := os.environ.get("SIMULATED_CARD"):
        sys.path.append(str(Path(__file__).parents[3]))
        from tests.support import cards

        cards.simulate(setattr, sharing)
