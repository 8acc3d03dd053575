import json
import os
from types import SimpleNamespace

import pytest

from harness import Server, wait_until
from harness.registry import free_port
from sandyard_conformance.registry import MockRegistry


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    """One server, two mock registries that it may use, and a listed port for a real one."""
    folder = tmp_path_factory.mktemp("images")
    with MockRegistry() as mock, MockRegistry() as other:
        real_port = free_port()
        listed = {
            address: {"plain_http": True}
            for address in (mock.address, other.address, f"127.0.0.1:{real_port}")
        }
        listed["mirrored.test"] = {"mirror": mock.address}
        settings = {
            "registries": listed,
            "default_registry": mock.address,
            "docker_config": folder / "config.json",
            "max_size_mib": 64,
        }
        env = {"PATH": f"{folder}:{os.environ['PATH']}"}
        with Server({"providers": {"local": {"images": settings}}}, env=env) as server:
            yield SimpleNamespace(server=server, mock=mock, other=other, real_port=real_port, folder=folder)


@pytest.fixture
def log_in(world):
    """Writes the server's Docker config.json."""
    return lambda **config: (world.folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def mock(world):
    return world.mock


@pytest.fixture
def layers_on_disk(world):
    return lambda: os.listdir(world.server.state_dir / "providers/local/images/layers")


@pytest.fixture
def admin(world, log_in, layers_on_disk):
    """A client. Afterwards a prune must leave nothing on disk, whatever the test did."""
    log_in()
    client = world.server.client()
    yield client
    for registry in (world.mock, world.other):
        registry.intercept = lambda request: None
        registry.requests.clear()
    for box in client.list():
        box.delete()
    client.images.prune()
    wait_until(lambda: not layers_on_disk())
