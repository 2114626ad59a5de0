"""The Python API, compared with the server, which other tests compare with transformers."""

import asyncio
import dataclasses
import gc
import itertools
import json
import math
from contextlib import suppress

import numpy as np
import pydantic
import pytest

from stoker import LLM, AsyncEngineArgs, AsyncLLM, SamplingParams, StokerError, TokensPrompt
from stoker.entrypoints.output_collector import RequestOutputCollector
from stoker.outputs import RequestOutput
from stoker.sampling_params import GuidedDecodingParams, RequestOutputKind, StructuredOutputsParams
from stoker.v1.metrics import reader
from tests.support.images import noise, part, text
from tests.support.server import CHAT

LONG = {"max_tokens": 900, "ignore_eos": True}  # For requests that a test interrupts.
MEDIUM = {"max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(
        tiny(), max_model_len=1024, max_num_seqs=8, swap_space=4, enable_lora=False
    ) as running:
        yield running


@pytest.fixture(scope="module")
def async_llm(tiny):
    with AsyncLLM.from_engine_args(AsyncEngineArgs(model=tiny(), max_model_len=1024)) as running:
        yield running


def test_outputs_equal_the_servers_in_the_order_of_the_prompts(llm, server):
    prompts = [f"the fire {'a ' * i}" for i in range(40)]
    params = [SamplingParams(seed=i, max_tokens=41 - i, logprobs=2) for i in range(40)]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    assert [output.prompt for output in outputs] == prompts
    for i in (0, 17, 39):
        expected = server.complete(prompts[i], seed=i, max_tokens=41 - i, logprobs=2, temperature=1)
        (choice,) = outputs[i].outputs
        assert (choice.text, choice.token_ids) == (expected["text"], expected["token_ids"])
        logprobs = [
            at[id].logprob for at, id in zip(choice.logprobs, choice.token_ids, strict=True)
        ]
        assert logprobs == expected["logprobs"]["token_logprobs"]
        assert math.isclose(choice.cumulative_logprob, sum(logprobs))


def test_enqueued_prompts_and_chats_give_what_generate_and_chat_give(llm):
    params = SamplingParams(seed=3, max_tokens=8)
    messages = [{"role": "user", "content": "hello"}]
    options = {"add_generation_prompt": False}
    ids = llm.enqueue(["the fire", "the coal"], params, priority=1)
    with pytest.raises(ValueError, match="Prompt 1"):
        llm.enqueue(["dropped with the next", [10**9]], params)
    ids += llm.enqueue_chat(messages, params, **options)
    expected = llm.generate(["the fire", "the coal"], params)
    expected += llm.chat(messages, params, **options)
    with pytest.raises(ValueError, match="output_type"):
        llm.wait_for_completion(dict)

    outputs = llm.wait_for_completion(RequestOutput)

    assert [output.request_id for output in outputs] == ids
    assert [(o.prompt, o.outputs) for o in outputs] == [(o.prompt, o.outputs) for o in expected]
    assert llm.wait_for_completion() == []


def test_metrics_count_the_work_of_a_call(llm):
    def read():
        return {metric.name: metric for metric in llm.get_metrics()}

    def count_own_lengths(metrics):
        buckets = metrics["vllm:request_prompt_tokens"].buckets
        return buckets["1000.0"] - buckets["500.0"]

    before = read()
    llm.generate([[7] * 600, [8] * 600], SamplingParams(max_tokens=5, ignore_eos=True))
    after = read()

    for name, count in (("vllm:prompt_tokens", 1200), ("vllm:generation_tokens", 10)):
        assert isinstance(after[name], reader.Counter)
        assert after[name].value - before[name].value == count
    assert count_own_lengths(after) - count_own_lengths(before) == 2
    lengths = after["vllm:request_prompt_tokens"]
    assert lengths.count == lengths.buckets["+Inf"]
    assert isinstance(after["vllm:num_requests_running"], reader.Gauge)
    positions = after["vllm:spec_decode_num_accepted_tokens_per_pos"]
    assert sum(positions.values) == after["vllm:spec_decode_num_accepted_tokens"].value
    assert positions.labels.keys() == {"model_name", "engine"}


def test_a_missing_method_says_that_this_is_stoker(llm):
    assert not hasattr(llm, "beam_search")
    with pytest.raises(AttributeError, match=r"This is Stoker, not vLLM, and it lacks LLM\.reward"):
        llm.reward("the fire")


def test_logprobs_are_dataclasses_that_the_garbage_collector_does_not_track(llm):
    (output,) = llm.generate("the fire", SamplingParams(max_tokens=1, prompt_logprobs=1))
    token, logprob = next(iter(output.prompt_logprobs[1].items()))
    assert not gc.is_tracked(logprob)
    assert dataclasses.asdict(output)["prompt_logprobs"][1][token] == {
        "logprob": logprob.logprob,
        "rank": logprob.rank,
        "decoded_token": llm.get_tokenizer().decode([token]),
    }


def test_truncation_keeps_the_start_token(llm):
    text = "the fire and the coal and the steam"
    cut = SamplingParams(max_tokens=1, truncate_prompt_tokens=4)
    for call, prompt in ((llm.generate, text), (llm.chat, [{"role": "user", "content": text}])):
        whole = call(prompt, SamplingParams(max_tokens=1), use_tqdm=False)[0].prompt_token_ids
        assert call(prompt, cut, use_tqdm=False)[0].prompt_token_ids == whole[:1] + whole[-3:]


def test_every_form_of_a_prompt(llm):
    params = SamplingParams(temperature=0)
    (first,) = llm.generate("the fire", params)
    ids = first.prompt_token_ids
    forms = [{"prompt": "the fire"}, TokensPrompt(prompt_token_ids=ids), ids, np.array(ids)]
    outputs = llm.generate(forms, params) + llm.generate(None, params, prompt_token_ids=[ids])
    assert [output.outputs for output in outputs] == [first.outputs] * 5


def test_prompt_logprobs_as_an_evaluation_harness_asks_for_them(llm):
    params = SamplingParams(temperature=0, prompt_logprobs=1, max_tokens=1, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": [5, 9, 300, 7]}, params)
    assert output.prompt_logprobs[0] is None
    for token, position in zip([9, 300, 7], output.prompt_logprobs[1:], strict=True):
        best = min(position.values(), key=lambda logprob: logprob.rank)
        assert best.rank == 1
        assert best.logprob >= position[token].logprob


def test_scored_prompts_with_a_common_prefix_run_together_whatever_their_order(llm):
    # The first choices of all the questions are twice as many tokens as the KV cache holds.
    num_questions = 2 * 8 * 1024 // 800
    questions = [[index + 1] * 800 for index in range(num_questions)]
    prompts = [[*question, choice] for choice in (7, 8) for question in questions]
    outputs = llm.generate(prompts, SamplingParams(prompt_logprobs=0, max_tokens=1))
    assert [output.prompt_token_ids for output in outputs] == prompts
    assert all(output.num_cached_tokens == 784 for output in outputs[num_questions:])


def test_chat_equals_the_servers(llm, server):
    messages = [{"role": "user", "content": "hello"}]
    expected = server.ask(CHAT, {"messages": messages, "seed": 3, "max_tokens": 16, "n": 2})
    for output in llm.chat([messages, messages], SamplingParams(seed=3, n=2)):
        texts = [choice["message"]["content"] for choice in expected["choices"]]
        assert [choice.text for choice in output.outputs] == texts
    (own,) = llm.chat(messages, chat_template="<{{ messages[0].content }}>")
    assert own.prompt == "<hello>"


def test_structured_outputs_and_guided_decoding(llm):
    class Answer(pydantic.BaseModel, extra="forbid"):
        yes: bool

    new = SamplingParams(structured_outputs=StructuredOutputsParams(json=Answer), max_tokens=200)
    old = SamplingParams(guided_decoding=GuidedDecodingParams(choice=["left", "right"]))
    typed, chosen = llm.generate(["a", "b"], [new, old])
    assert json.loads(typed.outputs[0].text)["yes"] in (True, False)
    assert chosen.outputs[0].text in ("left", "right")


def test_one_failure_costs_the_others_nothing(llm):
    endless = StructuredOutputsParams(grammar='start: /[ab]{20}/ e\ne: "c" e')
    params = [SamplingParams(structured_outputs=endless, max_tokens=99), SamplingParams(**MEDIUM)]
    reasons = [output.outputs[0].finish_reason for output in llm.generate(["a", "b"], params)]
    assert reasons == ["error", "length"]


def test_an_answer_that_breaks_its_schema_costs_the_others_nothing(llm):
    # The grammar drops the lookahead, so each forces "xy", which only the second schema forbids.
    schemas = [{"type": "string", "pattern": f"^x(?!{letter})y$"} for letter in "zyz"]
    params = [
        SamplingParams(max_tokens=200, structured_outputs=StructuredOutputsParams(json=schema))
        for schema in schemas
    ]
    outputs = llm.generate(["hi"] * 3, params, use_tqdm=False)
    assert [each.outputs[0].finish_reason for each in outputs] == ["stop", "error", "stop"]


def interrupting_bar(error, after):
    """A progress bar that raises once that many prompts have finished."""

    class Bar:
        def __init__(self, **_):
            self.count = 0

        def update(self, count):
            self.count += count
            if self.count == after:
                raise error

        def close(self):
            pass

    return Bar


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, OSError])
@pytest.mark.parametrize("method", ["generate", "chat"])
def test_an_interrupted_call_leaves_its_finished_outputs_on_the_exception(llm, method, kind):
    call = getattr(llm, method)
    prompt = "fire" if method == "generate" else [{"role": "user", "content": "fire"}]
    short = [SamplingParams(seed=seed, max_tokens=2) for seed in range(3)]
    params = [SamplingParams(**LONG), *short, *[SamplingParams(**LONG)] * 40]

    with pytest.raises(kind) as raised:
        call([prompt] * 44, params, use_tqdm=interrupting_bar(kind(), after=3))

    kept = raised.value.outputs
    expected = call([prompt] * 3, short, use_tqdm=False)
    assert (len(kept), kept[-1]) == (44, None)
    assert [output.outputs for output in kept[1:4]] == [output.outputs for output in expected]


def test_ctrl_c_while_an_output_is_put_together_does_not_lose_it(llm, monkeypatch):
    params = SamplingParams(seed=1, max_tokens=9, ignore_eos=True, logprobs=1)
    (expected,) = llm.generate("fire", params, use_tqdm=False)
    convert_logprobs = RequestOutputCollector._convert_logprobs
    calls = itertools.count()

    def interrupted(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return convert_logprobs(*arguments)

    monkeypatch.setattr(RequestOutputCollector, "_convert_logprobs", interrupted)
    with pytest.raises(KeyboardInterrupt) as raised:
        llm.generate("fire", params, use_tqdm=False)
    assert raised.value.outputs[0].outputs == expected.outputs


def test_an_interrupted_step_loses_no_request(llm, monkeypatch):
    engine = llm.llm_engine
    poll = RequestOutputCollector.poll
    calls = itertools.count()

    def interrupted(collector):
        if next(calls) % 2:
            raise KeyboardInterrupt
        return poll(collector)

    monkeypatch.setattr(RequestOutputCollector, "poll", interrupted)
    params = SamplingParams(max_tokens=2, output_kind=RequestOutputKind.FINAL_ONLY)
    for name in "abcd":
        engine.add_request(name, "fire", params)
    outputs = []
    while engine.has_unfinished_requests():
        with suppress(KeyboardInterrupt):
            outputs += engine.step()
    assert sorted(output.request_id for output in outputs) == list("abcd")


def test_an_engine_that_stops_leaves_the_finished_outputs(tiny):
    short = SamplingParams(max_tokens=1)
    long = SamplingParams(n=200, **LONG)
    with LLM(tiny(), max_model_len=1024, max_num_seqs=8) as llm:

        class Bar(interrupting_bar(None, after=0)):
            def update(self, count):
                llm.shutdown()

        engine = llm.llm_engine
        engine.add_request("short", "a", short)
        llm.generate("a", SamplingParams(max_tokens=50, ignore_eos=True), use_tqdm=False)
        engine.add_request("long", "a", SamplingParams(**LONG))
        with pytest.raises(StokerError, match="shut down") as raised:
            llm.generate(["a", "b"], [short, long], use_tqdm=Bar)

    assert [bool(output) for output in raised.value.outputs] == [True, False]
    assert "short" in [output.request_id for output in engine.step() if output.finished]


def test_the_prefix_cache_is_reset(llm):
    def cached():
        return llm.generate([[7] * 200], SamplingParams(max_tokens=1))[0].num_cached_tokens

    assert cached() == 0
    assert cached() > 0
    assert llm.reset_prefix_cache() is True
    assert cached() == 0

    def cached_under(salt):
        prompt = {"prompt_token_ids": [8] * 200, "cache_salt": salt}
        return llm.generate([prompt], SamplingParams(max_tokens=1))[0].num_cached_tokens

    assert [cached_under("s" * 1024) > 0 for _ in range(2)] == [False, True]
    assert [cached_under(f"{resets}:x") for resets in range(4)] == [0] * 4
    llm.reset_prefix_cache()
    assert cached_under("x") == 0


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda llm: llm.generate(["a", [10**9]]), "Prompt 1: "),
        (lambda llm: llm.generate("a " * 3000), "maximum context length"),
        (lambda llm: llm.generate(["a"], [SamplingParams()] * 2), "sampling_params has 2"),
        (lambda llm: llm.generate({"role": "user", "content": "a"}), "use chat"),
        (lambda llm: llm.chat([{"role": "user", "content": [part(noise(9, 9))]}]), "take images"),
        (lambda llm: SamplingParams(top_p=7), "top_p"),
        (lambda llm: LLM("m", max_modle_len=9), "max_model_len"),
        (lambda llm: LLM("m", max_num_seqs=-1), "max_num_seqs"),
    ],
)
def test_a_bad_argument_is_a_value_error_that_names_it(llm, act, message):
    with pytest.raises(ValueError, match=message):
        act(llm)


def test_llm_engine_steps_to_the_output_of_generate(llm):
    engine = llm.llm_engine
    params = SamplingParams(seed=1, **MEDIUM)
    for name in "ab":
        engine.add_request(name, "fire", params)
    engine.abort_request("b")
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert {output.request_id for output in outputs} == {"a"}
    assert outputs[-1].outputs == llm.generate("fire", params)[0].outputs


def test_streams_of_each_kind_agree(async_llm, llm):
    async def collect(kind):
        params = SamplingParams(seed=1, output_kind=kind, **MEDIUM)
        return [output.outputs[0] async for output in async_llm.generate("fire", params, kind.name)]

    async def main():
        return await asyncio.gather(*map(collect, RequestOutputKind))

    cumulative, deltas, final = asyncio.run(main())
    (expected,) = llm.generate("fire", SamplingParams(seed=1, **MEDIUM))[0].outputs
    assert [cumulative[-1]] == final == [expected]
    assert len(deltas) > 1
    assert "".join(delta.text for delta in deltas) == expected.text


def test_a_stream_is_aborted(async_llm):
    async def main():
        async for output in async_llm.generate("a", SamplingParams(n=500, **LONG), "long"):
            await async_llm.abort("long")
            last = output
        await async_llm.check_health()
        return last

    last = asyncio.run(main())
    assert last.finished
    assert last.outputs[-1].finish_reason == "abort"


def test_engine_args_are_a_dataclass_that_hides_secrets():
    args = dataclasses.replace(AsyncEngineArgs(model="m", hf_token="hunter2"), max_num_seqs=3)
    assert dataclasses.asdict(args)["max_num_seqs"] == 3
    assert "hunter2" not in repr(args)


@pytest.mark.parametrize("family", ["gemma3", pytest.param("idefics3", marks=pytest.mark.full)])
def test_an_image_is_the_same_however_it_is_passed(tiny, family):
    image = noise(70, 50)
    params = SamplingParams(temperature=0, logprobs=0)
    with LLM(tiny(family), max_model_len=1024) as llm:
        messages = [{"role": "user", "content": [part(image), text("fire")]}]
        (expected,) = llm.chat(messages, params)
        assert messages[0]["content"][0] == part(image)
        messages[0]["content"][0] = {"type": "image_pil", "image_pil": image}
        outputs = llm.chat(messages, params)
        for given in (image, [np.asarray(image)], noise(70, 50, seed=1)):
            prompt = {"prompt": expected.prompt, "multi_modal_data": {"image": given}}
            outputs += llm.generate(
                prompt, params, tokenization_kwargs={"add_special_tokens": False}
            )
        assert [output.outputs == expected.outputs for output in outputs] == [True] * 3 + [False]
        with pytest.raises(ValueError, match="0 times, for 1 images"):
            llm.generate({"prompt": "fire", "multi_modal_data": {"image": image}})


def test_a_model_that_generates_says_so_when_asked_to_pool(llm):
    for call in llm.embed, llm.classify, llm.encode, lambda text: llm.score(text, text):
        with pytest.raises(ValueError, match='Call generate or chat, or pass runner="pooling"'):
            call("a")
    assert llm.supported_tasks == ("generate",)
