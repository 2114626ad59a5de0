"""The sampler and logprobs on the C++ kernels."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from stoker.ipc.engine_messages import Logprobs
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, matrix_view, require
from stoker.ops.interface.sampling import LogprobRequest, SamplingMetadata, SamplingOps
from stoker.ops.interface.token_table import TokenTable


class CpuSampling(CpuBase, SamplingOps):
    """The sampler on the C++ kernels."""

    def sample(
        self, logits: Tensor, metadata: Sequence[SamplingMetadata], keep_processed: bool = False
    ) -> list[int]:
        require(logits.shape[0] == len(metadata), "a row of logits without sampling metadata")
        vocab_size = logits.shape[1]
        # The last two fields are tables, which the kernels take by address.
        native = [
            _kernels.SamplingMetadata(
                *params[:-2],
                _table_ptr(params.count_table, vocab_size),
                _table_ptr(params.bias_table, vocab_size),
            )
            for params in metadata
        ]
        return self._dispatcher.sample(matrix_view(logits), native, keep_processed)

    def compute_logprobs(
        self, logits: Tensor, logprob_requests: Sequence[LogprobRequest], normalize: bool = True
    ) -> list[Logprobs]:
        num_rows, vocab_size = logits.shape
        for request in logprob_requests:
            fits = all(
                0 <= token < vocab_size for token in (request.token_id, *request.logprob_token_ids)
            )
            require(fits and 0 <= request.row < num_rows, "a row or a token id out of range")
        native = [_kernels.LogprobRequest(*request) for request in logprob_requests]
        results = self._dispatcher.compute_logprobs(matrix_view(logits), native, normalize)
        return [
            Logprobs(each.value, each.rank, tuple(each.top_ids), tuple(each.top_values))
            for each in results
        ]


def _table_ptr(table: TokenTable | None, vocab_size: int) -> int:
    if table is None:
        return 0
    values = table.values
    fits = (
        values.shape == (vocab_size,) and values.dtype == np.float32 and values.flags.c_contiguous
    )
    require(fits, "a table that is not a float32 for each token")
    return values.ctypes.data
