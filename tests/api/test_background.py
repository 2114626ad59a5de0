"""Background responses on real servers, through the openai client with its types checked."""

import json
import signal
from contextlib import closing
from itertools import islice

import openai
import pytest

from tests.support import script
from tests.support.faults import frozen, slow_steps, slow_steps_env
from tests.support.metrics import Scrape
from tests.support.server import Server, wait_until

PATH = "/v1/responses"
SAMPLED = {"model": "", "input": "hello", "extra_body": {"seed": 1, "ignore_eos": True}}
SHORT = SAMPLED | {"max_output_tokens": 60}
# With slow steps, this outlasts any test.
LONG = SAMPLED | {"max_output_tokens": 1900}
RUNNING = ("queued", "in_progress")


def start_server(tiny, *flags):
    return Server(tiny(), *script.FLAGS, "other", *flags, env=slow_steps_env())


@pytest.fixture(scope="module")
def two_servers(tiny):
    with start_server(tiny, "--api-server-count", 2) as running:
        yield running


@pytest.fixture
def api(two_servers):
    return connect(two_servers)


def connect(server, key="key"):
    """A client that makes a connection for each request, so that any API server may get it."""
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=key,
        max_retries=0,
        timeout=120,
        default_headers={"Connection": "close"},
        _strict_response_validation=True,
    ).responses


def start_while_frozen(api_server, api, **fields):
    """Start a response at the other API server, and return its id once it has output."""
    with frozen(api_server):
        name = api.create(background=True, **fields).id
        wait_until(lambda: api.retrieve(name).status != "queued")
    return name


def wait_for_end(api, name):
    wait_until(lambda: api.retrieve(name).status not in RUNNING)
    return api.retrieve(name)


def all_events(api, name, **options):
    return list(api.retrieve(name, stream=True, **options))


def streamed_text(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def assert_numbered(events):
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_a_dropped_stream_is_picked_up_with_no_event_lost_or_repeated(api, two_servers):
    expected = api.create(**SHORT)
    with slow_steps():
        with api.create(background=True, stream=True, **SHORT) as stream:
            events = list(islice(stream, 6))
        name = events[0].response.id
        with api.retrieve(name, stream=True, starting_after=5) as stream:
            events += islice(stream, 3)
        two_servers.kill_worker()
    events += all_events(api, name, starting_after=8)

    assert_numbered(events)
    assert [event.response.status for event in events[:3]] == ["queued", "queued", "in_progress"]
    assert streamed_text(events) == expected.output_text
    assert events[-1].response == api.retrieve(name)
    assert events == all_events(api, name)
    assert all_events(api, name, starting_after=len(events) - 1) == []
    with api.stream(response_id=name, starting_after=8) as stream:
        assert [event.sequence_number for event in stream] == list(range(9, len(events)))
        assert stream.get_final_response().output_text == expected.output_text


def test_a_polled_response_has_the_items_of_a_plain_one_and_can_be_continued(api):
    tool = {"type": "function", "name": "weather", "parameters": script.CITY, "strict": False}
    output = script.thinking("Checking.", script.call("weather", city="Oslo"))
    fields = {"model": "", "input": "Which?", "tools": [tool], "extra_body": output}
    plain = api.create(**fields)
    made = api.create(background=True, **fields)
    assert (made.status, made.background, made.output) == ("queued", True, [])

    done = wait_for_end(api, made.id)

    assert [item.type for item in done.output] == ["reasoning", "message", "function_call"]
    assert (done.status, done.output_text) == ("completed", "Checking.")
    assert done.usage.output_tokens == plain.usage.output_tokens
    later = [
        api.input_tokens.count(input="Go on", previous_response_id=each.id)
        for each in (plain, done)
    ]
    assert later[0] == later[1]
    with pytest.raises(openai.BadRequestError, match="has finished, with the status completed"):
        api.cancel(done.id)
    with pytest.raises(openai.BadRequestError, match="Only a background response"):
        api.retrieve(plain.id, stream=True)


def test_a_cancelled_response_keeps_its_output_and_ends_its_streams(api, two_servers):
    with slow_steps(), api.create(background=True, stream=True, **LONG) as stream:
        events = list(islice(stream, 7))
        name = events[0].response.id
        assert api.retrieve(name).status == "in_progress"
        assert [item.content[0].text for item in api.input_items.list(name)] == ["hello"]
        with pytest.raises(openai.BadRequestError, match="still running"):
            api.create(previous_response_id=name, **SHORT)

        assert api.cancel(name).status == "cancelled"

        events += stream
    assert_numbered(events)
    last = events[-1].response
    assert (events[-1].type, last.status) == ("response.incomplete", "cancelled")
    assert (last.output_text, last.output[0].status) == (streamed_text(events), "incomplete")
    assert last == api.retrieve(name) == api.cancel(name)
    assert api.create(previous_response_id=name, **SHORT).usage.output_tokens == 60
    wait_until(lambda: f"{name} ended in the background as cancelled" in two_servers.log)


def test_a_deleted_response_stops_and_leaves_nothing(api, two_servers):
    with slow_steps(), api.create(background=True, stream=True, **LONG) as stream:
        name = next(stream).response.id
        api.delete(name)
        with pytest.raises(openai.APIError, match="is not stored"):
            list(stream)
        wait_until(lambda: f"{name} ended in the background as cancelled" in two_servers.log)
    with pytest.raises(openai.NotFoundError):
        api.retrieve(name)


def test_only_its_own_key_finds_a_running_response(api, two_servers):
    with slow_steps():
        name = api.create(background=True, **LONG).id
        for key, error in (("other", openai.NotFoundError), ("bad", openai.AuthenticationError)):
            foreign = connect(two_servers, key)
            for attempt in (foreign.retrieve, foreign.cancel, foreign.delete):
                with pytest.raises(error):
                    attempt(name)
            with pytest.raises(error):
                foreign.retrieve(name, stream=True)
            with pytest.raises(error):
                foreign.input_items.list(name)
        assert api.retrieve(name).status in RUNNING
        api.delete(name)


def test_bad_requests_are_refused_at_once(api, two_servers):
    with pytest.raises(openai.BadRequestError, match="background needs store"):
        api.create(background=True, store=False, **SHORT)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        api.create(background=True, model="", input="a " * 3000)
    for query in ("stream=true&starting_after=x", "stream=true&starting_after=-2", "stream=maybe"):
        assert two_servers.get(f"{PATH}/resp_a?{query}", headers=script.HEADERS).status == 400


def test_a_failure_is_stored_with_its_cause(api):
    tool = {"type": "function", "name": "weather", "parameters": script.CITY, "strict": False}
    output = script.force_output(script.call("weather", city="Oslo").replace('"Oslo"', "Oslo"))
    made = api.create(background=True, model="", input="a", tools=[tool], extra_body=output)
    events = all_events(api, made.id)
    assert_numbered(events)
    assert events[-1].type == "response.failed"
    assert events[-1].response == api.retrieve(made.id)
    assert "weather" in events[-1].response.error.message


def test_a_frozen_owner_blocks_no_other_api_server(api, two_servers):
    owner, other = two_servers.children("api")
    with slow_steps():
        name = start_while_frozen(other, api, **LONG)
        with frozen(owner):
            assert api.retrieve(name).status == "in_progress"
            stream = api.retrieve(name, stream=True)
            events = list(islice(stream, 4))
            assert api.cancel(name).status == api.retrieve(name).status == "cancelled"
        events += stream
    assert_numbered(events)
    assert events[-1].response.output_text == streamed_text(events)
    assert events[-1].response.status == "cancelled"


@pytest.mark.full
def test_a_response_fails_when_its_owner_dies(api, two_servers):
    owner, other = two_servers.children("api")
    with slow_steps():
        name = start_while_frozen(other, api, **LONG)
        with frozen(owner):
            stream = api.retrieve(name, stream=True)
        with two_servers.recovering():
            owner.kill()
            events = list(stream)
    assert_numbered(events)
    assert (events[-1].type, events[-1].response.status) == ("response.failed", "failed")
    assert "API server that ran this response died" in events[-1].response.error.message
    with frozen(other):
        assert all_events(api, name) == events
        assert api.retrieve(name) == events[-1].response


@pytest.mark.full
def test_a_reader_that_reads_nothing_does_not_pause_the_response(api, two_servers):
    # These events are far more than the socket holds, or than would pause a plain stream.
    body = {"input": "a", "background": True, "stream": True, "ignore_eos": True}
    body |= {"max_output_tokens": 1900, "top_logprobs": 20}
    body["include"] = ["message.output_text.logprobs"]
    with closing(two_servers.connect()) as connection:
        connection.request("POST", PATH, json.dumps(body), script.HEADERS)
        reply = connection.getresponse()
        created = json.loads([reply.readline() for _ in range(3)][1].removeprefix(b"data: "))
        path = f"{PATH}/{created['response']['id']}"
        wait_until(lambda: two_servers.get(path, headers=script.HEADERS).json["usage"])
        rest = reply.read().decode()
    assert (
        rest == two_servers.get(f"{path}?stream=true&starting_after=0", headers=script.HEADERS).text
    )


@pytest.mark.full
def test_a_full_queue_refuses_and_a_drain_fails_what_cannot_finish(tiny):
    flags = ["--max-num-queued-reqs", 1, "--shutdown-timeout", 1]
    with start_server(tiny, *flags) as server, slow_steps():
        api = connect(server)
        api.cancel(api.create(background=True, **LONG).id)
        wait_until(lambda: Scrape(server)("vllm:request_success_total", finished_reason="abort"))
        stream = api.create(background=True, stream=True, **LONG)
        refusal = server.post(PATH, {"input": "a", "background": True}, headers=script.HEADERS)
        assert refusal.status == 503
        server.process.send_signal(signal.SIGTERM)
        last = list(stream)[-1]
        assert (last.type, last.response.error.message) == (
            "response.failed",
            "The server is shutting down.",
        )
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log


@pytest.mark.full
def test_a_drain_waits_for_a_reader_at_another_api_server(tiny):
    with start_server(tiny, "--api-server-count", 2, "--shutdown-timeout", 600) as server:
        api = connect(server)
        owner, other = server.children("api")
        with slow_steps():
            name = start_while_frozen(other, api, **LONG)
            with frozen(owner):
                stream = api.retrieve(name, stream=True)
            server.process.send_signal(signal.SIGTERM)
            events = list(islice(stream, 80))  # Longer than an idle API server takes to exit.
        events += stream
        assert events[-1].response.usage.output_tokens == LONG["max_output_tokens"]
        assert server.process.wait(60) == 0
