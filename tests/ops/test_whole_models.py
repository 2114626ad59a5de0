"""On every instruction set, a whole model gives the same bits alone and in a crowd.

The other tests of that rule run only the machine's own. These need no checkpoint and no subprocess,
so they run under emulation too.
"""

import pytest

from tests.support import golden
from tests.support.in_process import client_view, make_request, run_requests

CASES = ["llama", "llama w8a8", "llama w4a8", "llama gptq4", "glm_moe_dsa", "qwen3_next"]


def load_core(isa, case):
    family, options = golden.CASES[case]
    setup, heartbeat, _ = golden.load(isa, family, **options)
    return setup.make_engine_core(heartbeat)


@pytest.mark.parametrize("case", CASES)
def test_batches_cache_hits_and_draft_tokens_change_no_bit(isa, case):
    prompt = (golden.integers("prompt", 40).int() + 128).tolist()
    sampling = {"max_tokens": 12, "logprobs": 2, "allowed_token_ids": (1, 2)}
    requests = [make_request(i, prompt[: 20 + 9 * i], seed=i, **sampling) for i in range(3)]
    plain, crowded = load_core(isa, case), load_core(isa, case)
    plain.scheduler.draft_budget = None
    plain.scheduler.max_num_batched_tokens = 7
    crowded.scheduler.draft_budget.memory_bound_tokens = 100

    alone = [client_view(*run_requests(plain, request)) for request in reversed(requests)][::-1]

    assert list(map(client_view, run_requests(crowded, *requests))) == alone
    assert crowded.scheduler.make_stats().spec_decode_counts
