"""The page, driven in headless Chromium against a server with a key and a root path."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, chromium
from tests.support.faults import slow_steps, slow_steps_env
from tests.support.metrics import Scrape
from tests.support.server import JSON, Server, wait_until

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=60_000)

KEY = "sk-clé"
CONTEXT = 400
RESPONSES = "/v1/responses"
MOCK_RESPONSE = {"id": "resp_mock", "background": True}
UP = re.compile("^(Ready|Recovered)")
KEY_HEADERS = JSON | {"x-api-key": KEY.encode()}
MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script><b>&amp;</b>'


@pytest.fixture(scope="module")
def page_server(tiny, tmp_path_factory):
    flags = ["--api-key", KEY, "--root-path", "/llm", "--served-model-name", MARKUP]
    flags += ["--kv-offloading-size", 0.25, "--kv-store", tmp_path_factory.mktemp("kv") / "<i>"]
    with Server(tiny(), *flags, "--max-model-len", CONTEXT, env=slow_steps_env()) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def locked_page(browser, page_server):
    """A new tab in which no API key has been entered.

    The test fails on a script error, a CSP violation or a request to another host.
    """
    with browser.new_context() as context:
        page, errors, addresses = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(f"{page_server.url}/llm")
        yield page
    assert errors == []
    assert all(address.startswith(f"{page_server.url}/llm") for address in addresses)


@pytest.fixture
def page(locked_page):
    enter_key(locked_page, KEY)
    expect(locked_page.get_by_role("status")).to_have_text(UP)
    return locked_page


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def send_message(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def change_settings(page, settings):
    page.get_by_role("button", name="Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(str(value))
    page.get_by_role("button", name="Done").click()


def add_request_fields(page, **fields):
    """Add fields to the page's chat requests, and return a list that collects their bodies."""
    bodies = []

    def forward(route):
        bodies.append(route.request.post_data_json | fields)
        route.continue_(post_data=json.dumps(bodies[-1]))

    page.route(f"**{RESPONSES}", forward)
    return bodies


def text_delta(text, kind="output_text"):
    return {"type": f"response.{kind}.delta", "delta": text}


def call_started(name):
    item = {"type": "function_call", "call_id": "call-1", "name": name}
    return {"type": "response.output_item.added", "item": item}


def encode_events(events):
    """Number the events and give each a token, as a stream from the server does."""
    lines = []
    for number, event in enumerate(events, 1):
        progress = {"output_tokens": number, "first_token_seconds": 1, "last_token_seconds": number}
        event = event | {"sequence_number": number, "progress": progress}
        lines.append(f"data: {json.dumps(event)}\n\n")
    return "".join(lines)


def mock_reply(page, *events):
    """Answer the page's requests for a reply with these events, without the server."""
    response = {"status": "completed", "usage": {"output_tokens": 9, "total_tokens": 19}}
    stream = encode_events([*events, {"type": "response.completed", "response": response}])
    page.route(f"**{RESPONSES}", lambda route: route.fulfill(json=MOCK_RESPONSE))
    page.route(f"**{RESPONSES}/*", lambda route: route.fulfill(body=stream))


def mock_stalled_reply(page, *contents):
    """Until the next reload, answer requests for a reply with this text, and never end it."""
    script = """([created, events]) => {
        const fetch = window.fetch;
        window.chats = 0;
        window.fetch = async (url, options) => {
            if (options.method === "POST") return window.chats++, Response.json(created);
            if (!url.search.includes("stream")) return fetch(url, options);
            const start = (stream) => {
                options.signal.onabort = () => stream.error();
                stream.enqueue(new TextEncoder().encode(events));
            };
            return new Response(new ReadableStream({ start }));
        };
    }"""
    page.evaluate(script, [MOCK_RESPONSE, encode_events(map(text_delta, contents))])


def plain_reply(server, body):
    """The text of the reply to one of the page's requests, when nothing disturbs it."""
    body = body | {"background": False, "stream_options": None}
    (message,) = server.post(RESPONSES, body, headers=KEY_HEADERS).json["output"]
    return message["content"][0]["text"]


def body_sent_by(page, action):
    with page.expect_request(f"**{RESPONSES}") as sent:
        action()
    return sent.value.post_data_json


def last_reply(page, count=1):
    expect(page.locator(".reply:not([aria-busy])")).to_have_count(count)
    return page.locator(".reply").last


@pytest.mark.full
def test_the_key_is_asked_for_once_and_a_hidden_tab_does_not_poll(locked_page, page_server):
    page = locked_page
    enter_key(page, "wrong")
    expect(page.get_by_text("did not accept")).to_be_visible()
    enter_key(page, KEY)
    expect(page.locator("#model")).to_have_text(MARKUP)
    page.clock.install()
    page.reload()
    expect(page.get_by_role("status")).to_have_text(UP)

    page.evaluate("""() => {
        const fetch = window.fetch;
        window.asked = 0;
        window.fetch = (...rest) => (window.asked++, fetch(...rest));
        Object.defineProperty(document, "hidden", { value: true, configurable: true });
    }""")
    page.clock.run_for(10_000)
    assert page.evaluate("window.asked") == 0
    with page.expect_request("**/status"):
        page.evaluate(
            "delete document.hidden; document.dispatchEvent(new Event('visibilitychange'))"
        )
    assert "/status" not in page_server.log
    assert "default-src 'none'" in page_server.get("/").headers["content-security-policy"]


def test_a_chat_goes_on_through_a_killed_worker(page, page_server):
    bodies, pid = add_request_fields(page, ignore_eos=True), page_server.worker.pid
    change_settings(page, {"System prompt": "the system", "Seed": 3, "Max tokens": 40})
    page_server.worker.suspend()
    send_message(page, "hello")
    expect(page.locator("#waiting")).to_have_text("1")
    page_server.kill_worker()

    expect(page.get_by_role("status")).to_have_text(re.compile(r"^Recovered in [\d.]+ m?s$"))
    expect(last_reply(page)).to_contain_text(re.compile(r"tokens/s · 40 tokens · first after"))
    expect(page.locator("#incidents")).to_contain_text(
        re.compile(rf"Worker {pid} was killed.*Back in .* 1 request resumed")
    )
    expect(page.locator("#workers")).to_contain_text(f"Worker {page_server.worker.pid}")
    expect(page.locator("#cache-size")).to_have_text(
        re.search(r"for (\S+ tokens)", page_server.log)[1]
    )
    expect(page.locator("#tiers")).to_contain_text(
        re.compile(r"Host memoryok\d+ KiB of 256 MiB.*/<i>ok.* of 32.0 GiB.*\d KiB written")
    )
    assert not re.search("NaN|undefined|null", page.locator("body").text_content())
    expect(page.get_by_role("status")).to_have_text(UP)

    text = plain_reply(page_server, bodies[0])
    assert last_reply(page).locator(".answer").text_content().split() == text.split()
    send_message(page, "and you")
    last_reply(page, 2)
    assert [item["content"] for item in bodies[1]["input"]] == ["hello", text, "and you"]
    assert bodies[1]["instructions"] == "the system"

    page.get_by_role("button", name="New chat").click()
    send_message(page, "hello")
    last_reply(page)
    assert bodies[2] == bodies[0]


def test_a_stopped_or_refused_message_returns_to_the_input(page, page_server):
    before = Scrape(page_server)
    page_server.worker.suspend()
    try:
        send_message(page, "hello")
        expect(page.locator("#waiting")).to_have_text("1")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_label("Message")).to_have_value("hello")
        grown = "vllm:request_success_total"
        wait_until(lambda: Scrape(page_server).since(before)(grown, finished_reason="abort") == 1)
    finally:
        page_server.worker.resume()

    change_settings(page, {"Top p": 0})
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#notice")).to_contain_text("top_p")
    expect(page.get_by_label("Message")).to_have_value("hello")
    expect(page.locator("article")).to_have_count(0)


def test_markup_is_text_in_reasoning_replies_and_tool_calls(page):
    events = [text_delta(letter, "reasoning_text") for letter in MARKUP]
    events += [text_delta(letter) for letter in f"{MARKUP}\n\n```html\n{MARKUP}\n```"]
    events += [call_started(MARKUP)]
    events += [text_delta(letter, "function_call_arguments") for letter in MARKUP]
    mock_reply(page, *events)
    tools = [{"type": "function", "function": {"name": "f"}}]
    change_settings(page, {"Tools": json.dumps(tools)})

    send_message(page, MARKUP)
    last_reply(page)
    shown = page.locator("#log").inner_html()
    page.reload()

    assert page.locator("#log").inner_html() == shown
    for part in ("details p", ".answer p", ".answer pre", ".call code", ".call pre"):
        expect(last_reply(page).locator(part)).to_have_text(MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator(":is(#log, #model) :is(img, script, b)")).to_have_count(0)
    page.get_by_label("Result").fill("42")
    with page.expect_request(f"**{RESPONSES}") as sent:
        page.keyboard.press("Enter")
    body = sent.value.post_data_json
    _, reasoning, _, called, result = body["input"]
    assert reasoning["content"][0]["text"] == called["name"] == called["arguments"] == MARKUP
    assert result == {"type": "function_call_output", "call_id": "call-1", "output": "42"}
    assert body["tools"] == [{"type": "function", "name": "f"}]


def test_a_phone_shows_one_view_at_a_time_and_nothing_overflows(page):
    page.set_viewport_size({"width": 320, "height": 640})
    change_settings(page, {"Max tokens": 1})
    send_message(page, "w" * 200)
    last_reply(page)
    for view, shown, other in (("Server", "#live", "#chat"), ("Chat", "#scroller", "#live")):
        page.get_by_role("button", name=view, exact=True).click()
        expect(page.locator(other)).to_be_hidden()
        for box in ("html", shown):
            assert page.locator(box).evaluate("box => box.scrollWidth") == 320


@pytest.mark.full
def test_code_scrolls_sideways_on_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    mock_reply(page, text_delta(f"```\n{'call(argument) ' * 20}\n```"))
    send_message(page, "code")
    code = last_reply(page).locator("pre")
    assert code.bounding_box()["height"] < 70  # One line.
    assert code.evaluate("code => (code.scrollLeft = 500, code.scrollLeft)") == 500
    assert page.locator("#scroller").evaluate("box => box.scrollWidth") == 320


@pytest.mark.full
def test_the_input_resizes_for_a_message_returned_while_it_was_hidden(page):
    page.set_viewport_size({"width": 320, "height": 640})
    routes = []
    page.route(f"**{RESPONSES}", lambda route: routes.append(route))
    body_sent_by(page, lambda: send_message(page, "one\ntwo\nthree"))
    page.get_by_role("button", name="Server").click()
    routes[0].abort()
    expect(page.locator("#message")).to_have_value("one\ntwo\nthree")
    page.get_by_role("button", name="Chat", exact=True).click()
    box = page.locator("#message")
    wait_until(lambda: box.evaluate("box => box.clientHeight >= box.scrollHeight"))


@pytest.mark.full
@pytest.mark.parametrize("seen_by_a_poll", [True, False])
def test_an_error_clears_when_the_server_is_back(page, seen_by_a_poll):
    down = "**/*" if seen_by_a_poll else f"**{RESPONSES}"
    page.route(down, lambda route: route.abort())
    send_message(page, "hello")
    expect(page.locator("#notice")).to_have_text("The server cannot be reached.")
    if seen_by_a_poll:
        expect(page.get_by_role("status")).to_have_text("Unreachable")
        expect(page.locator("#notice")).not_to_be_empty()
    page.unroute(down)
    expect(page.locator("#notice")).to_be_empty()
    expect(page.get_by_label("Message")).to_have_value("hello")


@pytest.mark.full
def test_a_refusal_stays_until_something_is_changed(page):
    page.clock.install()
    change_settings(page, {"Max tokens": CONTEXT + 1})
    send_message(page, "hello")
    expect(page.locator("#notice")).to_contain_text("max_output_tokens")
    page.clock.fast_forward(10_000)
    for _ in range(2):
        page.wait_for_event("response")
    expect(page.locator("#notice")).to_contain_text("max_output_tokens")
    change_settings(page, {"Max tokens": 1})
    expect(page.locator("#notice")).to_be_empty()


def test_the_settings_offer_the_servers_adapters(page):
    models = [{"id": "m", "parent": None}, {"id": MARKUP, "parent": "m"}]
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))

    change_settings(page, {"Adapter": MARKUP, "Max tokens": 1})

    assert page.locator("#adapters option").get_attribute("value") == MARKUP
    assert body_sent_by(page, lambda: send_message(page, "hello"))["model"] == MARKUP
    last_reply(page)


def test_a_reload_keeps_the_chat_the_draft_and_the_settings(page):
    seed = 2**62 + 1  # No JavaScript number holds it.
    change_settings(page, {"System prompt": "the system", "Seed": seed, "Max tokens": 5})
    first = body_sent_by(page, lambda: send_message(page, "hello"))
    last_reply(page)
    page.get_by_label("Message").fill("and\nyou")
    shown = page.locator("#log").inner_html()

    page.reload()

    assert page.locator("#log").inner_html() == shown
    expect(page.get_by_label("Message")).to_have_value("and\nyou")
    second = body_sent_by(page, page.get_by_role("button", name="Send").click)
    assert second["seed"] == seed
    assert second | {"input": second["input"][:1]} == first
    assert [item["role"] for item in second["input"][1:]] == ["assistant", "user"]
    assert page.evaluate("localStorage.length") == 0
    last_reply(page, 2)

    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()
    expect(page.get_by_label("Message")).to_be_empty()


def test_a_reply_goes_on_through_reloads_and_is_then_deleted(page, page_server):
    bodies = add_request_fields(page, ignore_eos=True)
    change_settings(page, {"Seed": 3, "Max tokens": 300})
    with slow_steps():
        with page.expect_request(f"**{RESPONSES}/*") as first_stream:
            send_message(page, "hello")
        page.reload()
        expect(page.locator(".reply")).to_contain_text("tokens/s")
        page.reload()
    expect(last_reply(page)).to_contain_text(
        re.compile(r"tokens/s · 300 tokens · first after .* · reached the token limit")
    )
    text = plain_reply(page_server, bodies[0])
    assert last_reply(page).locator(".answer").text_content().split() == text.split()
    assert len(bodies) == 1
    path = re.search(f"{RESPONSES}/\\w+", first_stream.value.url)[0]
    wait_until(lambda: page_server.get(path, headers=KEY_HEADERS).status == 404)


@pytest.mark.full
def test_a_lost_connection_is_made_again_from_the_last_event(page):
    mock_reply(page, text_delta("a reply"))
    cut_stream = encode_events([text_delta("half "), text_delta("of ")]) + 'data: {"cut'
    page.route(f"**{RESPONSES}/*", lambda route: route.fulfill(body=cut_stream), times=1)
    with page.expect_request("**/*starting_after=2"):
        send_message(page, "hello")
    expect(last_reply(page).locator(".answer")).to_have_text("half of a reply")


@pytest.mark.full
def test_a_server_that_stores_no_responses_still_answers(page):
    def refuse(route):
        route.fulfill(status=400, json={"error": {"message": "Off.", "param": "background"}})

    bodies = add_request_fields(page, ignore_eos=True)
    page.route(f"**{RESPONSES}", refuse, times=1)
    change_settings(page, {"Max tokens": 20})
    send_message(page, "hello")
    expect(last_reply(page)).to_contain_text(re.compile("20 tokens · first after"))
    assert "background" not in bodies[0]


@pytest.mark.full
def test_a_reply_that_the_server_has_lost_keeps_its_start_or_returns_its_message(page):
    mock_stalled_reply(page, "half ", "a reply")
    send_message(page, "first")
    expect(page.locator(".answer")).to_have_text("half a reply")
    page.reload()
    expect(last_reply(page)).to_contain_text(re.compile("half a reply.*cut short", re.S))
    expect(page.locator("#notice")).to_contain_text("no longer has the rest")

    mock_stalled_reply(page)
    send_message(page, "second")
    page.get_by_label("Message").fill("third")
    for _ in range(2):
        page.reload()
        expect(page.get_by_label("Message")).to_have_value("second\nthird")
        expect(page.locator("article")).to_have_count(2)


@pytest.mark.full
def test_a_full_storage_is_reported_and_the_chat_goes_on(page):
    page.evaluate("""() => {
        for (let size = 1 << 23; size; size >>= 1) {
            try { sessionStorage.setItem(size, "x".repeat(size)); } catch {}
        }
    }""")
    mock_reply(page, text_delta("word " * 100))
    send_message(page, "hello")
    expect(last_reply(page)).to_contain_text("word")
    expect(page.get_by_text("a reload would lose")).to_be_visible()

    page.evaluate("sessionStorage.clear()")
    send_message(page, "again")
    expect(page.get_by_text("a reload would lose")).to_be_hidden()


@pytest.mark.full
@pytest.mark.parametrize(
    "stored", ["{", '{"version": 2, "value": [{"user": "a"}]}', '{"version": 1, "value": [{}]}']
)
def test_a_stored_chat_that_cannot_be_read_is_left_alone(page, stored):
    page.evaluate("stored => sessionStorage.setItem('stoker-chat /llm/', stored)", stored)
    page.reload()
    expect(page.get_by_role("status")).to_have_text(UP)
    expect(page.locator("#welcome")).to_be_visible()
    assert page.evaluate("sessionStorage.getItem('stoker-chat /llm/')") == stored


@pytest.mark.full
@pytest.mark.parametrize("how", ["double click", "two taps", "two keys"])
def test_a_double_press_neither_cancels_nor_sends(page, how):
    def press_twice(name):
        button = page.get_by_role("button", name=name)
        expect(button).to_be_enabled()
        place = button.bounding_box()
        button.focus()
        if how == "double click":
            button.dblclick(delay=20)
        for _ in range(2):
            if how == "two taps":
                page.mouse.click(place["x"] + 50, place["y"] + 10)
            elif how == "two keys":
                page.keyboard.press("Enter")
        page.clock.run_for(600)

    page.clock.install(time=0)
    page.clock.pause_at(60_000)
    mock_stalled_reply(page, "a reply")
    page.get_by_label("Message").fill("hello")
    press_twice("Send")
    expect(page.locator(".reply[aria-busy]")).to_contain_text("a reply")

    page.get_by_label("Message").fill("a draft")
    press_twice("Stop")
    expect(last_reply(page)).to_contain_text("stopped")
    expect(page.get_by_label("Message")).to_have_value("a draft")
    assert page.evaluate("window.chats") == 1


@pytest.mark.full
def test_a_suggestion_leaves_the_draft(page):
    mock_stalled_reply(page)
    page.get_by_label("Message").fill("a draft")
    page.get_by_role("button", name="steam engine").dblclick()
    expect(page.locator(".user")).to_contain_text("steam engine")
    expect(page.get_by_label("Message")).to_have_value("a draft")


@pytest.mark.full
def test_a_tool_result_that_got_no_reply_can_be_sent_again(page):
    mock_reply(page, call_started("f"), text_delta("{}", "function_call_arguments"))
    send_message(page, "hello")
    page.get_by_label("Result").fill("42")
    page.route(f"**{RESPONSES}", lambda route: route.abort())
    answer = page.get_by_role("button", name="Answer")
    first = body_sent_by(page, answer.click)
    expect(page.locator("#notice")).not_to_be_empty()
    assert body_sent_by(page, answer.click) == first


@pytest.mark.full
def test_a_full_conversation_offers_a_new_chat(page):
    add_request_fields(page, ignore_eos=True)
    offer = page.get_by_role("button", name="Start a new chat")
    send_message(page, "w " * CONTEXT)  # A new chat would be no help.
    expect(page.locator("#notice")).to_contain_text("maximum context length")
    expect(offer).to_be_hidden()

    send_message(page, "hello")
    expect(last_reply(page)).to_contain_text("reached the token limit")
    expect(offer).to_be_visible()
    send_message(page, "go on " * 20)
    expect(page.locator("#notice")).to_contain_text(f"of {CONTEXT} tokens. Your message is kept")
    offer.click()
    expect(page.locator("article")).to_have_count(0)
    expect(page.locator("#notice")).to_be_empty()
    expect(page.get_by_label("Message")).to_have_value("go on " * 20)


@pytest.mark.full
def test_the_header_shows_a_replica_that_is_down_and_forgets_an_old_recovery(page, page_server):
    status = page_server.get("/status", headers=KEY_HEADERS).json
    status["last_recovery"] = {"age": 60, "seconds": 1}
    page.route("**/status", lambda route: route.fulfill(json=status))
    expect(page.get_by_role("status")).to_have_text("Ready")
    status["workers"] = [{"pid": n, "rank": n, "up": n > 0, "seconds": 1} for n in range(2)]
    expect(page.get_by_role("status")).to_have_text("Recovering 1 of 2")

    page.set_viewport_size({"width": 320, "height": 640})
    status |= {"workers": [], "last_recovery": {"age": 1, "seconds": 0.148}}
    expect(page.get_by_role("status")).to_have_text("Recovered in 148 ms")
    assert page.locator("html").evaluate("box => box.scrollWidth") == 320
