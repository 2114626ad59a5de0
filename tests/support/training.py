"""Drives a server through the routes for training loops."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
from safetensors.torch import save

from tests.support.faults import slow_steps_env
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, Server, wait_until
from tests.support.tiny import read_weights, write_weights

FLAGS = ("--max-model-len", 1024, "--enable-prompt-tokens-details")
BODY = {"prompt": random_ids(70, 1), "seed": 1, "max_tokens": 8, "logprobs": 2, "ignore_eos": True}
BODY |= {"return_token_ids": True}
LONG_BODY = BODY | {"max_tokens": 900, "n": 2}  # Under `slow_steps`, it outlasts any test's fault.


def serve(model, *flags, env=None, **options):
    env = {"VLLM_SERVER_DEV_MODE": "1"} | slow_steps_env() | (env or {})
    return Server(model, *FLAGS, *flags, env=env, **options)


def retrain(directory):
    """Change every float tensor of a checkpoint in place, and return the folder."""
    tensors = read_weights(directory)
    changed = {k: v * 0.75 if v.is_floating_point() else v for k, v in tensors.items()}
    for shard in directory.glob("*.safetensors"):
        shard.unlink()
    write_weights(directory, changed)
    return directory


def answer(server, body=BODY):
    """All of a reply that depends on the weights' values, and not on their label."""
    reply = server.ask(COMPLETIONS, body)
    choices = [(each["token_ids"], each["logprobs"]) for each in reply["choices"]]
    return choices, reply["system_fingerprint"]


def cached_tokens(server, body=BODY):
    return server.ask(COMPLETIONS, body)["usage"]["prompt_tokens_details"]["cached_tokens"]


def call(server, path, **body):
    return server.ask(path, body)


def version(server):
    return server.get("/weight_info").json["weight_version"]


def try_folder(server, folder):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    return server.post("/collective_rpc", body)


def try_tensors(server, *parts, label=None):
    call(server, "/start_weight_update")
    for part in parts:
        headers = {"Content-Type": "application/octet-stream"}
        server.post("/update_weights", save(part), headers=headers)
    return server.post("/finish_weight_update", {"weight_version": label})


def update(server, source, label=None):
    """Update from a folder or from tensors, which must succeed, and return the new version."""
    if isinstance(source, dict):
        response = try_tensors(server, source, label=label)
    else:
        response = try_folder(server, source)
    assert response.status == 200, response.text
    return version(server)


def error_of(response, status=400):
    assert response.status == status, response.text
    return response.json["error"]["message"]


@contextmanager
def in_background(work, *arguments):
    """Give the future of a call, and do not wait for it if the block fails."""
    pool = ThreadPoolExecutor(1)
    try:
        yield pool.submit(work, *arguments)
    finally:
        pool.shutdown(wait=False)


def wait_for_waiting(server, count):
    wait_until(lambda: Scrape(server)("vllm:num_requests_waiting") == count)


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def memory_of(processes):
    """The sum of the proportional set sizes."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total
