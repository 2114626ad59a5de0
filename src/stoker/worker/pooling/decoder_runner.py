"""The model runner of a decoder that pools: it computes no logits, and samples nothing."""

import torch
from torch import Tensor

from stoker.models.pooling.interfaces import Pooler
from stoker.scheduler.output import SchedulerOutput
from stoker.worker.forward_runner import ForwardRunner
from stoker.worker.model_runner import ModelRunner, PendingStep
from stoker.worker.pooling.results import find_not_finite
from stoker.worker.request_state import RequestState
from stoker.worker.structured_output import StructuredOutputManager


class PoolingModelRunner(ModelRunner):
    """Pools each sequence in the step that computes its last token.

    If the pooler reads every token, the hidden states of earlier chunks wait on the host. They go
    with the sequence's KV cache when it is preempted, so the cache's size bounds them too.
    """

    def __init__(self, forward: ForwardRunner, pooler: Pooler) -> None:
        super().__init__(forward, None, StructuredOutputManager(), "raw_logprobs")
        self._pooler = pooler
        self.gathered: dict[int, Tensor] = {}  # By request id, with a row for each token.

    def sample_tokens(self, step: PendingStep, stops: list[int]) -> None:
        """Pool in place of sampling. A row that the scheduler has trimmed is dropped whole."""
        hidden_states = step.finish_forward()
        tokens = step.batch.tokens
        lengths = [stop - start for start, stop in zip(tokens.starts, tokens.stops, strict=True)]
        rows, runs, params = [], [], []
        for row, chunk in enumerate(hidden_states.split(lengths)):
            state, start, stop = step.states[row], tokens.starts[row], stops[row]
            assert state.pooling
            if stop > start and (run := self._complete_run(state, start, chunk)) is not None:
                rows.append(row)
                runs.append(run)
                params.append(state.pooling)
        if not rows:
            return
        results = self._pooler(torch.cat(runs), [len(run) for run in runs], params)
        step.output.pooling_outputs = dict(zip(rows, results, strict=True))
        for index in find_not_finite(results):
            del step.output.pooling_outputs[rows[index]]
            step.output.failures[rows[index]] = "not_finite"

    def release(self, request_id: int) -> None:
        super().release(request_id)
        self.gathered.pop(request_id, None)

    def _update_states(self, batch: SchedulerOutput) -> None:
        super()._update_states(batch)
        for request_id in batch.restarted_ids:
            self.gathered.pop(request_id, None)

    def _sampled_seqs(self, batch: SchedulerOutput, states: list[RequestState]) -> list[int] | None:
        if all(map(self._reads_only_last_token, states)):
            return super()._sampled_seqs(batch, states)
        return None

    def _reads_only_last_token(self, state: RequestState) -> bool:
        assert state.pooling
        return self._pooler.reads_only_last_token(state.pooling)

    def _complete_run(self, state: RequestState, start: int, chunk: Tensor) -> Tensor | None:
        """Take a chunk's hidden states. After the last chunk, return all that the pooler reads."""
        stop, length = start + len(chunk), len(state.token_ids)
        if self._reads_only_last_token(state):
            return chunk[-1:] if stop == length else None
        if len(chunk) == length:
            return chunk
        if start == 0:
            self.gathered[state.request_id] = torch.empty(length, chunk.shape[1], dtype=chunk.dtype)
        gathered = self.gathered[state.request_id]
        device = self.model.ops.device
        gathered[start:stop] = device.download(chunk).wait()
        return device.upload(gathered) if stop == length else None
