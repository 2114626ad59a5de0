"""Gemma 4 with images: masks that differ by layer, per-layer inputs and shared KV caches."""

import shutil
from functools import cache
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest
import torch

from stoker.config import SpeculativeConfig
from stoker.models.transformers.vision_tower import ATTENTION_ROWS
from stoker.multimodal.inputs import InvalidImage
from stoker.worker import model_runner
from tests.support import oracle, tiny_vision
from tests.support.images import assert_resumes_with_the_same_bits, noise, part, question, text
from tests.support.in_process import client_view, make_request, run_requests
from tests.support.kv_store import InProcessStore
from tests.support.server import CHAT, Server
from tests.support.traced_images import Served, assert_agrees, declare

SHAPES = ["gemma4", "gemma4_small"]
IMAGES = [noise(150, 61), noise(40, 130, seed=1)]
CONTENT = ["one fire " * 5, IMAGES[0], " two", IMAGES[1], " fire one two" * 12]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: tiny_vision.write_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def served(checkpoint):
    return cache(lambda name: Served.load(checkpoint(name), threads=1, chunk=512))


def assert_request_agrees(checkpoint, served, content, **options):
    request = served.request(0, *content, **options)
    (outputs,) = run_requests(served.core, request)
    token_ids = [each.new_token_id for each in outputs]
    logprobs = [each.logprobs.logprob for each in outputs]
    assert_agrees(checkpoint, content, request.all_token_ids, token_ids, logprobs, **options)
    return request


@pytest.mark.parametrize("name", SHAPES)
def test_prompt_ids_and_logprobs_are_those_of_transformers(checkpoint, served, name):
    setup = served(name).setup
    assert setup.model_info.images, setup.model_info.text_only_reason
    assert setup.model.mm_encoder.bidirectional == (name == "gemma4")
    assert not any("audio" in each for each in setup.declared_models[0].spec.stored_shapes)
    assert_request_agrees(checkpoint(name), served(name), CONTENT)


def test_a_request_may_ask_for_more_soft_tokens_than_the_default(checkpoint, served):
    gemma = served("gemma4")
    request = assert_request_agrees(checkpoint("gemma4"), gemma, CONTENT[:2], max_soft_tokens=280)
    assert 9 * request.mm_items[0].num_embeds > 2 * ATTENTION_ROWS  # So the tower takes chunks.
    assert 1000 < gemma.process(IMAGES[0], max_soft_tokens=1120).num_embeds <= 1120
    with pytest.raises(InvalidImage, match="must be one of"):
        gemma.process(IMAGES[0], max_soft_tokens=100)


@pytest.mark.parametrize("name", SHAPES)
def test_chunks_hits_drafts_preemption_and_the_store_change_no_bit(
    checkpoint, served, name, tmp_path, monkeypatch
):
    monkeypatch.setattr("stoker.scheduler.load_deadlines.MIN_HEAD_START_SECONDS", 30)
    verify_drafts = Mock(wraps=model_runner.rejection_sample)
    monkeypatch.setattr(model_runner, "rejection_sample", verify_drafts)
    alone = served(name)
    sampling = {"max_tokens": 120, "temperature": 0, "logprobs": 2}
    requests = []
    for index, content in enumerate([CONTENT, CONTENT[:3], CONTENT[2:], [*CONTENT, " two one"]]):
        request = alone.request(index, *content)
        requests.append(
            make_request(index, request.all_token_ids, "a", request.mm_items, **sampling)
        )
    expected = [
        client_view(*run_requests(alone.core, msgspec.structs.replace(each, cache_salt=f"{i}")))
        for i, each in enumerate(requests)
    ]

    options = {"dtype": "float32", "max_len": 400, "threads": 1}
    options["mm_processor_kwargs"] = {"max_soft_tokens": 70}  # A step must hold the largest image.
    drafts = SpeculativeConfig(num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2)
    with InProcessStore(tmp_path) as store:
        core = store.load_engine_core(
            checkpoint(name), chunk=23, blocks=25, speculation=drafts, **options
        )
        assert list(map(client_view, run_requests(core, *requests))) == expected
        assert core.scheduler.num_preemptions
        assert verify_drafts.called
        (outputs,) = run_requests(core, requests[0])
        assert client_view(outputs) == expected[0]
        assert outputs[0].num_cached_tokens > requests[0].mm_items[0].stop
    with InProcessStore(tmp_path) as store:
        (outputs,) = run_requests(store.load_engine_core(checkpoint(name), **options), requests[0])
        assert client_view(outputs) == expected[0]
        assert outputs[0].num_external_tokens > requests[0].mm_items[1].stop


def test_layers_with_shared_caches_run_only_on_tokens_whose_logits_are_wanted(served, monkeypatch):
    setup, core, _ = served("gemma4_small")
    assert len(setup.declared_models[0].spec.caches) == 2
    attend, rows = setup.model.ops.attention, []

    def count_rows(q, *args, **kwargs):
        rows.append(len(q))
        return attend(q, *args, **kwargs)

    monkeypatch.setattr(setup.model.ops, "attention", count_rows)
    ids = oracle.random_ids(30, seed=1)
    sampling = {"max_tokens": 1, "temperature": 0, "logprobs": 3}
    (short,) = run_requests(core, make_request(0, ids, "short", **sampling))
    (whole,) = run_requests(core, make_request(0, ids, "whole", prompt_logprobs=0, **sampling))
    assert rows == [30, 30, 1, 1] + [30] * 4
    assert client_view(short)["tokens"] == client_view(whole)["tokens"]


def test_a_config_alone_is_planned_with_its_vision_tower(checkpoint, served, tmp_path):
    shutil.copy(checkpoint("gemma4_small") / "config.json", tmp_path)
    assert declare(tmp_path).plan.weight_bytes == served("gemma4_small").setup.plan.weight_bytes


@pytest.mark.full
def test_gemma4_unified_has_whole_patches_and_no_image_beyond_its_window(served):
    unified = served("gemma4_unified")
    image = noise(120, 84)  # Of 10 by 7 patches, so it is not resized.
    inputs = unified.processor(unified.processor.marker, [image], {}).image_inputs
    patch = torch.tensor(np.array(image.crop((24, 12, 36, 24)))).flatten() / 255
    assert inputs["image_position_ids"][0, 12].tolist() == [2, 1]
    assert torch.allclose(inputs["pixel_values"][0, 12], patch)
    with pytest.raises(InvalidImage, match="the server takes at most 80"):
        unified.process(image, max_soft_tokens=140)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gemma4", ["--tensor-parallel-size", 2, "--pipeline-parallel-size", 2]),
        ("gemma4_small", ["--tensor-parallel-size", 2]),
    ],
)
def test_ranks_agree_with_transformers_and_keep_their_bits_when_killed(checkpoint, name, flags):
    with Server(checkpoint(name), "--dtype", "float32", "--max-model-len", 512, *flags) as server:
        parts = [text(each) if isinstance(each, str) else part(each) for each in CONTENT]
        reply = server.ask(CHAT, question(*parts))
        (choice,) = reply["choices"]
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
        prompt_ids = reply["prompt_token_ids"]
        assert_agrees(checkpoint(name), CONTENT, prompt_ids, choice["token_ids"], logprobs)
        assert_resumes_with_the_same_bits(server, question(*parts, max_tokens=200), server.rank(1))

        audio = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
        response = server.post(CHAT, question(audio))
        assert (response.status, "input_audio" in response.text) == (400, True)
