"""Checks that the config.json of an update describes the model that is being served."""

from collections.abc import Iterator
from contextlib import suppress

from stoker.checkpoint.checksums import format_changes
from stoker.checkpoint.hf_config import Json
from stoker.errors import CheckpointError

# Saving or training a model may rewrite these, and no worker computes with them.
_IGNORED_KEYS = frozenset(
    (
        "_name_or_path",
        "transformers_version",
        "architectures",
        "auto_map",
        "dtype",
        "torch_dtype",
        "use_cache",
        "bos_token_id",
        "eos_token_id",
        "pad_token_id",
    )
)
# transformers has no default for these, so their absence means something.
_KEYS_WITHOUT_DEFAULTS = ("quantization_config", "rope_parameters")


def require_same_model(served: Json, new: Json) -> None:
    """Raise a CheckpointError that names the keys in which two HF configs really differ.

    Saving adds defaults and renames keys. So configs that differ are compared again as transformers
    reads them, which takes seconds to import.
    """
    changes = list(_find_changes(served, new, "", compares_absent=True))
    if changes and served.get("model_type") == new.get("model_type"):
        from stoker.models.transformers.hf_model import load_config

        with suppress(CheckpointError):  # Stoker has a few model types that transformers lacks.
            served, new = load_config(served).to_dict(), load_config(new).to_dict()
            changes = list(_find_changes(served, new, "", compares_absent=False))
    if changes:
        raise CheckpointError(
            f"Its config.json describes another model: {format_changes(changes)}",
            "Restart the server to change the model.",
        )


def _find_changes(served: Json, new: Json, prefix: str, *, compares_absent: bool) -> Iterator[str]:
    keys = (served.keys() | new.keys()) - _IGNORED_KEYS
    for key in sorted(keys, key=lambda key: (key != "model_type", str(key))):
        before, after = served.get(key), new.get(key)
        is_strict = compares_absent or key in _KEYS_WITHOUT_DEFAULTS
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _find_changes(before, after, f"{prefix}{key}.", compares_absent=is_strict)
        elif before != after and (is_strict or (key in served and key in new)):
            yield f"{prefix}{key} is {after!r:.60} and not {before!r:.60}"
