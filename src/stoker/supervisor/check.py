"""A start that stops before any weight is read.

It has no checks of its own. It runs a real front and real weight holders, so whatever would make
them refuse under `stoker serve` does so here, in the same words.
"""

from contextlib import ExitStack
from pathlib import Path

from msgspec import structs

from stoker import system
from stoker.checkpoint.dtype import dtype_needs_weights
from stoker.checkpoint.source import find_config_only, find_model, has_tokenizer, needs_download
from stoker.config import Config
from stoker.control import Checked, Load, Loaded, Planned, Start
from stoker.errors import StokerError
from stoker.messages import MemoryPlan
from stoker.supervisor.listener import listen
from stoker.supervisor.preflight import find_files, refusal
from stoker.supervisor.processes import Process, Watched
from stoker.supervisor.report import Reporter
from stoker.supervisor.sites import ThisMachine
from stoker.supervisor.watch import Died, Watch

_ELSEWHERE = "the plan is for another machine"


def check(config: Config) -> tuple[MemoryPlan, dict[str, str]]:
    """The plan, and for each check "ok" or why it was left out. A check that fails raises."""
    system.allow_many_files()
    with ExitStack() as stack:
        return _Check(config, stack).run()


class _Check:
    def __init__(self, config: Config, stack: ExitStack) -> None:
        self._config, self._stack = config, stack
        self._sites = ThisMachine(config.parallel)
        self._watch = Watch(config.stall_seconds, on_signal=lambda _: None)  # Signals keep theirs.
        names = "flags", "port", "config", "tokenizer and template", "tensors", "memory"
        self._results = dict.fromkeys(names, "ok")

    def run(self) -> tuple[MemoryPlan, dict[str, str]]:
        # First, so that their imports overlap the search for the model's files.
        front = Process.spawn("front")
        self._stack.callback(front.kill)
        leader, post = self._sites.holder(0)
        self._stack.callback(leader.kill)
        self._check_port()
        other_ranks = self._ranks_to_start()[1:]
        start, absent = self._find_files()
        try:
            front.send(start)
            leader.send(structs.replace(start, post=post))
            self._watch.expect(front, Checked, [leader])
            plan = self._watch.expect(leader, Planned).plan
            # Only now is it known that this machine has the memory for their processes.
            others = [self._start_holder(rank, start) for rank in other_ranks]
            for holder in others:
                self._watch.expect(holder, Planned)
            self._check_tensors(start, absent, [leader, *others], plan)
        except Died as died:
            raise self._explain(died) from None
        return plan, self._results

    def _leave_out(self, name: str, reason: str) -> None:
        self._results[name] = f"not checked: {reason}"

    def _check_port(self) -> None:
        if self._config.device.memory:
            self._leave_out("port", _ELSEWHERE)
        else:
            with listen(self._config.http):
                pass

    def _ranks_to_start(self) -> range:
        """Each has its own cores and device, which can be checked only on its own machine."""
        layout = self._config.parallel
        if self._config.device.memory:
            if layout.backend == "ray":
                self._leave_out("cluster", _ELSEWHERE)
            return range(1)
        if layout.backend == "ray":
            from stoker.supervisor.cluster.actors import connect, disconnect

            connect()
            disconnect()
            self._results["cluster"] = "ok"
            self._leave_out("nodes", "no actor is started, and the plan is for this machine")
            return range(1)
        return range(layout.ranks)

    def _find_files(self) -> tuple[Start, list[int]]:
        """Also gives the indices of the models whose weights are not here. None are downloaded."""
        config, folders, absent = self._config, list[Path](), list[int]()
        config_only = [find_config_only(model) for model in config.models]
        for index, model in enumerate(config.models):
            is_absent = bool(config_only[index]) or needs_download(model)
            folders.append(config_only[index] or find_model(model, weights=not is_absent))
            if is_absent:
                absent.append(index)
                if dtype_needs_weights(model, folders[index]):
                    self._leave_out("dtype", "only the weights tell it, and the plan has guessed")
        start = find_files(config, folders)
        if config.model.skip_tokenizer:
            self._leave_out("tokenizer and template", "--skip-tokenizer-init uses neither")
        elif config_only[0] and not (config.model.tokenizer or has_tokenizer(folders[0])):
            start.tokenizer_folder = None
            self._leave_out("tokenizer and template", "there is no tokenizer, and serve needs one")
        return start, absent

    def _start_holder(self, rank: int, start: Start) -> Watched:
        holder, post = self._sites.holder(rank)
        self._stack.callback(holder.kill)
        holder.send(structs.replace(start, post=post))
        return holder

    def _check_tensors(
        self, start: Start, absent: list[int], holders: list[Watched], plan: MemoryPlan
    ) -> None:
        models = self._config.models
        if self._config.model.dummy_weights:
            self._leave_out("tensors", "--load-format dummy reads none")
        elif absent:
            whose = f" of {models[absent[0]].name}" if len(absent) < len(models) else ""
            self._leave_out("tensors", f"the weights{whose} are not here")
        for holder in holders:
            holder.send(Load(start.folders, only_check=True, absent=absent, plan=plan))
        for holder in holders:
            self._watch.expect(holder, Loaded)

    def _explain(self, died: Died) -> StokerError:
        if error := refusal(died.process):
            return error
        failure = self._sites.examine(died.process, died.hung, None)
        return StokerError(Reporter().report(failure, None, "the check failed"))
