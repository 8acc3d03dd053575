"""An OpenTelemetry span for each call, under the caller's `traceparent`."""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from sandyard_server.calls import Call, targets

_SERVER_FAULTS = {"INTERNAL", "UNAVAILABLE", "DATA_LOSS", "DEADLINE_EXCEEDED"}


class Traces:
    def __init__(self, endpoint: str) -> None:
        self._provider = TracerProvider(
            resource=Resource.create({"service.name": "sandyard"}), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=5)))
        self._tracer = self._provider.get_tracer("sandyard")
        self._propagator = TraceContextTextMapPropagator()

    def observe(self, call: Call) -> None:
        service, _, method = call.method.partition("/")
        attributes = {
            "rpc.system": "grpc",
            "rpc.service": f"sandyard.v1.{service}",
            "rpc.method": method,
            "sandyard.code": call.code,
            "sandyard.tenant": call.caller.tenant if call.caller else "",
            **{f"sandyard.{name}": value for name, value in targets(call).items()},
        }
        parent = self._propagator.extract(call.metadata)
        name = f"sandyard.v1.{call.method}"
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, attributes, start_time=call.start_ns)
        if call.code in _SERVER_FAULTS:
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()
