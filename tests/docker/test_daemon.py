"""Daemons that are down, restart, are pruned or have little room."""

import os
import re
import subprocess

import pytest

from harness import Server, images, require, require_root, wait_until
from sandyard import InvalidArgument, ResourceExhausted, Unsupported
from sandyard.errors import ProviderError
from sandyard.v1.sandbox_pb2 import END_REASON_LOST, SANDBOX_STATE_FAILED, SANDBOX_STATE_RUNNING
from sandyard_server.providers import ProviderContext
from sandyard_server.providers.docker import DockerProvider


@pytest.fixture
def disk(tmp_path):
    """Mounts a small file system."""
    require_root()
    folder = tmp_path / "disk"

    def mount(kind, size):
        require(f"mkfs.{kind}")
        folder.mkdir()
        (file := tmp_path / "disk.img").touch()
        os.truncate(file, size)
        subprocess.run([f"mkfs.{kind}", "-q", file], check=True, capture_output=True)
        subprocess.run(["mount", "-o", "loop", file, folder], check=True)
        return folder

    yield mount
    subprocess.run(["umount", "--recursive", "--lazy", folder], check=False)


def test_a_daemon_that_is_not_there_is_named(tmp_path):
    providers = {"local": {"enabled": False}, "docker": {"host": f"unix://{tmp_path}/none.sock"}}
    with Server({"providers": providers}) as server:
        with pytest.raises(ProviderError, match=r"cannot reach the Docker daemon at unix://.*none\.sock"):
            server.client().create()
        assert not server.client().list()


def test_sandboxes_fail_with_their_daemon_and_start_again(own_daemon, serve):
    daemon = own_daemon()
    server = serve(daemon.url)
    yard = server.client()
    box = yard.create()
    box.exec("echo kept >/workspace/a")
    daemon.stop()
    with pytest.raises(ProviderError, match="cannot reach the Docker daemon"):
        yard.create()
    daemon.start()
    wait_until(lambda: box.refresh().state == SANDBOX_STATE_FAILED)
    assert box.info.ending.reason == END_REASON_LOST
    box.start()
    assert box.exec("cat /workspace/a").stdout == b"kept\n"

    # The event stream is back too.
    daemon.api.post(f"/containers/{box.info.provider_ref}/kill").raise_for_status()
    wait_until(lambda: box.refresh().state == SANDBOX_STATE_FAILED)
    box.delete()

    # A prune takes the guest's volume while no sandbox uses it.
    assert daemon.api.post("/volumes/prune").json()["VolumesDeleted"]
    assert yard.create().exec("echo ok").stdout == b"ok\n"
    server.delete_everything()
    server.stop()
    assert (daemon.containers(), daemon.volumes(), len(daemon.images())) == ([], [], 1)


def test_a_relay_comes_back_after_a_live_restore(own_daemon, serve):
    daemon = own_daemon(remote=True, settings={"live-restore": True})
    box = serve(daemon.url).client().create()
    process = box.spawn("until [ -e /tmp/go ]; do sleep 0.1; done; echo done")
    daemon.restart()
    box.write_file("/tmp/go", b"")
    assert process.wait(60).stdout == b"done\n"
    assert box.refresh().state == SANDBOX_STATE_RUNNING


def test_a_daemon_is_reached_over_tls_with_a_client_certificate(own_daemon, serve, tmp_path):
    require("openssl")
    require("runsc")
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tmp_path / "ca.pem").symlink_to(certificate)
    daemon = own_daemon()
    files = {"tlskey": str(key), "tlscert": str(certificate), "tlscacert": str(certificate)}
    daemon.settings = {"hosts": [daemon.url, "tcp://127.0.0.1:2376"], "tlsverify": True, **files}
    daemon.restart()
    # gVisor makes the calls go through the relay, and so through TLS.
    server = serve("tcp://127.0.0.1:2376", prefix=daemon.enter, tls_dir=tmp_path, runtime="runsc")
    content = os.urandom(3 << 20)
    assert server.client().create().exec(["cat"], stdin=content).stdout == content


def test_a_restarted_server_adopts_its_own_containers_only(own_daemon, serve):
    daemon = own_daemon()
    server, neighbour = serve(daemon.url), serve(daemon.url)
    box, others = server.client().create(), neighbour.client().create()
    labels = daemon.containers(f"sandyard.sandbox={box.id}")[0]["Labels"]
    server.kill()
    # What a server that is killed during a snapshot, or just after it asked for a container, leaves.
    daemon.api.post(f"/containers/{box.info.provider_ref}/pause").raise_for_status()
    name = daemon.containers(f"sandyard.sandbox={box.id}")[0]["Names"][0].replace(box.id, "sb-orphan")
    orphan = {"Image": images.busybox().tag, "Labels": labels | {"sandyard.sandbox": "sb-orphan"}}
    daemon.api.post("/containers/create", params={"name": name}, json=orphan).raise_for_status()
    server.start()
    assert server.client().get(box.id).exec("echo ok").stdout == b"ok\n"
    wait_until(lambda: not daemon.containers("sandyard.sandbox=sb-orphan"))
    assert others.exec("echo ok").stdout == b"ok\n"


def test_a_disk_limit_is_claimed_where_it_holds(disk, own_daemon, serve):
    daemon = own_daemon(settings={"data-root": str(disk("btrfs", 512 << 20)), "storage-driver": "btrfs"})
    yard = serve(daemon.url).client()
    box = yard.create(disk_mib=16)
    result = box.exec("head -c 64000000 /dev/urandom >/workspace/big")
    assert result.exit_code != 0
    assert int(box.exec("wc -c </workspace/big").stdout) <= 16 << 20
    with pytest.raises(Unsupported, match="disk limit would not cover"):
        yard.create(disk_mib=16, read_only_root=True)


def test_a_full_disk_is_named_and_leaves_nothing(disk, own_daemon, serve):
    folder = disk("ext4", 64 << 20)
    daemon = own_daemon(settings={"data-root": str(folder)})
    yard = serve(daemon.url).client()
    with pytest.raises(Unsupported, match="disk_limit"):
        yard.create(disk_mib=16)
    with pytest.raises(OSError, match="No space"), open(folder / "filler", "wb", buffering=0) as filler:
        for _ in range(1 << 17):
            filler.write(bytes(1024))
    with pytest.raises(ResourceExhausted, match="disk is full"):
        yard.create()
    (folder / "filler").unlink()
    assert not daemon.containers()
    assert yard.create().exec("echo ok").stdout == b"ok\n"


def provider_with(folder, **options):
    return DockerProvider(ProviderContext("docker", "0123456789ab", folder, options, None, None, print))


@pytest.mark.targets("docker")
async def test_a_missing_runtime_is_named(target, tmp_path):
    provider = provider_with(tmp_path, host=target.daemon.url, runtime="kata")
    info = await provider.describe()
    await provider.close()
    assert not info.healthy
    assert re.search(r"no runtime kata; it has .*runc", info.problem)


@pytest.mark.parametrize(
    "option",
    [{"host": "ssh://builder"}, {"isolation": "strong"}, {"default_image": "An Image"}, {"runtme": "runsc"}],
)
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(InvalidArgument, match=f"providers.docker.{next(iter(option))}"):
        provider_with(tmp_path, **option)
