"""The traced families that most people deploy, in their publishers' layouts."""

import pytest

from tests.support import in_process, oracle, published

QUICK = ("minimax_m2", "nemotron_h_latent", "lfm2_moe", "ministral3", "olmo3")
CASES = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.full)
    for name in published.CONFIGS
]


@pytest.mark.parametrize("name", CASES)
def test_greedy_decoding_matches_transformers(tmp_path, name):
    directory = published.write_checkpoint(tmp_path, name)
    prompt = oracle.random_ids(150, seed=5)
    request = in_process.make_request(0, prompt, temperature=0, max_tokens=12, logprobs=0)
    core = in_process.load_engine_core(directory, dtype="float32", chunk=50)
    (outputs,) = in_process.run_requests(core, request)

    token_ids = [output.new_token_id for output in outputs]
    best = oracle.logprobs(oracle.load_model(directory), prompt + token_ids[:-1])[-12:].max(-1)
    assert token_ids == best.indices.tolist()
    logprobs = [output.logprobs.logprob for output in outputs]
    assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
