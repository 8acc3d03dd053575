"""Metrics, traces and the reaper's dry run."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

import sandyard
from harness import wait_until
from harness.admin import admin
from sandyard.v1.sandbox_service_pb2 import CreateSandboxRequest
from sandyard_conformance.probes import plain_stub


def test_metrics_cover_calls_sandboxes_commands_egress_and_pools(new_server):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    server = new_server(
        {"metrics": {"listen": address}, "profiles": {"p": {"cwd": "/tmp"}}, "pools": {"p": {"size": 1}}}
    )
    yard = server.client()
    box = yard.create(allow=["allowed.test"])
    box.exec("sleep 300", timeout=0.1)
    box.run_python("import urllib.request; urllib.request.urlopen('http://denied.test')")
    yard.create().delete()
    with pytest.raises(sandyard.NotFound):
        yard.get("absent")

    def missing():
        families = text_string_to_metric_families(
            httpx.get(f"http://{address}/metrics", trust_env=False).text
        )
        samples = {
            (s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples
        }
        return [key for key in expected if samples.get(key) != 1]

    expected = [
        ("sandyard_calls_total", "NOT_FOUND", "SandboxService/GetSandbox"),
        ("sandyard_call_seconds_count", "SandboxService/DeleteSandbox"),
        ("sandyard_command_seconds_count", "timed_out"),
        ("sandyard_command_seconds_count", "exited"),
        ("sandyard_sandboxes", "local", "running"),
        ("sandyard_sandbox_endings_total", "deleted", "deleted", "local"),
        ("sandyard_egress_connections_total", "denied"),
        ("sandyard_pool_ready", "default", "p"),
    ]
    wait_until(lambda: expected[-1] not in missing())
    assert missing() == []


def test_a_trace_continues_the_callers(new_server):
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            spans.extend(
                span for part in export.resource_spans for scope in part.scope_spans for span in scope.spans
            )
            self.send_response(200)
            self.end_headers()

    trace, parent = "ab" * 16, "cd" * 8
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        server = new_server({"traces": {"endpoint": f"http://127.0.0.1:{collector.server_port}/v1/traces"}})
        with plain_stub(server) as stub:
            made = stub.CreateSandbox(
                CreateSandboxRequest(), metadata=[("traceparent", f"00-{trace}-{parent}-01")]
            )
        server.stop()
        collector.shutdown()
    del server.config["traces"]
    (span,) = spans
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (trace, parent)
    assert span.name == "sandyard.v1.SandboxService/CreateSandbox"
    assert {pair.key: pair.value.string_value for pair in span.attributes}[
        "sandyard.sandbox"
    ] == made.sandbox.id


def test_a_dry_run_shows_what_would_go_and_changes_nothing(new_server):
    yard = new_server({"sandboxes": {"retention_seconds": 500}}).client()
    short, idle, gone, _ = yard.create(ttl=300), yard.create(idle_timeout=300), yard.create(), yard.create()
    gone.delete()
    assert not admin(yard, "PreviewReap").items
    items = admin(yard, "PreviewReap", within={"seconds": 600}).items
    assert [(item.kind, item.id) for item in items] == [
        ("sandbox", short.id),
        ("sandbox", idle.id),
        ("record", gone.id),
    ]
    assert yard.count(states=["running"]) == 3


def test_a_pool_outlasts_a_killed_server_and_leaves_nothing_when_removed(new_server):
    server = new_server({"profiles": {"p": {}, "mounted": {"workspace": {}}}})
    folders = server.state_dir / "providers" / "local" / "sandboxes"
    admin(server.client(), "SetPool", profile="p", size=3)
    wait_until(lambda: admin(server.client(), "ListPools").pools[0].ready == 3)
    yard = server.restart().client()
    wait_until(lambda: admin(yard, "ListPools").pools[0].ready == 3 == len(list(folders.iterdir())))
    admin(yard, "SetPool", profile="p", size=0)
    wait_until(lambda: not list(folders.iterdir()))
    assert yard.count(states=["deleted"]) == 0
    with pytest.raises(sandyard.InvalidArgument, match="cannot be pooled"):
        admin(yard, "SetPool", profile="mounted", size=1)
