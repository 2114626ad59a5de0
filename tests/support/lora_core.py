"""An engine core with LoRA in the test's own process, and its comparison with PEFT."""

import io
from collections import defaultdict
from functools import partial
from itertools import chain, pairwise

import msgspec
import pytest
import torch

from stoker.adapters.packing import pack
from stoker.adapters.peft_config import read_peft_config
from stoker.adapters.peft_tensors import TensorMatcher
from stoker.checkpoint.tensors import read_safetensors_header
from stoker.config import LoraConfig
from stoker.ipc.lora_messages import AdapterPart, AdapterRef, LowRankUpdate, ReplacedRows
from tests.support import oracle
from tests.support.in_process import load_engine_core, make_request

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
    import peft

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


def assert_matches_peft(adapters, adapted, folder, prompt=PROMPT, max_tokens=6):
    tolerance = 2e-3
    ask = partial(request_with, prompt=prompt, max_tokens=max_tokens)
    adapter = adapters.read(folder)
    outputs, base = adapters.run(ask(adapter, prompt_logprobs=0), ask(None, 1, prompt_logprobs=0))
    logprobs = [each.logprob for output in outputs for each in output.prompt_logprobs or ()]
    sampled = [output for output in outputs if output.new_token_id is not None]
    logprobs += [output.logprobs.logprob for output in sampled]
    ids = prompt + [output.new_token_id for output in sampled]
    expected = oracle.logprobs(adapted, ids[:-1])[range(len(ids) - 1), ids[1:]]
    assert logprobs == pytest.approx(expected.tolist(), abs=tolerance)
    # Without prompt logprobs, the last layer computes only the last token.
    (plain,) = adapters.run(ask(adapter, 2, salt="uncached"))
    assert [output.logprobs.logprob for output in plain] == pytest.approx(
        logprobs[-max_tokens:], abs=1e-4
    )
    without = [each.logprob for output in base for each in output.prompt_logprobs or ()]
    assert without != pytest.approx(logprobs[: len(without)], abs=5 * tolerance)
