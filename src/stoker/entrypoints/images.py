"""Passes a program's PIL images and pixel arrays through the same code as a request's images."""

import io
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from stoker.engine.context import EngineContext
from stoker.engine.engine_thread import EngineThread
from stoker.engine.images import prepare_images
from stoker.engine.request import SamplingFields
from stoker.errors import RequestError
from stoker.multimodal.budget import Reservation
from stoker.multimodal.inputs import ImageInserter, ImageUrl, extract_images
from stoker.text.placeholders import placeholder

if TYPE_CHECKING:
    from stoker.multimodal.pipeline import ImagePipeline


def extract_from_messages(
    context: EngineContext, messages: object
) -> tuple[object, list[ImageUrl]]:
    """A copy of the messages with a placeholder for each image, and the images.

    The originals are left as they are, since the program may use them again.
    """
    if not isinstance(messages, list | tuple):
        return messages, []
    copies = list(messages)
    for i, message in enumerate(copies):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            content = [
                _convert_pil_part(part, f"messages[{i}].content[{j}]")
                for j, part in enumerate(message["content"])
            ]
            copies[i] = {**message, "content": content}
    # A malformed message is refused later, by the conversion to a `Conversation`.
    well_formed = [each if isinstance(each, dict) else {} for each in copies]
    follows_markers = context.images is not None and context.images.processor.follows_markers
    return copies, extract_images(well_formed, follows_markers=follows_markers)


def extract_from_prompt(
    engine_thread: EngineThread, text: str, multi_modal_data: object
) -> tuple[str, list[ImageUrl]]:
    """The text with a placeholder in place of each of the model's image markers, and the images."""
    if not isinstance(multi_modal_data, Mapping) or multi_modal_data.keys() != {"image"}:
        raise RequestError('multi_modal_data takes only "image".')
    images = multi_modal_data["image"]
    if not isinstance(images, list | tuple):
        images = [images]
    marker = _require_pipeline(engine_thread).processor.marker
    first, *rest = text.split(marker)
    if len(rest) != len(images):
        raise RequestError(f"The prompt has {marker} {len(rest)} times, for {len(images)} images.")
    text = first + "".join(placeholder(n) + piece for n, piece in enumerate(rest))
    urls = [_encode_png(image, f"multi_modal_data.image[{n}]") for n, image in enumerate(images)]
    return text, urls


def prepare(
    engine_thread: EngineThread,
    urls: list[ImageUrl],
    mm_processor_kwargs: dict[str, Any],
    fields: SamplingFields,
) -> ImageInserter:
    """Run `prepare_images` on the engine's event loop, and wait for the result."""
    pipeline = _require_pipeline(engine_thread)
    max_model_len = engine_thread.input_processor.model_info.max_model_len

    async def run() -> ImageInserter:
        # The reservation ends here: the result is the program's own memory, and is not rationed.
        with closing(Reservation(pipeline.budget)) as reservation:
            return await prepare_images(
                pipeline, urls, mm_processor_kwargs, reservation, fields, max_model_len
            )

    return engine_thread.submit(run()).result()


def _require_pipeline(engine_thread: EngineThread) -> "ImagePipeline":
    context = engine_thread.context
    if context.images is None:
        raise RequestError("This model does not take images.", context.multimodal.text_only_reason)
    return context.images


def _convert_pil_part(part: object, path: str) -> object:
    """Turn an `image_pil` content part into an `image_url` one. Other parts pass through."""
    if isinstance(part, Mapping) and "image_pil" in part:
        return {"type": "image_url", "image_url": _encode_png(part["image_pil"], path)}
    return part


def _encode_png(image: object, path: str) -> ImageUrl:
    from PIL import Image

    file = io.BytesIO()
    try:
        if not isinstance(image, Image.Image):
            image = Image.fromarray(image)  # type: ignore[arg-type]
        if image.mode not in ("1", "L", "LA", "P", "RGBA"):
            image = image.convert("RGB")
        image.save(file, "PNG", compress_level=0)
    except (AttributeError, TypeError, ValueError, OSError) as error:
        raise RequestError(f"{path} is not a PIL image or an array of pixels: {error}.") from None
    return ImageUrl(file.getvalue(), path)
