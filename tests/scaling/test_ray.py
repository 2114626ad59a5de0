"""The Ray executor, on a real cluster of two nodes."""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from tests.kv_store.test_serving import ask, wait_for_hit
from tests.support import nodes
from tests.support.faults import midstream, stream_all, varied_body
from tests.support.metrics import Scrape
from tests.support.server import Server, wait_until

BODIES = [varied_body(i, 250) for i in range(5)]
FLAGS = ("--max-model-len", 512, "--num-gpu-blocks-override", 512, "--stall-timeout", 5)

pytestmark = pytest.mark.full


@pytest.fixture
def cluster():
    if reason := nodes.unavailable_reason():
        pytest.skip(f"Ray contacts outside addresses, and no namespace can be made: {reason}")
    with ExitStack() as stack:
        # Short, as the paths of Ray's sockets begin with it.
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        head = nodes.Node(nodes.HOSTS[0], directory / "0", nodes.NEW_USER_NAMESPACE)
        stack.callback(head.kill)
        other = nodes.Node(nodes.HOSTS[1], directory / "1", (*head.enter_command(), "unshare"))
        stack.callback(other.kill)
        nodes.join(head, other)
        head.start_ray("--head --include-dashboard false", 1)
        other.start_ray(f"--address {nodes.HEAD}", 1)
        yield head, other, directory


def stream_through(server, fault):
    """Call `fault` while BODIES are streaming, and return their results."""
    with midstream(server, *BODIES) as streams:
        fault()
    return [stream.result() for stream in streams]


@pytest.mark.parametrize("layout", ["-tp 2", "-pp 2", "-dp 2 -ep"])
def test_one_model_across_both_nodes(tiny, cluster, layout):
    head, other, directory = cluster
    model = tiny("qwen3_moe")
    with Server(model, *FLAGS, *layout.split()) as here:
        expected = stream_all(here, BODIES)
    with nodes.ClusterServer(head, directory, model, *FLAGS, *layout.split()) as server:
        assert stream_all(server, BODIES) == expected
        for name in ("KILL", "STOP"):
            with server.recovering():
                assert stream_through(server, partial(other.signal_worker, name)) == expected
        assert f"on {other.host}) was killed by SIGKILL" in server.log
        assert f"on {other.host}) made no progress" in server.log
        assert "the KV cache is kept" in server.log


def test_ranks_on_both_nodes_sleep_and_an_update_is_refused(tiny, cluster):
    head, _, directory = cluster
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    with nodes.ClusterServer(head, directory, tiny(), *FLAGS, "-tp", 2, env=env) as server:
        expected = stream_all(server, BODIES)
        for path in "/start_weight_update", "/sleep?level=2":
            assert "--distributed-executor-backend ray" in server.post(path, {}).text
        assert server.ask("/sleep", {})["freed_bytes"] > 0
        server.ask("/wake_up", {})
        assert stream_all(server, BODIES) == expected


def test_ranks_on_both_nodes_use_the_store(tiny, cluster):
    head, _, directory = cluster
    flags = (*FLAGS, "-tp", 2, "--no-enable-prefix-caching", "--kv-offloading-size", 0.1)
    flags += ("--enable-prompt-tokens-details",)
    with nodes.ClusterServer(head, directory, tiny(), *flags) as server:
        wait_for_hit(server, ask(server)[0])


@pytest.mark.parametrize("fault", ["cut off", "killed"])
def test_a_node_is_lost_midstream(tiny, cluster, fault):
    head, other, directory = cluster
    lose = other.kill if fault == "killed" else partial(other.run, "ip link set veth1 down")
    with nodes.ClusterServer(head, directory, tiny(), *FLAGS, "-dp", 2) as server:
        expected = stream_all(server, BODIES)
        assert stream_through(server, lose) == expected
        assert Scrape(server)("stoker_requests_resumed_total") > 0
        wait_until(lambda: f"on {other.host}) was lost" in server.log)
        with server.recovering():
            head.start_ray(f"--address {nodes.HEAD}", 1)
        assert Scrape(server)("stoker_replicas_up") == 2
        assert stream_all(server, BODIES) == expected
