"""Converts a tokenizer to the tokenizer.json form with transformers.

This runs in a child process, so that the memory of transformers' imports is freed afterwards.
"""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from stoker import system
from stoker.errors import CheckpointError

TIMEOUT_SECONDS = 120
# The parent wakes this often, so that the watchdog on its CPU time does not think it is frozen.
WAKE_SECONDS = 0.25
NO_TOKENIZER_REMEDY = (
    "Pass --tokenizer with one that has a tokenizer.json, or --skip-tokenizer-init."
)

# A tekken.json does not say which token has which role, nor that a text begins with <s>.
_TEKKEN_DEFAULTS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "add_bos_token": True,
}


class ConvertedTokenizer(msgspec.Struct):
    """The tokenizer that transformers built, as the child process returns it."""

    tokenizer_json: str
    special_tokens: dict[str, Any]  # By role: bos_token, eos_token and so on.
    split_special_tokens: bool


def convert_tokenizer(
    directory: Path, mode: str, tokenizer_config: dict[str, Any]
) -> ConvertedTokenizer:
    """Convert the tokenizer in a directory. Raises CheckpointError on failure or timeout."""
    remedy = (
        "Leave out --tokenizer-mode."
        if (directory / "tokenizer.json").exists()
        else NO_TOKENIZER_REMEDY
    )
    options = {}
    if mode == "auto" and (directory / "tekken.json").exists():
        options = {
            key: value for key, value in _TEKKEN_DEFAULTS.items() if key not in tokenizer_config
        }
        options["vocab_file"] = str(directory / "tekken.json")
    arguments = [str(os.getpid()), str(directory), msgspec.json.encode(options).decode()]
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                output, errors = child.communicate(timeout=WAKE_SECONDS)
                break
        else:
            child.kill()
            raise CheckpointError(f"Converting the tokenizer in {directory} timed out.", remedy)
    if child.returncode:
        reason = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise CheckpointError(
            f"transformers cannot load the tokenizer in {directory}: {reason}", remedy
        )
    return msgspec.msgpack.decode(output, type=ConvertedTokenizer)


def _build(directory: str, options: dict[str, Any]) -> ConvertedTokenizer:
    """Load the tokenizer with transformers. Only the child process calls this."""
    # transformers would import torch, which more than doubles the time and no tokenizer needs.
    sys.modules["torch"] = None  # type: ignore[assignment]
    import transformers

    tokenizer: Any
    if options:
        tokenizer = transformers.TokenizersBackend.from_pretrained(directory, **options)
    else:
        # With mistral-common installed, the default is a class that has no tokenizer.json form.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            directory, trust_remote_code=False, mistral_format=False
        )
    return ConvertedTokenizer(
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.special_tokens_map,
        bool(tokenizer.split_special_tokens),
    )


def main() -> None:
    """The child process: write the converted tokenizer to stdout, or exit with the error."""
    parent_pid, directory, options = sys.argv[1:]
    system.die_with_parent(int(parent_pid))
    try:
        converted = _build(directory, msgspec.json.decode(options))
    except Exception as error:  # The parent reads one line, and these messages have several.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
    sys.stdout.buffer.write(msgspec.msgpack.encode(converted))


if __name__ == "__main__":
    main()
