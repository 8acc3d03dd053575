"""Fixtures and helpers for sandboxes that have the tests' own internet."""

import contextlib

import pytest

from sandyard_conformance.internet import Internet
from sandyard_conformance.waiting import wait_until


@pytest.fixture(scope="session")
def internet(_once):
    return _once(Internet, lambda stack: stack.enter_context(Internet()))


@pytest.fixture(scope="session")
def online_server(target, internet, _once):
    def make(stack):
        server = stack.enter_context(target.new_server(internet.config()))
        target.prepare(server)
        return server

    return _once((target, "online server"), make)


@pytest.fixture(scope="session")
def online_yard(online_server, _once):
    return _once((online_server, "client"), lambda _: online_server.client())


@pytest.fixture
def online(target, online_yard):
    """Like `create`, on the server that has the internet."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(
            online_yard.create(**{"provider": target.provider, **target.create_options, **options})
        )


@pytest.fixture
def site(internet):
    """Starts sites, which go when the test ends."""
    internet.resolver.asked.clear()
    with contextlib.ExitStack() as stack:
        yield lambda host, **options: stack.enter_context(internet.site(host, **options))


def curl(box, *arguments):
    """Runs under a shell, so that arguments can hold variables."""
    return box.exec(f"curl -sS --fail-with-body --max-time 100 {' '.join(arguments)}")


def output(result):
    assert result.exit_code == 0, (result.stdout[-2000:], result.stderr[-2000:])
    return result.stdout.decode()


def logged(box, kind, text):
    def found():
        return [e.event.message for e in box.logs() if e.event.kind == kind and text in e.event.message]

    return wait_until(found, what=f"{kind} with {text!r} in the log")


def read_until(chunks, text):
    """Reads a process's output up to `text`."""
    seen = b""
    while text not in seen:
        seen += next(chunks).data
    return seen


def serve_inside(box, script, port):
    """Starts a Python server in the sandbox, which prints `ready` when it listens."""
    process = box.spawn(["python3", "-u", "-c", script, str(port)])
    read_until(iter(process), b"ready")
    return process
