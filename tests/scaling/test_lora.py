"""LoRA adapters under tensor, pipeline, data and expert parallelism, on real servers."""

import pytest

from tests.support import adapters, oracle, quantizers
from tests.support.server import Server, in_parallel

PROMPT = oracle.random_ids(50, 2)
CONFIGS = {
    "linear": {"r": 12},
    "vocabulary": {"target_modules": ["o_proj", "embed_tokens", "lm_head"]},
    "saved": {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens", "lm_head", "norm"]},
}


def write_adapters(directory, base, **changes):
    return {
        name: adapters.write_adapter(directory / name, base, seed, **config | changes.get(name, {}))
        for seed, (name, config) in enumerate(CONFIGS.items())
    }


def serve(base, folders, *flags):
    modules = [f"{name}={folder}" for name, folder in folders.items()]
    lora = ["--enable-lora", "--max-loras", 2, "--lora-modules", *modules]
    return Server(base, "--dtype", "float32", "--max-model-len", 256, *flags, *lora)


def ask(server, name):
    """The ids of the prompt and the output, and the logprob of each after the first."""
    fields = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "echo": True, "logprobs": 0}
    choice = server.complete(PROMPT, model=name, **fields)
    return PROMPT + choice["token_ids"][-8:], choice["logprobs"]["token_logprobs"][1:]


def assert_matches_peft(server, base, folders):
    names = list(folders) * 2
    results = in_parallel(lambda name: ask(server, name), names)
    assert results[: len(folders)] == results[len(folders) :]
    for folder, (ids, logprobs) in zip(folders.values(), results, strict=False):
        assert logprobs == pytest.approx(adapters.peft_prompt_logprobs(base, folder, ids), abs=2e-3)
    return results


@pytest.mark.parametrize(
    "flags",
    [
        ["-tp", 2],
        pytest.param(["-tp", 2, "--async-scheduling"], marks=pytest.mark.full),
        pytest.param(["-tp", 2, "-pp", 2], marks=pytest.mark.full),
        pytest.param(["-pp", 3], marks=pytest.mark.full),
        pytest.param(["-tp", 2, "--model-impl", "transformers"], marks=pytest.mark.full),
    ],
    ids=str,
)
def test_sharded_adapters_match_peft_and_outlive_a_rank(tiny, tmp_path, flags):
    changes = {"saved": {"modules_to_save": ["embed_tokens", "lm_head"]}}
    folders = write_adapters(tmp_path, tiny(), **changes if "transformers" in flags else {})
    with serve(tiny(), folders, *flags) as server:
        results = assert_matches_peft(server, tiny(), folders)
        with server.recovering():
            server.rank(1).kill()
        assert [ask(server, name) for name in folders] == results[: len(folders)]


@pytest.mark.full
def test_replicas_that_share_experts_have_their_own_adapters(tiny, tmp_path):
    base = tiny("qwen3_moe")
    changes = {"linear": {"target_modules": adapters.ATTENTION}}
    changes["saved"] = {"modules_to_save": ["lm_head", "q_norm"]}
    folders = write_adapters(tmp_path, base, **changes)
    with serve(base, folders, "-dp", 2, "--enable-expert-parallel") as server:
        assert_matches_peft(server, base, folders)


@pytest.mark.full
def test_adapters_over_a_quantized_and_sharded_base_match_peft_on_its_float_twin(tiny, tmp_path):
    quantized, twin = quantizers.write_twins(tiny(), tmp_path, "gptq")
    folders = write_adapters(tmp_path / "adapters", twin)
    with serve(quantized, folders, "-tp", 2) as server:
        assert_matches_peft(server, twin, folders)
