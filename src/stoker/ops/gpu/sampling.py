"""Sampling and logprobs on a GPU. The host only queues the work, and reads the results later."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.ipc.engine_messages import Logprobs
from stoker.ops.gpu.base import ELEMENTWISE_BLOCK, GpuBase, next_power_of_2
from stoker.ops.gpu.kernels import sampling as kernels
from stoker.ops.gpu.kernels import topk
from stoker.ops.interface.sampling import (
    LogprobRequest,
    SampledToken,
    SamplerOutput,
    SamplingMetadata,
    SamplingOps,
)
from stoker.ops.interface.token_table import UNSEEN, DeviceTokenTables
from stoker.ops.reference.sampling import noise_seeds


class GpuSampling(GpuBase, SamplingOps):
    """The sampler on the device, with the same noise as the CPU's."""

    @cached_property
    def _tables_by_vocab_size(self) -> dict[int, DeviceTokenTables]:
        return {}

    def sample_with_logprobs(
        self,
        logits: Tensor,
        metadata: Sequence[SamplingMetadata],
        logprob_requests: Sequence[LogprobRequest],
        keep_processed: bool,
        normalize: bool,
    ) -> SamplerOutput:
        logits = logits.float().contiguous()
        token_ids = self._launch_sampling(logits, metadata, keep_processed)
        pending_ids = self.device.download(token_ids)
        wait_for_logprobs: Callable[[], list[Logprobs]] = list
        if logprob_requests:
            wait_for_logprobs = self._launch_logprobs(
                logits, logprob_requests, normalize, token_ids
            )

        def wait() -> list[SampledToken]:
            rows = (request.row for request in logprob_requests)
            by_row = dict(zip(rows, wait_for_logprobs(), strict=True))
            return [
                (token, by_row.get(row) if token >= 0 else None)
                for row, token in enumerate(pending_ids.wait().tolist())
            ]

        return SamplerOutput(token_ids, wait)

    def sample(
        self, logits: Tensor, metadata: Sequence[SamplingMetadata], keep_processed: bool = False
    ) -> list[int]:
        return [
            token
            for token, _ in self.sample_with_logprobs(
                logits, metadata, (), keep_processed, False
            ).wait()
        ]

    def compute_logprobs(
        self, logits: Tensor, logprob_requests: Sequence[LogprobRequest], normalize: bool = True
    ) -> list[Logprobs]:
        return self._launch_logprobs(
            logits.float().contiguous(), logprob_requests, normalize, None
        )()

    def _launch_sampling(
        self, raw_logits: Tensor, metadata: Sequence[SamplingMetadata], keep_processed: bool
    ) -> Tensor:
        """Applies masks and penalties, and samples. Only grammar masks change `raw_logits`."""
        num_rows, vocab_size = raw_logits.shape
        grammar_masks, allowed_masks, with_tables, sparse = {}, {}, {}, []
        for row, params in enumerate(metadata):
            if params.grammar_bitmask:
                grammar_masks[row] = np.frombuffer(params.grammar_bitmask, np.uint8)
            if params.allowed_token_ids:
                allowed_masks[row] = _to_bitmask(params.allowed_token_ids, vocab_size)
            if params.count_table or params.bias_table:
                with_tables[row] = params
            if (
                params.logit_bias
                or params.banned_token_ids
                or params.prompt_token_ids
                or params.output_token_ids
            ):
                sparse.append(_sparse_penalties(params, row * vocab_size))

        raw_maxes = raw_logits.amax(1)
        self._apply_bitmasks(raw_logits, grammar_masks)
        is_adjusted = bool(allowed_masks or with_tables or sparse)
        logits = raw_logits.clone() if is_adjusted else raw_logits
        if with_tables:
            self._apply_table_penalties(logits, with_tables)
        if sparse:  # These start again from the raw logits, and include what the tables hold.
            offsets = self._upload(np.concatenate([offsets for offsets, _ in sparse]))
            adjustments = self._upload(np.concatenate([values for _, values in sparse]))
            self.launch(
                kernels.apply_sparse_penalties, (ceil_div(len(offsets), ELEMENTWISE_BLOCK),),
                raw_logits, logits, offsets, adjustments, len(offsets), BLOCK=ELEMENTWISE_BLOCK,
            )  # fmt: skip
        self._apply_bitmasks(logits, allowed_masks)
        row_maxes = logits.amax(1) if grammar_masks or is_adjusted else raw_maxes

        settings = np.array([_settings(params, vocab_size) for params in metadata], np.float32)
        seeds = noise_seeds(metadata).view(np.int64)
        token_ids = raw_logits.new_empty(num_rows, dtype=torch.int32)
        self.launch(
            kernels.sample, (num_rows,),
            logits, raw_maxes, row_maxes, self._upload(settings), self._upload(seeds),
            raw_logits if keep_processed else None, token_ids,
            VOCAB=vocab_size, **_row_per_program_options(vocab_size),
        )  # fmt: skip
        return token_ids

    def _apply_table_penalties(self, logits: Tensor, by_row: dict[int, SamplingMetadata]) -> None:
        vocab_size = logits.shape[1]
        if vocab_size not in self._tables_by_vocab_size:
            self._tables_by_vocab_size[vocab_size] = DeviceTokenTables(self.device, vocab_size)
        tables = self._tables_by_vocab_size[vocab_size]
        count_rows = tables.sync([params.count_table for params in by_row.values()])
        bias_rows = tables.sync([params.bias_table for params in by_row.values()])
        row_indices = np.array(list(zip(by_row, count_rows, bias_rows, strict=True)), np.int32)
        penalties = [
            (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
            for params in by_row.values()
        ]
        self.launch(
            kernels.apply_table_penalties, (len(by_row), ceil_div(vocab_size, ELEMENTWISE_BLOCK)),
            logits, tables.values,
            self._upload(row_indices), self._upload(np.array(penalties, np.float64)),
            VOCAB=vocab_size, BLOCK=ELEMENTWISE_BLOCK,
        )  # fmt: skip

    def _apply_bitmasks(self, logits: Tensor, by_row: dict[int, np.ndarray]) -> None:
        """Masks these rows in place. Tokens beyond the end of a short bitmask are masked too."""
        if not by_row:
            return
        vocab_size = logits.shape[1]
        bitmasks = np.zeros((len(by_row), ceil_div(vocab_size, 8)), np.uint8)
        for padded, bitmask in zip(bitmasks, by_row.values(), strict=True):
            padded[: len(bitmask)] = bitmask[: len(padded)]
        self.launch(
            kernels.apply_bitmask, (len(by_row), ceil_div(vocab_size, ELEMENTWISE_BLOCK)),
            logits, self._upload_ints(list(by_row)), self._upload(bitmasks),
            VOCAB=vocab_size, BLOCK=ELEMENTWISE_BLOCK,
        )  # fmt: skip

    def _launch_logprobs(
        self,
        logits: Tensor,
        requests: Sequence[LogprobRequest],
        normalize: bool,
        sampled_ids: Tensor | None,
    ) -> Callable[[], list[Logprobs]]:
        """Queues the logprobs of the sampled tokens, or else of the requests' own tokens.

        Returns the function that waits for them.
        """
        num_requests, vocab_size = len(requests), logits.shape[1]
        options = _row_per_program_options(vocab_size)
        rows = self._upload_ints([request.row for request in requests])
        if sampled_ids is None:
            token_ids = self._upload_ints([request.token_id for request in requests])
        else:
            token_ids = sampled_ids[rows]
        stats = logits.new_empty(num_requests, 4)
        self.launch(
            kernels.logprob_stats, (num_requests,),
            logits, rows, token_ids, stats, VOCAB=vocab_size, **options,
        )  # fmt: skip
        num_top = max(
            0 if request.logprob_token_ids else request.num_logprobs for request in requests
        )
        num_top = min(num_top, vocab_size)
        ids = rows.new_empty(num_requests, num_top)
        if num_top:
            self.launch(
                topk.topk_indices, (num_requests,),
                logits, ids, rows, None, 0, vocab_size, vocab_size, num_top, **options,
            )  # fmt: skip
        if num_named := max(len(request.logprob_token_ids) for request in requests):
            named_ids = np.zeros((num_requests, num_named), np.int32)
            for padded, request in zip(named_ids, requests, strict=True):
                padded[: len(request.logprob_token_ids)] = request.logprob_token_ids
            ids = torch.cat([ids, self._upload(named_ids)], dim=1)
        copies = [self.device.download(x) for x in (stats, ids, logits[rows[:, None], ids])]

        def wait() -> list[Logprobs]:
            results = zip(requests, *(copy.wait().numpy() for copy in copies), strict=True)
            return [_to_logprobs(num_top, normalize, *result) for result in results]

        return wait

    def _upload_ints(self, values: list[int]) -> Tensor:
        return self._upload(np.array(values, np.int32))

    def _upload(self, values: np.ndarray) -> Tensor:
        return self.device.upload(torch.from_numpy(values))


def _row_per_program_options(vocab_size: int) -> dict[str, int]:
    """Launch options for the kernels in which one program walks a whole row of logits."""
    block = min(next_power_of_2(vocab_size), 2 * ELEMENTWISE_BLOCK)
    return {"BLOCK": block, "num_warps": 16, "maxnreg": 128}


def _settings(params: SamplingMetadata, vocab_size: int) -> tuple[float, float, float, float]:
    """A row's four settings, as the `sample` kernel takes them."""
    if not params.temperature:
        return 0, math.inf, 1, 0
    inv_temperature = min(max(1 / params.temperature, 1e-37), 1e38)
    min_p_margin = -params.temperature * math.log(params.min_p) if params.min_p else math.inf
    top_k = params.top_k if params.top_k < vocab_size else 0
    return inv_temperature, min_p_margin, params.top_p, top_k


def _to_bitmask(token_ids: Sequence[int], vocab_size: int) -> np.ndarray:
    flags = np.zeros(vocab_size, bool)
    flags[list(token_ids)] = True
    return np.packbits(flags, bitorder="little")


def _sparse_penalties(params: SamplingMetadata, row_offset: int) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and adjustments, for `apply_sparse_penalties`, of the tokens that a row lists."""
    biased_ids = [token for token, _ in params.logit_bias]
    lists = [
        np.array(ids, np.int64)
        for ids in (
            biased_ids,
            params.banned_token_ids,
            params.prompt_token_ids,
            params.output_token_ids,
        )
    ]
    tokens = np.unique(np.concatenate(lists))
    biased, banned, in_prompt, in_output = (tokens.searchsorted(ids) for ids in lists)
    adjustments = np.zeros((len(tokens), 3), np.float32)
    bias, repetition, subtracted = adjustments.T

    np.add.at(bias, biased, [value for _, value in params.logit_bias])
    if params.bias_table:
        bias += params.bias_table.values[tokens]
    bias[banned] = -np.inf

    repetition[:] = 1
    repetition[in_prompt] = params.repetition_penalty
    repetition[in_output] = params.repetition_penalty
    counts = np.bincount(in_output, minlength=len(tokens))
    if params.count_table:
        table_counts = params.count_table.values[tokens].astype(np.int64)
        repetition[table_counts != UNSEEN] = params.repetition_penalty
        counts += table_counts.clip(min=0)
    presence = np.where(counts > 0, params.presence_penalty, 0)
    subtracted[:] = params.frequency_penalty * counts + presence
    return row_offset + tokens, adjustments


def _to_logprobs(
    num_top: int,
    normalize: bool,
    request: LogprobRequest,
    stats: np.ndarray,
    ids: np.ndarray,
    logits: np.ndarray,
) -> Logprobs:
    """One request's result. `ids` and `logits` are the `num_top` best tokens, then the named."""
    logit, rank, row_max, log_sum = stats.tolist()
    if not math.isfinite(row_max + log_sum):
        return Logprobs(math.nan, 0, (), ())
    if request.logprob_token_ids:
        order = num_top + np.arange(len(request.logprob_token_ids))
    else:
        order = np.argsort(-logits[:num_top], kind="stable")[: request.num_logprobs]
    shift = row_max + log_sum if normalize else 0
    top_logprobs = [value - shift for value in logits[order].tolist()]
    return Logprobs(logit - shift, int(rank), tuple(ids[order].tolist()), tuple(top_logprobs))
