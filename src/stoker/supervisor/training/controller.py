"""Carries out pauses, sleeps and weight updates, for all API servers and ranks together.

Workers keep no state that matters, so they are simply stopped, and forked again afterwards. The API
servers hold the requests meanwhile.
"""

import itertools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stoker import system
from stoker.config import Config
from stoker.errors import RequestError
from stoker.ipc.control_messages import MeasureMemory, MemoryMeasured, ReleaseMemory, StartupInfo
from stoker.ipc.training_messages import (
    WEIGHTS_DISCARDED,
    AbortAll,
    BeginPart,
    CancelUpdate,
    FinishUpdate,
    Pause,
    PauseMode,
    ResetPrefixCache,
    Resume,
    SetWeightVersion,
    Sleep,
    StagePart,
    StartUpdate,
    UpdateStarted,
    WakeUp,
)
from stoker.logs import escape_control_chars, format_bytes
from stoker.supervisor.announcer import Announcer
from stoker.supervisor.api_servers import ApiServerSlot
from stoker.supervisor.calls import CallServer, Steps
from stoker.supervisor.executor import Executor
from stoker.supervisor.process import ProcessHandle
from stoker.supervisor.training.serving_state import ServingStateKeeper
from stoker.supervisor.training.staging import StagedFiles, StagedUpdate
from stoker.supervisor.training.successors import Successors
from stoker.supervisor.worker_group import WorkerGroup, describe_workers

log = logging.getLogger(__name__)


class TrainingController:
    """Handles the calls of `engine/training/control.py`.

    Sleeping, waking and finishing an update take turns. The other calls take effect at once, so
    that an abort can end the requests for which an update waits.
    """

    def __init__(
        self,
        config: Config,
        calls: CallServer,
        announcer: Announcer,
        slots: list[ApiServerSlot],
        groups: list[WorkerGroup],
        executor: Executor,
        kill: Callable[[ProcessHandle], None],
    ) -> None:
        self.successors = Successors([])  # Of the update that is being loaded, if there is one.
        self._config = config
        self._slots = slots
        self._groups = groups
        self._executor = executor
        self._kill = kill
        self._serving = ServingStateKeeper(calls, announcer, slots)
        self._files = StagedFiles(uses_checkpoint=not config.model.dummy_weights)
        self._update: StagedUpdate | None = None
        self._update_ids = itertools.count()
        self._num_updates = 0
        self._model_dirs: list[str] = []  # Empty until the server has first served.
        self._last_folder = ""
        self._is_busy = False
        calls.register(Pause, self._pause)
        calls.register(Resume, self._resume)
        calls.register(AbortAll, self._abort_all)
        calls.register(ResetPrefixCache, self._reset_prefix_cache)
        calls.register(Sleep, self._sleep)
        calls.register(WakeUp, self._wake_up)
        calls.register(SetWeightVersion, self._set_weight_version)
        calls.register(StartUpdate, self._start_update)
        calls.register(BeginPart, self._begin_part)
        calls.register(StagePart, self._stage_part)
        calls.register(CancelUpdate, self._cancel_update)
        calls.register(FinishUpdate, self._finish_update)

    def on_first_served(self, startup: StartupInfo) -> None:
        self._model_dirs = startup.model_dirs
        self._last_folder = startup.model_dirs[0]

    # Pausing.

    def _pause(self, call: Pause, _: int | None) -> Steps[None]:
        self._begin_pause(call.mode)
        yield from self._serving.wait_until_requests_stop()
        if not self._serving.state.holds_requests:
            raise RequestError("The server was resumed before its requests had finished.")
        log.info("Paused, in mode %s", call.mode)
        if call.clears_cache:
            yield from self._reset_prefix_cache(ResetPrefixCache(), None)

    def _begin_pause(self, mode: PauseMode) -> None:
        num_aborts = self._serving.state.num_aborts + (mode == "abort")
        self._serving.change(is_paused=True, keeps_requests=mode == "keep", num_aborts=num_aborts)

    def _resume(self, call: Resume, _: int | None) -> Steps[None]:
        was_paused = self._serving.state.is_paused
        self._serving.change(is_paused=False, keeps_requests=False)
        state = self._serving.state
        if was_paused and not state.sleeping_tags:
            if state.has_weights:
                log.info("Resumed")
            else:
                log.warning("%s Requests get 503 until an update.", WEIGHTS_DISCARDED)
        yield from self._serving.wait_until_applied()

    def _abort_all(self, call: AbortAll, _: int | None) -> Steps[None]:
        self._serving.change(num_aborts=self._serving.state.num_aborts + 1)
        yield from self._serving.wait_until_applied()

    def _reset_prefix_cache(self, call: ResetPrefixCache, _: int | None) -> Steps[None]:
        self._serving.change(num_cache_resets=self._serving.state.num_cache_resets + 1)
        yield from self._serving.wait_until_applied()

    # Sleeping.

    def _sleep(self, call: Sleep, _: int | None) -> Steps[int]:
        yield from self._wait_until_loaded()
        if call.discards_weights:
            self._require_updates("A sleep at level 2 needs a weight update to wake from.")
        if call.mode:
            self._begin_pause(call.mode)
        yield from self._wait_for_turn()
        with self._turn():
            with self._holding_requests():
                yield from self._serving.wait_until_requests_stop()
                before = yield from self._ask_holders(MeasureMemory())
                for group in self._groups:
                    group.is_asleep = True
                    group.has_weights = group.has_weights and not call.discards_weights
                    self._stop(group, group.stop_workers())
                state = self._serving.state
                self._serving.change(
                    is_paused=True,
                    sleeping_tags=state.sleeping_tags | call.tags,
                    has_weights=state.has_weights and not call.discards_weights,
                )
            after = yield from self._ask_holders(ReleaseMemory(call.discards_weights))
            if call.discards_weights:
                self._files.discard_current()
        host_bytes = max(0, before.host_bytes - after.host_bytes)
        log.info(
            "Asleep, %s the weights; gave back %s of memory%s",
            "with" if self._serving.state.has_weights else "without",
            format_bytes(host_bytes),
            f", and {format_bytes(before.device_bytes)} on devices" if before.device_bytes else "",
        )
        yield from self._serving.wait_until_applied()
        return host_bytes + before.device_bytes

    def _wake_up(self, call: WakeUp, _: int | None) -> Steps[bool]:
        yield from self._wait_for_turn()
        with self._turn():
            was_asleep = bool(self._serving.state.sleeping_tags)
            tags = self._serving.state.sleeping_tags - call.tags
            if was_asleep and not tags:
                for group in self._groups:
                    group.is_asleep = False
                yield from self._wait_for_workers()
                log.info("Awake%s", self._describe_workers())
            self._serving.change(sleeping_tags=tags)
            if not tags:
                yield from self._resume(Resume(), None)
        yield from self._serving.wait_until_applied()
        return not tags

    def _ask_holders(self, message: MeasureMemory | ReleaseMemory) -> Steps[MemoryMeasured]:
        """Send each weight holder the message, and add up the answers of those that live on."""
        asked = [rank for group in self._groups for rank in group.ask_holders(message)]
        while any(
            rank.is_measuring and rank in asked for group in self._groups for rank in group.ranks
        ):
            yield
        return MemoryMeasured(
            sum(rank.memory.host_bytes for rank in asked),
            sum(rank.memory.device_bytes for rank in asked),
        )

    # Updating.

    def _set_weight_version(self, call: SetWeightVersion, _: int | None) -> Steps[None]:
        self._serving.change(weight_version=call.label)
        yield from self._serving.wait_until_applied()

    def _start_update(self, call: StartUpdate, _: int | None) -> Steps[UpdateStarted]:
        yield from self._wait_until_loaded()
        self._require_updates("Weights cannot be updated.")
        yield from self._cancel_update(CancelUpdate(None), None)
        self._update = StagedUpdate(next(self._update_ids), call.is_complete)
        return UpdateStarted(self._update.update_id, self._last_folder)

    def _begin_part(self, call: BeginPart, _: int | None) -> Steps[int]:
        update = self._find_update(call.update_id)
        update.num_missing_parts += 1
        yield from ()
        return update.update_id

    def _stage_part(self, call: StagePart, fd: int | None) -> Steps[None]:
        assert fd is not None
        update = self._find_update(call.update_id)
        self._require_memory()
        self._files.add(update, call, fd)
        yield from ()

    def _cancel_update(self, call: CancelUpdate, _: int | None) -> Steps[None]:
        if self._update and call.update_id in (None, self._update.update_id):
            self._files.drop(self._update)
            self._update = None
        yield from ()

    def _finish_update(self, call: FinishUpdate, _: int | None) -> Steps[str]:
        update = self._find_update(call.update_id)
        self._update = None
        try:
            if update.num_missing_parts:
                raise RequestError(
                    "The update is refused, and nothing has changed: a part of it failed, or is "
                    "still being sent.",
                    "Start it again.",
                )
            if not update.files:
                raise RequestError("The update is refused: it has no tensors.")
            yield from self._wait_for_turn()
            with self._turn():
                label = yield from self._apply_update(update, call.label)
        except RequestError as error:
            log.warning("%s", "\n".join([str(error), *getattr(error, "__notes__", ())]))
            raise
        finally:
            self._files.drop(update)
        self._last_folder = call.folder or self._last_folder
        yield from self._serving.wait_until_applied()
        return label

    def _apply_update(self, update: StagedUpdate, label: str | None) -> Steps[str]:
        """Load the weights beside the old ones, let the requests end, and switch every rank."""
        started_at = time.monotonic()
        self._require_memory()
        weights = self._files.with_update(update)
        successors = self.successors = Successors(self._groups)
        try:
            yield from successors.load(weights, self._model_dirs)
            with self._holding_requests():
                for _ in self._serving.wait_until_requests_stop():
                    yield
                    successors.raise_if_failed()
                # From here to the next wait is one step of the supervisor, which nothing can split.
                loaded = successors.loaded
                assert loaded
                self._files.commit(weights, set(loaded.used_paths), loaded.uses_checkpoint)
                for group in self._groups:
                    ranks = successors.ranks.pop(group)
                    self._stop(group, group.switch_weights(ranks, self._files.current))
                self._num_updates += 1
                label = label or f"update-{self._num_updates}"
                # No block is cached, so the salts can again be those of a fresh server.
                self._serving.change(has_weights=True, weight_version=label, num_cache_resets=0)
                yield from self._wait_for_workers()
        finally:
            for process in successors.processes:
                self._kill(process)
            self.successors = Successors([])
        log.info(
            "Updated the weights to version %s in %.2f s%s",
            escape_control_chars(label),
            time.monotonic() - started_at,
            self._describe_workers(),
        )
        return label

    def _find_update(self, update_id: int | None) -> StagedUpdate:
        if self._update and update_id in (None, self._update.update_id):
            return self._update
        if update_id is None:
            raise RequestError("No weight update has been started.", "Start one first.")
        raise RequestError("The weight update was ended meanwhile, or another one was started.")

    def _wait_until_loaded(self) -> Steps[None]:
        """An API server may call as soon as it has a replica, before all others have theirs."""
        while not self._model_dirs:
            yield

    def _require_updates(self, problem: str) -> None:
        if self._config.parallel.distributed_executor_backend == "ray":
            raise RequestError(
                f"{problem} Updates do not work with --distributed-executor-backend ray.",
                "Restart the server with the new weights, or run its ranks on one machine.",
            )

    def _require_memory(self) -> None:
        """Raise unless the host has room to pack the new weights."""
        needed = sum(
            group.planned.plan.weight_bytes * len(group.ranks)
            for group in self._groups
            if group.planned and group.planned.is_on_host
        )
        if needed > (available := system.available_memory()):
            raise RequestError(
                "The update is refused, and nothing has changed. Loading it takes "
                f"{format_bytes(needed)} more memory, and {format_bytes(available)} is available.",
                "Put the server to sleep at level 2 first, or add memory.",
            )

    # What sleeping and updating share.

    def _wait_for_turn(self) -> Steps[None]:
        while self._is_busy:
            yield

    @contextmanager
    def _turn(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    @contextmanager
    def _holding_requests(self) -> Iterator[None]:
        self._serving.change(is_switching=True)
        try:
            yield
        finally:
            self._serving.change(is_switching=False)

    def _stop(self, group: WorkerGroup, processes: list[ProcessHandle]) -> None:
        """Kill processes of the group, and tell the API servers before any request can follow."""
        for process in processes:
            self._kill(process)
        for slot in self._slots:
            slot.attach(group, self._executor)

    def _wait_for_workers(self) -> Steps[None]:
        """Yield until each group that should start has done so or failed, which is recovered."""
        num_failures = {group: group.num_failures for group in self._groups}
        while any(
            group.should_serve and not group.is_up and group.num_failures == num_failures[group]
            for group in self._groups
        ):
            yield

    def _describe_workers(self) -> str:
        are_up = all(group.is_up for group in self._groups)
        return f"; {describe_workers(self._groups)}" if are_up else ""
