"""The LoRA flags, in each of vLLM's forms."""

import pytest

from stoker.args.keywords import resolve_keywords
from stoker.args.resolve import resolve
from stoker.config import LoraConfig, LoraModule
from stoker.errors import UsageError

MODULES = (LoraModule("a", "dir/lr=1,r=8"), LoraModule("b", "some/adapter", "m"))
FIRST = '{"name": "a", "path": "dir/lr=1,r=8"}'
SECOND = '{"name": "b", "path": "some/adapter", "base_model_name": "m", "is_3d_lora_weight": false}'


def lora_of(*flags, **environ):
    return resolve(["m", "--enable-lora", *flags], environ).config.lora


def test_the_flags_set_their_fields():
    flags = "--max-loras 3 --max-lora-rank 64 --lora-dtype half --lora-target-modules a b"

    assert lora_of("--lora-dtype", "auto") == LoraConfig()
    assert lora_of(*flags.split(), VLLM_ALLOW_RUNTIME_LORA_UPDATING="True") == LoraConfig(
        max_loras=3,
        max_lora_rank=64,
        lora_dtype="float16",
        target_modules=("a", "b"),
        allow_runtime_updates=True,
    )


@pytest.mark.parametrize("values", [["a=dir/lr=1,r=8", "", SECOND], [f"[{FIRST}, {SECOND}]"]])
def test_modules_are_pairs_or_json(values):
    assert lora_of("--lora-modules", *values).modules == MODULES


def test_modules_in_a_config_file_and_as_a_keyword(tmp_path):
    file = tmp_path / "config.yaml"
    file.write_text(f"lora-modules:\n  - a=dir/lr=1,r=8\n  - {SECOND}\n")
    keywords = {"model": "m", "enable_lora": True, "lora_modules": [FIRST, MODULES[1]]}

    assert lora_of("--config", str(file)).modules == MODULES
    assert resolve_keywords(keywords, {})[0].lora.modules == MODULES


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        (["dir"], "NAME=PATH"),
        (["a="], "NAME=PATH"),
        (['{"name": "a"}'], "`path`"),
        (['{"name": "a", "path": "b", "rank": 1}'], "`rank`"),
        (["a=b", "a=c"], "2 adapters named a"),
    ],
)
def test_bad_modules_are_refused(values, problem):
    with pytest.raises(UsageError, match=f"--lora-modules.*{problem}"):
        lora_of("--lora-modules", *values)


def test_without_the_switch_modules_are_refused_and_the_rest_is_ignored():
    resolved = resolve(["m", "--max-loras", "2"], {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"})

    assert (resolved.config.lora, len(resolved.notices)) == (None, 2)
    with pytest.raises(UsageError, match="--lora-modules needs --enable-lora"):
        resolve(["m", "--lora-modules", "a=b"], {})
