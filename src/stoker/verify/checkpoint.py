"""A checkpoint as one side of the comparison reads it, and what transformers builds from that."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from stoker.checkpoint.hf_config import Json, read_hf_config
from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig
from stoker.errors import StokerError


class Checkpoint(NamedTuple):
    """A model's directory, and its config.json with any overrides applied."""

    name: str
    directory: Path
    hf_config: Json


def find_checkpoint(model: ModelConfig, *, weights: bool = True) -> Checkpoint:
    directory = find_model(model, weights=weights)
    return Checkpoint(model.name, directory, read_hf_config(directory, model))


@contextmanager
def transformers_errors(action: str, remedy: str = "") -> Iterator[None]:
    """Turn whatever transformers raises into a StokerError that says what it could not do."""
    try:
        yield
    except StokerError:
        raise
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:500].rstrip(".")
        raise StokerError(f"transformers cannot {action}: {reason}.", remedy) from None


def describe_changes(ours: Json, theirs: Json, prefix: str = "") -> Iterator[str]:
    """Describe each key that has different values in two configs."""
    for key in ours | theirs:
        one, other = ours.get(key), theirs.get(key)
        if isinstance(one, dict | None) and isinstance(other, dict | None):
            yield from describe_changes(one or {}, other or {}, f"{prefix}{key}.")
        elif one != other:
            yield f"{prefix}{key} is {_show(one)} in Stoker and {_show(other)} in transformers"


def _show(value: Any) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
