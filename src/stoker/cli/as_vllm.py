"""`stoker as-vllm`: runs a program in an environment where `vllm` leads to Stoker."""

import os
import signal
import sys
import sysconfig
from pathlib import Path

from stoker import as_vllm
from stoker.args.error_text import leading_name
from stoker.errors import UsageError

HELP = f"""\
Usage: stoker as-vllm COMMAND [ARGUMENT...]

Run a program with Stoker in place of vLLM {as_vllm.VLLM_VERSION}. In it and in its child processes,
`import vllm`, `importlib.metadata` and the `vllm` command lead to Stoker. Nothing is installed.

Examples:
  stoker as-vllm python train.py
  stoker as-vllm lm_eval --model vllm --model_args pretrained=MODEL --tasks TASK
  stoker as-vllm vllm serve MODEL"""

_SITE_DIR = Path(as_vllm.__file__).parent / "site"


def main(argv: list[str]) -> int:
    """Replace this process with the command, which so gets its signals, streams and status.

    If that fails, the status is a shell's: 127 for a missing program, and otherwise 126.
    """
    match argv:
        case ["-h" | "--help", *_]:
            print(HELP)
            return 0
        case [] | ["--"] | ["", *_] | ["--", "", *_]:
            raise UsageError("There is no command to run.", "Try `stoker as-vllm python FILE`.")
        case ["--", *command]:
            pass
        case [word, *_] if word.startswith("-"):
            raise UsageError(
                f"`stoker as-vllm` has no flag {leading_name(word)}.", "The command comes first."
            )
        case _:
            command = argv
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which exec would keep.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, _build_environment())
    except OSError as error:
        print(f"stoker: {_explain_failure(command[0], error)}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def _build_environment() -> dict[str, str]:
    """The command's environment. Programs installed beside Stoker are found, as a last resort."""
    python_path = [str(_SITE_DIR), os.environ.get("PYTHONPATH", "")]
    path = [str(_SITE_DIR / "bin"), *os.get_exec_path(), sysconfig.get_path("scripts")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, python_path)),
        "PATH": os.pathsep.join(path),
        "AS_VLLM_PYTHON": sys.executable,
    }


def _explain_failure(program: str, error: OSError) -> str:
    if "=" in program:  # The value may be a secret.
        return f"Set {program.partition('=')[0]} before `stoker as-vllm`, not after it."
    remedy = " Put `python` before it." if program.endswith(".py") else ""
    return f"Cannot run {program}: {error.strerror}.{remedy}"
