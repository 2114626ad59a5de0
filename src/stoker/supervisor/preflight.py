"""The first steps of a start, which `stoker serve` and `stoker check` share."""

from pathlib import Path

from stoker.checkpoint.checksums import front_checksums, model_checksums
from stoker.checkpoint.source import find_model, find_tokenizer
from stoker.config import Config
from stoker.control import Start
from stoker.errors import StokerError, UsageError
from stoker.supervisor.processes import Watched


def find_files(config: Config, folders: list[Path] | None = None) -> Start:
    """All but the weights, which are worth downloading only once the rest has passed.

    `folders` are those of `config.models`, if they have been found already.
    """
    model = config.model
    folders = folders or [find_model(each, weights=False) for each in config.models]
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
