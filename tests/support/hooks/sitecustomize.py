"""Injects faults into a server's workers. A test puts this directory on the server's PYTHONPATH.

These variables choose them:

- SLOW_FILE names a file whose existence makes every step slow.
- TRANSFER_PAUSE_FILE names a file whose existence stops a KV transfer after its first blocks. The
  prefill server then writes to that file.
- FAULT_MARKS gives a step that computes one of the marked token ids below that fault. The rest of
  this list needs it.
- FAULT_FILE names a file whose existence makes every step raise.
- SKIP_DIR names a directory. A rank skips one forward pass for a file there named by its number.
- OVERWRITE_DIR names another. For a file there, a rank overwrites its KV cache, and then has the
  fault of the marked token id that is in the file.
- SIMULATED_GPU puts a simulated device in place of any accelerator.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

SEGFAULT, RAISE, HANG, INVALID_TOKEN, SLOW, OUT_OF_MEMORY, STUCK = range(560, 567)
SLOW_SECONDS = 4
STEP_DELAY_SECONDS = 0.05


def install_step_delay(slow_file):
    from stoker.worker.model_runner import ModelRunner
    from stoker.worker.pooling.text_runner import TextRunner

    def delayed(execute_model):
        def delayed_execute_model(*arguments, **keywords):
            if os.path.exists(slow_file):
                time.sleep(STEP_DELAY_SECONDS)
            return execute_model(*arguments, **keywords)

        return delayed_execute_model

    for runner in ModelRunner, TextRunner:
        runner.execute_model = delayed(runner.execute_model)


def install_transfer_pause(pause_file):
    from stoker.kv_store.transfer.wire import HIT_END, FrameStream

    send = FrameStream.send

    def pausing_send(self, payload):
        send(self, payload)
        if len(payload) > HIT_END.size and pause_file.exists():
            pause_file.write_text("paused")
            while pause_file.exists():
                time.sleep(STEP_DELAY_SECONDS)

    FrameStream.send = pausing_send


def raise_marked_fault(token_ids):
    """Fail as the marked tokens among those of a step say."""
    import torch

    if SEGFAULT in token_ids:
        ctypes.string_at(0)
    if RAISE in token_ids or os.path.exists(os.environ.get("FAULT_FILE", "")):
        raise TypeError("linear() got a tuple")
    if OUT_OF_MEMORY in token_ids and len(token_ids) > 64:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    if HANG in token_ids:
        time.sleep(3600)


def install_faults():
    from stoker.ipc.engine_messages import EngineCoreRequest, MultiModalItem
    from stoker.ops.interface import SamplerOutput
    from stoker.scheduler.output import SchedulerOutput
    from stoker.worker.engine_core import EngineCore
    from stoker.worker.forward_runner import ForwardRunner
    from stoker.worker.model_runner import ModelRunner
    from stoker.worker.pooling.text_runner import TextRunner

    add_request = EngineCore.add_request
    execute_model = ModelRunner.execute_model
    sample = ModelRunner._sample
    forward = ForwardRunner._forward
    execute_texts = TextRunner.execute_model

    def faulty_add_request(self: EngineCore, request: EngineCoreRequest):
        if STUCK in request.all_token_ids:  # It waits for an image that nothing encodes.
            position = request.all_token_ids.index(STUCK)
            request.mm_items = [MultiModalItem(position, position + 1, b"", {})]
        add_request(self, request)

    def faulty_execute_model(self: ModelRunner, batch: SchedulerOutput, previous=None):
        token_ids = batch.tokens.token_ids
        raise_marked_fault(token_ids)
        deadline = time.monotonic() + SLOW_SECONDS
        while SLOW in token_ids and time.monotonic() < deadline:
            self.forward.launch(batch.tokens)()  # Only the kernels show that the worker is alive.
        return execute_model(self, batch, previous)

    def faulty_execute_texts(self: TextRunner, texts):
        raise_marked_fault([token_id for text in texts for token_id in text.token_ids])
        return execute_texts(self, texts)

    def faulty_sample(self: ModelRunner, logits, states, metadata):
        token_ids, wait = sample(self, logits, states, metadata)
        marked = [INVALID_TOKEN in state.token_ids for state in states]

        def faulty_wait():
            return [(-1, None) if bad else each for bad, each in zip(marked, wait(), strict=True)]

        return SamplerOutput(token_ids, faulty_wait)

    def faulty_forward(self: ForwardRunner, command, *more):
        rank = str(self.model.parallel_state.rank_info.rank)
        order = Path(os.environ.get("OVERWRITE_DIR", "/nowhere"), rank)
        if order.exists() and (mark := order.read_text()):
            order.unlink()
            self._kv_memory._bytes.fill_(0x3F)  # A plausible value in every type.
            raise_marked_fault([int(mark)])
        marker = Path(os.environ.get("SKIP_DIR", "/nowhere"), rank)
        if marker.exists():
            marker.unlink()
            return self._stage_input
        return forward(self, command, *more)

    EngineCore.add_request = faulty_add_request
    ModelRunner.execute_model = faulty_execute_model
    TextRunner.execute_model = faulty_execute_texts
    ModelRunner._sample = faulty_sample
    ForwardRunner._forward = faulty_forward


if "stoker.kv_store.process" in sys.orig_argv and os.environ.get("TRANSFER_PAUSE_FILE"):
    install_transfer_pause(Path(os.environ["TRANSFER_PAUSE_FILE"]))
if "stoker.worker.weight_holder" in sys.orig_argv:
    install_step_delay(os.environ["SLOW_FILE"])
    if os.environ.get("FAULT_MARKS"):
        install_faults()
    if sharing := os.environ.get("SIMULATED_GPU"):
        sys.path.append(str(Path(__file__).parents[3]))
        from tests.support import simulated_gpu

        simulated_gpu.simulate(setattr, sharing)
