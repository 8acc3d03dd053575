"""Looks at a sandbox from inside, and at the protocol without the SDK's help."""

import contextlib
import secrets

import grpc

from sandyard.v1.process_pb2 import OUTPUT_STREAM_STDOUT
from sandyard.v1.sandbox_service_pb2_grpc import SandboxServiceStub


def shell(box, script, **options):
    """Returns the output of a script that must succeed."""
    result = box.exec(script, **options)
    assert result.exit_code == 0, result
    return result.stdout.decode()


def exists(box, path):
    return box.exec(["test", "-e", path]).exit_code == 0


def unique_sleep():
    """A long sleep that `count_processes` can tell from every other."""
    return f"sleep 9{secrets.randbelow(10**6):06}"


def count_processes(box, command_line):
    listing = shell(box, "for p in /proc/[0-9]*; do tr '\\0' ' ' <$p/cmdline; echo; done 2>/dev/null; true")
    return [line.strip() for line in listing.splitlines()].count(command_line)


@contextlib.contextmanager
def plain_stub(server):
    """A generated stub on a channel with gRPC's default options."""
    with grpc.insecure_channel(server.address) as channel:
        yield SandboxServiceStub(channel)


def stdout_of(replies):
    outputs = (reply.event.output for reply in replies)
    return b"".join(output.data for output in outputs if output.stream == OUTPUT_STREAM_STDOUT)


def log_text(box, **options):
    return b"".join(entry.output.data for entry in box.logs(**options))


def log_events(box):
    return [entry.event.kind for entry in box.logs() if entry.event.kind not in ("", "progress")]


def state(box):
    box.refresh()
    return box.state
