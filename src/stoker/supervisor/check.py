"""`stoker check`: a dry run of start-up, which stops before any weight is read.

It has no checks of its own. It runs a real API server and real weight holders, so whatever would
make them fail under `stoker serve` does so here, with the same message.
"""

from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from stoker import system
from stoker.checkpoint.dtype import dtype_needs_weights
from stoker.checkpoint.source import find_config_only, find_model, has_tokenizer, needs_download
from stoker.config import Config
from stoker.errors import StokerError
from stoker.ipc.control_messages import (
    ApiServerChecked,
    LoadWeights,
    MemoryPlanned,
    PublisherReady,
    StartupInfo,
    WeightsLoaded,
)
from stoker.ipc.model_info import MemoryPlan, ModelInfo
from stoker.supervisor.adapter_registry import AdapterRegistry
from stoker.supervisor.announcer import Announcer
from stoker.supervisor.calls import CallServer
from stoker.supervisor.executor import LocalExecutor
from stoker.supervisor.failure import FailureReporter
from stoker.supervisor.listener import listen
from stoker.supervisor.preflight import prepare_startup, startup_error
from stoker.supervisor.process import LocalProcess, ProcessFailed, ProcessHandle, ProcessMonitor
from stoker.supervisor.publisher_supervisor import PublisherSupervisor
from stoker.supervisor.transfer_port import listen_for_transfers

_OTHER_MACHINE = "the plan is for another machine"


class CheckResult(NamedTuple):
    """What the checks found out about a model that passed them."""

    model_info: ModelInfo
    plan: MemoryPlan
    checks: dict[str, str]  # For each, "ok" or the reason for skipping it.


def check(config: Config) -> CheckResult:
    """Run every check that is possible here. A failure raises."""
    system.raise_open_file_limit()
    with ExitStack() as stack:
        return _Check(config, stack).run()


class _Check:
    """One run of the checks. `stack` kills the processes that it starts."""

    def __init__(self, config: Config, stack: ExitStack) -> None:
        self._config = config
        self._stack = stack
        self._executor = LocalExecutor(config.parallel)
        # It never catches signals, so they keep their usual handlers.
        self._monitor = ProcessMonitor(config.stall_timeout_seconds, on_signal=lambda _: None)
        names = "flags", "port", "config", "tokenizer and template", "tensors", "memory"
        self._results = dict.fromkeys(names, "ok")

    def run(self) -> CheckResult:
        # These start first, so that their imports overlap the search for the model's files.
        api_server = LocalProcess.spawn("API server")
        self._stack.callback(api_server.kill)
        first_holder, placement = self._executor.start_holder(0)
        self._stack.callback(first_holder.kill)
        self._check_port()
        other_ranks = self._ranks_to_start()[1:]
        startup, absent = self._find_files()
        try:
            self._check_event_ports()
            api_server.send(startup)
            first_holder.send(structs.replace(startup, placement=placement))
            self._monitor.expect(api_server, ApiServerChecked, [first_holder])
            planned = self._monitor.expect(first_holder, MemoryPlanned)
            self._check_adapters(planned)
            # Only now is it known that this machine has the memory for their processes.
            others = [self._start_holder(rank, startup) for rank in other_ranks]
            for holder in others:
                self._monitor.expect(holder, MemoryPlanned)
            self._check_tensors(startup, absent, [first_holder, *others], planned.plan)
        except ProcessFailed as failed:
            raise self._to_error(failed) from None
        return CheckResult(planned.model_info, planned.plan, self._results)

    def _skip(self, name: str, reason: str) -> None:
        self._results[name] = f"not checked: {reason}"

    def _check_port(self) -> None:
        if self._config.device.memory_bytes:
            self._skip("port", _OTHER_MACHINE)
        else:
            with listen(self._config.http), listen_for_transfers(self._config):
                pass

    def _check_event_ports(self) -> None:
        config = self._config
        if config.kv_events and not config.device.memory_bytes:
            publisher = PublisherSupervisor(config.kv_events, config.log, self._executor).start()
            try:
                self._monitor.expect(publisher, PublisherReady)
            finally:
                publisher.kill()

    def _ranks_to_start(self) -> range:
        """The ranks to check here. A rank's cores and device can be checked only on its machine."""
        parallel_config = self._config.parallel
        if self._config.device.memory_bytes:
            if parallel_config.distributed_executor_backend == "ray":
                self._skip("cluster", _OTHER_MACHINE)
            return range(1)
        if parallel_config.distributed_executor_backend == "ray":
            from stoker.supervisor.ray.actors import connect_to_cluster, disconnect_from_cluster

            connect_to_cluster()
            disconnect_from_cluster()
            self._results["cluster"] = "ok"
            self._skip("nodes", "no actor is started, and the plan is for this machine")
            return range(1)
        return range(parallel_config.world_size_across_dp)

    def _find_files(self) -> tuple[StartupInfo, list[int]]:
        """Return the StartupInfo, and the indices of the models whose weights are not on disk.

        No weights are downloaded.
        """
        config = self._config
        model_dirs: list[Path] = []
        absent: list[int] = []
        config_only = [find_config_only(model) for model in config.models]
        for index, model in enumerate(config.models):
            is_absent = bool(config_only[index]) or needs_download(model)
            model_dirs.append(config_only[index] or find_model(model, weights=not is_absent))
            if is_absent:
                absent.append(index)
                if dtype_needs_weights(model, model_dirs[index]):
                    self._skip("dtype", "only the weights give it, so the plan assumes one")
        startup = prepare_startup(config, model_dirs)
        if config.model.skip_tokenizer_init:
            self._skip("tokenizer and template", "--skip-tokenizer-init uses neither")
        elif config_only[0] and not (config.model.tokenizer or has_tokenizer(model_dirs[0])):
            startup.tokenizer_dir = None
            self._skip("tokenizer and template", "there is no tokenizer, and serve needs one")
        return startup, absent

    def _start_holder(self, rank: int, startup: StartupInfo) -> ProcessHandle:
        holder, placement = self._executor.start_holder(rank)
        self._stack.callback(holder.kill)
        holder.send(structs.replace(startup, placement=placement))
        return holder

    def _check_adapters(self, planned: MemoryPlanned) -> None:
        if self._config.lora and self._config.lora.modules:
            AdapterRegistry(self._config, CallServer(), Announcer()).load_modules(planned)
            self._results["adapters"] = "ok"

    def _check_tensors(
        self,
        startup: StartupInfo,
        absent: list[int],
        holders: list[ProcessHandle],
        plan: MemoryPlan,
    ) -> None:
        models = self._config.models
        if self._config.model.dummy_weights:
            self._skip("tensors", "--load-format dummy reads none")
        elif absent:
            whose = f" of {models[absent[0]].name}" if len(absent) < len(models) else ""
            self._skip("tensors", f"the weights{whose} are not here")
        for holder in holders:
            holder.send(
                LoadWeights(
                    startup.model_dirs, check_only=True, models_without_weights=absent, plan=plan
                )
            )
        for holder in holders:
            self._monitor.expect(holder, WeightsLoaded)

    def _to_error(self, failed: ProcessFailed) -> StokerError:
        if error := startup_error(failed.process):
            return error
        failure = self._executor.inspect_failure(failed.process, failed.is_hung, None)
        return StokerError(FailureReporter().report(failure, None, "the check failed"))
