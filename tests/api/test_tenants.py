"""API keys share no cached prefixes, and a keyless server refuses DNS rebinding."""

import pytest

from tests.support.oracle import random_ids
from tests.support.server import COMPLETIONS, JSON, Server

PROMPT = {"prompt": random_ids(70, 3), "max_tokens": 4, "seed": 1}


def test_keys_share_no_cached_prefix_and_get_the_same_answer(tiny):
    with Server(tiny(), "--api-key", "one", "two", "--enable-prompt-tokens-details") as server:

        def ask(header, **fields):
            reply = server.post(COMPLETIONS, PROMPT | fields, headers=JSON | header).json
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]

        one = {"Authorization": "Bearer one"}
        two = {"x-api-key": "two"}
        hits, answers = zip(ask(one), ask(two), ask({"x-api-key": "one"}), ask(two), strict=True)
        assert hits == (0, 0, 64, 64)
        assert all(answer == answers[0] for answer in answers)
        assert [ask(key, cache_salt="s")[0] for key in (one, two, one)] == [0, 0, 64]


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("page.test:8000", "http://page.test:8000", 403),
        ("127.0.0.1.page.test", "null", 403),
        ("localhost.page.test", "http://localhost", 403),
        ("[", "http://page.test", 403),
        ("llm.example.test", None, 200),  # A reverse proxy's.
        ("localhost:8000", "http://localhost:8000", 200),
        ("app.localhost", "http://app.localhost", 200),
        ("127.0.0.1:9", "http://127.0.0.1:9", 200),
        ("[::1]:8000", "http://[::1]:8000", 200),
    ],
)
def test_a_page_whose_name_points_at_loopback_is_refused(server, host, origin, status):
    headers = JSON | {"Host": host} | ({"Origin": origin} if origin else {})
    reply = server.post(COMPLETIONS, PROMPT, headers=headers)
    assert (reply.status, server.get("/status", headers=headers).status) == (status, status)
    assert ("--allowed-origins" in reply.text) == (status == 403)


def test_an_allowed_origin_may_use_any_name(tiny):
    with Server(tiny(), "--allowed-origins", '["https://llm.example.test"]') as server:
        for name, status in (("llm.example.test", 200), ("page.test", 403)):
            headers = JSON | {"Host": name, "Origin": f"https://{name}"}
            assert server.post(COMPLETIONS, PROMPT, headers=headers).status == status
