"""Pulls by the daemon, from a registry on loopback."""

import base64
import json
import secrets

import pytest

from harness import images
from harness.registry import Registry
from sandyard.errors import ImageError

pytestmark = pytest.mark.targets("docker")

#: The user `reader` with the password `open-sesame`.
HTPASSWD = "reader:$2b$04$abcdefghijklmnopqrstuuXcjcm5avyCiJoD2uS24xa2lb6fjMB3G\n"


@pytest.fixture(scope="module")
def registry(target, tmp_path_factory):
    with Registry(tmp_path_factory.mktemp("registry")) as started:
        target.daemon.forward(int(started.address.partition(":")[2]))
        yield started


def unique(text=None):
    """An image with a layer that the daemon cannot have yet."""
    return images.derive(images.busybox(), "unused:1", images.file("mark", text or secrets.token_hex(2000)))


def newest_layer(registry):
    blobs = (registry.folder / "data").glob("docker/registry/v2/blobs/sha256/*/*/data")
    return max(
        (blob for blob in blobs if blob.read_bytes()[:2] == b"\x1f\x8b"), key=lambda b: b.stat().st_mtime_ns
    )


def test_the_pull_policy_decides_when_a_tag_is_fetched(registry, create):
    name = registry.push(unique("one"), "team/moving:1")
    with pytest.raises(ImageError, match="never"):
        create(image=name, pull_policy="never")
    box = create(image=name)
    progress = [entry.event.message for entry in box.logs() if entry.event.kind == "progress"]
    assert (progress[0], progress[-1]) == (f"pulling {name}", f"pulled {name}")
    assert "layers" in progress[1]
    registry.push(unique("two"), "team/moving:1")
    assert create(image=name).read_file("/mark") == b"one"
    assert create(image=name, pull_policy="always").read_file("/mark") == b"two"


@pytest.mark.parametrize("fault", ["missing", "architecture", "corrupt"])
def test_a_bad_image_is_named_and_leaves_nothing(target, registry, yard, create, fault):
    name, cause = f"{registry.address}/team/{fault}:1", "manifest unknown"
    if fault == "architecture":
        registry.push(images.make("unused:1", images.busybox().layers, "s390x"), "team/architecture:1")
        cause = "is for linux/s390x"
    if fault == "corrupt":
        registry.push(unique(), "team/corrupt:1")
        blob = newest_layer(registry)
        blob.write_bytes(blob.read_bytes()[:-8] + bytes(8))
        cause = "verification failed"
    before = target.daemon.containers()
    with pytest.raises(ImageError, match=f"{name}.*{cause}"):
        create(image=name, labels={"fault": fault})
    assert len(target.daemon.containers()) == len(before)
    assert not yard.list(labels={"fault": fault})


def test_credentials_come_from_dockers_config_file(target, new_server, create, tmp_path):
    (tmp_path / "htpasswd").write_text(HTPASSWD)
    settings = {"auth": {"htpasswd": {"realm": "test", "path": str(tmp_path / "htpasswd")}}}
    config = tmp_path / "config.json"
    server = new_server({"providers": {"docker": {"credentials_file": config}}})
    with Registry(tmp_path, settings=settings, auth=("reader", "open-sesame")) as private:
        target.daemon.forward(int(private.address.partition(":")[2]))
        name = private.push(unique("private"), "team/private:1")

        def pull_with(password):
            login = base64.b64encode(f"reader:{password}".encode()).decode()
            config.write_text(json.dumps({"auths": {private.address: {"auth": login}}}))
            return create(on=server.client(), image=name)

        with pytest.raises(ImageError, match="unauthorized") as refused:
            pull_with("wrong-word")
        assert "wrong-word" not in str(refused.value) + server.log
        assert pull_with("open-sesame").read_file("/mark") == b"private"
