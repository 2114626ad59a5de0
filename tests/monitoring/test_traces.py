"""OpenTelemetry traces, as a real OTLP receiver gets them."""

import asyncio
import json
import secrets
import socket
from contextlib import closing

import pytest

from stoker import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from tests.support.faults import midstream, slow_steps, slow_steps_env
from tests.support.metrics import Scrape
from tests.support.oracle import random_ids
from tests.support.otlp import attributes_of, grpc_receiver, http_receiver
from tests.support.server import CHAT, COMPLETIONS, JSON, Server, fail_to_start, wait_until
from tests.support.tiny_pooling import tiny_pooling_model

PARENT_ID = "00f067aa0ba902b7"
TEXT = "a private question"
MESSAGES = [{"role": "user", "content": TEXT}]
LONG = {"prompt": TEXT, "max_tokens": 900, "ignore_eos": True}
KIND_SERVER, STATUS_ERROR = 2, 2


def new_trace(flags="01"):
    """A trace's id, and the headers of a request that continues it."""
    trace_id = secrets.token_hex(16)
    return trace_id, JSON | {"traceparent": f"00-{trace_id}-{PARENT_ID}-{flags}"}


def post_traced(server, receiver, path, body):
    trace_id, headers = new_trace()
    response = server.post(path, body, headers=headers)
    return response, receiver.wait_for(trace_id)


def events_of(spans, name):
    return [attributes_of(event) for span in spans for event in span.events if event.name == name]


@pytest.fixture(scope="module")
def receiver():
    with grpc_receiver() as running:
        yield running


@pytest.fixture(scope="module")
def traced(tiny, receiver):
    env = receiver.env | slow_steps_env() | {"OTEL_EXPORTER_OTLP_HEADERS": "x-token=s3cr3t,s3cr3t"}
    flags = ("--max-model-len", 1024, "--num-gpu-blocks-override", 70, *receiver.flags)
    with Server(tiny(), *flags, env=env) as server:
        yield server


def test_a_span_continues_the_callers_trace_with_vllms_attributes(traced, receiver):
    trace_id, headers = new_trace()
    body = {"prompt": random_ids(40, 0), "max_tokens": 5, "ignore_eos": True, "n": 2}
    body |= {"temperature": 0.5, "top_p": 0.75}
    reply = traced.post(COMPLETIONS, body, headers=headers | {"tracestate": "a=b"}).json
    span = receiver.wait_for(trace_id)
    assert (span.name, span.kind, span.status.code) == ("llm_request", KIND_SERVER, 0)
    assert (span.parent_span_id.hex(), span.trace_state) == (PARENT_ID, "a=b")
    attributes = attributes_of(span)
    names = [name for name in attributes if name.startswith("gen_ai.latency.")]
    latency = {name.rpartition(".")[2]: attributes.pop(name) for name in names}
    assert attributes == {
        "gen_ai.request.id": reply["id"],
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.n": 2,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.request.top_p": 0.75,
        "gen_ai.response.model": "m",
        "gen_ai.usage.prompt_tokens": 40,
        "gen_ai.usage.completion_tokens": 10,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.num_sequences": 2,
        "http.route": COMPLETIONS,
        "http.response.status_code": 200,
        "stoker.outcome": "finished",
    }
    assert 0 <= latency["time_in_queue"] <= latency["time_to_first_token"] <= latency["e2e"]
    phases = latency["time_in_model_prefill"] + latency["time_in_model_decode"]
    assert latency["time_in_model_inference"] == pytest.approx(phases)
    assert receiver.resources[-1]["service.name"] == "stoker"
    assert receiver.headers["x-token"] == "s3cr3t"
    assert "s3cr3t" not in traced.log


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": [TEXT, TEXT], "max_tokens": 2, "stream": True}),
        (CHAT, {"messages": MESSAGES, "max_tokens": 2}),
        (f"{CHAT}/batch", {"messages": [MESSAGES, MESSAGES], "max_tokens": 2}),
        ("/invocations/", {"prompt": TEXT, "max_tokens": 2}),
        ("/v1/responses", {"input": TEXT, "max_output_tokens": 2}),
        ("/v1/messages", {"model": "m", "messages": MESSAGES, "max_tokens": 2, "stream": True}),
    ],
)
def test_each_generating_route_gives_one_span_with_no_text(traced, receiver, path, body):
    response, span = post_traced(traced, receiver, path, body)
    attributes = attributes_of(span)
    assert attributes["stoker.outcome"] == "finished"
    assert attributes["gen_ai.request.id"] in response.text
    assert attributes["gen_ai.usage.completion_tokens"] > 0
    assert "private" not in str(span)


def test_only_sampled_requests_to_the_model_are_traced(traced, receiver):
    body = {"prompt": TEXT, "max_tokens": 1}
    post_traced(traced, receiver, COMPLETIONS, body)
    before = len(receiver.spans)
    traced.get("/health", headers=new_trace()[1])
    traced.post("/tokenize", {"prompt": TEXT}, headers=new_trace()[1])
    traced.post(COMPLETIONS, body, headers=new_trace(flags="00")[1])
    traced.post(COMPLETIONS, body, headers=JSON | {"traceparent": "nonsense"})
    trace_id, headers = new_trace()
    traced.post(COMPLETIONS, body, headers=headers | {"tracestate": "forged line"})
    receiver.wait_for(trace_id)
    assert [span.parent_span_id.hex() for span in receiver.spans[before:]] == ["", PARENT_ID]
    assert "forged" not in traced.log


def test_a_refused_request_has_its_error_but_not_its_message(traced, receiver):
    response, span = post_traced(traced, receiver, COMPLETIONS, {"prompt": "a", "model": TEXT})
    assert TEXT in response.text
    attributes = attributes_of(span)
    assert (attributes["stoker.outcome"], attributes["error.type"]) == ("failed", "NotFound")
    assert (attributes["http.response.status_code"], span.status.code) == (404, STATUS_ERROR)
    assert "private" not in str(span)


def test_a_client_that_leaves_aborts_its_span(traced, receiver):
    trace_id, headers = new_trace()
    with slow_steps():
        with closing(traced.connect()) as connection:
            connection.request("POST", COMPLETIONS, json.dumps(LONG | {"stream": True}), headers)
            with connection.getresponse() as response:
                response.readline()
        attributes = attributes_of(receiver.wait_for(trace_id))
    assert attributes["stoker.outcome"] == "aborted"
    assert 0 < attributes["gen_ai.usage.completion_tokens"] < LONG["max_tokens"]


def test_the_span_of_a_background_response_lasts_until_it_ends(traced, receiver):
    trace_id, headers = new_trace()
    body = {"input": TEXT, "background": True, "max_output_tokens": 20}
    with slow_steps():
        started = traced.post("/v1/responses", body, headers=headers).json
    attributes = attributes_of(receiver.wait_for(trace_id))
    usage = traced.get(f"/v1/responses/{started['id']}").json["usage"]
    assert attributes["gen_ai.request.id"] == started["id"]
    assert attributes["gen_ai.usage.completion_tokens"] == usage["output_tokens"]
    assert attributes["stoker.outcome"] == "finished"


def test_each_preemption_is_an_event(traced, receiver):
    before = Scrape(traced)
    prompts = [random_ids(500, seed) for seed in (1, 2)]
    body = {"prompt": prompts, "max_tokens": 100, "ignore_eos": True}
    _, span = post_traced(traced, receiver, COMPLETIONS, body)
    count = Scrape(traced).since(before)("vllm:num_preemptions_total")
    assert len(events_of([span], "preemption")) == count > 0


def test_each_recovery_is_an_event(traced, receiver):
    post_traced(traced, receiver, COMPLETIONS, {"prompt": TEXT, "max_tokens": 1})
    before = len(receiver.spans)
    with midstream(traced, LONG) as (stream,):
        traced.kill_worker()
        traced.kill_worker()
    stream.result()
    (span,) = wait_until(lambda: receiver.spans[before:])
    recovery = {"stoker.sequence": 0, "stoker.reason": "killed", "stoker.rank": 0}
    assert events_of([span], "recovery") == [recovery, recovery]
    assert attributes_of(span)["gen_ai.usage.completion_tokens"] == LONG["max_tokens"]


@pytest.mark.full
def test_pooling_routes_over_http_and_a_missing_key(tmp_path):
    model = tiny_pooling_model(tmp_path, "bert_embed")
    bodies = {
        "/v1/embeddings": {"input": [TEXT, "a"]},
        "/pooling": {"input": [TEXT, "a"]},
        "/v1/rerank": {"query": TEXT, "documents": ["a"]},
        "/score": {"queries": TEXT, "documents": ["a"]},
    }
    with http_receiver() as receiver:
        env = receiver.env | {"OTEL_SERVICE_NAME": "embedder"}
        with Server(model, *receiver.flags, "--api-key", "s3cr3t", env=env) as server:
            for path, body in bodies.items():
                trace_id, headers = new_trace()
                reply = server.post(path, body, headers=headers | {"x-api-key": "s3cr3t"}).json
                attributes = attributes_of(receiver.wait_for(trace_id))
                assert attributes["gen_ai.request.id"] == reply["id"]
                assert attributes["gen_ai.usage.prompt_tokens"] == reply["usage"]["total_tokens"]
                assert attributes["gen_ai.usage.num_sequences"] == 2
            _, span = post_traced(server, receiver, "/classify", {"input": TEXT})
    assert attributes_of(span)["error.type"] == "Unauthorized"
    assert len(receiver.spans) == len(bodies) + 1
    assert receiver.resources[-1]["service.name"] == "embedder"
    assert "s3cr3t" not in str(receiver.spans)


@pytest.mark.full
@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_silent_collector_holds_up_neither_requests_nor_the_exit(tiny, protocol):
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT": "3600",
        "OTEL_BSP_MAX_QUEUE_SIZE": "4",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "2",
    }
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with Server(tiny(), "--otlp-traces-endpoint", endpoint, env=env) as server:
            for _ in range(20):
                server.complete(TEXT, max_tokens=1)
            wait_until(lambda: "traces may be lost" in server.log)
            server.process.terminate()
            assert server.process.wait(60) == 0


@pytest.mark.full
def test_a_bad_setting_of_the_sdk_fails_at_start_up(tiny):
    flags = ("--otlp-traces-endpoint", "127.0.0.1:4317")
    status, log = fail_to_start(tiny(), *flags, env={"OTEL_BSP_MAX_QUEUE_SIZE": "0"})
    assert status == 2
    assert "Tracing cannot start: max_queue_size" in log


@pytest.mark.full
def test_the_python_api_takes_trace_headers(tiny, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    trace_id, headers = new_trace()
    arguments = AsyncEngineArgs(model=str(tiny()), otlp_traces_endpoint=receiver.endpoint)
    engine = AsyncLLMEngine.from_engine_args(arguments)

    async def generate():
        params = SamplingParams(max_tokens=3, ignore_eos=True)
        return [each async for each in engine.generate(TEXT, params, "r1", trace_headers=headers)]

    try:
        asyncio.run(generate())
        attributes = attributes_of(receiver.wait_for(trace_id))
    finally:
        engine.shutdown()
    assert attributes["gen_ai.request.id"] == "r1"
    assert attributes["gen_ai.usage.completion_tokens"] == 3
