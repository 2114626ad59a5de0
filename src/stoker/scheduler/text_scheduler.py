"""The scheduler of a text encoder, which computes each text whole, in one step, with no KV cache.

A text's result leaves only when its step ends, so a request should neither queue behind a much
larger one nor share a step with it. Requests therefore wait in three queues, by size: queries,
other requests that fit in a step, and bulk requests. A step takes from one queue.

Queues take turns in rounds. In a round each may compute one full step's tokens, and the smallest
size goes first. So a query waits only for the step under way, and no queue starves.
"""

import heapq
import itertools
import math
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.config import SchedulerConfig
from stoker.ipc.engine_messages import EngineCoreRequest, ResolvedPooling
from stoker.scheduler.budget import StepTimeModel

MAX_QUERY_TOKENS = 64  # A request of no more tokens in all counts as a query.


class Text(NamedTuple):
    """One input of a client's request."""

    request_id: int
    token_ids: "array[int]"
    pooling: ResolvedPooling
    is_isolated: bool = False  # A suspected poison request gets a step of its own.


@dataclass(eq=False, slots=True)
class _Group:
    """The waiting texts of one client request."""

    group_id: int
    priority: int
    texts: OrderedDict[int, Text] = field(default_factory=OrderedDict)  # By request id.
    num_added_tokens: int = 0


_HeapEntry = tuple[int, int, _Group]  # Priority and turn come first.


@dataclass(eq=False, slots=True)
class _Queue:
    """The groups of one size, by priority and turn. Those that have no text left are stale."""

    heap: list[_HeapEntry] = field(default_factory=list)
    num_round_tokens: float = 0  # What it has computed in this round. A full step ends its turn.

    def peek(self) -> _Group | None:
        while self.heap and not self.heap[0][-1].texts:
            heapq.heappop(self.heap)
        return self.heap[0][-1] if self.heap else None


@dataclass(slots=True)
class TextBatch:
    """The texts of one step."""

    texts: list[Text] = field(default_factory=list)
    num_tokens: int = 0
    is_full: bool = False  # Whether a limit ended it, so that its time shows the device's speed.


class TextScheduler:
    """Chooses each step's texts. Its cost grows at most logarithmically with those that wait."""

    def __init__(
        self, config: SchedulerConfig, max_num_batched_tokens: int, time_model: StepTimeModel
    ) -> None:
        self.max_num_batched_tokens = max_num_batched_tokens
        self.time_model = time_model
        self.waiting: dict[int, _Group] = {}  # Each text's group, by its request id.
        self._config = config
        self._groups: dict[int, _Group] = {}  # By group id.
        self._queues = (_Queue(), _Queue(), _Queue())  # The smallest size first.
        # These join a queue at the next step, when the size of a new group is known.
        self._arrivals: list[_Group] = []
        self._interrupted: _Group | None = None  # It led the last step, and has more texts.
        self._turns = itertools.count()

    def add_request(self, request: EngineCoreRequest) -> None:
        assert request.pooling, "A text encoder only pools."
        request_id = request.request_id
        group_id = request_id if request.group_id is None else request.group_id
        group = self._groups.get(group_id)
        if group is None:
            priority = request.priority if self._config.policy == "priority" else 0
            group = self._groups[group_id] = _Group(group_id, priority)
            self._arrivals.append(group)
        token_ids = array("i", request.all_token_ids)
        group.texts[request_id] = Text(request_id, token_ids, request.pooling, request.isolated)
        group.num_added_tokens += len(token_ids)
        self.waiting[request_id] = group

    def finish_request(self, request_id: int) -> None:
        """Remove a text that was computed or aborted. An unknown id is ignored."""
        if group := self.waiting.pop(request_id, None):
            del group.texts[request_id]
            if not group.texts:
                del self._groups[group.group_id]

    def schedule(self) -> TextBatch:
        """Choose the next step's texts. At least one must be waiting.

        They stay in their groups until `finish_request`, so a step that fails needs no undoing.
        """
        step_tokens = min(
            int(self.time_model.work_per_step(has_decodes=False)), self.max_num_batched_tokens
        )
        for group in (*self._arrivals, self._interrupted):
            if group and group.texts:
                self._enqueue(group, step_tokens)
        self._arrivals.clear()
        self._interrupted = None
        queue = self._choose_queue(step_tokens)
        batch = self._take_batch(queue, step_tokens)
        queue.num_round_tokens += math.inf if batch.is_full else batch.num_tokens
        return batch

    def _enqueue(self, group: _Group, step_tokens: int) -> None:
        """Put a group last among those of its size and priority."""
        queries, small, bulk = self._queues
        if group.num_added_tokens <= MAX_QUERY_TOKENS:
            heap = queries.heap
        else:
            heap = small.heap if group.num_added_tokens <= step_tokens else bulk.heap
        if len(heap) > 2 * len(self._groups):  # Mostly stale entries.
            heap[:] = sorted(entry for entry in heap if entry[-1].texts)
        heapq.heappush(heap, (group.priority, next(self._turns), group))

    def _choose_queue(self, step_tokens: int) -> _Queue:
        """Of the queues with the most urgent group, the first that has tokens left in the round."""
        heads = [(head.priority, queue) for queue in self._queues if (head := queue.peek())]
        most_urgent = min(priority for priority, _ in heads)
        candidates = [queue for priority, queue in heads if priority == most_urgent]
        for queue in candidates:
            if queue.num_round_tokens < step_tokens:
                return queue
        for queue in self._queues:
            queue.num_round_tokens = 0
        return candidates[0]

    def _take_batch(self, queue: _Queue, step_tokens: int) -> TextBatch:
        """Take the texts of a queue's first groups. Only the leading group uses up its turn."""
        batch = TextBatch()
        taken: list[_HeapEntry] = []
        while not batch.is_full and (group := queue.peek()):
            if taken and group.priority > taken[0][0]:
                break
            taken.append(heapq.heappop(queue.heap))
            for text in group.texts.values():
                if batch.texts and not self._has_room(batch, text, step_tokens):
                    batch.is_full = True
                    break
                batch.texts.append(text)
                batch.num_tokens += len(text.token_ids)
        self._interrupted = taken[0][-1]
        for entry in taken[1:]:
            heapq.heappush(queue.heap, entry)
        return batch

    def _has_room(self, batch: TextBatch, text: Text, step_tokens: int) -> bool:
        """Whether a text may join others. The last may pass `step_tokens`, but no other limit."""
        return (
            batch.num_tokens < step_tokens
            and batch.num_tokens + len(text.token_ids) <= self.max_num_batched_tokens
            and len(batch.texts) < self._config.max_num_seqs
            and not (text.is_isolated or batch.texts[0].is_isolated)
        )
