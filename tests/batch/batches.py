"""Helpers that write a batch's input, run it and read its output."""

import json
import subprocess

from tests.support.server import COMPLETIONS, STOKER, clean_environment


def request_line(name, url=COMPLETIONS, **body):
    body = body or {"prompt": f"fire {name} é", "seed": 0, "max_tokens": 30}
    return json.dumps(
        {"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def start(model, directory, *flags, output="out", enter=()):
    files = ["-i", directory / "in", "-o", directory / output]
    command = [*enter, *STOKER, "run-batch", *files, "--model", model, "--max-num-seqs", "8"]
    environment = clean_environment() | {"HF_HUB_OFFLINE": "1"}
    return subprocess.Popen([*command, *flags], env=environment, stderr=subprocess.PIPE, text=True)


def run(*arguments, **keywords):
    """Run a batch to its end, and return the exit status and the log."""
    process = start(*arguments, **keywords)
    log = process.communicate(timeout=240)[1]
    return process.returncode, log


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def texts(path):
    return [result["response"]["body"]["choices"][0]["text"] for result in results(path)]
