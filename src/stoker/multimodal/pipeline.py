"""The image pipeline: fetches, checks, decodes and preprocesses the images of a request.

The work runs on threads of its own, so it holds up neither the event loop nor tokenization.
"""

import asyncio
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from stoker.config import MultiModalConfig
from stoker.errors import RequestError, UsageError
from stoker.multimodal.budget import MediaBudget, Reservation
from stoker.multimodal.fetch.connector import MediaConnector, decode_data_url, is_data_url
from stoker.multimodal.image.cost import Cost, check_budget, sequential_cost
from stoker.multimodal.image.decoding import read_header
from stoker.multimodal.inputs import (
    ImageInserter,
    ImageUrl,
    InvalidImage,
    ProcessedImage,
    insert_placeholders,
)
from stoker.multimodal.processors.base import ImagePlan, ImageProcessor

FETCH_TIMEOUT_SECONDS = 20  # For all the images of a request together.
MAX_CONCURRENT_FETCHES = 8  # For each request.
DECODING_THREADS = 2


class _InspectedImage(Struct, frozen=True):
    """An image whose header has been read, so that its cost is known before decoding."""

    data: bytes
    plan: ImagePlan
    cost: Cost  # Of decoding and processing it.


class _ProcessorCache:
    """A thread-safe LRU cache of processed images, sized by --mm-processor-cache-gb."""

    def __init__(self, capacity_bytes: int) -> None:
        self._capacity_bytes = capacity_bytes
        self._used_bytes = 0
        self._images: OrderedDict[Hashable, ProcessedImage] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> ProcessedImage | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def put(self, key: Hashable, image: ProcessedImage) -> None:
        with self._lock:
            if key in self._images or image.num_bytes > self._capacity_bytes:
                return
            self._images[key] = image
            self._used_bytes += image.num_bytes
            while self._used_bytes > self._capacity_bytes:
                _, evicted = self._images.popitem(last=False)
                self._used_bytes -= evicted.num_bytes


class ImagePipeline:
    """Turns a request's image URLs into processed images, within limits on time and memory."""

    def __init__(
        self, config: MultiModalConfig, processor: ImageProcessor[Any], dp_size: int
    ) -> None:
        self.processor = processor
        self.budget = MediaBudget()
        try:
            processor.default_options = processor.parse_options(config.mm_processor_kwargs)
        except ValueError as error:
            raise UsageError(f"--mm-processor-kwargs {error}") from None
        self._dp_size = dp_size
        self._max_images = config.max_images_per_prompt
        self._connector = MediaConnector(config)
        self._cache = _ProcessorCache(int(config.mm_processor_cache_gb * 2**30))
        self._threads = ThreadPoolExecutor(DECODING_THREADS, "images")

    async def prepare(
        self,
        images: Sequence[ImageUrl],
        mm_processor_kwargs: dict[str, Any],
        reservation: Reservation,
        num_choices: int,
        check_tokens: Callable[[int], None],
        tenant: str,
    ) -> list[ProcessedImage]:
        """Fetch and process a request's images. Their cost is checked before any is decoded.

        The result stays charged to `reservation`, once for each replica that may get a choice.
        `check_tokens` is called with the image tokens known so far, and raises if they are too
        many. Tenants share no cached image, since a fast hit would reveal what another has sent.
        """
        if len(images) > self._max_images:
            raise RequestError(
                f"The request has {len(images):,} images, and the limit is {self._max_images:,}.",
                "The server's operator sets it with --limit-mm-per-prompt.",
                param="messages",
            )
        try:
            options = self.processor.parse_options(mm_processor_kwargs)
        except ValueError as error:
            raise RequestError(
                f"mm_processor_kwargs {error}", param="mm_processor_kwargs"
            ) from None
        loop = asyncio.get_running_loop()
        check_tokens(len(images) * self.processor.min_image_tokens)
        files = await self._fetch(images, reservation)

        # One image at a time, so that requests take turns and one that must fail ends early.
        # Entries are popped from both lists, so that each file is freed once it has been used.
        pending = []
        num_embeds = 0
        for image in images:
            fetched_bytes = len(files[0])
            with _as_request_error(image):
                inspected = await loop.run_in_executor(
                    self._threads, self._inspect, files.pop(0), options
                )
            reservation.release(fetched_bytes - len(inspected.data))
            num_embeds += inspected.plan.num_embeds
            check_tokens(num_embeds)
            pending.append(inspected)
        num_copies = min(num_choices, self._dp_size)
        result_bytes = num_copies * sum(each.plan.num_bytes for each in pending)
        file_bytes = sum(len(each.data) for each in pending)
        total_cost = sequential_cost([each.cost for each in pending])
        check_budget(total_cost, result_bytes, file_bytes)

        results = []
        for image in images:
            inspected = pending.pop(0)
            reservation.reserve(num_copies * inspected.plan.num_bytes)
            with _as_request_error(image):
                processed = await loop.run_in_executor(
                    self._threads, self._process, inspected, options, tenant
                )
            reservation.release(len(inspected.data))
            # What the processor could not tell from the header is checked as soon as it is known.
            num_embeds += processed.num_embeds - inspected.plan.num_embeds
            check_tokens(num_embeds)
            unplanned_bytes = num_copies * (processed.num_bytes - inspected.plan.num_bytes)
            result_bytes += unplanned_bytes
            check_budget(total_cost, result_bytes, file_bytes)
            reservation.reserve(unplanned_bytes)
            results.append(processed)
        return results

    def make_inserter(self, images: Sequence[ProcessedImage]) -> ImageInserter:
        """The function that inserts one prompt's images into its rendered text."""
        processor = self.processor
        if processor.takes_one_image and len(images) > 1:
            raise RequestError(
                f"The prompt has {len(images)} images, and this server takes one at a time.",
                "The model treats an image differently beside another, and Stoker does not.",
                param="messages",
            )
        return lambda text: insert_placeholders(text, images, processor.token, processor.marker)

    async def _fetch(
        self, images: Sequence[ImageUrl], reservation: Reservation
    ) -> list[str | bytes]:
        """Fetch the files concurrently. A data URL is returned as it is, for a thread to decode."""
        deadline = asyncio.get_running_loop().time() + FETCH_TIMEOUT_SECONDS
        fetch_slots = asyncio.Semaphore(MAX_CONCURRENT_FETCHES)

        async def fetch(image: ImageUrl) -> str | bytes:
            url = image.url.strip() if isinstance(image.url, str) else image.url
            image.url = ""
            if isinstance(url, bytes) or is_data_url(url):
                reservation.reserve(len(url))
                return url
            with _as_request_error(image):
                async with asyncio.timeout_at(deadline), fetch_slots:
                    return await self._connector.fetch(url, reservation.reserve)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(fetch(image)) for image in images]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def _inspect(self, file: str | bytes, options: Hashable) -> _InspectedImage:
        data = decode_data_url(file) if isinstance(file, str) else file
        header = read_header(data)
        plan = self.processor.plan(header.size, options)
        return _InspectedImage(data, plan, sequential_cost([header.cost, plan.cost]))

    def _process(self, image: _InspectedImage, options: Hashable, tenant: str) -> ProcessedImage:
        key = tenant, hashlib.sha256(image.data).digest(), options
        processed = self._cache.get(key)
        if processed is None:
            processed = image.plan.process(image.data)
            self._cache.put(key, processed)
        return processed


@contextmanager
def _as_request_error(image: ImageUrl) -> Iterator[None]:
    """Report an invalid image or a timeout as a client error that gives the image's location."""
    try:
        yield
    except (InvalidImage, TimeoutError) as error:
        problem = str(error) or f"did not arrive within {FETCH_TIMEOUT_SECONDS} seconds."
        raise RequestError(f"The image at {image.location} {problem}", param="messages") from None
