"""What is refused in an adapter's files, and what its digest depends on."""

import io
import os
import shutil

import msgspec
import pytest
import torch
from msgspec.structs import replace

from stoker.adapters import client, packing
from stoker.adapters.limits import BadAdapter
from stoker.adapters.peft_config import read_peft_config
from stoker.adapters.peft_tensors import TensorMatcher
from stoker.checkpoint.source import find_model
from stoker.checkpoint.tensors import read_safetensors_header
from stoker.config import Config, LoraConfig, LoraModule, ModelConfig
from stoker.engine.lora.adapter import AdapterContent
from stoker.errors import CheckpointError
from stoker.ipc.lora_messages import AdapterPart
from tests.support.adapters import (
    CONFIG,
    SLOW_PATTERN,
    WEIGHTS,
    change_config,
    changing_tensors,
    write_adapter,
)
from tests.support.in_process import load_engine_core
from tests.support.tiny import VOCAB

PREFIX = "base_model.model."
MODULE = "model.layers.1.self_attn.q_proj"
A, B = (f"{PREFIX}{MODULE}.lora_{letter}.weight" for letter in "AB")
SERVER = Config(model=ModelConfig(name="m"), lora=LoraConfig(), stall_timeout_seconds=1)


@pytest.fixture(scope="module")
def support(tiny):
    return load_engine_core(tiny(), dtype="float16", lora=LoraConfig()).lora_support


def pack(adapter, support, lora=SERVER.lora):
    """Do the helper's work in this process."""
    config = read_peft_config(adapter / CONFIG)
    changes = TensorMatcher(support, lora).match(config, read_safetensors_header(adapter / WEIGHTS))
    with (adapter / WEIGHTS).open("rb") as source:
        return packing.pack(changes, support, source, io.BytesIO(), lambda: None)


def read(adapter, support, max_bytes=1 << 30):
    modules = [LoraModule("tuned", str(adapter))]
    ((_, packed, fd),) = client.read_adapters(modules, SERVER, support, max_bytes)
    return AdapterContent(packed, fd)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"peft_type": None}, "peft_type"),
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "lora_only"}, "'lora_only'"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "on experts"),
        ({"use_qalora": True}, "use_qalora"),
        ({"use_next_years_variant": {"k": 1}}, "use_next_years_variant"),
        *(
            ({"init_lora_weights": init}, f"'{init}'")
            for init in ("pissa", "pissa_niter_4", "OLoRA", "loftq", "corda", "lora_ga")
        ),
        ({"r": 0}, r"\$\.r"),
        ({"r": "8"}, r"\$\.r"),
        ({"r": 4}, r"lora_A.weight has the shape \[8, \d+\], and must have \[4, "),
        ({"rank_pattern": {"q_proj": 64}}, "q_proj.lora_A.weight has rank 64.*--max-lora-rank 64"),
        ({"lora_alpha": float("nan")}, "scaling of nan"),
        ({"lora_alpha": 1e300}, "scaling"),
        ({"exclude_modules": ["q_proj"]}, "q_proj.lora_A.weight, but its config does not target"),
        ({"layers_to_transform": [0, 2]}, r"layers\.1\..*does not target"),
        ({"modules_to_save": ["lm_head"]}, "lm_head, but it lacks its weight"),
    ],
)
def test_a_config_is_refused_by_name(adapter, support, keys, named):
    change_config(adapter, **keys)

    with pytest.raises(CheckpointError, match=named):
        pack(adapter, support)


@pytest.mark.parametrize(
    ("name", "tensor", "problem"),
    [
        ("model.layers.1.mlp.experts.3.up_proj.lora_A.weight", (8, 128), "on experts"),
        ("model.visual.blocks.0.attn.qkv.lora_A.weight", (8, 128), "vision encoder"),
        ("model.layers.3.mlp.up_proj.lora_A.weight", (8, 128), "this model lacks"),
        ("score.weight", (2, 128), "this model lacks"),
        (f"{MODULE}.lora_magnitude_vector", (256,), "neither"),
        (f"{MODULE}.lora_B.bias", (256,), "neither"),
        (f"{MODULE}.base_layer.weight", (256, 128), "whole linear layer"),
        (f"{MODULE}.lora_embedding_A", (8, 128), "does not fit"),
        (f"{MODULE}.lora_B.weight", (255, 8), r"must have \[256, 8\]"),
        ("lm_head.weight", (VOCAB + 2, 128), "resized vocabulary"),
        (f"{MODULE}.lora_A.weight", torch.zeros(8, 128, dtype=torch.int8), "is I8"),
        (f"{MODULE}.lora_A.weight", torch.full((8, 128), -torch.nan), "holds nan"),
        (f"{MODULE}.lora_A.weight", torch.full((8, 128), -torch.inf).bfloat16(), "holds inf"),
        (f"{MODULE}.lora_A.weight", torch.full((8, 128), -65520.0), "overflows float16"),
    ],
)
def test_a_tensor_is_refused_by_name(adapter, support, name, tensor, problem):
    with changing_tensors(adapter) as tensors:
        tensors[PREFIX + name] = torch.zeros(tensor) if isinstance(tensor, tuple) else tensor

    with pytest.raises(CheckpointError, match=f"{name} .*({problem})"):
        pack(adapter, support)


def test_an_adapter_that_changes_nothing_is_refused(adapter, support):
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with changing_tensors(adapter) as tensors:
        tensors.clear()
        tensors[PREFIX + "model.norm.modules_to_save.weight"] = torch.zeros(128)

    with pytest.raises(CheckpointError, match=r"changes nothing.*model\.norm"):
        pack(adapter, support)


@pytest.mark.parametrize("missing", [[A], [B], [A, B]])
def test_a_missing_tensor_is_named(adapter, support, missing):
    with changing_tensors(adapter) as tensors:
        for name in missing:
            del tensors[name]

    with pytest.raises(CheckpointError, match=f"(not|lacks) {missing[0].removeprefix(PREFIX)}"):
        pack(adapter, support)


def test_a_module_outside_the_flags_list_names_the_flag(adapter, support):
    only_q = {name: each for name, each in support.targets.items() if name.endswith("q_proj")}

    with pytest.raises(CheckpointError, match="--lora-target-modules allows only q_proj"):
        pack(adapter, replace(support, targets=only_q), LoraConfig(target_modules=("q_proj",)))


def test_the_digest_covers_what_affects_a_result_and_nothing_else(adapter, adapters, support):
    digest = pack(adapters[0], support).digest
    change_config(adapter, lora_dropout=0.5, base_model_name_or_path="other", new_key=None)
    text = (adapter / CONFIG).read_text().replace(", ", ",\r\n\r\n")
    (adapter / CONFIG).write_text(text, encoding="utf-8-sig")
    assert pack(adapter, support).digest == digest

    others = [pack(adapter, replace(support, dtype="bfloat16"))]
    others.append(pack(adapter, replace(support, numerics_version=support.numerics_version + 1)))
    shutil.copy(adapters[0] / CONFIG, adapter)
    with changing_tensors(adapter) as tensors:
        tensors[B][-1, -1] = 65519  # The most that float16 takes.
    others.append(pack(adapter, support))
    change_config(adapter, alpha_pattern={MODULE: 17})
    others.append(pack(adapter, support))
    assert len({digest, *(each.digest for each in others)}) == 5


def test_the_parts_of_a_large_adapter_hold_every_row_once(tiny, tmp_path, support):
    rows = 3 * packing.PART_BYTES // (4 * 128) + 5
    targets = support.targets | {"lm_head": replace(support.targets["lm_head"], shape=(rows, 128))}
    adapter = write_adapter(tmp_path, tiny(), target_modules=["q_proj"])
    head = torch.randn(rows, 128)
    with changing_tensors(adapter) as tensors:
        tensors[f"{PREFIX}lm_head.weight"] = head

    content = read(adapter, replace(support, targets=targets))

    encoded = map(msgspec.msgpack.encode, map(content.get_part, range(4)))
    parts = [msgspec.msgpack.decode(data, type=AdapterPart) for data in encoded]
    assert [part.is_last for part in parts] == [False, False, False, True]
    replaced = [each for part in parts for each in part.changes if each.module == "lm_head"]
    assert [each.first_row for each in replaced] == list(range(0, rows, replaced[0].rows.shape[0]))
    assert b"".join(each.rows.data for each in replaced) == head.numpy().tobytes()
    assert content.packed.replaces_matrices


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.full
def test_a_pickle_runs_no_code(adapter, support):
    (adapter / WEIGHTS).unlink()
    torch.save({A: RunsCode(adapter / "ran")}, adapter / "adapter_model.bin")

    with pytest.raises(BadAdapter, match="runs no code"):
        read(adapter, support)
    assert not (adapter / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda adapter: os.truncate(adapter / WEIGHTS, 50_000), "is cut short"),
        (lambda adapter: (adapter / WEIGHTS).unlink(), f"has no {WEIGHTS}"),
        (lambda adapter: change_config(adapter, target_modules="(q"), r"bad pattern, in '\(q'"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_the_helper_reports_damage(adapter, support, damage, problem):
    damage(adapter)

    with pytest.raises(BadAdapter, match=f"'tuned' cannot be loaded.*{problem}"):
        read(adapter, support)


def test_an_adapter_past_the_memory_limit_is_refused(adapter, support):
    with pytest.raises(BadAdapter, match="of the memory for adapters is left"):
        read(adapter, support, max_bytes=1000)


def test_many_adapters_are_read_in_order_and_equal_ones_count_once(adapters, support, monkeypatch):
    monkeypatch.setattr(client, "ADAPTERS_PER_HELPER", 1)
    paths = [adapters[0], adapters[1], adapters[0], adapters[2]]
    modules = [LoraModule(f"tuned-{index}", str(path)) for index, path in enumerate(paths)]
    expected = [pack(path, support) for path in paths]
    answers = client.read_adapters(modules, SERVER, support, 2 * expected[0].num_bytes)

    for module, packed in zip(modules[:3], expected, strict=False):
        *answer, fd = next(answers)
        os.close(fd)
        assert answer == [module, packed]
    with pytest.raises(BadAdapter, match=r"'tuned-3'.*memory for adapters"):
        next(answers)


def test_a_helper_that_makes_no_progress_is_given_up(adapter, support, monkeypatch):
    monkeypatch.setattr(client, "MIN_STALL_SECONDS", 0)
    change_config(adapter, alpha_pattern={SLOW_PATTERN: 1})

    with pytest.raises(BadAdapter, match="no progress for 1 s"):
        read(adapter, support)


def test_an_adapter_given_as_the_model_says_how_to_serve_it(adapter):
    change_config(adapter, base_model_name_or_path="some/base", rank_pattern={"q_proj": 32})
    command = f"stoker serve some/base --enable-lora --lora-modules adapter={adapter}"

    with pytest.raises(CheckpointError, match=f"{command} --max-lora-rank 32$"):
        find_model(ModelConfig(name=str(adapter)))
