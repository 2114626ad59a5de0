"""Calls to the supervisor and its announcements, over real sockets to an API server that stalls."""

import os
import socket

import msgspec
import pytest

from stoker.errors import NotFound
from stoker.ipc.call_messages import Call, encode_payload
from stoker.ipc.channel import Channel
from stoker.ipc.control_messages import ToChild
from stoker.supervisor.announcer import Announcer
from stoker.supervisor.calls import CallServer
from stoker.supervisor.process import LocalProcess


class Value(msgspec.Struct):
    text: str


@pytest.fixture
def ends():
    """The supervisor's handle on an API server, and that server's channel."""
    ours, theirs = socket.socketpair()
    process, channel = LocalProcess("API server", ours), Channel(theirs, ToChild)
    yield process, channel
    process.close()
    channel.close()


def test_a_stalled_api_server_gets_only_the_latest_value(ends):
    process, channel = ends
    announcer = Announcer()
    subscriber = announcer.subscribe(process)
    for index in range(1000):
        announcer.announce(Value(f"{index} " * 5000), "key", os.open(os.devnull, os.O_RDONLY))
        announcer.send_pending()
    waiting = announcer.wait_until_applied(Value, "key")
    for first_word in "0", "999":
        next(waiting)
        (message,) = channel.receive_pending()
        assert msgspec.msgpack.decode(message.payload)["text"].split()[0] == first_word
        os.close(channel.take_fd())
        subscriber.unconfirmed = None
        announcer.send_pending()
    assert list(waiting) == []
    announcer.remove(Value, "key")


def test_replies_wait_for_a_stalled_api_server_and_carry_errors(ends):
    process, channel = ends

    def refuse(request, fd):
        yield
        raise NotFound(request.text)

    calls = CallServer()
    calls.register(Value, refuse)
    for index in range(1000):
        calls.start(process, Call(index, "Value", encode_payload(Value("x" * 1000)), False))
    calls.advance()
    replies = []
    while len(replies) < 1000:
        calls.advance()
        replies += channel.receive_pending()
    assert sorted(reply.call_id for reply in replies) == list(range(1000))
    assert {(reply.status, reply.error) for reply in replies} == {(404, "x" * 1000)}
