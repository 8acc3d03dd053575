"""Prometheus metrics. The page is served from a thread, and only when the operator names an address."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sandyard.errors import InvalidArgument
from sandyard.v1.process_pb2 import ProcessResult
from sandyard.v1.sandbox_pb2 import EndReason, Sandbox, SandboxState
from sandyard_server.calls import Call
from sandyard_server.enums import word
from sandyard_server.operations.pools import Pools
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.sandboxes.roster import ENDED

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)
_COMMAND_METHODS = ("/Exec", "/ExecInteractive", "/Run")


class Metrics(Collector):
    def __init__(self, sandboxes: Sandboxes, pools: Pools, egress: Mapping[str, int]) -> None:
        self._sandboxes = sandboxes
        self._pools = pools
        self._egress = egress
        self._registry = registry = CollectorRegistry()
        self._calls = Counter("sandyard_calls", "Calls that ended.", ["method", "code"], registry=registry)
        self._call_seconds = Histogram(
            "sandyard_call_seconds", "How long calls took.", ["method"], buckets=_BUCKETS, registry=registry
        )
        self._commands = Histogram(
            "sandyard_command_seconds",
            "Commands that their caller followed to the end.",
            ["outcome"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._endings = Counter(
            "sandyard_sandbox_endings",
            "Stops, failures and deletes.",
            ["provider", "state", "reason"],
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def serve(self, address: str) -> Callable[[], None]:
        """Returns the function that stops serving, which blocks."""
        host, _, port = address.rpartition(":")
        try:
            server, _ = start_http_server(int(port), host.strip("[]") or "0.0.0.0", self._registry)
        except (OSError, ValueError, OverflowError) as error:
            raise InvalidArgument.at("metrics.listen", f"cannot listen on `{address}`: {error}") from None
        return server.shutdown

    def observe(self, call: Call) -> None:
        self._calls.labels(call.method, call.code).inc()
        self._call_seconds.labels(call.method).observe((time.time_ns() - call.start_ns) / 1e9)
        if call.reply is not None and call.method.endswith(_COMMAND_METHODS):
            result: ProcessResult = getattr(call.reply, "event", call.reply).result  # type: ignore[union-attr]
            if outcome := result.WhichOneof("outcome"):
                label = (
                    "timed_out" if result.timed_out else "out_of_memory" if result.out_of_memory else outcome
                )
                self._commands.labels(label).observe(result.duration.ToNanoseconds() / 1e9)

    def observe_change(self, before: Sandbox, after: Sandbox) -> None:
        if after.state != before.state and after.state in ENDED:
            state, reason = word(SandboxState, after.state), word(EndReason, after.ending.reason)
            self._endings.labels(after.provider, state, reason).inc()

    def collect(self) -> Iterator[Metric]:
        sandboxes = GaugeMetricFamily(
            "sandyard_sandboxes", "Sandboxes that exist.", labels=["provider", "state"]
        )
        states = Tally(
            (entry.sandbox.provider, "warm" if entry.warm else word(SandboxState, entry.state))
            for entry in self._sandboxes.roster
        )
        for labels, count in states.items():
            sandboxes.add_metric(labels, count)
        size = GaugeMetricFamily("sandyard_pool_size", "Warm sandboxes wanted.", labels=["tenant", "profile"])
        ready = GaugeMetricFamily(
            "sandyard_pool_ready", "Warm sandboxes waiting.", labels=["tenant", "profile"]
        )
        for pool in self._pools.describe():
            size.add_metric([pool.tenant, pool.profile], pool.size)
            ready.add_metric([pool.tenant, pool.profile], pool.ready)
        egress = CounterMetricFamily(
            "sandyard_egress_connections", "Attempts to connect out.", labels=["result"]
        )
        for result, count in dict(self._egress).items():
            egress.add_metric([result], count)
        yield from (sandboxes, size, ready, egress)
