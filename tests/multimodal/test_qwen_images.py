"""Qwen's image processor against transformers', and its images through a real server."""

import json
import random
import shutil

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer, Qwen2VLImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from stoker.checkpoint.qwen_processor import ResizeOptions, read_settings
from stoker.errors import CheckpointError
from stoker.multimodal.inputs import InvalidImage
from stoker.multimodal.processors.qwen2_vl import Qwen2VLProcessor
from stoker.text.tokenizer import Tokenizer
from tests.support import oracle, qwen_images
from tests.support.images import (
    assert_resumes_with_the_same_bits,
    encoded,
    noise,
    part,
    question,
    text,
)
from tests.support.server import CHAT, Server
from tests.support.tiny import write_json

IMAGES = [noise(150, 61), noise(5, 9, seed=1)]
CONTENT = [text("one fire"), part(IMAGES[0]), text("two"), part(IMAGES[1])]
FLAGS = ["--dtype", "float32", "--max-model-len", 2048, "--max-num-batched-tokens", 64]


def load_processor(directory):
    hf_config = json.loads((directory / "config.json").read_text())
    return Qwen2VLProcessor(read_settings(directory), hf_config, Tokenizer(directory))


def process(processor, image, **kwargs):
    plan = processor.plan(image.size, processor.parse_options(kwargs))
    (item,) = plan.process(encoded(image)).items
    assert plan.num_embeds == item.run_lengths[0] == item.grid[0] * item.grid[1]
    return item


def test_sizes_are_those_of_transformers_and_within_the_plan():
    rng = random.Random(0)
    for _ in range(20_000):
        short = int(2 ** rng.uniform(0, 12))
        width, height = rng.sample([short, int(short * 200 ** rng.random())], 2)
        low = int(2 ** rng.uniform(0, 24))
        high, factor = low * rng.choice([1, 2, 100]), rng.choice([28, 32])
        options = ResizeOptions(low, high)
        size = options.resized(width, height, factor)
        assert size[::-1] == smart_resize(height, width, factor, low, high)
        assert size[0] * size[1] <= options.max_tokens(factor) * factor**2


@pytest.mark.parametrize(
    ("settings", "kwargs"),
    [
        ({}, {}),
        ({"min_pixels": 20_000, "max_pixels": 30_000, "size": {"min_pixels": 1}}, {}),
        ({"resample": 2, "image_mean": 0.1, "rescale_factor": 0.01}, {"max_pixels": 900}),
        ({"do_normalize": False}, {"size": {"shortest_edge": 16, "longest_edge": 300}}),
    ],
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
def test_pixels_are_those_of_transformers(tiny, tmp_path, settings, kwargs):
    directory = shutil.copytree(tiny("qwen2_vl"), tmp_path / "model")
    write_json(directory / "preprocessor_config.json", {"patch_size": 2} | settings)
    item = process(load_processor(directory), IMAGES[0], **kwargs)
    pixels, scale, offset = (
        np.frombuffer(each.data, each.dtype).reshape(each.shape) for each in item.arrays.values()
    )
    theirs = Qwen2VLImageProcessorPil.from_pretrained(directory)
    patches, *grid = theirs.patchify((pixels * scale + offset).transpose(2, 0, 1), 2, 2, 2)
    expected = theirs([IMAGES[0]], **kwargs, return_tensors="np")
    assert expected["image_grid_thw"].tolist() == [[1, *grid]]
    assert np.allclose(patches, expected["pixel_values"], rtol=0, atol=1e-5)


def test_equal_bytes_in_another_grid_have_another_digest(tiny):
    processor = load_processor(tiny("qwen2_vl"))
    wide, tall = (process(processor, Image.new("RGB", size)) for size in ((24, 16), (16, 24)))
    assert wide.arrays["pixels"].data == tall.arrays["pixels"].data
    assert wide.digest != tall.digest


@pytest.mark.parametrize(
    ("size", "kwargs", "problem"),
    [
        ((201, 1), {}, "aspect ratio of up to 200"),
        ((10, 8), {"do_resize": False}, "multiples of 4"),
        ((8, 8), {"images_kwargs": {"min_pixels": 2**20}}, "65,536 tokens.* planned .* 4,096"),
        ((8, 8), {"max_pixels": 0}, "is not valid.*max_pixels"),
        ((8, 8), {"size": {"height": 8}}, "is not valid.*height"),
        ((8, 8), {"crop": True, "fps": 2}, "has 'crop'.* takes min_pixels"),
    ],
)
def test_bad_sizes_and_options_are_refused_before_decoding(tiny, size, kwargs, problem):
    processor = load_processor(tiny("qwen2_vl"))
    with pytest.raises((InvalidImage, ValueError), match=problem):
        processor.plan(size, processor.parse_options(kwargs))


def test_a_processor_that_contradicts_the_config_is_refused(tiny, tmp_path):
    directory = shutil.copytree(tiny("qwen2_vl"), tmp_path / "model")
    write_json(directory / "processor_config.json", {"image_processor": {"patch_size": 14}})
    with pytest.raises(CheckpointError, match=r"patch_size 14, but its config\.json implies 2"):
        load_processor(directory)


def assert_agrees(directory, server):
    """Compare with transformers, which takes the message through its template and processor."""
    reply = server.ask(CHAT, question(*CONTENT))
    inputs = Qwen2VLImageProcessorPil.from_pretrained(directory)(IMAGES, return_tensors="pt")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    parts = [each if each["type"] == "text" else {"type": "image"} for each in CONTENT]
    first, *rest = tokenizer.apply_chat_template(
        [{"role": "user", "content": parts}], tokenize=False, add_generation_prompt=True
    ).split("<|image_pad|>")
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    prompt = first + "".join("<|image_pad|>" * n + s for n, s in zip(counts, rest, strict=True))
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=False)
    assert reply["prompt_token_ids"] == prompt_ids

    (choice,) = reply["choices"]
    token_ids = choice["token_ids"]
    model = oracle.load_model(directory)
    expected = qwen_images.logprobs_with_inputs(model, prompt_ids + token_ids[:-1], inputs)
    best = expected[-len(token_ids) :].max(-1)
    assert token_ids == best.indices.tolist()
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert logprobs == pytest.approx(best.values.tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def served(tiny):
    with Server(tiny("qwen3_vl"), *FLAGS) as server:
        yield server


def test_a_chat_gives_what_transformers_gives(tiny, served):
    assert_agrees(tiny("qwen3_vl"), served)


def test_a_stream_resumes_with_the_same_bits_after_the_worker_is_killed(served):
    assert_resumes_with_the_same_bits(served, question(*CONTENT, max_tokens=1500), served.worker)


def test_each_choice_keeps_the_positions_of_the_images(served):
    (alone,) = served.ask(CHAT, question(*CONTENT))["choices"]
    body = question(*CONTENT, n=3, temperature=1, top_k=1, cache_salt="choices")
    choices = served.ask(CHAT, body)["choices"]
    assert [each["logprobs"] for each in choices] == [alone["logprobs"]] * 3


@pytest.mark.parametrize(
    ("kind", "value"), [("video_url", {"url": "data:,"}), ("video", ["data:,"])]
)
def test_video_is_refused_by_name(served, kind, value):
    response = served.post(CHAT, question(part(IMAGES[1]), {"type": kind, kind: value}))
    assert (response.status, f"{kind!r}" in response.text) == (400, True)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        pytest.param("qwen3_vl_moe", ["-tp", 2, "-pp", 2], marks=pytest.mark.full),
        ("qwen3_vl", ["-tp", 2]),
        pytest.param("qwen3_5", ["-tp", 2], marks=pytest.mark.full),
    ],
)
def test_every_rank_gets_the_positions_and_the_deepstack_levels(tiny, family, flags):
    with Server(tiny(family), *FLAGS, *flags) as server:
        assert_agrees(tiny(family), server)
        body = question(*CONTENT, max_tokens=200)
        assert_resumes_with_the_same_bits(server, body, server.rank(1))


@pytest.mark.full
def test_a_pipeline_stage_for_each_deepstack_level_changes_no_bit(tiny, served):
    body = question(*CONTENT, max_tokens=20)
    with Server(tiny("qwen3_vl"), *FLAGS, "-pp", 3) as staged:
        assert staged.ask(CHAT, body)["choices"] == served.ask(CHAT, body)["choices"]
