"""What small bodies cost the API server, with the tile sizes of the published models.

`pytest -s` prints the CPU seconds and memory of the costliest accepted body of each kind.
"""

import json
import re
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
from PIL import Image

from tests.support import image_bombs as bombs
from tests.support import tiny
from tests.support.images import data_url, encoded, noise, part, question
from tests.support.server import CHAT, Server

MAX_BODY_BYTES = 20_000
MAX_MIB = 100
TILE_SIDES = {"gemma3": 896, "idefics3": 512}
PROCESSORS = {
    "gemma3": {"size": {"height": 896, "width": 896}, "resample": 2},
    "idefics3": {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
}
REFUSAL = re.compile(r"would take about .* CPU seconds|too many pixels|tiles, and the limit")

# How to make each kind of file, and the size at which to start looking for one that is served.
FILES = {
    "gif canvas": (lambda side: bombs.gif(side, 1), 8192),
    "png": (lambda side: bombs.png(side, side), 6000),
    "transparent turned png": (bombs.transparent_turned_png, 4000),
    "wide png": (lambda side: bombs.png(65535, side), 400),
    "tall png": (lambda side: bombs.png(1, side), 65535),
    "webp": (bombs.webp, 8192),
    "cmyk jpeg": (partial(bombs.jpeg, mode="CMYK"), 8192),
    "jpeg of many scans": (partial(bombs.jpeg, more_scans=480), 8192),
    "arithmetic jpeg": (partial(bombs.jpeg, more_scans=100, arithmetic=True), 8192),
    "run-length bmp": (bombs.run_length_bmp, 3500),
}


# Both families share the decoding and the budget, so `make test` serves only one.
@pytest.fixture(scope="module", params=["idefics3", pytest.param("gemma3", marks=pytest.mark.full)])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def served(family, tmp_path_factory):
    kind, config = tiny.NESTED[family]
    sizes = {"image_size": TILE_SIDES[family], "patch_size": TILE_SIDES[family] // 8}
    config = config | {"vision_config": config["vision_config"] | sizes}
    with patch.dict(tiny.NESTED, {family: (kind, config)}), patch.dict(tiny.PROCESSORS, PROCESSORS):
        directory = tiny.write_checkpoint(tmp_path_factory.mktemp(family), family)
    with Server(directory, "--mm-processor-cache-gb", 0) as server:
        server.ask("/tokenize", question(part(noise(2, 2))))
        yield server


def measure(server, body, path="/tokenize"):
    """The response, the API server's CPU seconds, and the MiB by which its memory peaked."""
    assert len(json.dumps(body)) < MAX_BODY_BYTES
    process = server.child("api")
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
    seconds = sum(process.cpu_times()[:2])
    memory = process.memory_info().rss >> 10
    response = server.post(path, body)
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
    return response, sum(process.cpu_times()[:2]) - seconds, (peak - memory) >> 10


def check_until_served(server, name, make_body, size):
    """Shrink the body until it is accepted, check the memory of each try, and return its size."""
    while True:
        response, seconds, mib = measure(server, make_body(size))
        assert mib < MAX_MIB, size
        if response.status == 200:
            print(f"\n{name} at {size}: {seconds:.2f} s, {mib} MiB")
            return size
        assert REFUSAL.search(response.text), response.text
        assert mib < 10, "it was refused only after decoding"
        size = size * 9 // 10


@pytest.mark.full
@pytest.mark.parametrize("name", FILES)
def test_the_largest_image_served_from_a_small_file_is_within_bounds(served, name):
    make, largest = FILES[name]
    check_until_served(served, name, lambda size: question(part(make(size))), largest)


@pytest.mark.parametrize("count", [2, 5, 32])
def test_the_images_of_a_request_share_one_budget(family, served, count):
    def body(side):
        kwargs = {"do_resize": False, "do_image_splitting": False} if family == "idefics3" else {}
        parts = [part(bombs.gif(side + number, 1)) for number in range(count)]
        return question(*parts, mm_processor_kwargs=kwargs)

    assert check_until_served(served, f"{count} images", body, 4000) < 4000


def test_options_that_multiply_tiles_share_the_budget(family, served):
    def body(size):
        if family == "idefics3":
            kwargs = {"size": {"longest_edge": size * 128}}
        else:
            kwargs = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 1}
            kwargs |= {"pan_and_scan_max_num_crops": size}
        image = noise(2, 2) if family == "idefics3" else noise(64, 2)
        return question(part(image), part(image), mm_processor_kwargs=kwargs)

    assert check_until_served(served, "tiles", body, 32) < 32


@pytest.mark.parametrize(
    "make",
    [
        bombs.png_with_overlapping_exif,
        bombs.png_with_text_and_profiles,
        bombs.jpeg_with_overlapping_index,
    ],
)
def test_metadata_costs_nothing(served, make):
    _, plain_seconds, plain_mib = measure(served, question(part(noise(1, 1))))
    response, seconds, mib = measure(served, question(part(make())))
    assert response.status == 200
    assert mib < plain_mib + 10
    assert seconds < 3 * plain_seconds + 0.5


@pytest.mark.parametrize("file", [bombs.gif(8192, 1), bombs.gif(1, 13000, disposal=2)])
def test_every_route_refuses_before_decoding(served, file):
    url = data_url(file)
    source = {"type": "base64", "media_type": "image/gif", "data": url.partition(",")[2]}
    messages = question({"type": "image", "source": source})["messages"]
    inputs = question({"type": "input_image", "image_url": url})["messages"]
    bodies = {
        CHAT: question(part(url)),
        "/tokenize": question(part(url)),
        "/v1/messages": {"messages": messages, "max_tokens": 1},
        "/v1/messages/count_tokens": {"messages": messages},
        "/v1/responses": {"input": inputs},
    }
    for path, body in bodies.items():
        response, _, mib = measure(served, body, path)
        assert response.status == 400, path
        assert mib < 10, path
        assert REFUSAL.search(response.text), response.text


def test_choices_share_one_copy_of_the_tiles(served):
    body = question(part(noise(2, 2)), n=64, temperature=1)
    response, _, mib = measure(served, body, CHAT)
    assert response.status == 200, response.text
    assert len(response.json["choices"]) == 64
    assert mib < MAX_MIB


@pytest.mark.parametrize(
    ("mode", "size", "kind", "options"),
    [
        ("RGB", (4032, 3024), "PNG", {}),
        ("RGB", (4032, 3024), "JPEG", {"progressive": True}),
        ("RGBA", (3840, 2160), "PNG", {}),
        ("RGB", (1920, 1080), "WEBP", {"lossless": True}),
        ("P", (1920, 1080), "GIF", {}),
        ("1", (2480, 3508), "PNG", {}),
    ],
)
def test_a_plain_colored_image_of_an_ordinary_size_is_served(served, mode, size, kind, options):
    served.ask("/tokenize", question(part(encoded(Image.new(mode, size, "red"), kind, **options))))


def test_many_small_images_are_served(family, served):
    count = 32 if family == "gemma3" else 4
    parts = [part(Image.new("RGB", (64, 64), (shade, 0, 0))) for shade in range(count)]
    response, seconds, mib = measure(served, question(*parts))
    print(f"\n{count} small images: {seconds:.2f} s, {mib} MiB")
    assert response.status == 200, response.text
    assert mib < MAX_MIB
