"""Families with no file of their own, traced into the GPU's operations, against transformers."""

import pytest
import torch

from tests.gpu.test_families import OUTPUT, PROMPTS, ask, load
from tests.support import in_process, oracle
from tests.support.simulated_gpu import ON_GPU
from tests.support.tiny import VOCAB, write_tokenizer

BASE = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
BASE |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
BASE |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOW = {"head_dim": 16, "sliding_window": 8}
MAMBA = {"mamba_n_heads": 2, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 8}
# Between them, they launch every kernel that only the Transformers backend has.
FAMILIES = {
    "gemma2": WINDOW | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0},
    "gpt_oss": WINDOW | EXPERTS,
    "granitemoehybrid": EXPERTS
    | MAMBA
    | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 32},
    "mixtral": EXPERTS,
}
HALF = "bfloat16" if ON_GPU else "float16"

pytestmark = pytest.mark.full


def write_checkpoint(directory, family):
    import transformers

    from stoker.models.transformers.random_model import randomize

    config = transformers.AutoConfig.for_model(family, **BASE | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model, seed=0)
    model.save_pretrained(directory)
    write_tokenizer(directory)
    return directory


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["gpt_oss", "granitemoehybrid"])
def test_answers_are_those_of_transformers(tmp_path, family):
    """Three streams run as a graph of four rows, so one row is padding."""
    model_dir = write_checkpoint(tmp_path, family)
    replica, model = load(model_dir, dtype="float32"), oracle.load_model(model_dir)
    for prompt, outputs in zip(PROMPTS, ask(replica), strict=True):
        ids = [output.new_token_id for output in outputs]
        truth = oracle.logprobs(model, prompt + ids[:-1])[-OUTPUT:].max(-1)
        assert ids == truth.indices.tolist()
        scores = torch.tensor([output.logprobs.logprob for output in outputs])
        torch.testing.assert_close(scores, truth.values, rtol=0, atol=1e-3)
    assert 4 not in replica._runner.forward.uncaptured_sizes


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["gemma2"])
def test_invariant_bits_are_equal_alone_and_eager_or_in_chunks_and_graphs(tmp_path, family):
    model_dir, options = write_checkpoint(tmp_path, family), {"invariant": True, "dtype": HALF}
    plain = load(model_dir, eager=True, async_scheduling=False, prefix_caching=False, **options)
    (alone,) = ask(plain, PROMPTS[:1])
    batched, *_ = ask(load(model_dir, chunk=7, **options))
    assert in_process.client_view(batched) == in_process.client_view(alone)
