"""The driver's part in LoRA: it fetches the adapters that sequences wait for, and loads them."""

import time
from collections.abc import Callable

from stoker.ipc.lora_messages import AdapterPart, FetchAdapterPart
from stoker.scheduler.lora_slots import LoraSlotManager
from stoker.scheduler.scheduler import Scheduler
from stoker.worker.forward_runner import ForwardRunner
from stoker.worker.ranks import LoadAdapterPart


class LoraManager:
    """Connects the assignment of slots to the API servers, the ranks and the waiting queue."""

    def __init__(
        self, slots: LoraSlotManager, scheduler: Scheduler, forward: ForwardRunner
    ) -> None:
        self._slots = slots
        self._scheduler = scheduler
        self._forward = forward

    def advance(self, fetch: Callable[[FetchAdapterPart], None]) -> None:
        """Before a step: enqueue the sequences whose adapters are there, and ask for the others."""
        for sequence in self._slots.take_ready():
            self._scheduler.enqueue(sequence)
        for request in self._slots.take_fetches(time.monotonic()):
            fetch(request)

    def load(self, part: AdapterPart) -> None:
        """Write a fetched part to its slot on every rank, unless it is no longer wanted."""
        slot = self._slots.slot_for(part)
        if slot is None:
            return
        self._forward.load_adapter_part(LoadAdapterPart(slot, part))
        for sequence in self._slots.mark_loaded(part):
            self._scheduler.enqueue(sequence)
