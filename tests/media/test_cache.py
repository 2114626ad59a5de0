"""The multimodal processor cache of an API server."""

import asyncio
import hashlib

from stoker.engine.images import prepare_images

from stoker.checkpoint.description import read_description
from stoker.config import MediaConfig, ModelConfig
from stoker.engine.request import Options
from stoker.engine.tenant import current_tenant
from stoker.media.images import Images
from stoker.media.memory import Share
from stoker.media.parts import ImageUrl
from stoker.media.processors.gemma3 import Gemma3Processor
from stoker.text.placeholders import placeholder
from stoker.text.tokenizer import Tokenizer
from tests.support.pictures import encoded, noise


def test_a_tenant_never_gets_the_image_that_another_has_cached(tiny):
    directory = tiny("gemma3")
    processor = Gemma3Processor(
        directory, read_description(directory, ModelConfig(name="m")), Tokenizer(directory)
    )
    images = Images(MediaConfig(), processor, dp_size=1)

    async def tile_for(tenant):
        current_tenant.set(tenant)
        urls = [ImageUrl(encoded(noise(9, 9)), "here")]
        inserter = await prepare_images(images, urls, {}, Share(images.held), Options(), 1000)
        return inserter(placeholder(0)).slots[0]

    first, again, other = (asyncio.run(tile_for(tenant)) for tenant in "aab")
    assert again is first
    assert other is not first
    assert other == first
    assert first.digest == hashlib.sha256(first.pixels).digest()
