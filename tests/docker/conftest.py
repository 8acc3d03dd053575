import contextlib

import pytest

from harness import Server, images, require, require_root
from harness.dockerd import Dockerd


@pytest.fixture
def own_daemon():
    """Starts a daemon that a test may stop or fill, with the BusyBox image in it."""
    require("dockerd")
    require_root()
    with contextlib.ExitStack() as stack:

        def start(**options):
            daemon = stack.enter_context(Dockerd(**options))
            daemon.load(images.busybox().archive)
            return daemon

        yield start


@pytest.fixture
def serve(own_daemon):
    """Starts a server for a daemon's address. Its reconciler is too slow to stand in for events."""
    with contextlib.ExitStack() as stack:

        def start(host, prefix=(), **options):
            docker = {"host": host, "default_image": images.busybox().tag, **options}
            providers = {"local": {"enabled": False}, "docker": docker}
            return stack.enter_context(
                Server({"providers": providers, "sandboxes": {"reconcile_seconds": 3600}}, prefix=prefix)
            )

        yield start


@pytest.fixture
def inspect(target):
    return lambda box: target.daemon.api.get(f"/containers/{box.info.provider_ref}/json").json()
