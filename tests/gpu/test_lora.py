"""The Triton LoRA kernels, against float64 and PEFT."""

import pytest
import torch
from torch.testing import assert_close

from stoker.config import LoraConfig
from tests.gpu.conftest import DTYPES, HostTensorOps
from tests.ops.lora import RandomLora, add_lora, add_lora_embeddings, one_hot, random_slots
from tests.support import oracle
from tests.support.lora_core import Adapters, assert_matches_peft, save_adapter
from tests.support.tiny import write_checkpoint

TOLERANCES = {"float32": 1e-4, "float16": 0.03, "bfloat16": 0.25}


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_row_gets_its_own_slots_update_with_the_same_bits_in_any_batch(dtype):
    ops = HostTensorOps().ops
    lora = RandomLora(300, (140, 8, 33), dtype)
    stored = getattr(torch, dtype)
    base, x = torch.randn(45, 181).to(stored), torch.randn(45, 300).to(stored)
    slots = random_slots(45)
    slots[20:40] = 3  # More than one tile.
    handle = lora.load(ops)
    out = add_lora(ops, handle, base, x, slots)
    assert_close(out.double(), lora.expected(base, x, slots), rtol=0, atol=TOLERANCES[dtype])
    assert torch.equal(out[slots < 0], base[slots < 0])
    assert torch.equal(add_lora(ops, handle, base[38:41], x[38:41], slots[38:41]), out[38:41])


@pytest.mark.parametrize("dtype", DTYPES)
def test_embeddings_get_the_update_of_their_own_shard(dtype):
    ops = HostTensorOps().ops
    lora = RandomLora(77, (48,), dtype)
    input_ids = torch.randint(-1, 200, (40,), dtype=torch.int32)
    base, slots = torch.randn(40, 48).to(getattr(torch, dtype)), random_slots(40)
    out = add_lora_embeddings(ops, lora.load(ops), base, input_ids, 60, slots)
    expected = lora.expected(base, one_hot(input_ids, 60, 77), slots)
    assert_close(out.double(), expected, rtol=0, atol=TOLERANCES[dtype])


@pytest.mark.full
def test_a_model_with_an_adapter_matches_peft_in_padded_graphs(tmp_path):
    pytest.importorskip("peft")
    base = write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    lora = LoraConfig(max_loras=2, target_modules=("v_proj", "embed_tokens", "lm_head", "norm"))
    adapters = Adapters(base, lora, dtype="float32", device="cuda", seqs=4, blocks=512)
    adapted = save_adapter(
        oracle.load_model(base),
        tmp_path / "adapter",
        target_modules=["v_proj", "embed_tokens"],
        modules_to_save=["lm_head", "model.norm"],
    )
    assert_matches_peft(adapters, adapted, tmp_path / "adapter", oracle.random_ids(5, 1), 3)
