"""The checks that come before any weight is read, and the processes that make them."""

from pathlib import Path

from stoker.checkpoint.checksums import front_checksums, model_checksums
from stoker.checkpoint.source import find_model, find_tokenizer, has_tokenizer, has_weights
from stoker.config import Config
from stoker.control import Checked, Load, Loaded, Planned, Post, Start
from stoker.errors import StokerError, UsageError
from stoker.messages import MemoryPlan
from stoker.supervisor.failure import Examiner
from stoker.supervisor.listener import listen
from stoker.supervisor.processes import Process, Watched
from stoker.supervisor.report import Reporter
from stoker.supervisor.watch import Died, Watch


def find_files(config: Config) -> Start:
    """All but the weights, which are worth downloading only once the rest has passed."""
    model = config.model
    folders = [find_model(each, weights=False) for each in config.models]
    tokenizer = folders[0]
    if (model.tokenizer or model.tokenizer_revision) and not model.skip_tokenizer:
        revision = model.tokenizer_revision or (None if model.tokenizer else model.revision)
        tokenizer = find_tokenizer(model.tokenizer or model.name, revision, model.hub)
    return Start(
        config,
        list(map(str, folders)),
        None if model.skip_tokenizer else str(tokenizer),
        model_files=model_checksums(folders),
        front_files=front_checksums(
            config, folders[0], None if model.skip_tokenizer else tokenizer
        ),
    )


def refusal(process: Watched) -> StokerError | None:
    """The error with which a process declined to start, if it was no fault of its own."""
    words = process.last_words
    if words is None or words.traceback:
        return None
    return UsageError(words.text) if words.usage else StokerError(words.text)


def check(config: Config) -> tuple[MemoryPlan, dict[str, str]]:
    """The plan, and for each check "ok" or why it was left out. A check that fails raises."""
    watch = Watch(config.stall_seconds, on_signal=lambda _: None)  # Signals keep their defaults.
    front, holder = Process.spawn("front"), Process.spawn("weight holder", 0)
    examiner = Examiner()
    try:
        return _check(config, watch, front, holder)
    except Died as died:
        if error := refusal(died.process):
            raise error from None
        failure = examiner.examine(front if died.process is front else holder, died.hung, None)
        raise StokerError(Reporter().report(failure, None, "the check failed")) from None
    finally:
        front.kill()
        holder.kill()


def _check(
    config: Config, watch: Watch, front: Process, holder: Process
) -> tuple[MemoryPlan, dict[str, str]]:
    checks = dict.fromkeys(("flags", "port", "config", "tokenizer and template", "tensors"), "ok")
    if config.device.memory:
        checks["port"] = "not checked: the plan is for another machine"
    else:
        with listen(config.http):
            pass
    start = find_files(config)
    if start.tokenizer_folder is None or not has_tokenizer(Path(start.tokenizer_folder)):
        start.tokenizer_folder = None
        checks["tokenizer and template"] = "not checked: there is no tokenizer"
    start.post = Post(neighbours=config.parallel.ranks)
    front.send(start)
    holder.send(start)
    watch.expect(front, Checked, [holder])
    plan = watch.expect(holder, Planned).plan
    if (
        all(has_weights(Path(folder)) for folder in start.folders)
        and not config.model.dummy_weights
    ):
        holder.send(Load(start.folders, only_check=True))
        watch.expect(holder, Loaded)
    else:
        checks["tensors"] = "not checked: the weights are not here"
    return plan, checks | {"memory": "ok"}
