"""The page of a pooling model, driven in headless Chromium."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, chromium
from tests.support.server import Server
from tests.support.tiny_pooling import NER_LABELS, SENTIMENTS, tiny_pooling_model

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
expect.set_options(timeout=60_000)

MARKUP = '<img src=x onerror="alert(1)"><b>&amp;</b>'
TEXTS = ["the coal", MARKUP, "the fire"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with Server(tiny_pooling_model(tmp_path_factory.mktemp("embed"), "bert_embed")) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@contextmanager
def open_page(browser, server):
    """A new tab. The test fails on a script error or a CSP violation."""
    with browser.new_context() as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.goto(server.url)
        yield page
    assert errors == []


def submit(page, texts, count=None):
    """Send these lines from the keyboard, and return the rows of the result."""
    page.get_by_label("one on each line").fill("\n\n".join(texts))
    page.keyboard.press("Control+Enter")
    rows = page.get_by_role("list", name="Outputs").get_by_role("listitem")
    expect(rows).to_have_count(len(texts) if count is None else count)
    return rows


def assert_ranked_as_by_the_server(rows, server, query):
    results = server.ask("/rerank", {"query": query, "documents": TEXTS})["results"]
    expect(rows.locator("span")).to_have_text([TEXTS[each["index"]] for each in results])
    shown = [float(text) for text in rows.locator("b").all_inner_texts()]
    assert shown == pytest.approx([each["relevance_score"] for each in results], abs=6e-4)


def test_an_embedding_model_compares_texts_in_place_of_the_chat(browser, embedder):
    with open_page(browser, embedder) as page:
        page.get_by_label("Text", exact=True).fill("the fire")
        rows = submit(page, TEXTS)

        assert_ranked_as_by_the_server(rows, embedder, "the fire")
        expect(rows.first).to_have_text("the fire1.000")
        expect(page.locator("#results img")).to_have_count(0)
        expect(page.locator("#latency")).to_contain_text("s")
        for hidden in "#chat", "#cache", "#generated", "#between-tokens":
            expect(page.locator(hidden)).to_be_hidden()

        submit(page, ["a", "fire " * 1000], count=0)
        expect(page.get_by_role("alert").filter(visible=True)).to_contain_text("is too long")
        page.reload()
        expect(page.get_by_label("Text", exact=True)).to_have_value("the fire")


@pytest.mark.full
def test_a_phone_switches_between_the_form_and_the_dashboard(browser, embedder):
    with open_page(browser, embedder) as page:
        page.set_viewport_size({"width": 320, "height": 640})
        submit(page, ["x" * 90])
        assert page.locator("#pooling").evaluate("box => box.scrollWidth") == 320
        page.get_by_role("button", name="Server").click()
        expect(page.locator("#pooling")).to_be_hidden()
        page.get_by_role("button", name="Compare").click()
        expect(page.locator("#live")).to_be_hidden()


@pytest.mark.full
def test_a_reranker_ranks_and_a_decoder_keeps_its_cache_figures(browser, tmp_path):
    model = tiny_pooling_model(tmp_path, "qwen3_rerank")
    with Server(model) as server, open_page(browser, server) as page:
        page.get_by_label("Query").fill("steam")
        assert_ranked_as_by_the_server(submit(page, TEXTS), server, "steam")
        expect(page.locator("#cache")).to_be_visible()


@pytest.mark.full
def test_a_classifier_shows_its_labels_with_the_likeliest_first(browser, tmp_path):
    labels = [MARKUP, *SENTIMENTS[1:]]
    changes = {"id2label": dict(enumerate(labels))}
    model = tiny_pooling_model(tmp_path, "distilbert_classify", **changes)
    with Server(model) as server, open_page(browser, server) as page:
        rows = submit(page, TEXTS)

        for index, item in enumerate(server.ask("/classify", {"input": TEXTS})["data"]):
            ranked = sorted(zip(item["probs"], labels, strict=True), reverse=True)
            expect(rows.nth(index).locator("p")).to_have_text(TEXTS[index])
            expect(rows.nth(index).locator("span")).to_have_text([label for _, label in ranked])


@pytest.mark.full
def test_a_token_classifier_marks_its_entities(browser, tmp_path):
    text = "the fire and the coal <b> 123"
    model = tiny_pooling_model(tmp_path, "bert_ner")
    with Server(model) as server, open_page(browser, server) as page:
        rows = submit(page, [text])

        (item,) = server.ask("/pooling", {"input": text})["data"]
        labels = [NER_LABELS[probs.index(max(probs))] for probs in item["data"]]
        expect(rows.locator("mark small")).to_have_text([each for each in labels if each != "O"])
        expect(rows).to_contain_text("coal")
