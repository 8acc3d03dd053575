import contextlib

import pytest

from harness import images
from local.hosts import KINDS, start_host


@pytest.fixture(scope="package", params=KINDS)
def host(request):
    with start_host(request.param) as started:
        yield started


@pytest.fixture
def make(host):
    """Creates sandboxes on `host`, which go when the test ends."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(host.yard.create(**options))


@pytest.fixture
def load(host):
    """Gives `host` an image made of BusyBox and these members, and returns its name."""

    def add(name, *members, **config):
        image = images.derive(images.busybox(), f"sandyard.test/{name}:1", *members, **config)
        host.yard.images.load(image.archive)
        return image.tag

    return add
