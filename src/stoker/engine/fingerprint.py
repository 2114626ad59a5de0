"""The `system_fingerprint` of replies: equal requests get equal replies while it stays the same.

It follows content and settings, and never a path, a time or a process.
"""

from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import msgspec
from blake3 import blake3

from stoker import __version__
from stoker.checkpoint.source import needs_conversion
from stoker.control import Attach, Start
from stoker.engine.defaults import Defaults

HEX_DIGITS = 16

# They make the prompt's text, ids and pixels, and a grammar's masks.
_LIBRARIES = ("jinja2", "llguidance", "pillow", "tokenizers")
# Covered by what is read from them: the workers' fingerprint, and the defaults.
_PARSED_FILES = ("config.json", "generation_config.json")


def front_digest(start: Start, defaults: Defaults) -> bytes:
    """Of all that an API server does to a request before the worker, and to a reply after it."""
    versions = [_version(name) for name in _LIBRARIES]
    folder = start.tokenizer_folder
    if folder and needs_conversion(Path(folder), start.config.model.tokenizer_mode):
        versions.append(_version("transformers"))
    return blake3(msgspec.msgpack.encode([settings_digest(start, defaults), versions])).digest()


def settings_digest(start: Start, defaults: Defaults) -> bytes:
    """The part that the operator chooses: the tokenizer's files and the settings."""
    config = start.config
    files = {Path(path).name: checksum for path, checksum in start.front_files.items()}
    facts: dict[str, object] = {
        "files": {name: each for name, each in files.items() if each and name not in _PARSED_FILES},
        "defaults": defaults,
        "sampling": [config.sampling.seed, config.sampling.logprobs_mode],
        "chat": config.chat,
        "grammar": config.grammar,
        "images": config.media.processor_kwargs,
        "tokens_as_ids": config.http.tokens_as_ids,
    }
    # Left out at its default, so that the results of a batch from before the setting are kept.
    if config.model.tokenizer_mode != "auto":
        facts["tokenizer_mode"] = config.model.tokenizer_mode
    return blake3(msgspec.msgpack.encode(facts)).digest()


def _version(library: str) -> str | None:
    """None if a fork of it is installed under another name."""
    return next((each.version for each in metadata.distributions(name=library)), None)


def system_fingerprint(front: bytes, replicas: Iterable[Attach]) -> str:
    """Replicas on unlike machines may differ, and a request may go to any of them."""
    kinds = sorted({f"{each.fingerprint} {each.facts.max_len}" for each in replicas})
    digest = blake3(front + " ".join(kinds).encode()).hexdigest()
    return f"stoker-{__version__}-{digest[:HEX_DIGITS]}"
