"""A receiver of OTLP traces on loopback, built on OpenTelemetry's own protocol definitions."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.server import wait_until

# Other tests fork this process, and gRPC's handlers for that can block.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"


class Receiver(service.TraceServiceServicer):
    """Keeps every span that it is sent. A server sends here with `flags` and `env`."""

    def __init__(self, protocol):
        self.spans = []
        self.resources = []
        self.headers = {}  # Of the last export.
        self.env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": protocol, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        self.endpoint = None

    @property
    def flags(self):
        return "--otlp-traces-endpoint", self.endpoint

    def Export(self, request, context):
        self.record(request, context.invocation_metadata())
        return messages.ExportTraceServiceResponse()

    def record(self, request, headers):
        self.headers = {name.lower(): value for name, value in headers}
        for batch in request.resource_spans:
            self.resources.append(attributes_of(batch.resource))
            self.spans += [span for scope in batch.scope_spans for span in scope.spans]

    def spans_of(self, trace_id):
        return [span for span in self.spans if span.trace_id.hex() == trace_id]

    def wait_for(self, trace_id):
        """Wait for the span of a trace, which must have no other."""
        (span,) = wait_until(lambda: self.spans_of(trace_id))
        return span


def attributes_of(message):
    """The attributes of a span, an event or a resource, as a dict."""
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes
    }


@contextmanager
def grpc_receiver():
    receiver = Receiver("grpc")
    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(receiver, server)
    receiver.endpoint = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield receiver
    finally:
        server.stop(None).wait()


@contextmanager
def http_receiver():
    receiver = Receiver("http/protobuf")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            assert self.path == "/v1/traces"
            request = messages.ExportTraceServiceRequest.FromString(body)
            receiver.record(request, self.headers.items())
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        receiver.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield receiver
        finally:
            server.shutdown()
