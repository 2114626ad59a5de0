"""Builds a tokenizer with transformers, in a child process that takes its imports with it."""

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
# The parent wakes this often, or a watchdog on its CPU time would take it for frozen.
WAKE_SECONDS = 0.25
REMEDY = "Pass --tokenizer with one that has a tokenizer.json, or --skip-tokenizer-init."

# A tekken.json does not say which token has which role, nor that a text begins with <s>.
_TEKKEN_DEFAULTS = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "add_bos_token": True,
}


class Converted(msgspec.Struct):
    tokenizer_json: str
    special_tokens: dict[str, Any]  # By role: bos_token, eos_token and so on.
    split_special_tokens: bool


def convert(folder: Path, mode: str, settings: dict[str, Any]) -> Converted:
    """`settings` are those of the folder's tokenizer_config.json."""
    remedy = "Leave out --tokenizer-mode." if (folder / "tokenizer.json").exists() else REMEDY
    options = {}
    if mode == "auto" and (folder / "tekken.json").exists():
        options = {key: value for key, value in _TEKKEN_DEFAULTS.items() if key not in settings}
        options["vocab_file"] = str(folder / "tekken.json")
    arguments = [str(os.getpid()), str(folder), msgspec.json.encode(options).decode()]
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        while time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                output, errors = child.communicate(timeout=WAKE_SECONDS)
                break
        else:
            child.kill()
            raise CheckpointError(f"Converting the tokenizer in {folder} timed out.", remedy)
    if child.returncode:
        reason = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise CheckpointError(
            f"transformers cannot load the tokenizer in {folder}: {reason}", remedy
        )
    return msgspec.msgpack.decode(output, type=Converted)


def _build(folder: str, options: dict[str, Any]) -> Converted:
    # transformers would import torch, which more than doubles the time and no tokenizer needs.
    sys.modules["torch"] = None  # type: ignore[assignment]
    import transformers

    tokenizer: Any
    if options:
        tokenizer = transformers.TokenizersBackend.from_pretrained(folder, **options)
    else:
        # With mistral-common installed, the default is a class that has no tokenizer.json form.
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
    return Converted(
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.special_tokens_map,
        bool(tokenizer.split_special_tokens),
    )


def main() -> None:
    parent, folder, options = sys.argv[1:]
    system.die_with_parent(int(parent))
    try:
        converted = _build(folder, msgspec.json.decode(options))
    except Exception as error:  # On one line, since transformers' messages have several.
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
    sys.stdout.buffer.write(msgspec.msgpack.encode(converted))


if __name__ == "__main__":
    main()
