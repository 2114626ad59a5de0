"""`stoker chat` and `stoker complete`, against a real server and a scripted one."""

import os
import pty
import socket
import subprocess
from contextlib import suppress

import pytest

from stoker.cli.main import main
from tests.bench.mock_server import DONE, MockServer, Response, event, token
from tests.support.server import CHAT, COMPLETIONS, STOKER, Server, clean_environment


@pytest.fixture(scope="module")
def greedy(tiny):
    with Server(tiny(), "--override-generation-config", '{"temperature": 0}') as server:
        yield server


def run_command(url, command, *flags, stdin=b""):
    words = [*STOKER, command, "--url", url, "--max-tokens", "6", *flags]
    done = subprocess.run(words, input=stdin, capture_output=True, env=clean_environment())
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_each_piped_line_is_a_turn_of_one_conversation(greedy):
    messages, expected = [{"role": "system", "content": "be brief"}], ""
    for line in ("one é", "two"):
        messages.append({"role": "user", "content": line})
        reply = greedy.ask(CHAT, {"messages": messages, "max_tokens": 6})["choices"][0]["message"]
        messages.append(reply)
        expected += reply["content"].removesuffix("\n") + "\n"
    stdin = "one é\r\n\r\ntwo\r\n".encode("utf-8-sig")
    assert run_command(greedy.url, "chat", "--system-prompt", "be brief", stdin=stdin) == (
        0,
        expected,
        "",
    )


def test_a_text_is_continued(greedy):
    text = greedy.ask(COMPLETIONS, {"prompt": "the", "max_tokens": 6})["choices"][0]["text"]
    status, output, log = run_command(f"{greedy.url}/v1/", "complete", "-q", "the", "--stats")
    assert (status, output.rstrip("\n")) == (0, text.rstrip("\n"))
    assert log.startswith("6 tokens")


def test_failures_say_what_to_do(agent_server, capsys):
    def chat(url, *flags):
        status = main(["chat", "--url", url, "--max-tokens", "6", "-q", "a", *flags])
        return status, capsys.readouterr().err

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, log = chat(f"127.0.0.1:{closed.getsockname()[1]}")
    assert (status, "stoker serve" in log) == (1, True)
    status, log = chat(agent_server.url, "--api-key", "not-the-key")
    assert (status, "Pass --api-key" in log, "not-the-key" in log) == (1, True, False)
    assert chat(agent_server.url, "--api-key", "key")[0] == 0


@pytest.fixture
def scripted():
    """A server whose next reply has reasoning, and content that would clear a terminal."""
    reasoning = event({"choices": [{"delta": {"reasoning": "hmm"}}]})
    with MockServer() as server:
        server.play(Response([reasoning, token("a\x1b[2J", "stop", chat=True), DONE]))
        yield server


def test_a_pipe_gets_the_raw_content_and_no_reasoning(scripted, capsys):
    assert main(["chat", "--url", scripted.url, "-q", "a"]) == 0
    assert capsys.readouterr() == ("a\x1b[2J\n", "")


def test_a_terminal_gets_dim_reasoning_and_escaped_content(scripted):
    controller, terminal = pty.openpty()
    environment = clean_environment() | {"TERM": "xterm", "NO_COLOR": ""}
    command = [*STOKER, "chat", "--url", scripted.url, "-q", "a"]
    subprocess.run(command, stdout=terminal, env=environment, check=True)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # EIO marks the end.
        while data := os.read(controller, 4096):
            shown += data
    os.close(controller)
    assert shown == b"\x1b[2mhmm\x1b[0m\r\n\r\na\\x1b[2J\r\n"


def test_a_stream_that_breaks_off_fails_the_command(scripted, capsys):
    scripted.play(Response([token("a", chat=True)], ends=False))
    assert main(["chat", "--url", scripted.url, "-q", "a"]) == 1
    output, log = capsys.readouterr()
    assert (output, "closed before the response was complete" in log) == ("a\n", True)


def test_the_proxy_variable_is_followed(scripted, monkeypatch):
    monkeypatch.setenv("http_proxy", scripted.url)
    monkeypatch.setenv("no_proxy", "")
    with MockServer() as origin:
        flags = ["--url", origin.url, "--model-name", "m", "--api-key", "key", "-q", "a"]
        assert main(["chat", *flags]) == 0
    (request,) = scripted.received
    assert request.path == f"{origin.url}/v1/chat/completions"
    assert "Proxy-Authorization" not in request.headers


def test_input_in_another_encoding_is_named(scripted):
    status, _, log = run_command(scripted.url, "chat", stdin="a\n".encode("utf-16"))
    assert (status, "not UTF-8" in log, scripted.received) == (1, True, [])
