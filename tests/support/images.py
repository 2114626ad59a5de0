"""Builds images, and chat requests that contain them."""

import base64
import hashlib
import io
import json
import math
from contextlib import closing

import numpy as np
from PIL import Image

from stoker.ipc.engine_messages import Array, MultiModalItem
from tests.support.server import CHAT, JSON, Response


def noise(width, height, seed=0):
    """An RGB image of random pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return Image.fromarray(pixels)


def encoded(image, kind="PNG", **options):
    """The bytes of an image's file, in the Pillow format `kind`."""
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def part(given):
    """An image_url content part, for a URL, a file's bytes or a Pillow image."""
    url = given if isinstance(given, str) else data_url(given)
    return {"type": "image_url", "image_url": {"url": url}}


def text(content):
    """A text content part."""
    return {"type": "text", "text": content}


def question(*parts, **fields):
    """The body of a short greedy chat request whose one user message has these parts."""
    body = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 6}
    return body | {"logprobs": True, "return_token_ids": True, "ignore_eos": True} | fields


def assert_resumes_with_the_same_bits(server, body, worker):
    """Kill a worker after the first tokens of a streamed reply, which must then be unchanged."""
    expected = server.ask(CHAT, body)["choices"][0]["logprobs"]["content"]
    body = body | {"stream": True, "return_token_ids": False}
    with closing(server.connect()) as connection:
        connection.request("POST", CHAT, json.dumps(body), JSON)
        response = connection.getresponse()
        start = response.read(2000)
        with server.recovering():
            worker.kill()
        events = Response(response.status, None, (start + response.read()).decode()).events
    logprobs = [choice.get("logprobs") for event in events for choice in event["choices"]]
    assert [token for each in logprobs if each for token in each["content"]] == expected


def tile_item(start, num_tokens, pixels):
    """The item that a native family's processor makes of a square of RGB bytes."""
    side = math.isqrt(len(pixels) // 3)
    arrays = {"pixels": Array("uint8", (side, side, 3), pixels)}
    return MultiModalItem(start, start + num_tokens, hashlib.sha256(pixels).digest(), arrays)
