"""A replica in the test's own process, where each step can be watched."""

import os
import time
from collections import defaultdict
from itertools import chain

import msgspec

from stoker.config import CacheConfig, Config, DeviceConfig, ModelConfig, SchedulerConfig
from stoker.messages import Sampling, Submit
from stoker.pulse import Pulse
from stoker.replica.startup import prepare


def load_replica(folder, *, dtype=None, chunk=None, seqs=128, kernels=None, threads=2, **more):
    connection = more.pop("connection", None)  # To a store.
    draft_cost = more.pop("draft_cost", None)
    config = Config(
        model=ModelConfig(
            name=str(folder),
            dtype=dtype,
            max_len=more.pop("max_len", 1024),
            quantization=more.pop("quantization", None),
        ),
        scheduler=SchedulerConfig(
            max_batched_tokens=chunk,
            max_seqs=seqs,
            policy=more.pop("policy", "fcfs"),
            overlap=more.pop("overlap", None),
        ),
        device=DeviceConfig(
            kind=more.pop("device", "cpu"),
            invariant=more.pop("invariant", False),
            kernels=kernels,
            threads=threads,
            eager=more.pop("eager", False),
        ),
        store=more.pop("store", None),
        speculation=more.pop("speculation", None),
        cache=CacheConfig(dtype=more.pop("cache_dtype", None), **{"blocks": 1024} | more),
    )
    folders = [model.name for model in config.models]
    prepared, pulse = prepare(config, folders), Pulse()
    os.close(pulse.descriptor)  # Its mapping has its own, and the tests load thousands of replicas.
    digest = prepared.load_weights(prepared.open_weights(folders), pulse.tick)
    prepared.open_caches(pulse)
    if transfers := prepared.transfers([digest]):
        transfers.connect(connection)
    replica = prepared.lead(pulse, transfers=transfers)
    if draft_cost is not None:
        replica._drafter.cost = draft_cost
    return replica


def submit(number, prompt, salt=None, pictures=(), **sampling):
    return Submit(number, prompt, len(prompt), Sampling(**sampling), salt, pictures=list(pictures))


def run(replica, *submits):
    """Run to the end, and give the outputs of each."""
    for each in submits:
        replica.take(each)
    outputs = defaultdict(list)
    while replica.busy:
        if replica.offload:
            time.sleep(min(replica.rest, 0.001))
            replica.offload.exchange()
        for output in chain.from_iterable(replica.step()):
            outputs[output.id].append(output)
    replica.scheduler.audit()
    assert replica.scheduler.usage == 0
    return [outputs[each.id] for each in submits]


def answer(outputs):
    """All that a client can see of them, in a form that compares bit for bit."""
    scores = [score for output in outputs for score in output.prompt_logprobs or ()]
    tokens = [(o.token, o.logprobs, o.ending) for o in outputs if o.token is not None]
    return msgspec.to_builtins({"prompt": scores, "tokens": tokens})
