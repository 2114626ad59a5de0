"""The first steps of start-up, which `stoker serve` and `stoker check` share."""

from pathlib import Path

from stoker.checkpoint.checksums import api_server_checksums, model_checksums
from stoker.checkpoint.source import find_model, find_tokenizer
from stoker.config import Config
from stoker.errors import StokerError, UsageError
from stoker.ipc.control_messages import StartupInfo
from stoker.supervisor.process import ProcessHandle


def prepare_startup(config: Config, model_dirs: list[Path] | None = None) -> StartupInfo:
    """Find or download the config and tokenizer files, checksum them, and build the StartupInfo.

    The weights are left for later, as they are worth downloading only once every check has passed.
    `model_dirs` are the directories of `config.models`, if they have been found already.
    """
    model = config.model
    model_dirs = model_dirs or [find_model(each, weights=False) for each in config.models]
    tokenizer_dir: Path | None = model_dirs[0]
    if model.skip_tokenizer_init:
        tokenizer_dir = None
    elif model.tokenizer or model.tokenizer_revision:
        revision = model.tokenizer_revision or (None if model.tokenizer else model.revision)
        tokenizer_dir = find_tokenizer(model.tokenizer or model.name, revision, model.hub)
    return StartupInfo(
        config,
        list(map(str, model_dirs)),
        str(tokenizer_dir) if tokenizer_dir else None,
        model_checksums=model_checksums(model_dirs),
        api_server_checksums=api_server_checksums(config, model_dirs[0], tokenizer_dir),
    )


def startup_error(process: ProcessHandle) -> StokerError | None:
    """The StokerError with which a process refused to start, or None if it crashed instead."""
    error = process.fatal_error
    if error is None or error.traceback:
        return None
    return UsageError(error.message) if error.is_usage_error else StokerError(error.message)
