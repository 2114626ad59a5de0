"""Runs verifications in the test's own process, where a test can plant a fault in Stoker."""

import os
import shutil
from pathlib import Path

import pytest

from stoker.args.resolve import resolve
from stoker.engine.chat.renderer import Conversation
from stoker.engine.context import load_chat_renderer
from stoker.ipc.heartbeat import Heartbeat
from stoker.supervisor.preflight import prepare_startup
from stoker.text.tokenizer import Tokenizer
from stoker.verify import verifier
from stoker.verify.engine_run import LONG, NUM_GENERATED, NUM_TOP_LOGPROBS, EngineResult, Sample
from stoker.verify.job import Job
from stoker.verify.prompts import Prompt, make_long_text
from stoker.worker.setup import set_up_worker
from tests.support.in_process import make_request, run_requests


def run_engine_core(config, prompts, long_tokens):
    """Like `run_engine`, with an engine core in this process in place of the engine's own."""
    startup = prepare_startup(config)
    tokenizer = Tokenizer(Path(startup.tokenizer_dir), mode=config.model.tokenizer_mode)
    renderer = load_chat_renderer(config.chat, startup.tokenizer_dir, tokenizer)
    setup = set_up_worker(config, startup.model_dirs)
    heartbeat = Heartbeat()
    os.close(heartbeat.fd)
    setup.load_weights(setup.open_weights(startup.model_dirs), heartbeat.tick)
    setup.initialize_cache(heartbeat)
    core = setup.make_engine_core(heartbeat)

    def run(prompt, text, ids):
        logprobs = {"logprobs": NUM_TOP_LOGPROBS, "prompt_logprobs": NUM_TOP_LOGPROBS}
        request = make_request(0, list(ids), max_tokens=NUM_GENERATED, temperature=0, **logprobs)
        (outputs,) = run_requests(core, request)
        generated = [output for output in outputs if output.new_token_id is not None]
        found = [each for output in outputs for each in output.prompt_logprobs or ()]
        found += [output.logprobs for output in generated]
        return Sample(prompt, text, None, ids, [each.new_token_id for each in generated], found)

    samples = []
    for prompt in prompts:
        text = prompt.text or renderer.render(Conversation(messages=list(prompt.messages)))
        samples.append(run(prompt, text, tokenizer.encode(text, special=not prompt.messages)))
    length = min(long_tokens, setup.plan.max_model_len - NUM_GENERATED)
    samples.append(
        run(Prompt(LONG), None, tokenizer.encode(make_long_text(length), special=True)[:length])
    )
    return EngineResult(samples, {}, [], setup.plan.max_model_len)


@pytest.fixture
def verify(tmp_path_factory, monkeypatch):
    """A function from a model, flags of `stoker serve` and the command's options to the report."""

    def run(model, *flags, real_engine=False, **options):
        argv = [str(model), "--max-model-len=320", "--num-gpu-blocks-override=256", *flags]
        config = resolve(argv, {"OMP_NUM_THREADS": "1"}).config
        with monkeypatch.context() as patch:
            if not real_engine:
                patch.setattr(verifier, "run_engine", run_engine_core)
            return verifier.verify(Job(config, **options), tmp_path_factory.mktemp("scratch"))

    return run


@pytest.fixture
def copy(tiny, tmp_path):
    """A function from a family to a copy of its tiny checkpoint, which a test may edit."""
    return lambda family="llama": shutil.copytree(tiny(family), tmp_path / family)
