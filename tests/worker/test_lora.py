"""LoRA in an engine core: every family against PEFT, and adapters that share steps and slots."""

import io
from collections import defaultdict
from itertools import chain, pairwise

import msgspec
import peft
import pytest
import torch

from stoker.adapters.packing import pack
from stoker.adapters.peft_config import read_peft_config
from stoker.adapters.peft_tensors import TensorMatcher
from stoker.checkpoint.tensors import read_safetensors_header
from stoker.config import LoraConfig, SpeculativeConfig
from stoker.ipc.lora_messages import AdapterPart, AdapterRef, LowRankUpdate, ReplacedRows
from stoker.models import FAMILIES
from tests.support import oracle, traced
from tests.support.in_process import client_view, load_engine_core, make_request, run_requests
from tests.support.simulated_gpu import simulate

PROMPT = oracle.random_ids(70, 1)
LORA = LoraConfig(max_loras=2, max_lora_rank=24)


class Adapters:
    """Stands for an API server: it reads adapters, and answers a core's fetches between steps."""

    def __init__(self, directory, lora=LORA, **options):
        self.core = load_engine_core(directory, lora=lora, **options)
        self.targets = self.core.lora_support.targets
        self.fetches = []
        self.core.fetch_adapter_part = self.fetches.append
        self._lora = lora
        self._parts = {}

    def read(self, folder):
        support, weights = self.core.lora_support, folder / "adapter_model.safetensors"
        config = read_peft_config(folder / "adapter_config.json")
        changes = TensorMatcher(support, self._lora).match(config, read_safetensors_header(weights))
        with weights.open("rb") as source:
            packed = pack(changes, support, source, target := io.BytesIO(), lambda: None)
        decode = msgspec.msgpack.Decoder(list[LowRankUpdate | ReplacedRows]).decode
        bounds = pairwise((0, *packed.part_ends))
        changes = [each for start, stop in bounds for each in decode(target.getvalue()[start:stop])]
        self._parts[packed.digest] = [changes[:1], changes[1:]]
        return AdapterRef(packed.digest, folder.name, packed.replaces_matrices)

    def run(self, *requests):
        core, outputs = self.core, defaultdict(list)
        digests = {each.request_id: each.adapter.digest for each in requests if each.adapter}
        for request in requests:
            core.add_request(request)
        while core.has_requests:
            for output in chain.from_iterable(core.step()):
                outputs[output.request_id].append(output)
            while self.fetches:
                fetch = self.fetches.pop()
                digest = digests[fetch.request_id]
                changes = self._parts[digest][fetch.index]
                core.handle_message(AdapterPart(digest, fetch.index, fetch.index == 1, changes))
            core.scheduler.check_invariants()
        return [outputs[request.request_id] for request in requests]


def request_with(adapter, request_id=0, prompt=PROMPT, **sampling):
    sampling = {"temperature": 0, "max_tokens": 6, "logprobs": 0} | sampling
    return msgspec.structs.replace(make_request(request_id, prompt, **sampling), adapter=adapter)


def save_adapter(model, folder, seed=0, **config):
    """Give a transformers model a random adapter, and return PEFT's model of it."""
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 5, "lora_alpha": 7} | config))
    for name, parameter in adapted.named_parameters():
        if parameter.requires_grad and "modules_to_save" in name:
            parameter.data += (
                torch.randn_like(parameter) * parameter.abs().mean().clamp(min=0.2) / 3
            )
        elif parameter.requires_grad:
            parameter.data = torch.randn_like(parameter) * 0.4 / parameter.shape[1] ** 0.5
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.eval()


def modules_of(model, targets, *kinds):
    """transformers' names for the targets of these kinds."""
    present = dict(model.named_modules())
    return [
        next(each for each in (name, *target.aliases) if each in present)
        for name, target in targets.items()
        if target.kind in kinds
    ]


def assert_matches_peft(adapters, adapted, folder, tolerance=2e-3):
    adapter = adapters.read(folder)
    outputs, base = adapters.run(
        request_with(adapter, prompt_logprobs=0), request_with(None, 1, prompt_logprobs=0)
    )
    logprobs = [each.logprob for output in outputs for each in output.prompt_logprobs or ()]
    sampled = [output for output in outputs if output.new_token_id is not None]
    logprobs += [output.logprobs.logprob for output in sampled]
    ids = PROMPT + [output.new_token_id for output in sampled]
    expected = oracle.logprobs(adapted, ids[:-1])[range(len(ids) - 1), ids[1:]]
    assert logprobs == pytest.approx(expected.tolist(), abs=tolerance)
    without = [each.logprob for output in base for each in output.prompt_logprobs or ()]
    assert without != pytest.approx(logprobs[: len(without)], abs=5 * tolerance)


def quick_only(families, *quick):
    return [
        pytest.param(each, marks=() if each in quick else pytest.mark.full) for each in families
    ]


@pytest.mark.parametrize("family", quick_only(FAMILIES, "llama", "gemma3", "deepseek_v3"))
def test_an_adapter_on_every_target_of_a_native_family_matches_peft(tiny, tmp_path, family):
    adapters = Adapters(tiny(family), dtype="float32", chunk=50)
    model = oracle.load_model(tiny(family))
    adapted = save_adapter(
        model,
        tmp_path,
        target_modules=modules_of(model, adapters.targets, "linear", "embedding", "head"),
    )
    assert not any("experts." in name.replace("shared_experts", "") for name in adapters.targets)
    assert_matches_peft(adapters, adapted, tmp_path)


@pytest.mark.parametrize("family", quick_only(traced.FAMILIES, "gpt2"))
def test_an_adapter_on_every_target_of_a_traced_model_matches_peft(tmp_path, family):
    directory = traced.write_checkpoint(tmp_path, family)
    adapters = Adapters(directory, dtype="float32", chunk=50, max_len=256)
    model = oracle.load_model(directory)
    targets = modules_of(model, adapters.targets, "linear", "embedding", "head")
    if family in ("mamba", "nemotron_h"):  # PEFT refuses it.
        targets = [name for name in targets if not name.endswith("out_proj")]
    adapted = save_adapter(model, tmp_path / "adapter", target_modules=targets)
    assert_matches_peft(adapters, adapted, tmp_path / "adapter")


@pytest.mark.parametrize(
    "family", quick_only(["llama", "gemma3_text", "qwen3_next"], "gemma3_text")
)
def test_replaced_embeddings_heads_and_norms_match_peft(tiny, tmp_path, family):
    adapters = Adapters(tiny(family), dtype="float32", chunk=50)
    model = oracle.load_model(tiny(family))
    replaced = modules_of(model, adapters.targets, "embedding", "head", "norm")
    adapted = save_adapter(model, tmp_path, target_modules=["o_proj"], modules_to_save=replaced)
    assert_matches_peft(adapters, adapted, tmp_path)


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    """Four adapters for the tiny Llama, of different ranks and on different modules."""
    configs = [
        {"target_modules": "all-linear", "r": 24},
        {"target_modules": ["v_proj", "down_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "input_layernorm"]},
        {"target_modules": ["up_proj"], "modules_to_save": ["embed_tokens"], "r": 1},
    ]
    folders = [tmp_path_factory.mktemp("adapter") for _ in configs]
    for seed, (folder, config) in enumerate(zip(folders, configs, strict=True)):
        save_adapter(oracle.load_model(tiny()), folder, seed, **config)
    return folders


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quantization": "w4a8"},
        {"async_scheduling": True, "blocks": 16, "max_len": 128},
        {"speculation": SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1)},
    ],
    ids=["plain", "quantized", "async and preempted", "speculative"],
)
def test_a_request_has_the_same_bits_beside_more_adapters_than_slots(tiny, folders, options):
    shared = {"quantization": options.get("quantization")}
    alone = Adapters(tiny(), eager=True, prefix_caching=False, **shared)
    crowd = Adapters(tiny(), chunk=40, **options)
    refs = [None, *map(alone.read, folders)]
    assert refs[1:] == list(map(crowd.read, folders))
    requests = [
        request_with(refs[index % 5], index, PROMPT[: 40 + index], max_tokens=8 + index, logprobs=2)
        for index in range(10)
    ]
    expected = [client_view(*alone.run(request)) for request in requests]
    for _ in range(2):  # The second time, from the prefix cache.
        assert list(map(client_view, crowd.run(*requests))) == expected
    without_lora = load_engine_core(tiny(), **shared)
    assert client_view(*run_requests(without_lora, requests[0])) == expected[0]


def test_cached_blocks_go_by_an_adapters_content(tiny, folders):
    adapters = Adapters(tiny())
    first, second = map(adapters.read, folders[:2])
    renamed = msgspec.structs.replace(first, name="another name")
    impostor = msgspec.structs.replace(second, name=first.name)
    hits = [
        adapters.run(request_with(each))[0][0].num_cached_tokens
        for each in (None, first, impostor, renamed, None)
    ]
    assert hits == [0, 0, 0, 64, 64]


def test_only_the_chosen_modules_get_slots(tiny):
    lora = LoraConfig(target_modules=("v_proj", "lm_head"))
    names = Adapters(tiny(), lora).targets
    assert {name.rpartition(".")[2] for name in names} == {"v_proj", "lm_head"}


@pytest.mark.full
def test_the_triton_kernels_match_peft_in_a_padded_step(tiny, tmp_path, monkeypatch):
    simulate(monkeypatch.setattr)
    adapters = Adapters(tiny(), dtype="float32", device="cuda", seqs=4)
    adapted = save_adapter(
        oracle.load_model(tiny()),
        tmp_path,
        target_modules=["q_proj", "v_proj", "down_proj", "embed_tokens"],
        modules_to_save=["lm_head", "input_layernorm"],
    )
    assert_matches_peft(adapters, adapted, tmp_path)
