"""`stoker run-batch`: its own flags. The rest are those of `stoker serve`."""

import logging

from stoker.config import Config
from stoker.errors import UsageError

log = logging.getLogger(__name__)

HELP = """\
Usage: stoker run-batch -i INPUT -o OUTPUT --model MODEL [flags of stoker serve]

Runs a file of requests in OpenAI's batch format, with an engine of its own. If it is interrupted,
the same command goes on from where it was. Earlier results that no longer match the input, the
weights or the flags are moved to OUTPUT.superseded.

  -i, --input-file FILE    JSON Lines, plain or gzipped: a path, an http(s) URL, or - for stdin
  -o, --output-file FILE   One result for each line; - is standard output, which cannot resume"""

_FILES = {"-i": "--input-file", "-o": "--output-file"}
_IGNORED = {
    "--url": "a batch has no port",
    "--output-tmp-dir": "the output goes straight to its file",
}


def split_own_flags(words: list[str]) -> tuple[list[str], str, str, list[str]]:
    """The words that `serve` would take, the input, the output, and the lines to log."""
    rest, files, notices = [], {}, []
    remaining = iter(words)
    for word in remaining:
        name, attached, value = word.partition("=")
        name = name.replace("_", "-")
        name = _FILES.get(name) or {"--input": _FILES["-i"], "--output": _FILES["-o"]}.get(
            name, name
        )
        if name == "--enable-metrics":
            raise UsageError(
                f"{name} is not supported.", "A batch shows its progress, and has no port."
            )
        if name in _FILES.values():
            files[name] = value if attached else next(remaining, "")
        elif name in _IGNORED:
            if not attached and next(remaining, "--").startswith("--"):
                raise UsageError(f"{name} needs a value.")
            notices.append(f"{name} is ignored: {_IGNORED[name]}.")
        elif name != "--no-enable-metrics":
            rest.append(word)
    for short, name in _FILES.items():
        if not files.get(name) or files[name].startswith("--"):
            raise UsageError(f"run-batch needs {short} FILE.", "See `stoker run-batch --help`.")
    if "://" in files["--output-file"]:
        raise UsageError(
            "--output-file cannot be a URL, since a run resumes from it.",
            "Write to a file, and upload that.",
        )
    return rest, files["--input-file"], files["--output-file"], notices


def run(config: Config, input_name: str, output_name: str) -> int:
    from stoker.offline.batch.run import run_batch

    try:
        return run_batch(config, input_name, output_name)
    except KeyboardInterrupt:
        log.warning("Interrupted. The same command goes on from here")
        raise
