"""Prompts with images for Qwen's vision models, and what transformers makes of them."""

import hashlib
from array import array

import numpy as np
import torch
from PIL import Image

from stoker.ipc.engine_messages import Array, MultiModalItem
from tests.support import oracle
from tests.support.images import noise

MEAN, STD = 0.5, 0.25


def grid_item(start, rows, columns, token_side=4, seed=0):
    """The item of a random image with this grid of tokens, each `token_side` pixels wide."""
    image = noise(columns * token_side, rows * token_side, seed)
    arrays = {"pixels": Array("uint8", (image.height, image.width, 3), image.tobytes())}
    for name, value in (("scale", 1 / 255 / STD), ("offset", -MEAN / STD)):
        arrays[name] = Array("float32", (3,), array("f", [value] * 3).tobytes())
    digest = hashlib.sha256(f"{rows} {columns} {seed}".encode()).digest()
    return MultiModalItem(start, start + rows * columns, digest, arrays, grid=(rows, columns))


def image_inputs(vision, items):
    """What transformers' processor makes of these `grid_item`s, for the tower of this config."""
    from transformers import Qwen2VLImageProcessorPil

    processor = Qwen2VLImageProcessorPil(
        do_resize=False,
        image_mean=[MEAN] * 3,
        image_std=[STD] * 3,
        patch_size=vision.patch_size,
        merge_size=vision.spatial_merge_size,
        temporal_patch_size=vision.temporal_patch_size,
    )
    arrays = [item.arrays["pixels"] for item in items]
    images = [Image.fromarray(np.frombuffer(a.data, np.uint8).reshape(a.shape)) for a in arrays]
    return processor(images, return_tensors="pt")


def logprobs(model, ids, items):
    """transformers' logprobs for a prompt with the images of these `grid_item`s."""
    ids = list(ids)
    for item in items:
        ids[item.start : item.stop] = [model.config.image_token_id] * item.num_embeds
    return logprobs_with_inputs(model, ids, image_inputs(model.config.vision_config, items))


def logprobs_with_inputs(model, ids, inputs):
    """transformers' logprobs for a prompt, given the output of its image processor."""
    is_image = torch.tensor([ids]) == model.config.image_token_id
    return oracle.logprobs(model, ids, mm_token_type_ids=is_image.int(), **inputs)
