"""Fetches and preprocesses the images of a request, before its prompt is rendered."""

from typing import TYPE_CHECKING, Any

from stoker import checks
from stoker.engine.request import SamplingFields
from stoker.engine.tenant import current_tenant
from stoker.multimodal.budget import Reservation
from stoker.multimodal.inputs import ImageInserter, ImageUrl

if TYPE_CHECKING:
    from stoker.multimodal.pipeline import ImagePipeline


async def prepare_images(
    pipeline: "ImagePipeline",
    urls: list[ImageUrl],
    mm_processor_kwargs: dict[str, Any],
    reservation: Reservation,
    fields: SamplingFields,
    max_model_len: int,
) -> ImageInserter:
    """Load the images, and return a function that inserts them into the rendered prompt.

    Images that alone overflow the context are refused before they are decoded, unless the prompt
    is to be truncated. Their memory stays charged to `reservation`.
    """

    def check_num_tokens(num_tokens: int) -> None:
        if num_tokens > max_model_len and fields.truncate_prompt_tokens is None:
            checks.raise_prompt_too_long("messages", max_model_len, num_tokens, at_least=True)

    images = await pipeline.prepare(
        urls, mm_processor_kwargs, reservation, fields.n, check_num_tokens, current_tenant.get()
    )
    return pipeline.make_inserter(images)
