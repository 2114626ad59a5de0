"""The NixlConnector's command lines, the transfer port, and the user's secret."""

import json
import socket
import stat

import pytest

from stoker import LLM
from stoker.args.resolve import resolve
from stoker.errors import StokerError, UsageError
from stoker.supervisor.transfer_port import open_transfer_port
from stoker.supervisor.transfer_secret import read_or_create_secret
from tests.support.kv_transfer import SECRET, nixl_flags
from tests.support.server import in_parallel

HOST, PORT = "VLLM_NIXL_SIDE_CHANNEL_HOST", "VLLM_NIXL_SIDE_CHANNEL_PORT"


@pytest.mark.parametrize(
    ("role", "sends", "receives"),
    [("kv_producer", True, False), ("kv_consumer", False, True), ("kv_both", True, True)],
)
def test_the_command_lines_of_the_recipes_are_accepted(role, sends, receives):
    extra = {"backends": ["UCX", "GDS"], "num_threads": 8, "enforce_handshake_compat": False}
    settings = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    text = json.dumps(settings | {"kv_connector_extra_config": extra})
    environ = {HOST: "prefill-1", PORT: "5557", "UCX_NET_DEVICES": "all"}
    config, notices, _ = resolve(["m", "--kv-transfer-config", text], environ)
    transfer = config.kv_store.transfer
    assert (transfer.sends, transfer.receives, transfer.offloads) == (sends, receives, False)
    assert (transfer.host, transfer.port) == ("prefill-1", 5557)
    assert bool(config.kv_store.memory_bytes) == sends
    assert any("backends, num_threads, enforce_handshake_compat" in each for each in notices)


def test_the_role_does_not_limit_the_tiers_that_flags_ask_for():
    store = resolve(["m", *nixl_flags("kv_consumer"), "--kv-offloading-size", "1"], {})[0].kv_store
    assert store.is_kv_producer
    assert (store.transfer.offloads, store.transfer.sends) == (True, False)


def test_the_variables_alone_turn_nothing_on():
    config, notices, _ = resolve(["m"], {PORT: "5557"})
    assert config.kv_store is None
    assert notices == [f"{PORT} has no effect without the NixlConnector."]


@pytest.mark.parametrize(
    ("environ", "words"),
    [({HOST: "0.0.0.0"}, "own address"), ({"STOKER_KV_TRANSFER_SECRET": "hunter2"}, "16 or more")],
)
def test_a_bad_variable_is_refused(environ, words):
    with pytest.raises(UsageError, match=words) as caught:
        resolve(["m", *nixl_flags("kv_both")], environ)
    assert "hunter2" not in str(caught.value)


def test_a_port_that_is_taken_names_its_variable():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environ = SECRET | {PORT: str(taken.getsockname()[1])}
        config = resolve(["m", *nixl_flags("kv_both")], environ).config
        with pytest.raises(StokerError, match=f"its own {PORT}"), open_transfer_port(config):
            pass


def test_the_python_api_refuses_the_connector(tiny):
    with pytest.raises(StokerError, match="only with `stoker serve`"):
        LLM(str(tiny()), kv_transfer_config={"kv_connector": "NixlConnector"})


def test_servers_that_start_together_get_one_private_secret(tmp_path):
    path = tmp_path / "state" / "secret"
    assert len(set(in_parallel(read_or_create_secret, [path] * 16))) == 1
    assert list(path.parent.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    secret = read_or_create_secret(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_or_create_secret(path) == secret


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.chmod(0o644), "open to others"),
        (lambda path: path.write_text(""), "damaged"),
        (lambda path: path.write_text(path.read_text().replace("-v1", "-v2")), "later version"),
    ],
)
def test_a_secret_that_cannot_be_trusted_stops_the_start(tmp_path, spoil, words):
    read_or_create_secret(path := tmp_path / "secret")
    spoil(path)
    with pytest.raises(StokerError, match=words):
        read_or_create_secret(path)
