"""During prefill, the last layer computes only the tokens that are sampled."""

import pytest

from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.oracle import random_ids


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_last_mlp_gets_only_the_sampled_rows(tiny, monkeypatch, family, model_impl):
    core = load_engine_core(tiny(family), model_impl=model_impl, chunk=30, prefix_caching=False)
    ops = core._runner.model.ops
    linear, row_counts = ops.linear, []

    def counting_linear(x, *rest):
        row_counts.append(len(x))
        return linear(x, *rest)

    def prefill(**sampling):
        row_counts.clear()
        request = make_request(0, random_ids(50, 0), max_tokens=1, logprobs=3, **sampling)
        return client_view(*run_requests(core, request))["tokens"], list(row_counts)

    monkeypatch.setattr(ops, "linear", counting_linear)
    tokens, counts = prefill()
    expected, all_counts = prefill(prompt_logprobs=0)

    assert tokens == expected
    # The last QKV projection, and then the output projection, the MLP and the LM head.
    assert counts[-5:] == [20, 1, 1, 1, 1]
    # The first chunk samples nothing. It skips all four, of which prompt logprobs need the last.
    assert counts.count(30) == all_counts.count(30) - 4
