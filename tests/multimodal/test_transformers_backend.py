"""Images on the Transformers backend, against transformers' own processors and models."""

import json
import shutil
import threading
from functools import cache

import numpy as np
import pytest

from stoker.errors import RequestError, UsageError
from stoker.ipc.palette import pack_arrays, unpack_arrays
from stoker.multimodal.inputs import InvalidImage
from stoker.multimodal.processors.transformers import (
    HelperSettings,
    TransformersProcessor,
)
from tests.support import tiny_vision
from tests.support.images import encoded, noise, part, question, text
from tests.support.in_process import client_view, make_request, run_requests
from tests.support.server import Server, in_parallel, wait_until
from tests.support.traced_images import Served, assert_agrees, declare

CHAT = "/v1/chat/completions"
TEXT_ONLY = ["qwen2_5_vl", "qwen3_vl"]
GEMMA4 = ["gemma4", "gemma4_small"]  # test_gemma4.py has these.
BIDIRECTIONAL = ["gemma3", "gemma4_unified"]
QUICK = ["llava", "mistral3", "gemma3", "qwen2_5_vl"]
IMAGES = [noise(150, 61), noise(40, 130, seed=1)]


def cases(names):
    return [pytest.param(n, marks=() if n in QUICK else pytest.mark.full) for n in names]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: tiny_vision.write_checkpoint(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def served(checkpoint):
    return cache(lambda name: Served.load(checkpoint(name)))


@pytest.mark.parametrize(
    "name", cases(n for n in tiny_vision.FAMILIES if n not in TEXT_ONLY + GEMMA4)
)
def test_prompt_ids_and_logprobs_are_those_of_transformers(checkpoint, served, name):
    info = served(name).setup.model_info
    assert info.images, info.text_only_reason
    assert served(name).setup.model.mm_encoder.bidirectional == (name in BIDIRECTIONAL)
    # Its processor splits an image into tiles only if the prompt has no other.
    assert info.images.takes_one_image == (name == "llava_onevision")
    content = ["one fire", IMAGES[0], " two", IMAGES[1]][: 3 if info.images.takes_one_image else 4]
    request = served(name).request(0, *content)
    (outputs,) = run_requests(served(name).core, request)
    token_ids = [each.new_token_id for each in outputs]
    logprobs = [each.logprobs.logprob for each in outputs]
    assert_agrees(checkpoint(name), content, request.all_token_ids, token_ids, logprobs)


@pytest.mark.parametrize("name", cases(TEXT_ONLY))
def test_a_model_whose_images_change_positions_is_served_as_text_only(served, name):
    setup, core, _ = served(name)
    assert setup.model_info.images is None
    assert "does more in it than replace" in setup.model_info.text_only_reason
    assert not any("visual" in each for each in setup.declared_models[0].spec.stored_shapes)
    (outputs,) = run_requests(core, make_request(0, [5, 6, 7], max_tokens=3))
    assert len(outputs) == 3


def test_threads_chunks_and_neighbours_change_no_bit(checkpoint, served):
    crowded = served("mistral3")
    requests = [crowded.request(i, "two", each, salt="bits") for i, each in enumerate(IMAGES)]
    assert all(item.gaps for request in requests for item in request.mm_items)
    alone = Served.load(checkpoint("mistral3"), threads=1, chunk=512).core
    expected = [client_view(*run_requests(alone, request)) for request in requests]
    assert list(map(client_view, run_requests(crowded.core, *requests))) == expected
    assert expected[0] != expected[1]


def test_the_tower_pauses_within_its_layers_and_its_thread_ends_when_it_is_given_up(served):
    (item,) = served("llava").request(0, IMAGES[0]).mm_items
    encoder = served("llava").setup.model.mm_encoder
    assert len(list(encoder.encode(item))) >= 2 * 6  # Two layers of six matrices.
    layers = encoder.encode(item)
    next(layers)
    del layers
    wait_until(lambda: not any(each.name.startswith("tower") for each in threading.enumerate()))


def test_an_image_that_the_tower_refuses_fails_only_its_own_request(served):
    llava = served("llava")
    smaller = {"crop_size": {"height": 28, "width": 28}}  # The tower has one size.
    requests = llava.request(0, "one", IMAGES[0], **smaller), llava.request(1, "two", IMAGES[0])
    failed, finished = run_requests(llava.core, *requests)
    assert [each.finish_reason for each in failed] == ["encoder_failed"]
    assert len(finished) == 6


def test_options_cannot_make_an_image_larger_than_the_memory_plan(served):
    with pytest.raises(InvalidImage, match="the server takes at most"):
        served("mistral3").process(noise(600, 600), size={"longest_edge": 600})
    with pytest.raises(InvalidImage, match="refused by the model's processor"):
        served("mistral3").process(IMAGES[0], size="large")


@pytest.mark.parametrize("options", [{"rescale_factor": 1e38}, {"rescale_factor": 1e25}])
def test_options_that_would_overflow_the_tower_are_refused(served, options):
    with pytest.raises(InvalidImage, match="pixel values that are out of range"):
        served("llava").process(IMAGES[0], **options)


def test_a_marker_that_the_user_types_is_refused_beside_an_image(served):
    with pytest.raises(RequestError, match=r"has <image> 2 times, for 1 images"):
        served("llava").request(0, "<image>", IMAGES[0])


@pytest.mark.parametrize("options", [{"max_pixels": 9}, {"size": "large"}])
def test_wrong_options_of_the_server_stop_its_start(checkpoint, options):
    with pytest.raises(UsageError, match="--mm-processor-kwargs"):
        declare(checkpoint("llava"), **options)


@pytest.mark.parametrize(
    ("file", "key", "auto_class"),
    [
        ("processor_config.json", "processor_class", "AutoProcessor"),
        ("preprocessor_config.json", "image_processor_type", "AutoImageProcessor"),
    ],
)
def test_a_processor_that_comes_with_the_checkpoint_is_not_run(
    checkpoint, tmp_path, file, key, auto_class
):
    directory = shutil.copytree(checkpoint("llava"), tmp_path / "model")
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {key: "OwnProcessor", "auto_map": {auto_class: "own.OwnProcessor"}}
    (directory / file).write_text(json.dumps(own))
    info = declare(directory).model_info
    assert info.images is None
    assert "code" in info.text_only_reason
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("num_distinct", [1, 256, 257, 70_000])
@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_a_palette_loses_no_bit(num_distinct, dtype):
    values = np.random.default_rng(0).permutation(np.arange(300_000) % num_distinct).astype(dtype)
    if dtype == "float32":
        values[values == 0], values[values == 1] = -0.0, np.nan
    arrays = {"large": values.reshape(3, -1).T, "small": values[:2], "scalar": values[0, ...]}
    packed = pack_arrays(arrays)
    for name, array in unpack_arrays(packed).items():
        given = arrays[name]
        assert (array.dtype, array.shape, array.tobytes()) == (dtype, given.shape, given.tobytes())
    if num_distinct <= 256:
        assert len(packed["large"].data) == values.size


@pytest.mark.full
def test_a_server_keeps_its_answers_through_a_killed_worker_and_helper(checkpoint):
    flags = ["--dtype", "float32", "--enable-prompt-tokens-details", "--max-model-len", 512]
    with Server(checkpoint("mistral3"), *flags) as server:

        def ask(image, **fields):
            return server.ask(CHAT, question(text("fire " * 20), part(image), **fields))

        def answer(reply):
            choice = reply["choices"][0]
            return choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]]

        first, again = ask(IMAGES[1]), ask(IMAGES[1])
        content = ["fire " * 20, IMAGES[1]]
        assert_agrees(checkpoint("mistral3"), content, first["prompt_token_ids"], *answer(first))
        assert answer(again) == answer(first)
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32

        alone = [answer(ask(each, max_tokens=200, cache_salt="alone")) for each in IMAGES]
        (image_helper,) = [c for c in server.child("api").children() if c.name() == "stoker-images"]
        image_helper.kill()
        assert answer(ask(noise(50, 50))) != answer(first)

        def ask_or_kill(image):
            return answer(ask(image, max_tokens=200)) if image else server.crash_worker()

        assert in_parallel(ask_or_kill, [*IMAGES, None])[:-1] == alone

        unknown = question(part(IMAGES[0]), mm_processor_kwargs={"device": "cuda"})
        for body in (unknown, question(part(b"not an image"))):
            assert server.post(CHAT, body).status == 400
        assert answer(ask(IMAGES[1])) == answer(first)


@pytest.mark.full
def test_the_helper_refuses_options_that_need_too_much_memory_and_goes_on(checkpoint, served):
    support = served("llava").setup.model_info.images
    processor = TransformersProcessor(HelperSettings(str(checkpoint("llava")), {}, support))

    def process(**options):
        plan = processor.plan(IMAGES[0].size, processor.parse_options(options))
        return plan.process(encoded(IMAGES[0]))

    with pytest.raises(InvalidImage, match="takes over 2 GiB"):
        process(crop_size={"height": 60_000, "width": 60_000})
    assert process() == served("llava").process(IMAGES[0])


@pytest.mark.full
def test_a_text_only_server_says_why_at_start_up_and_for_each_image(checkpoint):
    reason = "served as text only, because an image does more"
    flags = ["--max-model-len", 512, "--model-impl", "transformers"]
    with Server(checkpoint("qwen3_vl"), *flags) as server:
        assert server.log.count(reason) == 1
        response_input = [{"type": "input_image", "image_url": part(IMAGES[0])["image_url"]["url"]}]
        for path, body in {
            CHAT: question(part(IMAGES[0])),
            "/v1/responses": {"input": [{"role": "user", "content": response_input}]},
        }.items():
            response = server.post(path, body)
            assert (response.status, reason in response.text) == (400, True)
        server.ask(CHAT, question(text("one")))


def test_a_config_alone_is_planned_with_the_head_that_only_a_default_ties(checkpoint, tmp_path):
    config = json.loads((checkpoint("mistral3") / "config.json").read_text())

    def stores_head(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return "lm_head.weight" in declare(tmp_path).declared_models[0].spec.stored_shapes

    assert not stores_head(config | {"tie_word_embeddings": True})
    del config["tie_word_embeddings"]
    assert stores_head(config)
