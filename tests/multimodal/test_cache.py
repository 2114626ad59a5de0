"""The multimodal processor cache of an API server."""

import asyncio
import hashlib

from stoker.checkpoint.hf_config import read_hf_config
from stoker.config import ModelConfig, MultiModalConfig
from stoker.engine.images import prepare_images
from stoker.engine.request import SamplingFields
from stoker.engine.tenant import current_tenant
from stoker.multimodal.budget import Reservation
from stoker.multimodal.inputs import ImageUrl
from stoker.multimodal.pipeline import ImagePipeline
from stoker.multimodal.processors.gemma3 import Gemma3Processor
from stoker.text.placeholders import placeholder
from stoker.text.tokenizer import Tokenizer
from tests.support.images import encoded, noise


def test_a_tenant_never_gets_the_image_that_another_has_cached(tiny):
    directory = tiny("gemma3")
    processor = Gemma3Processor(
        directory, read_hf_config(directory, ModelConfig(name="m")), Tokenizer(directory)
    )
    images = ImagePipeline(MultiModalConfig(), processor, dp_size=1)

    async def tile_for(tenant):
        current_tenant.set(tenant)
        urls = [ImageUrl(encoded(noise(9, 9)), "here")]
        inserter = await prepare_images(
            images, urls, {}, Reservation(images.budget), SamplingFields(), 1000
        )
        return inserter(placeholder(0)).items[0]

    first, again, other = (asyncio.run(tile_for(tenant)) for tenant in "aab")
    assert again is first
    assert other is not first
    assert other == first
    assert first.digest == hashlib.sha256(first.arrays["pixels"].data).digest()
