"""Fetching and preparing the images of a request, beside the event loop and the text threads."""

import asyncio
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from stoker.config import MediaConfig
from stoker.errors import RequestError, UsageError
from stoker.media.cost import Cost, check_budget, in_turn
from stoker.media.decoding import decode, read_header
from stoker.media.failure import BadImage
from stoker.media.memory import Cache, Held, Share
from stoker.media.parts import ImageUrl
from stoker.media.processor import Layout, Processor
from stoker.media.prompt import Cut
from stoker.media.sources import Sources, is_inline, read_inline

FETCH_SECONDS = 20  # For all the images of a request.
FETCHES_AT_ONCE = 8  # In one request.
DECODING_THREADS = 2


class _Planned(Struct, frozen=True):
    """An image of which only the header has been read."""

    data: bytes
    layout: Layout
    cost: Cost


class Images:
    def __init__(self, config: MediaConfig, processor: Processor[Any], replicas: int) -> None:
        self.processor, self.held = processor, Held()
        try:
            processor.defaults = processor.options(config.processor_kwargs)
        except ValueError as error:
            raise UsageError(f"--mm-processor-kwargs {error}") from None
        self._replicas = replicas
        self._limit, self._sources = config.images, Sources(config)
        self._cache = Cache(int(config.cache_gib * 2**30))
        self._threads = ThreadPoolExecutor(DECODING_THREADS, "images")

    async def prepare(
        self,
        images: Sequence[ImageUrl],
        kwargs: dict[str, Any],
        share: Share,
        choices: int,
        check_tokens: Callable[[int], None],
        tenant: str,
    ) -> list[Cut]:
        """What is returned stays charged to `share`. Each replica with a choice gets a copy.

        The cost is checked before the first image is decoded. Tenants share no cached image,
        since the speed of a hit would tell one what another has sent.
        """
        if len(images) > self._limit:
            raise RequestError(
                f"The request has {len(images):,} images, and the limit is {self._limit:,}.",
                "The server's operator sets it with --limit-mm-per-prompt.",
                param="messages",
            )
        try:
            options = self.processor.options(kwargs)
        except ValueError as error:
            raise RequestError(
                f"mm_processor_kwargs {error}", param="mm_processor_kwargs"
            ) from None
        run, loop = self.processor.token.run, asyncio.get_running_loop()
        check_tokens(len(images) * run)
        files = await self._fetch(images, share)
        planned, tiles = [], 0
        # One at a time, so that requests take turns and a hopeless one ends early.
        for image in images:
            size = len(files[0])
            with _blaming(image):
                plan = await loop.run_in_executor(self._threads, self._plan, files.pop(0), options)
            share.give_back(size - len(plan.data))
            tiles += len(plan.layout.crops)
            check_tokens(tiles * run)
            planned.append(plan)
        tile_bytes = self.processor.tile_bytes * min(choices, self._replicas)
        file_bytes = sum(len(plan.data) for plan in planned)
        check_budget(in_turn([plan.cost for plan in planned]), tiles * tile_bytes, file_bytes)
        cuts = []
        for image in images:
            plan = planned.pop(0)
            share.take(len(plan.layout.crops) * tile_bytes)
            with _blaming(image):
                cut = await loop.run_in_executor(self._threads, self._cut, plan, options, tenant)
            share.give_back(len(plan.data))
            cuts.append(cut)
        return cuts

    async def _fetch(self, images: Sequence[ImageUrl], share: Share) -> list[str | bytes]:
        """The files. A data URL is left for a thread to read."""
        deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        turns = asyncio.Semaphore(FETCHES_AT_ONCE)

        async def fetch(image: ImageUrl) -> str | bytes:
            url, image.url = image.url, ""
            if isinstance(url, bytes) or is_inline(url := url.strip()):
                share.take(len(url))
                return url
            with _blaming(image):
                async with asyncio.timeout_at(deadline), turns:
                    return await self._sources.read(url, share.take)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(fetch(image)) for image in images]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    def _plan(self, file: str | bytes, options: Struct) -> _Planned:
        data = read_inline(file) if isinstance(file, str) else file
        header = read_header(data)
        layout = self.processor.layout(header.size, options)
        cutting = self.processor.cost(header.size, layout)
        return _Planned(data, layout, in_turn([header.cost, cutting]))

    def _cut(self, plan: _Planned, options: Struct, tenant: str) -> Cut:
        key = tenant, hashlib.sha256(plan.data).digest(), options
        cut = self._cache.get(key)
        if cut is None:
            cut = self.processor.cut(decode(plan.data), plan.layout)
            self._cache.put(key, cut)
        return cut


@contextmanager
def _blaming(image: ImageUrl) -> Iterator[None]:
    try:
        yield
    except (BadImage, TimeoutError) as error:
        problem = str(error) or f"did not arrive within {FETCH_SECONDS} seconds."
        raise RequestError(f"The image at {image.where} {problem}", param="messages") from None
