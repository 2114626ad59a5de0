"""The images that a program holds, sent the way that a request's images take."""

import io
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from stoker.api import pictures
from stoker.engine.request import Options
from stoker.errors import RequestError
from stoker.media.memory import Share
from stoker.media.parts import ImageUrl, take_images
from stoker.media.prompt import Illustrator
from stoker.offline.host import Host
from stoker.text.placeholders import placeholder

if TYPE_CHECKING:
    from stoker.media.images import Images


def from_messages(given: object) -> tuple[object, list[ImageUrl]]:
    """A copy with placeholders for its images, since the program may use its messages again."""
    if not isinstance(given, list | tuple):
        return given, []
    messages, readable = list(given), []
    for i, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            content = [
                _part(part, f"messages[{i}].content[{j}]")
                for j, part in enumerate(message["content"])
            ]
            messages[i] = {**message, "content": content}
        readable.append(messages[i] if isinstance(messages[i], dict) else {})
    return messages, take_images(readable)


def from_prompt(host: Host, text: str, data: object) -> tuple[str, list[ImageUrl]]:
    """The text has the model's marker wherever an image of `multi_modal_data` goes."""
    if not isinstance(data, Mapping) or data.keys() != {"image"}:
        raise RequestError('multi_modal_data takes only "image".')
    given = data["image"] if isinstance(data["image"], list | tuple) else [data["image"]]
    marker = _images(host).processor.marker
    first, *rest = text.split(marker)
    if len(rest) != len(given):
        raise RequestError(f"The prompt has {marker} {len(rest)} times, for {len(given)} images.")
    text = first + "".join(placeholder(n) + piece for n, piece in enumerate(rest))
    return text, [_file(image, f"multi_modal_data.image[{n}]") for n, image in enumerate(given)]


def illustrator(
    host: Host, urls: list[ImageUrl], kwargs: dict[str, Any], options: Options
) -> Illustrator:
    images, max_len = _images(host), host.admission.facts.max_len

    async def prepare() -> Illustrator:
        # What stays held afterwards is the program's own memory, and not a server's to ration.
        with closing(Share(images.held)) as share:
            return await pictures.prepare(images, urls, kwargs, share, options, max_len)

    return host.submit(prepare()).result()


def _images(host: Host) -> "Images":
    if host.service.images is None:
        raise RequestError("This model does not take images.")
    return host.service.images


def _part(part: object, where: str) -> object:
    if isinstance(part, Mapping) and "image_pil" in part:
        return {"type": "image_url", "image_url": _file(part["image_pil"], where)}
    return part


def _file(image: object, where: str) -> ImageUrl:
    from PIL import Image

    try:
        if not isinstance(image, Image.Image):
            image = Image.fromarray(image)  # type: ignore[arg-type]
        lossless = image if image.mode in ("1", "L", "LA", "P", "RGBA") else image.convert("RGB")
        lossless.save(file := io.BytesIO(), "PNG", compress_level=0)
    except (AttributeError, TypeError, ValueError, OSError) as error:
        raise RequestError(f"{where} is not a PIL image or an array of pixels: {error}.") from None
    return ImageUrl(file.getvalue(), where)
