"""Inputs that the tests of every device share. Importing this needs nothing compiled."""

import random

import numpy as np
import torch

from stoker.ops.interface import UNSEEN, Draw, Routing, TokenTable

ROUTINGS = [
    Routing(3, False),
    Routing(10, True),
    Routing(8, True, sigmoid=True, scale=2.5),
    Routing(4, False, sigmoid=True, groups=6, kept_groups=2),
]
VOCAB = 1003


def random_draw(rng):
    def ids(count):
        return rng.choices(range(VOCAB), k=rng.choice([0, count]))

    return Draw(
        temperature=rng.choice([0, 1e-30, 0.3, 1, 2]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        top_p=rng.choice([1, 1e-30, 0.5, 0.95]),
        top_k=rng.choice([0, 1, 5, 40, 900]),
        seed=rng.getrandbits(64),
        position=rng.randrange(10**6),
        allowed=ids(300),
        banned=ids(50),
        bias=[(token, rng.uniform(-5, 5)) for token in set(ids(20))],
        repetition_penalty=rng.choice([1, 0.5, 1.3]),
        frequency_penalty=rng.choice([0, -0.5, 1]),
        presence_penalty=rng.choice([0, 0.7]),
        prompt=ids(400),
        output=ids(400),
    )


def with_tables(draw, guesses=0):
    """The same draw, with all but the last few tokens of its lists in tables."""
    counts = np.full(VOCAB, UNSEEN, np.float32)
    counts[list(draw.prompt)] = 0
    counted = max(0, len(draw.output) - guesses)
    for token in draw.output[:counted]:
        counts[token] = max(counts[token], 0) + 1
    biases = np.full(VOCAB, -np.inf if draw.allowed else -0.0, np.float32)
    biases[list(draw.allowed)] = -0.0
    for token, bias in draw.bias:
        biases[token] += np.float32(bias)
    lists = {"prompt": (), "output": draw.output[counted:], "allowed": (), "bias": ()}
    return draw._replace(counts=TokenTable(counts), biases=TokenTable(biases), **lists)


def check_tables_give_the_bits_of_lists(ops, rows):
    """Over several steps, in which tables change, come and go."""
    rng = random.Random(2)
    listed = [random_draw(rng) for _ in range(rows)]
    tabled = [with_tables(draw, guesses=row % 3) for row, draw in enumerate(listed)]
    for step in range(3):
        logits = 3 * torch.randn(rows, VOCAB)
        ours, theirs = logits.clone(), logits.clone()
        tokens = ops.sample(ours, tabled, True)
        assert tokens == ops.sample(theirs, listed, True)
        assert torch.equal(ours, theirs)
        for row, token in enumerate(max(token, 0) for token in tokens):
            listed[row] = listed[row]._replace(output=[*listed[row].output, token])
            counts = tabled[row].counts
            counts.set(token, max(counts.values[token], 0) + 1)
        listed[step] = random_draw(rng)
        tabled[step] = with_tables(listed[step])
        tabled[-1 - step] = tabled[-1 - step]._replace(biases=None)
        listed[-1 - step] = listed[-1 - step]._replace(allowed=(), bias=())
