"""A field that is malformed or past its limit is named."""

import grpc
import pytest
from google.protobuf.json_format import ParseDict

import sandyard
from sandyard.v1 import sandbox_service_pb2 as service

TRUE = {"argv": ["true"]}


@pytest.mark.parametrize(
    ("method", "fields", "named"),
    [
        ("CreateSandbox", {"spec": {"name": "a b"}}, "spec.name"),
        ("CreateSandbox", {"spec": {"name": "sb-1"}}, "spec.name"),
        ("CreateSandbox", {"spec": {"labels": {str(n): "" for n in range(65)}}}, "spec.labels"),
        ("CreateSandbox", {"spec": {"env": {"A=B": "c"}}}, "spec.env"),
        ("CreateSandbox", {"spec": {"env": {"A": "\0"}}}, "spec.env[A]"),
        ("CreateSandbox", {"spec": {"user": "a:b:c"}}, "spec.user"),
        ("CreateSandbox", {"spec": {"user": "4294967295"}}, "spec.user"),
        ("CreateSandbox", {"spec": {"cwd": "relative"}}, "spec.cwd"),
        ("CreateSandbox", {"spec": {"limits": {"memory_mib": 0}}}, "spec.limits.memory_mib"),
        ("CreateSandbox", {"spec": {"limits": {"cpus": "NaN"}}}, "spec.limits.cpus"),
        ("CreateSandbox", {"spec": {"ttl": "-1s"}}, "spec.ttl"),
        ("CreateSandbox", {"spec": {"idle_action": 9}}, "spec.idle_action"),
        ("CreateSandbox", {"spec": {"provider": "nope"}}, "spec.provider"),
        ("CreateSandbox", {"spec": {"profile": "nope"}}, "spec.profile"),
        ("CreateSandbox", {"spec": {"main": {}}}, "spec.main"),
        ("CreateSandbox", {"request_id": "x" * 129}, "request_id"),
        ("GetSandbox", {}, "sandbox"),
        ("ListSandboxes", {"page_size": 1001}, "page_size"),
        ("ListSandboxes", {"page_token": "٣"}, "page_token"),
        ("UpdateSandbox", {"sandbox": "s", "ttl": "0s"}, "ttl"),
        ("StopSandbox", {"sandbox": "s", "grace": "601s"}, "grace"),
        ("Run", {}, "command"),
        ("Run", {"command": {**TRUE, "shell": "true"}}, "command"),
        ("Run", {"command": {"argv": ["x" * 131072]}}, "command.argv"),
        ("Run", {"command": {**TRUE, "terminal": {"rows": 70000}}}, "command.terminal.rows"),
        ("Run", {"command": TRUE, "process_id": "../x"}, "process_id"),
        ("Run", {"command": TRUE, "process_id": "main"}, "process_id"),
        ("Run", {"command": TRUE, "max_output_bytes": 2_000_001}, "max_output_bytes"),
        ("SignalProcess", {"sandbox": "s", "process_id": "p", "signal": 65}, "signal"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_field_is_named_and_nothing_is_made(yard, method, fields, named):
    before = yard.count()
    request = ParseDict(fields, getattr(service, f"{method}Request")())
    with pytest.raises(sandyard.InvalidArgument) as error:
        yard.rpc.call(getattr(yard.rpc.sandboxes, method), request)
    assert error.value.details["field"] == named and error.value.message.startswith(named)
    assert yard.count() == before


def test_bytes_that_are_no_message_are_bad_input(server):
    with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as error:
        channel.unary_unary("/sandyard.v1.SandboxService/GetSandbox")(b"\x0a\x02\xff\xfe")
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_command_of_megabytes_runs(box):
    arguments = ["x" * 131_071] * 10
    env = {f"V{n}": "y" * 130_000 for n in range(4)}
    result = box.exec(
        ["sh", "-c", "echo $# ${#1} ${#V3}; wc -c", "sh", *arguments], env=env, stdin=bytes(3 << 20)
    )
    assert result.stdout.split() == [b"10", b"131071", b"130000", b"3145728"]
