"""Adapters that PEFT saves give what PEFT itself gives once it has loaded them, in float32."""

import itertools

import pytest
import torch

from stoker import LLM, SamplingParams
from stoker.lora.request import LoRARequest
from tests.support.adapters import (
    WEIGHTS,
    change_config,
    changing_tensors,
    peft_prompt_logprobs,
    save_adapter,
    wrap_model,
    write_adapter,
)
from tests.support.oracle import random_ids

PROMPT = random_ids(37, seed=1)
TOLERANCE = 2e-4  # Two float32 sums in different orders, over three layers.
UNTIED, TIED = "llama", "qwen2"
Q = {"target_modules": ["q_proj"]}
EMBEDDINGS = {"target_modules": ["embed_tokens", "lm_head"]}
WITH_BASE = {"save_options": {"save_embedding_layers": True}}
WITHOUT_BASE = {"save_options": {"save_embedding_layers": False}}

CASES = {
    "all linear": (UNTIED, {"target_modules": "all-linear"}),
    "default targets": (UNTIED, {"target_modules": None}),
    "mixed ranks and alphas": (
        UNTIED,
        {
            "rank_pattern": {r"layers\.1\.mlp\.up_proj": 3, "up_proj": 16, "^v_proj": 2},
            "alpha_pattern": {"[kv]_proj": 5.5, "^model.layers.0.self_attn.o_proj": 40},
        },
    ),
    "rsLoRA": (UNTIED, {"use_rslora": True, "rank_pattern": {"q_proj": 4}}),
    "regular expressions": (
        UNTIED,
        {"target_modules": r".*\.(q|down)_proj", "exclude_modules": r".*\.0\..*"},
    ),
    "some layers": (
        UNTIED,
        {"layers_to_transform": [0, 2], "layers_pattern": "layers", "exclude_modules": ["k_proj"]},
    ),
    "one layer": (UNTIED, {"layers_to_transform": 0}),
    "embeddings and head": (UNTIED, EMBEDDINGS),
    "embeddings and head alone": (UNTIED, EMBEDDINGS | WITHOUT_BASE),
    "saved matrices": (UNTIED, Q | {"modules_to_save": ["embed_tokens", "lm_head"]}),
    "saved norms": (UNTIED, Q | {"modules_to_save": ["input_layernorm", "norm"]}),
    "pickle": (UNTIED, {"save_options": {"safe_serialization": False}}),
    "tied embeddings and head": (TIED, EMBEDDINGS),
    "tied update": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "tied, saved embeddings": (TIED, Q | {"modules_to_save": ["embed_tokens"]}),
    "tied, saved head and base": (TIED, Q | {"modules_to_save": ["lm_head"]} | WITH_BASE),
    "tied copy": (TIED, Q | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}
QUICK_CASES = ("mixed ranks and alphas", "rsLoRA", "regular expressions", "some layers")
QUICK_CASES += ("embeddings and head", "saved norms")
FULL = pytest.mark.full

_ids = itertools.count(1)


@pytest.fixture(scope="module")
def llms(tiny):
    """A function from a family to its engine."""
    running = {}

    def get(family):
        if family not in running:
            running[family] = LLM(
                tiny(family), dtype="float32", max_model_len=256, enable_lora=True, max_loras=2
            )
        return running[family]

    yield get
    for llm in running.values():
        llm.shutdown()


def prompt_logprobs(llm, adapter):
    request = adapter and LoRARequest("tuned", next(_ids), adapter)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    (output,) = llm.generate([PROMPT], params, lora_request=request, use_tqdm=False)
    rows = output.prompt_logprobs[1:]
    return [row[token].logprob for token, row in zip(PROMPT[1:], rows, strict=True)]


def assert_agrees_with_peft(llm, base, adapter):
    expected = peft_prompt_logprobs(base, adapter, PROMPT)
    assert prompt_logprobs(llm, adapter) == pytest.approx(expected, abs=TOLERANCE)
    assert prompt_logprobs(llm, None) != pytest.approx(expected, abs=20 * TOLERANCE)


@pytest.mark.parametrize(
    "case", [each if each in QUICK_CASES else pytest.param(each, marks=FULL) for each in CASES]
)
def test_an_adapter_agrees_with_peft(llms, tiny, tmp_path, case):
    family, config = CASES[case]
    adapter = write_adapter(tmp_path, tiny(family), **config)

    assert_agrees_with_peft(llms(family), tiny(family), adapter)


@pytest.mark.full
@pytest.mark.parametrize("family", [UNTIED, TIED])
@pytest.mark.parametrize(
    ("config", "changed"),
    [
        ({"target_modules": ["embed_tokens"]}, "model.embed_tokens.base_layer.weight"),
        (EMBEDDINGS, "lm_head.base_layer.weight"),
        (Q | WITH_BASE, "lm_head.weight"),
        (Q | WITH_BASE | {"modules_to_save": ["lm_head"]}, "model.embed_tokens.weight"),
        (Q | WITH_BASE | {"modules_to_save": ["lm_head"]}, "lm_head.original_module.weight"),
    ],
)
def test_base_weights_that_were_saved_along_overwrite_the_models(
    llms, tiny, tmp_path, family, config, changed
):
    adapter = write_adapter(tmp_path, tiny(family), **config)
    with changing_tensors(adapter) as tensors:
        tensors[f"base_model.model.{changed}"] *= 1.25

    assert_agrees_with_peft(llms(family), tiny(family), adapter)


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adapter_in_half_precision(llms, tiny, tmp_path, dtype):
    adapter = write_adapter(tmp_path, tiny())
    with changing_tensors(adapter) as tensors:
        tensors |= {name: tensor.to(dtype) for name, tensor in tensors.items()}

    assert_agrees_with_peft(llms(UNTIED), tiny(), adapter)


@pytest.mark.full
def test_a_pickle_may_hold_transposed_tensors(llms, tiny, tmp_path):
    adapter = write_adapter(tmp_path, tiny(), **Q)
    expected = prompt_logprobs(llms(UNTIED), adapter)
    with changing_tensors(adapter) as tensors:
        transposed = {name: tensor.T.contiguous().T for name, tensor in tensors.items()}
    torch.save(transposed, adapter / "adapter_model.bin")
    (adapter / WEIGHTS).unlink()

    assert prompt_logprobs(llms(UNTIED), adapter) == expected


@pytest.mark.full
def test_a_converted_pissa_adapter_is_a_plain_one(llms, tiny, tmp_path):
    model = wrap_model(tiny(), init_lora_weights="pissa", **Q)
    initial = save_adapter(model, tmp_path / "initial")
    change_config(initial, init_lora_weights=True)
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter *= 1.5
    converted = save_adapter(
        model, tmp_path / "converted", path_initial_model_for_weight_conversion=str(initial)
    )

    assert_agrees_with_peft(llms(UNTIED), tiny(), converted)
