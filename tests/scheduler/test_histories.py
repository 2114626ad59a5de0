"""Random histories, against a model of memory that knows what every entry was computed from."""

import itertools
import random

import pytest

from stoker.messages import Picture
from stoker.scheduler.sequence import NO_SLOT, Sequence, Span
from tests.scheduler.test_scheduler import BLOCK, make, pages, states

PICTURE = 6  # Tokens.
ARRIVALS_END = 120


class Memory:
    def __init__(self, pools):
        self.pools, self.entries = pools, {}

    def run(self, span, guesses):
        """Check all that the span reads, and give what it writes."""
        sequence, start, stop = span
        tokens = [*sequence.tokens[:stop], *guesses]

        def origin(length):
            pictures = [p.digest for p in sequence.pictures if p.start < length]
            return sequence.root, tokens[:length], pictures

        writes = {}
        for number, pool in enumerate(self.pools):
            if pool.recurrent:
                source = sequence.slots.source
                assert self.entries[number, source] == origin(start) if start else source == NO_SLOT
                for length, slot in sequence.slots.writes.items():
                    writes[number, slot] = origin(length)
                continue
            blocks = sequence.tables[number].blocks
            for p in range(max(0, start + 1 - pool.window) if pool.window else 0, len(tokens)):
                place = number, blocks[p // BLOCK], p % BLOCK
                if p < start:
                    assert self.entries[place] == origin(p + 1)
                else:
                    writes[place] = origin(p + 1)
        return writes


def random_pools(rng, blocks):
    window = rng.randint(1, 12)
    least = -(-(window - 1 + PICTURE) // BLOCK) + 1
    full, sliding = pages(blocks), pages(least + rng.randint(0, 12), window, least)
    recurrent = states(rng.randint(2, 9))
    return rng.choice([[full], [sliding], [full, sliding], [full, recurrent], [recurrent]])


def random_request(rng, number, length):
    tokens = rng.choices([0, 1], [9, 1], k=length)
    starts = [start for start in (0, 7, 13, 30) if start + PICTURE < length and rng.random() < 0.2]
    pictures = [Picture(start, start + PICTURE, rng.choice([b"a", b"b"]), b"") for start in starts]
    salt = rng.choice([None, None, "salt"])
    options = {"priority": rng.randint(0, 2), "salt": salt, "pictures": pictures}
    n = rng.choice([1, 1, 1, 2, 6])
    return [Sequence(number, tokens, group=number if n > 1 else None, **options) for _ in range(n)]


@pytest.mark.parametrize("seed", range(200))
def test_no_block_is_lost_and_each_sequence_reads_only_its_own(seed):
    rng = random.Random(seed)
    blocks, seqs, whole = rng.randint(3, 16), rng.randint(1, 8), rng.random() < 0.5
    budget, pools = rng.randint(PICTURE if whole else 1, 40), random_pools(rng, blocks)
    scheduler = make(
        tokens=budget,
        pools=pools,
        whole=whole,
        caching=rng.random() < 0.8,
        max_seqs=seqs,
        policy=rng.choice(["fcfs", "priority"]),
        long_prefill_threshold=rng.choice([0, 5]),
    )
    memory, final = Memory(pools), {}

    def leave(sequence, sound=True):
        del final[sequence]
        scheduler.remove(sequence, sound=sound)

    for turn in itertools.count():
        if turn < ARRIVALS_END and rng.random() < 0.15:
            length = rng.randint(2, blocks * BLOCK)
            for sequence in random_request(rng, turn, rng.randint(1, length - 1)):
                final[sequence] = length
                scheduler.add(sequence)
        if final and turn < ARRIVALS_END and rng.random() < 0.1:
            leave(rng.choice(list(final)), sound=rng.random() < 0.5)
        if not final and turn >= ARRIVALS_END:
            break
        assert turn < 20000
        for sequence in scheduler.running:
            if (picture := sequence.awaited(sequence.computed)) and rng.random() < 0.5:
                sequence.encoded.add(picture.start)

        spans = scheduler.plan()
        assert spans or not final or any(s.awaited(s.computed) for s in scheduler.running)
        assert len(spans) <= seqs
        assert sum(stop - start for _, start, stop in spans) <= budget
        for sequence, start, stop in spans:
            assert sequence.computed == start < stop <= len(sequence.tokens)
            assert all(p.start in sequence.encoded for p in sequence.pictures_in(start, stop))
            cut = [*sequence.pictures_in(start, start), *sequence.pictures_in(stop, stop)]
            assert not (whole and cut)

        spans = [span for span in spans if rng.random() < 0.95]  # As when a mask is late.
        scheduler.begin(spans)
        decoding, written, done = all(s.pending == 1 for s, _, _ in spans), {}, []
        for span in spans:
            sequence, start, stop = span
            wanted = min(rng.randint(0, 3), final[sequence] - stop - 1) if decoding else 0
            guesses = [0] * scheduler.reserve(sequence, wanted) if decoding else []
            writes = memory.run(span, guesses)
            assert not writes.keys() & written.keys()
            written |= writes
            memory.entries |= writes  # At once, as no other span may be reading them.
            right = rng.randint(0, len(guesses))
            if stop == len(sequence.tokens):
                sequence.tokens.extend(
                    [0] * right + [int(bool(guesses[right:]) or rng.random() < 0.1)]
                )
            done.append(Span(sequence, start, stop + right))
        scheduler.commit(done)
        scheduler.timed(done, 1.0)
        for sequence, _, _ in done:
            if len(sequence.tokens) == final[sequence]:
                leave(sequence)
        scheduler.audit()
    assert (len(scheduler), scheduler.usage) == (0, 0)
