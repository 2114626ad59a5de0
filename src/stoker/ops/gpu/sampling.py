"""Choosing and scoring tokens. The host queues the work, and reads the results when it likes."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from stoker.messages import Logprobs
from stoker.ops.gpu.base import TILE, GpuBase, covering, parts
from stoker.ops.gpu.kernels import ranking
from stoker.ops.gpu.kernels import sampling as kernels
from stoker.ops.interface.sampling import Ask, Choice, Draw, Drawn, SamplingOps
from stoker.ops.interface.tables import UNSEEN, DeviceTables
from stoker.ops.reference.sampling import noise_streams


class GpuSampling(GpuBase, SamplingOps):
    @cached_property
    def _tables(self) -> dict[int, DeviceTables]:
        """By the size of the vocabulary."""
        return {}

    def draw(
        self,
        logits: Tensor,
        draws: Sequence[Draw],
        asks: Sequence[Ask],
        keep: bool,
        normalise: bool,
    ) -> Drawn:
        logits = logits.float().contiguous()
        tokens = self._choose(logits, draws, keep)
        chosen = self.card.download(tokens)
        scores = self._score(logits, asks, normalise, tokens) if asks else list[Logprobs]

        def wait() -> list[Choice]:
            by_row = {ask.row: score for ask, score in zip(asks, scores(), strict=True)}
            ids = chosen.wait().tolist()
            return [
                (token, by_row.get(row) if token >= 0 else None) for row, token in enumerate(ids)
            ]

        return Drawn(tokens, wait)

    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        return [token for token, _ in self.draw(logits, draws, (), keep, False).wait()]

    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        return self._score(logits.float().contiguous(), asks, normalise, None)()

    def _choose(self, raw: Tensor, draws: Sequence[Draw], keep: bool) -> Tensor:
        (rows, vocab), logits = raw.shape, raw
        raw_tops = tops = raw.amax(1)
        masks = {row: np.frombuffer(d.mask, np.uint8) for row, d in enumerate(draws) if d.mask}
        allowed = {row: _bits(d.allowed, vocab) for row, d in enumerate(draws) if d.allowed}
        changed = [_changes(d, row * vocab) for row, d in enumerate(draws) if _has_changes(d)]
        self._mask(raw, masks)
        tabled = {row: d for row, d in enumerate(draws) if d.counts or d.biases}
        if allowed or changed or tabled:
            logits = raw.clone()
        if tabled:
            self._adjust_by_tables(logits, tabled)
        if changed:  # These start again from the raw logits, and include what the tables say.
            places, changes = (self._upload(np.concatenate(c)) for c in zip(*changed, strict=True))
            grid = (parts(len(places), TILE),)
            self.launch(kernels.adjust, grid, raw, logits, places, changes, len(places), WIDE=TILE)
        self._mask(logits, allowed)
        if masks or allowed or changed or tabled:
            tops = logits.amax(1)
        settings = self._upload(np.array([_settings(d, vocab) for d in draws], np.float32))
        streams = self._upload(noise_streams(draws).view(np.int64))
        tokens = raw.new_empty(rows, dtype=torch.int32)
        self.launch(
            kernels.choose, (rows,), logits, raw_tops, tops, settings, streams,
            raw if keep else None, tokens, VOCAB=vocab, **_whole_rows(vocab),
        )  # fmt: skip
        return tokens

    def _adjust_by_tables(self, logits: Tensor, draws: dict[int, Draw]) -> None:
        vocab = logits.shape[1]
        if vocab not in self._tables:
            self._tables[vocab] = DeviceTables(self.card, vocab)
        tables = self._tables[vocab]
        counts = tables.rows([draw.counts for draw in draws.values()])
        biases = tables.rows([draw.biases for draw in draws.values()])
        rows = np.array(list(zip(draws, counts, biases, strict=True)), np.int32)
        penalties = np.array(
            [
                (d.repetition_penalty, d.frequency_penalty, d.presence_penalty)
                for d in draws.values()
            ],
            np.float64,
        )
        self.launch(
            kernels.adjust_by_tables, (len(draws), parts(vocab, TILE)),
            logits, tables.values, self._upload(rows), self._upload(penalties),
            VOCAB=vocab, WIDE=TILE,
        )  # fmt: skip

    def _mask(self, logits: Tensor, masks: dict[int, np.ndarray]) -> None:
        if masks:
            vocab = logits.shape[1]
            bits = np.zeros((len(masks), parts(vocab, 8)), np.uint8)
            for padded, mask in zip(bits, masks.values(), strict=True):
                padded[: len(mask)] = mask[: len(padded)]
            self.launch(
                kernels.mask, (len(masks), parts(vocab, TILE)),
                logits, self._ints(list(masks)), self._upload(bits), VOCAB=vocab, WIDE=TILE,
            )  # fmt: skip

    def _score(
        self, logits: Tensor, asks: Sequence[Ask], normalise: bool, drawn: Tensor | None
    ) -> Callable[[], list[Logprobs]]:
        vocab, rows = logits.shape[1], self._ints([ask.row for ask in asks])
        tokens = self._ints([ask.token for ask in asks]) if drawn is None else drawn[rows]
        facts, shape = logits.new_empty(len(asks), 4), _whole_rows(vocab)
        self.launch(
            kernels.measure, (len(asks),), logits, rows, tokens, facts, VOCAB=vocab, **shape
        )
        most = min(max(0 if ask.named else ask.alternatives for ask in asks), vocab)
        ids = rows.new_empty(len(asks), most)
        if most:
            self.launch(
                ranking.best, (len(asks),), logits, ids, rows, None, 0, vocab, vocab, most, **shape
            )
        if count := max(len(ask.named) for ask in asks):
            named = [[*ask.named, *[0] * (count - len(ask.named))] for ask in asks]
            ids = torch.cat([ids, self._upload(np.array(named, np.int32))], dim=1)
        copies = [self.card.download(x) for x in (facts, ids, logits[rows[:, None], ids])]

        def wait() -> list[Logprobs]:
            found = zip(asks, *(copy.wait().numpy() for copy in copies), strict=True)
            return [_logprobs(most, normalise, *each) for each in found]

        return wait

    def _ints(self, values: list[int]) -> Tensor:
        return self._upload(np.array(values, np.int32))

    def _upload(self, values: np.ndarray) -> Tensor:
        return self.card.upload(torch.from_numpy(values))


def _whole_rows(vocab: int) -> dict[str, int]:
    return {"WIDE": min(covering(vocab), 2 * TILE), "num_warps": 16, "maxnreg": 128}


def _settings(draw: Draw, vocab: int) -> tuple[float, float, float, float]:
    if not draw.temperature:
        return 0, math.inf, 1, 0
    reach = -draw.temperature * math.log(draw.min_p) if draw.min_p else math.inf
    coldness = min(max(1 / draw.temperature, 1e-37), 1e38)
    return coldness, reach, draw.top_p, draw.top_k * (draw.top_k < vocab)


def _bits(ids: Sequence[int], vocab: int) -> np.ndarray:
    flags = np.zeros(vocab, bool)
    flags[list(ids)] = True
    return np.packbits(flags, bitorder="little")


def _has_changes(draw: Draw) -> bool:
    return bool(draw.bias or draw.banned or draw.prompt or draw.output)


def _changes(draw: Draw, origin: int) -> tuple[np.ndarray, np.ndarray]:
    biased = [token for token, _ in draw.bias]
    kinds = [np.array(ids, np.int64) for ids in (biased, draw.banned, draw.prompt, draw.output)]
    tokens = np.unique(np.concatenate(kinds))
    of_bias, banned, prompt, output = (tokens.searchsorted(ids) for ids in kinds)
    changes, repeats = (
        np.zeros((len(tokens), 3), np.float32),
        np.bincount(output, None, len(tokens)),
    )
    np.add.at(changes[:, 0], of_bias, [bias for _, bias in draw.bias])
    if draw.biases:
        changes[:, 0] += draw.biases.values[tokens]
    changes[banned, 0], changes[:, 1] = -np.inf, 1
    changes[prompt, 1] = changes[output, 1] = draw.repetition_penalty
    if draw.counts:
        counts = draw.counts.values[tokens].astype(np.int64)
        changes[counts != UNSEEN, 1] = draw.repetition_penalty
        repeats += counts.clip(min=0)
    changes[:, 2] = draw.frequency_penalty * repeats + draw.presence_penalty * (repeats > 0)
    return origin + tokens, changes


def _logprobs(
    most: int, normalise: bool, ask: Ask, facts: np.ndarray, ids: np.ndarray, values: np.ndarray
) -> Logprobs:
    value, rank, top, above = facts.tolist()
    if not math.isfinite(top + above):
        return Logprobs(math.nan, 0, [], [])
    if ask.named:
        order = most + np.arange(len(ask.named))
    else:
        order = np.argsort(-values[:most], kind="stable")[: ask.alternatives]
    shift = top + above if normalise else 0
    others = [each - shift for each in values[order].tolist()]
    return Logprobs(value - shift, int(rank), ids[order].tolist(), others)
