"""The flags of KV cache events and of tracing."""

import json
import shlex
import sys

import pytest

from stoker.config import TracingConfig, ZmqEndpoint
from tests.args.command_lines import config_of, error_of, notices_of

HTTP = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}


def events_line(**keys):
    return (
        f"m --kv-events-config {shlex.quote(json.dumps({'enable_kv_cache_events': True} | keys))}"
    )


@pytest.mark.parametrize(
    ("endpoint", "flags", "address", "binds"),
    [
        (None, "", "tcp://127.0.0.1:5557", True),
        (None, "--host 0.0.0.0", "tcp://0.0.0.0:5557", True),
        (None, "--host ::", "tcp://[::]:5557", True),
        ("tcp://*:6000", "", "tcp://*:6000", True),
        ("tcp://127.0.0.1:0", "", "tcp://127.0.0.1:*", True),
        ("ipc:///run/events", "", "ipc:///run/events", True),
        ("tcp://router.example:5557", "", "tcp://router.example:5557", False),
    ],
)
def test_where_events_go(endpoint, flags, address, binds):
    config = config_of(f"{events_line(endpoint=endpoint)} {flags}").kv_events
    assert config.endpoints == ((ZmqEndpoint(address, binds), None),)


def test_each_replica_adds_its_index_to_the_ports():
    line = events_line(endpoint="tcp://*:5557", replay_endpoint="tcp://*:5600")
    endpoints = config_of(f"{line} -dp 2").kv_events.endpoints
    addresses = [each.address for pair in endpoints for each in pair]
    assert addresses == ["tcp://*:5557", "tcp://*:5600", "tcp://*:5558", "tcp://*:5601"]


@pytest.mark.parametrize("keys", [{"publisher": "null"}, {"enable_kv_cache_events": False}])
def test_settings_that_publish_nothing_draw_a_notice(keys):
    line = events_line(topic="kv", **keys)
    assert config_of(line).kv_events is None
    assert "publishes nothing" in notices_of(line)[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"endpont": "tcp://*:1"}, "endpoint"),
        ({"publisher": "kafka"}, "publisher"),
        ({"hwm": -1}, "hwm"),
        ({"endpoint": "inproc://events"}, "tcp://*:PORT"),
        ({"endpoint": "tcp://*:65535"}, "65536"),
        ({"endpoint": "ipc:///run/events"}, "replicas cannot share"),
        ({"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5558"}, "2 or more apart"),
    ],
)
def test_bad_settings_of_events(keys, message):
    assert message in error_of(f"{events_line(**keys)} -dp 2")


def test_where_traces_go():
    line = "m --otlp-traces-endpoint"
    assert config_of("m", OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="http/json").tracing is None
    assert config_of(f"{line} a:4317").tracing == TracingConfig(endpoint="a:4317", protocol="grpc")
    assert config_of(f"{line} http://a:1", **HTTP).tracing.endpoint == "http://a:1/v1/traces"
    assert config_of(f"{line} http://a:1/b", **HTTP).tracing.endpoint == "http://a:1/b"


@pytest.mark.parametrize(
    ("endpoint", "environ", "message"),
    [
        ("http://a:4318/v1/traces", {}, "PROTOCOL=http/protobuf"),
        ("a:4318", HTTP, "http://HOST:4318/v1/traces"),
        ("a:port", {}, "grpc://HOST:4317"),
        ("https://me:s3cr3t@a", HTTP, "OTEL_EXPORTER_OTLP_TRACES_HEADERS"),
        ("a:1", {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/json"}, "grpc or http/protobuf"),
    ],
)
def test_bad_settings_of_traces(endpoint, environ, message):
    error = error_of(f"m --otlp-traces-endpoint {endpoint}", **environ)
    assert message in error
    assert "s3cr3t" not in error


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [("zmq", events_line(), "events"), ("opentelemetry.sdk", "m --otlp-traces-endpoint a", "otel")],
)
def test_a_missing_extra_is_named(monkeypatch, module, line, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'stoker[{extra}]'" in error_of(line)
