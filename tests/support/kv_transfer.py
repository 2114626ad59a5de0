"""Prefill and decode servers, and the two requests with which vLLM's routers drive them."""

import json
import os
import signal
from contextlib import ExitStack, contextmanager
from itertools import count

from tests.support.faults import slow_steps_env
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, Server, wait_until

FLAGS = ("--max-model-len", 2048, "--num-gpu-blocks-override", 512)
FLAGS += ("--enable-prompt-tokens-details",)
SECRET = {"STOKER_KV_TRANSFER_SECRET": "the secret of these tests"}
PREFILL_PARAMS = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    "remote_engine_id": None,
    "remote_block_ids": None,
    "remote_host": None,
    "remote_port": None,
}

_seeds = count()


def nixl_flags(role):
    """The connector's flag, as vLLM's recipes write it."""
    settings = {"kv_connector": "NixlConnector", "kv_role": role, "kv_load_failure_policy": "fail"}
    return "--kv-transfer-config", json.dumps(settings)


def start(model, role, *flags, env=SECRET):
    """Launch a server with this `kv_role`, or a plain one for None. Pass it to `running`."""
    flags += nixl_flags(role) if role else ()
    return Server(model, *FLAGS, *flags, env=slow_steps_env() | env, wait=False)


@contextmanager
def running(*servers):
    """Wait for servers that start side by side, and stop them at the end."""
    with ExitStack() as stack:
        for server in servers:
            stack.enter_context(server)
        for server in servers:
            server.wait_ready()
        yield servers


@contextmanager
def frozen(server):
    """Stop every process of a server during the block."""
    os.killpg(server.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(server.process.pid, signal.SIGCONT)


def new_body(num_tokens=100):
    """A sampled completion with logprobs, of a prompt that no server has seen."""
    prompt = random_ids(num_tokens, next(_seeds))
    return {"prompt": prompt, "max_tokens": 8, "logprobs": 3, "seed": 1, "ignore_eos": True}


def prefill(server, body, path=COMPLETIONS, **options):
    """Send a request's first half, and return the body of its second."""
    limit = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    first = body | {limit: 1, "stream": False, "kv_transfer_params": PREFILL_PARAMS}
    response = server.post(path, first, **options)
    assert response.status == 200, response.text
    return body | {"kv_transfer_params": response.json["kv_transfer_params"]}


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def pulls(server, outcome):
    return Scrape(server)("stoker_kv_transfer_pulls_total", outcome=outcome)


def wait_for_transfer(producer, consumer, single, tokens=96, make_body=new_body):
    """Split new requests until one loads `tokens`, since on a busy machine a transfer may be late.

    Each must have the bits that `single` gives.
    """

    def transfers():
        body = make_body()
        reply = consumer.ask(COMPLETIONS, prefill(producer, body))
        assert reply["choices"] == single.ask(COMPLETIONS, body)["choices"]
        return cached_tokens(reply) == tokens

    wait_until(transfers)
