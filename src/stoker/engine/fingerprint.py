"""The `system_fingerprint` of replies: equal requests get equal replies while it stays the same.

It depends on file contents and settings, and never on a path, a time or a process.
"""

from collections.abc import Iterable
from functools import lru_cache
from importlib import metadata
from pathlib import Path

import msgspec
from blake3 import blake3

from stoker import __version__
from stoker.checkpoint.source import needs_conversion
from stoker.engine.generation_config import GenerationDefaults
from stoker.ipc.control_messages import AttachReplica, StartupInfo

HEX_DIGITS = 16

# These produce the prompt's text, token ids and pixels, and a grammar's masks.
_LIBRARIES = ("jinja2", "llguidance", "pillow", "tokenizers")
# These files count only by what is read from them: the workers' fingerprint, and the defaults.
_PARSED_FILES = ("config.json", "generation_config.json")


def api_server_digest(startup: StartupInfo, defaults: GenerationDefaults) -> bytes:
    """A digest of the settings and libraries with which an API server handles text and images."""
    versions = [_library_version(name) for name in _LIBRARIES]
    tokenizer_dir = startup.tokenizer_dir
    if tokenizer_dir and needs_conversion(Path(tokenizer_dir), startup.config.model.tokenizer_mode):
        versions.append(_library_version("transformers"))
    return blake3(msgspec.msgpack.encode([settings_digest(startup, defaults), versions])).digest()


def settings_digest(startup: StartupInfo, defaults: GenerationDefaults) -> bytes:
    """A digest of the tokenizer's files and the API server's settings that can change a reply."""
    config = startup.config
    files = {Path(path).name: checksum for path, checksum in startup.api_server_checksums.items()}
    settings: dict[str, object] = {
        "files": {name: each for name, each in files.items() if each and name not in _PARSED_FILES},
        "defaults": defaults,
        "sampling": [config.sampling.seed, config.sampling.logprobs_mode],
        "chat": config.chat,
        "grammar": config.structured_outputs,
        "images": config.multimodal.mm_processor_kwargs,
        "tokens_as_ids": config.http.return_tokens_as_token_ids,
    }
    # It is left out at its default, so that batch results written without it still resume.
    if config.model.tokenizer_mode != "auto":
        settings["tokenizer_mode"] = config.model.tokenizer_mode
    return blake3(msgspec.msgpack.encode(settings)).digest()


def _library_version(library: str) -> str | None:
    """The installed version, or None if a fork is installed under another name."""
    return next((each.version for each in metadata.distributions(name=library)), None)


def system_fingerprint(server_digest: bytes, replicas: Iterable[AttachReplica]) -> str:
    """Combine the API server's digest with the fingerprints of all replicas.

    Replicas on different hardware may differ, and a request may go to any of them.
    """
    distinct = frozenset([(each.fingerprint, each.model_info.max_model_len) for each in replicas])
    return _format_fingerprint(server_digest, distinct)


def with_adapter(fingerprint: str, adapter_digest: bytes) -> str:
    """The fingerprint of replies that an adapter made."""
    digest = blake3(fingerprint.encode() + adapter_digest).hexdigest()
    return fingerprint[:-HEX_DIGITS] + digest[:HEX_DIGITS]


@lru_cache(maxsize=1)  # Every reply asks for it.
def _format_fingerprint(server_digest: bytes, replicas: frozenset[tuple[str, int]]) -> str:
    parts = sorted(f"{fingerprint} {max_model_len}" for fingerprint, max_model_len in replicas)
    digest = blake3(server_digest + " ".join(parts).encode()).hexdigest()
    return f"stoker-{__version__}-{digest[:HEX_DIGITS]}"
