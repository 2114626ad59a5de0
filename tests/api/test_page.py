"""The page, driven in headless Chromium against a server with a key and a root path."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, chromium
from tests.support.metrics import Scrape
from tests.support.server import CHAT, JSON, Server, wait_until

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=60_000)

KEY = "sk-clé"
KEYED = JSON | {"x-api-key": KEY.encode()}
MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script><b>&amp;</b>'


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    flags = ["--api-key", KEY, "--root-path", "/llm", "--served-model-name", MARKUP]
    flags += ["--kv-offloading-size", 0.25, "--kv-store", tmp_path_factory.mktemp("kv") / "<i>"]
    with Server(tiny(), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def locked(browser, served):
    """A new tab, which may not raise, break its policy or ask any other host."""
    with browser.new_context() as context:
        page, faults, addresses = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: addresses.append(request.url))
        page.goto(f"{served.url}/llm")
        yield page
    assert faults == []
    assert all(address.startswith(f"{served.url}/llm") for address in addresses)


@pytest.fixture
def page(locked):
    enter_key(locked, KEY)
    expect(locked.get_by_role("status")).to_have_text("Ready")
    return locked


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def set_up(page, settings):
    page.get_by_role("button", name="Settings").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(str(value))
    page.get_by_role("button", name="Done").click()


def adding(page, **fields):
    """Adds fields to what the page sends, and collects those bodies."""
    bodies = []

    def forward(route):
        bodies.append(route.request.post_data_json | fields)
        route.continue_(post_data=json.dumps(bodies[-1]))

    page.route(f"**{CHAT}", forward)
    return bodies


def last_reply(page, count=1):
    expect(page.locator(".reply:not([aria-busy])")).to_have_count(count)
    return page.locator(".reply").last


def test_the_key_is_asked_for_once_and_an_unseen_tab_asks_nothing(locked, served):
    page = locked
    enter_key(page, "wrong")
    expect(page.get_by_text("did not accept")).to_be_visible()
    enter_key(page, KEY)
    expect(page.locator("#model")).to_have_text(MARKUP)
    page.clock.install()
    page.reload()
    expect(page.get_by_role("status")).to_have_text("Ready")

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
    assert "/status" not in served.log
    assert "default-src 'none'" in served.get("/").headers["content-security-policy"]


def test_a_chat_goes_on_through_a_killed_worker(page, served):
    bodies, pid = adding(page, ignore_eos=True), served.worker.pid
    set_up(page, {"System prompt": "the system", "Seed": 3, "Max tokens": 40})
    served.worker.suspend()
    say(page, "hello")
    expect(page.locator("#waiting")).to_have_text("1")
    served.kill_worker()

    expect(last_reply(page)).to_contain_text(re.compile(r"tokens/s · 40 tokens · first after"))
    expect(page.locator("#incidents")).to_contain_text(
        re.compile(rf"Worker {pid} was killed.*Back in .* 1 request resumed")
    )
    expect(page.locator("#workers")).to_contain_text(f"Worker {served.worker.pid}")
    expect(page.locator("#cache-size")).to_have_text(re.search(r"for (\S+ tokens)", served.log)[1])
    expect(page.locator("#tiers")).to_contain_text(
        re.compile(r"Host memoryok\d+ KiB of 256 MiB.*/<i>ok.* of 32.0 GiB.*\d KiB written")
    )
    assert not re.search("NaN|undefined|null", page.locator("body").text_content())
    expect(page.get_by_role("status")).to_have_text("Ready")

    whole = bodies[0] | {"stream": False, "stream_options": None}
    text = served.post(CHAT, whole, headers=KEYED).json["choices"][0]["message"]["content"]
    assert last_reply(page).locator(".answer").text_content().split() == text.split()
    say(page, "and you")
    last_reply(page, 2)
    assert [m["content"] for m in bodies[1]["messages"]] == ["the system", "hello", text, "and you"]

    page.get_by_role("button", name="New chat").click()
    say(page, "hello")
    last_reply(page)
    assert bodies[2] == bodies[0]


def test_a_stopped_or_refused_message_is_given_back(page, served):
    before = Scrape(served)
    served.worker.suspend()
    try:
        say(page, "hello")
        expect(page.locator("#waiting")).to_have_text("1")
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_label("Message")).to_have_value("hello")
        grown = "vllm:request_success_total"
        wait_until(lambda: Scrape(served).since(before)(grown, finished_reason="abort") == 1)
    finally:
        served.worker.resume()

    set_up(page, {"Top p": 0})
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#notice")).to_contain_text("top_p")
    expect(page.get_by_label("Message")).to_have_value("hello")
    expect(page.locator("article")).to_have_count(0)


def test_markup_is_text_in_reasoning_replies_and_tool_calls(page):
    opening = {"index": 0, "id": "call-1", "function": {"name": MARKUP}}
    deltas = [{"reasoning": letter} for letter in MARKUP]
    deltas += [{"content": letter} for letter in f"{MARKUP}\n\n```html\n{MARKUP}\n```"]
    deltas += [{"tool_calls": [opening]}]
    deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": a}}]} for a in MARKUP]
    choices = [{"delta": delta} for delta in deltas] + [
        {"delta": {}, "finish_reason": "tool_calls"}
    ]
    stream = "".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices)
    page.route(f"**{CHAT}", lambda route: route.fulfill(body=f"{stream}data: [DONE]\n\n"))
    tools = [{"type": "function", "function": {"name": "f"}}]
    set_up(page, {"Tools": json.dumps(tools)})

    say(page, MARKUP)

    for part in ("details p", ".answer p", ".answer pre", ".call code", ".call pre"):
        expect(last_reply(page).locator(part)).to_have_text(MARKUP)
    expect(page.locator(".user")).to_have_text(MARKUP)
    expect(page.locator(":is(#log, #model) :is(img, script, b)")).to_have_count(0)
    page.get_by_label("Result").fill("42")
    with page.expect_request(f"**{CHAT}") as sent:
        page.keyboard.press("Enter")
    body = sent.value.post_data_json
    _, called, result = body["messages"]
    assert called["tool_calls"][0]["function"] == {"name": MARKUP, "arguments": MARKUP}
    assert result == {"role": "tool", "tool_call_id": "call-1", "content": "42"}
    assert body["tools"] == tools


def test_a_phone_shows_one_view_at_a_time_and_nothing_sticks_out(page):
    page.set_viewport_size({"width": 320, "height": 640})
    set_up(page, {"Max tokens": 1})
    say(page, "w" * 200)
    last_reply(page)
    for view, shown, other in (("Server", "#live", "#chat"), ("Chat", "#scroller", "#live")):
        page.get_by_role("button", name=view, exact=True).click()
        expect(page.locator(other)).to_be_hidden()
        for box in ("html", shown):
            assert page.locator(box).evaluate("box => box.scrollWidth") == 320
