"""Inputs that the tests of every back end share. Importing this needs nothing compiled."""

import random

import numpy as np
import torch

from stoker.ops.interface import UNSEEN, Ops, RoutingConfig, SamplingMetadata, TokenTable

ROUTINGS = [
    RoutingConfig(3, False),
    RoutingConfig(10, True),
    RoutingConfig(8, True, use_sigmoid=True, routed_scaling_factor=2.5),
    RoutingConfig(4, False, use_sigmoid=True, num_expert_groups=6, topk_groups=2),
]
VOCAB = 1003


def random_metadata(rng) -> SamplingMetadata:
    def ids(count):
        return rng.choices(range(VOCAB), k=rng.choice([0, count]))

    return SamplingMetadata(
        temperature=rng.choice([0, 1e-30, 0.3, 1, 2]),
        min_p=rng.choice([0, 0, 0.05, 1]),
        top_p=rng.choice([1, 1e-30, 0.5, 0.95]),
        top_k=rng.choice([0, 1, 5, 40, 900]),
        seed=rng.getrandbits(64),
        position=rng.randrange(10**6),
        allowed_token_ids=ids(300),
        banned_token_ids=ids(50),
        logit_bias=[(token, rng.uniform(-5, 5)) for token in set(ids(20))],
        repetition_penalty=rng.choice([1, 0.5, 1.3]),
        frequency_penalty=rng.choice([0, -0.5, 1]),
        presence_penalty=rng.choice([0, 0.7]),
        prompt_token_ids=ids(400),
        output_token_ids=ids(400),
    )


def with_tables(params: SamplingMetadata, num_drafts=0) -> SamplingMetadata:
    """The same metadata with its lists moved into tables, except for the last few outputs.

    Those stand for draft tokens, which never enter a table.
    """
    counts = np.full(VOCAB, UNSEEN, np.float32)
    counts[list(params.prompt_token_ids)] = 0
    counted = max(0, len(params.output_token_ids) - num_drafts)
    for token in params.output_token_ids[:counted]:
        counts[token] = max(counts[token], 0) + 1
    biases = np.full(VOCAB, -np.inf if params.allowed_token_ids else -0.0, np.float32)
    biases[list(params.allowed_token_ids)] = -0.0
    for token, bias in params.logit_bias:
        biases[token] += np.float32(bias)
    return params._replace(
        count_table=TokenTable(counts),
        bias_table=TokenTable(biases),
        prompt_token_ids=(),
        output_token_ids=params.output_token_ids[counted:],
        allowed_token_ids=(),
        logit_bias=(),
    )


def check_tables_give_the_bits_of_lists(ops: Ops, rows):
    """Check this over several steps, in which tables change, appear and are dropped."""
    rng = random.Random(2)
    with_lists = [random_metadata(rng) for _ in range(rows)]
    tabled = [with_tables(params, num_drafts=row % 3) for row, params in enumerate(with_lists)]
    for step in range(3):
        logits = 3 * torch.randn(rows, VOCAB)
        ours, theirs = logits.clone(), logits.clone()
        tokens = ops.sample(ours, tabled, True)
        assert tokens == ops.sample(theirs, with_lists, True)
        assert torch.equal(ours, theirs)
        for row, token in enumerate(max(token, 0) for token in tokens):
            with_lists[row] = with_lists[row]._replace(
                output_token_ids=[*with_lists[row].output_token_ids, token]
            )
            counts = tabled[row].count_table
            counts.set(token, max(counts.values[token], 0) + 1)
        with_lists[step] = random_metadata(rng)
        tabled[step] = with_tables(with_lists[step])
        tabled[-1 - step] = tabled[-1 - step]._replace(bias_table=None)
        with_lists[-1 - step] = with_lists[-1 - step]._replace(allowed_token_ids=(), logit_bias=())
