"""Every family is held to transformers."""

import pytest
import torch

from stoker.models import FAMILIES
from tests.support import inline, oracle
from tests.support import tiny as checkpoints
from tests.support.server import Server, in_parallel


def test_every_family_has_a_tiny_checkpoint():
    assert sorted(checkpoints.FAMILIES) == FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_and_logprobs_over_http_are_those_of_transformers(tiny, family):
    prompts = [oracle.random_ids(length, seed=length) for length in (5, 40, 150, 530)]
    fields = {"temperature": 0, "max_tokens": 12, "logprobs": 0, "echo": True, "ignore_eos": True}
    with Server(tiny(family), "--dtype", "float32") as server:
        choices = in_parallel(lambda prompt: server.complete(prompt, **fields), prompts)

    model = oracle.load_model(tiny(family))
    for prompt, choice in zip(prompts, choices, strict=True):
        ids = prompt + choice["token_ids"]
        truth = oracle.logprobs(model, ids[:-1])
        assert choice["token_ids"] == truth[-12:].argmax(-1).tolist()
        expected = truth[range(len(truth)), ids[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)


def prompt_logprobs(folder, ids, **options):
    request = inline.submit(0, ids, max_tokens=0, prompt_logprobs=0)
    (outputs,) = inline.run(inline.load_replica(folder, **options), request)
    return torch.tensor([score.value for o in outputs for score in o.prompt_logprobs])


def their_prompt_logprobs(folder, ids, dtype=torch.float32):
    return oracle.logprobs(oracle.load_model(folder, dtype), ids)[range(len(ids) - 1), ids[1:]]


YARN = {"rope_type": "yarn"} | checkpoints.STRETCH
WINDOW = {"use_sliding_window": True, "sliding_window": 24}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"rope_scaling": None, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}, "head_dim": 20}),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "num_key_value_heads": 8}),
        ("llama", {"rope_scaling": None, "rope_parameters": YARN | {"rope_theta": 900}}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", WINDOW | {"max_window_layers": 1}),
        ("qwen3", WINDOW | {"layer_types": ["sliding_attention"] + ["full_attention"] * 2}),
        ("qwen3", {"rope_scaling": YARN | {"attention_factor": 0.8, "truncate": False}}),
        ("qwen3", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 1.0, "beta_fast": 8}}),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": True}),
        ("glm4", {"attention_bias": True, "rope_scaling": YARN}),
    ],
)
def test_variants_of_a_config(tmp_path, family, changes):
    folder, ids = (
        checkpoints.write_checkpoint(tmp_path, family, **changes),
        oracle.random_ids(150, 1),
    )
    error = prompt_logprobs(folder, ids, dtype="float32") - their_prompt_logprobs(folder, ids)
    assert error.abs().max() < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_operations_run_every_family(tiny, family):
    ids = oracle.random_ids(67, 1)
    ours = prompt_logprobs(tiny(family), ids, dtype="float32", kernels="reference", chunk=30)
    assert (ours - their_prompt_logprobs(tiny(family), ids)).abs().max() < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_half_precision_is_as_accurate_as_in_transformers(tiny, family, dtype):
    ids = oracle.random_ids(150, 1)
    truth = their_prompt_logprobs(tiny(family), ids)
    theirs = their_prompt_logprobs(tiny(family), ids, getattr(torch, dtype))
    ours = prompt_logprobs(tiny(family), ids, dtype=dtype)
    assert (ours - truth).abs().max() <= 2 * (theirs - truth).abs().max()
