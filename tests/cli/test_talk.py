"""`stoker chat` and `stoker complete`, against a real server."""

import socket
import subprocess

import pytest

from tests.support.server import CHAT, COMPLETIONS, STOKER, Server, clean_environment


@pytest.fixture(scope="module")
def greedy(tiny):
    with Server(tiny(), "--override-generation-config", '{"temperature": 0}') as server:
        yield server


def talk(url, command, *flags, given=b""):
    words = [*STOKER, command, "--url", url, "--max-tokens", "6", *flags]
    done = subprocess.run(words, input=given, capture_output=True, env=clean_environment())
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_each_piped_line_is_a_turn_of_one_conversation(greedy):
    messages, expected = [{"role": "system", "content": "be brief"}], ""
    for line in ("one é", "two"):
        messages.append({"role": "user", "content": line})
        reply = greedy.ask(CHAT, {"messages": messages, "max_tokens": 6})["choices"][0]["message"]
        messages.append(reply)
        expected += reply["content"].removesuffix("\n") + "\n"
    given = "one é\r\n\r\ntwo\r\n".encode("utf-16")
    assert talk(greedy.url, "chat", "--system-prompt", "be brief", given=given) == (0, expected, "")


def test_a_text_is_continued(greedy):
    text = greedy.ask(COMPLETIONS, {"prompt": "the", "max_tokens": 6})["choices"][0]["text"]
    status, output, log = talk(f"{greedy.url}/v1/", "complete", "-q", "the", "--stats")
    assert (status, output.rstrip("\n")) == (0, text.rstrip("\n"))
    assert log.startswith("6 tokens")


def test_failures_say_what_to_do(agent_server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, log = talk(f"127.0.0.1:{closed.getsockname()[1]}", "chat", "-q", "a")
    assert (status, "stoker serve" in log) == (1, True)
    status, _, log = talk(agent_server.url, "chat", "-q", "a", "--api-key", "not-the-key")
    assert (status, "Pass --api-key" in log, "not-the-key" in log) == (1, True, False)
    assert talk(agent_server.url, "chat", "-q", "a", "--api-key", "key")[0] == 0
