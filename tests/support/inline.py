"""An engine core in the test's own process, where each step can be watched."""

import os
import time
from collections import defaultdict
from itertools import chain

import msgspec

from stoker.config import (
    PAGE_TOKENS,
    CacheConfig,
    Config,
    DeviceConfig,
    ModelConfig,
    SchedulerConfig,
)
from stoker.messages import Output, Sampling, Submit
from stoker.pulse import Pulse
from stoker.replica.engine_core import EngineCore
from stoker.replica.startup import prepare


def load_replica(
    directory,
    *,
    dtype=None,
    max_len=1024,
    quantization=None,
    chunk=None,
    seqs=128,
    policy="fcfs",
    overlap=None,
    device="cpu",
    invariant=False,
    kernels=None,
    threads=2,
    eager=False,
    store=None,
    connection=None,
    speculation=None,
    draft_cost=None,
    blocks=1024,
    block_size=PAGE_TOKENS,
    cache_dtype=None,
    prefix_caching=True,
) -> EngineCore:
    """Load a model as a worker would.

    `chunk` is the token budget of a step, and `connection` a socket to the KV store. `draft_cost`
    overrides a draft model's cost: one as large as its target would otherwise never be asked.
    """
    config = Config(
        model=ModelConfig(
            name=str(directory), dtype=dtype, max_len=max_len, quantization=quantization
        ),
        scheduler=SchedulerConfig(
            max_batched_tokens=chunk, max_seqs=seqs, policy=policy, overlap=overlap
        ),
        device=DeviceConfig(
            kind=device, invariant=invariant, kernels=kernels, threads=threads, eager=eager
        ),
        store=store,
        speculation=speculation,
        cache=CacheConfig(
            dtype=cache_dtype, blocks=blocks, block_size=block_size, prefix_caching=prefix_caching
        ),
    )
    directories = [model.name for model in config.models]
    setup = prepare(config, directories)
    heartbeat = Pulse()
    os.close(heartbeat.descriptor)  # Its mapping has its own fd, and tests load thousands of these.
    identity = setup.load_weights(setup.open_weights(directories), heartbeat.tick)
    setup.open_caches(heartbeat)
    if kv_worker := setup.make_kv_worker([identity]):
        kv_worker.connect(connection)
    core = setup.lead(heartbeat, kv_worker=kv_worker)
    if draft_cost is not None:
        core.scheduler.draft_budget.cost = draft_cost
    return core


def submit(request_id, prompt, salt=None, pictures=(), **sampling) -> Submit:
    """Make a request for the engine core."""
    sampling = Sampling(**sampling)
    return Submit(request_id, prompt, len(prompt), sampling, salt, pictures=list(pictures))


def run(core: EngineCore, *requests: Submit) -> list[list[Output]]:
    """Run until every request has finished, and return the outputs of each of these."""
    for request in requests:
        core.add_request(request)
    outputs = defaultdict(list)
    while core.has_requests:
        if core.offload:
            time.sleep(min(core.idle_timeout, 0.001))
            core.offload.exchange()
        for output in chain.from_iterable(core.step()):
            outputs[output.id].append(output)
    core.scheduler.check_invariants()
    assert core.scheduler.kv_cache_usage == 0
    return [outputs[request.id] for request in requests]


def answer(outputs: list[Output]):
    """All that a client can see of a request's outputs, in a form that compares bit for bit."""
    prompt_logprobs = [each for output in outputs for each in output.prompt_logprobs or ()]
    tokens = [(o.token, o.logprobs, o.ending) for o in outputs if o.token is not None]
    return msgspec.to_builtins({"prompt": prompt_logprobs, "tokens": tokens})
