"""Adapters that PEFT has really trained, on a model with real weights."""

import pytest
import torch
from tokenizers import Tokenizer

from tests.support.adapters import peft_prompt_logprobs, train_adapter
from tests.support.faults import midstream, slow_steps_env, stream_all
from tests.support.server import COMPLETIONS, Server

TEXT = (
    "The stoker keeps the fire burning all night, and the train reaches the coast at dawn, "
    "where the driver writes the journey in a small green book."
)
CONFIGS = {
    "plain": {"r": 16},
    "mixed": {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"v_proj": 40}},
    "norms": {"target_modules": r".*\.(q|v|down)_proj", "modules_to_save": ["norm"]},
}
TOLERANCE = 5e-4  # Two float32 sums in different orders, over 30 layers.


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, torch's threads spin for each other, and training takes minutes."""
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(count)


@pytest.mark.full
def test_trained_adapters_agree_with_peft_and_keep_their_bits(real_model, tmp_path):
    ids = Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(TEXT).ids
    paths = {
        name: train_adapter(tmp_path / name, real_model, ids, seed=seed, **config)
        for seed, (name, config) in enumerate(CONFIGS.items())
    }
    flags = ["--dtype", "float32", "--max-model-len", 256, "--enable-lora", "--max-loras", 2]
    flags += ["--enable-prompt-tokens-details"]
    flags += ["--lora-modules", *(f"{name}={path}" for name, path in paths.items())]
    env = slow_steps_env() | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    sampled = {"prompt": ids, "max_tokens": 24, "seed": 1, "logprobs": 2, "ignore_eos": True}
    bodies = [sampled | {"model": name} for name in (*paths, "m")]

    with Server(real_model, *flags, env=env, wait=False) as server:
        expected = {name: peft_prompt_logprobs(real_model, paths[name], ids) for name in paths}
        server.wait_ready()

        def score(name):
            choice = server.complete(ids, model=name, max_tokens=0, echo=True, logprobs=0)
            return choice["logprobs"]["token_logprobs"][1:]

        for name in paths:
            assert score(name) == pytest.approx(expected[name], abs=TOLERANCE)
            assert sum(score(name)) > sum(score("m")) + 1  # It has learned the text.

        # There are three adapters for two slots, so each round swaps.
        alone = [stream_all(server, [body])[0] for body in bodies]
        assert stream_all(server, [each | {"cache_salt": "beside"} for each in bodies]) == alone
        with midstream(server, *(each | {"cache_salt": "kill"} for each in bodies)) as streams:
            server.crash_worker()
        assert [stream.result() for stream in streams] == alone

        other = train_adapter(tmp_path / "plain", real_model, ids[::-1], steps=1)
        replace = {"lora_name": "plain", "lora_path": str(other), "load_inplace": True}
        assert server.post("/v1/load_lora_adapter", replace).status == 200
        usage = server.ask(COMPLETIONS, bodies[0] | {"max_tokens": 1})["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        replaced = peft_prompt_logprobs(real_model, other, ids)
        assert score("plain") == pytest.approx(replaced, abs=TOLERANCE)
