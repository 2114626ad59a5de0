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
    MultiModalConfig,
    PoolerConfig,
    SchedulerConfig,
)
from stoker.ipc.engine_messages import EngineCoreOutput, EngineCoreRequest, ResolvedSampling
from stoker.ipc.heartbeat import Heartbeat
from stoker.worker.engine_core import EngineCore
from stoker.worker.setup import set_up_worker


def load_engine_core(
    directory,
    *,
    dtype=None,
    max_len=1024,
    quantization=None,
    model_impl="auto",
    chunk=None,
    seqs=128,
    policy="fcfs",
    async_scheduling=None,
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
    mm_processor_kwargs=None,
    pooler=None,
    lora=None,
) -> EngineCore:
    """Load a model as a worker would.

    `chunk` is the token budget of a step, and `connection` a socket to the KV store. `draft_cost`
    overrides a draft model's cost: one as large as its target would otherwise never be asked.
    """
    config = Config(
        model=ModelConfig(
            name=str(directory),
            dtype=dtype,
            max_model_len=max_len,
            quantization=quantization,
            model_impl=model_impl,
            pooler=pooler or PoolerConfig(),
        ),
        scheduler=SchedulerConfig(
            max_num_batched_tokens=chunk,
            max_num_seqs=seqs,
            policy=policy,
            async_scheduling=async_scheduling,
        ),
        device=DeviceConfig(
            device_type=device,
            batch_invariant=invariant,
            kernels=kernels,
            num_threads=threads,
            enforce_eager=eager,
        ),
        multimodal=MultiModalConfig(mm_processor_kwargs=mm_processor_kwargs or {}),
        kv_store=store,
        speculative=speculation,
        lora=lora,
        cache=CacheConfig(
            cache_dtype=cache_dtype,
            num_gpu_blocks_override=blocks,
            block_size=block_size,
            enable_prefix_caching=prefix_caching,
        ),
    )
    directories = [model.name for model in config.models]
    setup = set_up_worker(config, directories)
    heartbeat = Heartbeat()
    os.close(heartbeat.fd)  # Its mapping has its own fd, and tests load thousands of these.
    identity = setup.load_weights(setup.open_weights(directories), heartbeat.tick)
    setup.initialize_cache(heartbeat)
    if kv_worker := setup.make_kv_worker([identity]):
        kv_worker.connect(connection)
    core = setup.make_engine_core(heartbeat, kv_worker=kv_worker)
    core.lora_support = setup.model_info.lora
    if draft_cost is not None:
        core.scheduler.draft_budget.cost = draft_cost
    return core


def make_request(request_id, prompt, salt=None, mm_items=(), **sampling) -> EngineCoreRequest:
    """Make a request for the engine core."""
    sampling = ResolvedSampling(**sampling)
    return EngineCoreRequest(
        request_id, prompt, len(prompt), sampling, salt, mm_items=list(mm_items)
    )


def make_pooling_request(request_id, token_ids, pooling, **fields) -> EngineCoreRequest:
    unused = ResolvedSampling(max_tokens=1)
    return EngineCoreRequest(
        request_id, token_ids, len(token_ids), unused, pooling=pooling, **fields
    )


def run_requests(core: EngineCore, *requests: EngineCoreRequest) -> list[list[EngineCoreOutput]]:
    """Run until every request has finished, and return the outputs of each of these."""
    for request in requests:
        core.add_request(request)
    outputs = defaultdict(list)
    while core.has_requests:
        if core.kv_connector:
            time.sleep(min(core.idle_timeout, 0.001))
            core.kv_connector.poll_store()
        for output in chain.from_iterable(core.step()):
            outputs[output.request_id].append(output)
    if isinstance(core, EngineCore):
        core.scheduler.check_invariants()
        assert core.scheduler.kv_cache_usage == 0
    return [outputs[request.request_id] for request in requests]


def client_view(outputs: list[EngineCoreOutput]):
    """All that a client can see of a request's outputs, in a form that compares bit for bit."""
    prompt_logprobs = [each for output in outputs for each in output.prompt_logprobs or ()]
    tokens = [
        (o.new_token_id, o.logprobs, o.finish_reason) for o in outputs if o.new_token_id is not None
    ]
    return msgspec.to_builtins({"prompt": prompt_logprobs, "tokens": tokens})
