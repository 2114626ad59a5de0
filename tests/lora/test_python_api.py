"""`LoRARequest` in `LLM`, `LLMEngine` and `AsyncLLM`."""

import asyncio
import shutil

import pytest

from stoker import LLM, AsyncLLMEngine, SamplingParams
from stoker.lora.request import LoRARequest
from tests.support.adapters import WEIGHTS
from tests.support.oracle import random_ids

PROMPT = random_ids(40, seed=0)
PARAMS = SamplingParams(max_tokens=8, temperature=0, logprobs=1, ignore_eos=True)
OPTIONS = {"max_model_len": 256, "enable_lora": True, "max_loras": 2}


@pytest.fixture(scope="module")
def shared_llm(tiny):
    with LLM(tiny(), **OPTIONS) as running:
        yield running


@pytest.fixture
def llm(shared_llm):
    """The engine, with no adapter."""
    for lora_id in shared_llm.llm_engine.list_loras():
        shared_llm.llm_engine.remove_lora(lora_id)
    return shared_llm


@pytest.fixture(scope="module")
def expected(shared_llm, adapters):
    """Each adapter's result alone, and last the base model's."""
    results = [run(shared_llm, request) for request in [*requests_for(adapters), None]]
    assert len(set(results)) == len(results)
    return results


def requests_for(adapters):
    return [LoRARequest(f"tuned-{i}", i, path) for i, path in enumerate(adapters, 1)]


def result_of(output):
    return tuple(output.outputs[0].token_ids), output.outputs[0].cumulative_logprob


def run(llm, request):
    return result_of(llm.generate([PROMPT], PARAMS, lora_request=request, use_tqdm=False)[0])


def test_each_prompt_has_its_own_adapter(expected, llm, adapters):
    requests = [*requests_for(adapters), None] * 2

    outputs = llm.generate([PROMPT] * 8, PARAMS, lora_request=requests, use_tqdm=False)

    assert list(map(result_of, outputs)) == expected * 2
    assert [output.lora_request for output in outputs] == requests
    assert llm.llm_engine.list_loras() == {1, 2, 3}


def test_chat_the_queue_and_the_step_loop_take_an_adapter(expected, llm, adapters):
    request = requests_for(adapters)[0]
    messages = [{"role": "user", "content": "hello"}]
    (chat,) = llm.chat(messages, PARAMS, False, request)
    llm.enqueue([chat.prompt_token_ids, PROMPT], PARAMS, request)
    queued = llm.wait_for_completion(use_tqdm=False)
    llm.llm_engine.add_request("r", PROMPT, PARAMS, lora_request=request)
    while llm.llm_engine.has_unfinished_requests():
        (stepped,) = llm.llm_engine.step()

    assert list(map(result_of, [*queued, stepped])) == [result_of(chat), expected[0], expected[0]]


def test_an_old_name_id_or_path_never_gives_the_old_results(expected, llm, adapter, adapters):
    assert run(llm, LoRARequest("tuned", 1, adapter)) == expected[0]
    assert run(llm, LoRARequest("tuned", 1, adapters[1])) == expected[1]
    assert run(llm, LoRARequest("tuned", 1, adapter)) == expected[0]
    shutil.copy2(adapters[2] / WEIGHTS, adapter)  # It keeps the size, the inode and an old time.
    assert run(llm, LoRARequest("tuned", 1, adapter)) == expected[2]
    assert run(llm, LoRARequest("tuned", 1, adapter, load_inplace=True)) == expected[2]


def test_an_added_adapter_outlives_its_files_until_it_is_removed(expected, llm, adapter):
    engine, request = llm.llm_engine, LoRARequest("tuned", 7, adapter)
    assert engine.add_lora(request)
    shutil.rmtree(adapter)

    assert run(llm, request) == expected[0]
    assert (engine.remove_lora(7), engine.remove_lora(7)) == (True, False)
    with pytest.raises(ValueError, match="does not exist"):
        run(llm, request)


def test_the_memory_limit_drops_unpinned_adapters(expected, llm, adapters, monkeypatch):
    engine, requests = llm.llm_engine, requests_for(adapters)
    limit = int(2.5 * (adapters[0] / WEIGHTS).stat().st_size)
    monkeypatch.setattr(llm._engine_thread.context.engine.adapters.loader, "max_bytes", limit)
    engine.add_lora(requests[0])
    engine.pin_lora(1)
    for request in requests[1:]:
        engine.add_lora(request)

    assert engine.list_loras() == {1, 3}
    assert run(llm, requests[1]) == expected[1]


def test_bad_arguments_are_value_errors(llm, adapters):
    request = requests_for(adapters)[0]
    for call, problem in [
        (lambda: llm.generate([PROMPT], lora_request=[request] * 2), "lora_request has 2"),
        (lambda: llm.generate([PROMPT], lora_request="tuned"), "must be a LoRARequest"),
        (lambda: llm.llm_engine.pin_lora(9), "No adapter has the id 9"),
        (lambda: LoRARequest("tuned", 0, "path"), "lora_int_id"),
        (lambda: LoRARequest("tuned", 1), "lora_path"),
    ]:
        with pytest.raises(ValueError, match=problem):
            call()


@pytest.mark.full
def test_the_async_engine_takes_adapters(expected, tiny, adapters):
    async def generate(engine, request):
        stream = engine.generate(PROMPT, PARAMS, "r", lora_request=request)
        return [result_of(output) async for output in stream][-1]

    async def main(engine):
        requests = [*requests_for(adapters), None] * 3
        assert await asyncio.gather(*(generate(engine, each) for each in requests)) == expected * 3
        assert await engine.pin_lora(1)
        assert await engine.remove_lora(2)
        assert await engine.list_loras() == {1, 3}
        assert await engine.add_lora(requests[1])

    with AsyncLLMEngine(tiny(), **OPTIONS) as engine:
        asyncio.run(main(engine))
