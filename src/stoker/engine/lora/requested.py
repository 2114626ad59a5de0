"""The adapters that a program asks for with a `LoRARequest`."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from stoker.adapters.files import FileStates, could_change_unseen, locate_adapter, stat_adapter
from stoker.adapters.limits import MAX_ADAPTERS, check_module
from stoker.config import LoraModule
from stoker.engine.lora.adapter import Adapter, AdapterContent
from stoker.engine.lora.loader import AdapterLoader
from stoker.errors import RequestError
from stoker.lora.request import LoRARequest


@dataclass(frozen=True)
class _Source:
    """Where an adapter's files are, and their state before they were read."""

    location: str  # An absolute path, or a model id.
    states: FileStates
    is_settled: bool  # Whether any later write will show in `states`.


@dataclass(frozen=True)
class _Entry:
    """The adapter that is kept under an id."""

    path: str  # As the program gave it.
    source: _Source
    content: AdapterContent

    def is_current(self, path: str, now: _Source) -> bool:
        """Whether `path` still means this adapter. It does if its files have been deleted."""
        if not now.states:
            return path == self.path
        return self.source.is_settled and now == self.source


class RequestedAdapters:
    """Keeps adapters by their ids, and reads one again whenever its files have changed.

    So an id, a name or a path that is used again never gives an earlier adapter's results. The
    least recently used are dropped at the memory limit. It runs on the engine's event loop.
    """

    def __init__(self, loader: AdapterLoader) -> None:
        self._loader = loader
        self._entries: dict[int, _Entry] = {}  # By id, the least recently used first.
        self._pinned_ids: set[int] = set()
        # By path. Requests for an adapter wait for one read, and for no other adapter's disk.
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    async def resolve(self, requests: Sequence[LoRARequest]) -> list[Adapter]:
        """Return each request's adapter. Those that must be read share their helper processes."""
        self._loader.require_enabled()
        modules = [LoraModule(each.lora_name, each.lora_path) for each in requests]
        for module in modules:
            check_module(module)
        paths = sorted({module.path for module in modules})
        async with AsyncExitStack() as stack:
            for path in paths:
                await stack.enter_async_context(self._locks.setdefault(path, asyncio.Lock()))
            sources = await self._loader.threads.call(lambda: {p: _inspect(p) for p in paths})
            entries = self._find_current(requests, sources)
            stale = {each.path: each for each in modules if each.path not in entries}
            if stale:
                entries |= await self._read(list(stale.values()), sources)
            for request in requests:
                self._entries.pop(request.lora_int_id, None)
                self._entries[request.lora_int_id] = entries[request.lora_path]
            if stale:
                self._evict_to_limit()
        return [Adapter(module, entries[module.path].content) for module in modules]

    async def remove(self, lora_id: int) -> bool:
        self._pinned_ids.discard(lora_id)
        return self._entries.pop(lora_id, None) is not None

    async def list_ids(self) -> set[int]:
        return set(self._entries)

    async def pin(self, lora_id: int) -> None:
        if lora_id not in self._entries:
            raise RequestError(f"No adapter has the id {lora_id}.", "Call add_lora first.")
        self._pinned_ids.add(lora_id)

    def _find_current(
        self, requests: Sequence[LoRARequest], sources: dict[str, _Source]
    ) -> dict[str, _Entry]:
        """The entries that can serve these requests as they are, by path."""
        forced = {request.lora_path for request in requests if request.load_inplace}
        current = {}
        for request in requests:
            path, entry = request.lora_path, self._entries.get(request.lora_int_id)
            source = sources[path]
            if entry is None and source.states:  # Another id may have the same files.
                entry = next(
                    (each for each in self._entries.values() if each.source == source), None
                )
            if entry and path not in forced and entry.is_current(path, source):
                current[path] = replace(entry, path=path)
        return current

    async def _read(
        self, modules: list[LoraModule], sources: dict[str, _Source]
    ) -> dict[str, _Entry]:
        located = [LoraModule(each.name, sources[each.path].location) for each in modules]
        pinned = {self._entries[lora_id].content for lora_id in self._pinned_ids}
        max_bytes = self._loader.max_bytes - sum(each.packed.num_bytes for each in pinned)
        contents = await self._loader.read(located, max_bytes, self._loader.map)
        entries = {
            module.path: _Entry(module.path, sources[module.path], content)
            for module, content in zip(modules, contents, strict=True)
        }
        # A training loop saves to one place under ever new ids. The earlier ones follow the files.
        for lora_id, old in self._entries.items():
            if (new := entries.get(old.path)) and new.source.location == old.source.location:
                self._entries[lora_id] = new
        return entries

    def _evict_to_limit(self) -> None:
        """Drop unpinned adapters, until those that are kept are within the limits."""
        kept = {self._entries[lora_id].content for lora_id in self._pinned_ids}
        num_bytes = sum(content.packed.num_bytes for content in kept)
        for lora_id, entry in reversed(list(self._entries.items())):
            if entry.content in kept:
                continue
            num_bytes += entry.content.packed.num_bytes
            if num_bytes > self._loader.max_bytes or len(kept) >= MAX_ADAPTERS:
                del self._entries[lora_id]
            else:
                kept.add(entry.content)


def _inspect(path: str) -> _Source:
    location = locate_adapter(path)
    states = stat_adapter(location)
    return _Source(location, states, is_settled=not could_change_unseen(states))
