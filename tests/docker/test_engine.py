"""A sandbox's own Docker engine."""

import pytest

from harness import engine_image, images, wait_until
from sandyard import Unsupported
from sandyard_conformance.internet import Internet
from sandyard_conformance.online import logged, output

pytestmark = pytest.mark.targets("docker")


def test_no_engine_is_offered_unless_the_operator_enables_it(create):
    with pytest.raises(Unsupported, match="engine_image"):
        create(docker_engine=True)


def test_an_engine_that_does_not_work_is_not_claimed(target, new_server, create):
    target.daemon.load(images.busybox().archive)
    server = new_server({"providers": {"docker": {"engine_image": images.busybox().tag}}})
    with pytest.raises(Unsupported, match=r"docker_engine.*did not start.*rootless"):
        create(on=server.client(), docker_engine=True)


@pytest.fixture
def internet():
    with Internet() as started:
        yield started


@pytest.mark.timeout(600)
def test_an_engine_runs_containers_within_the_sandboxs_policy(target, new_server, create, internet):
    daemon, busybox = target.daemon, images.busybox().tag
    allowed = internet.enter_context(internet.site("allowed.test", tls=False))
    denied = internet.enter_context(internet.site("denied.test", tls=False))
    daemon.import_root(engine_image.root_archive(), engine_image.NAME)
    server = new_server(internet.config() | {"providers": {"docker": {"engine_image": engine_image.NAME}}})
    options = {"image": engine_image.NAME, "user": "1234", "allow": [allowed.authority]}
    box = create(on=server.client(), docker_engine=True, **options)

    def run(script, **options):
        return output(box.exec(script, **options))

    def containers():
        return daemon.containers(f"sandyard.sandbox={box.id}")

    assert "rootless" in run("docker info --format '{{.SecurityOptions}}'")
    assert run("docker ps -aq") == ""
    run("docker load", stdin=images.busybox().archive.read_bytes())
    assert run(f"echo hi >note; docker run --rm -v /workspace:/w {busybox} cat /w/note") == "hi\n"

    run(f"docker run -d -p 127.0.0.1:8080:80 -v /workspace:/w {busybox} httpd -f -h /w")
    fetch = r"exec 3<>/dev/tcp/127.0.0.1/8080; printf 'GET /note HTTP/1.0\r\n\r\n' >&3; cat <&3"
    wait_until(lambda: box.exec(["bash", "-c", fetch]).stdout.endswith(b"hi\n"))

    # The sidecar has the sandbox's network and no other, so its only way out is the proxy.
    assert {each["HostConfig"]["NetworkMode"] for each in containers()} == {
        "none",
        f"container:{box.info.provider_ref}",
    }
    wget = f"docker run --rm -e http_proxy=http://10.0.2.2:61128 {busybox} wget -qO-"
    assert run(f"{wget} {allowed.url}/") == allowed.text
    assert box.exec(f"{wget} {denied.url}/").exit_code != 0
    assert box.exec("docker pull registry.test/tool:1").exit_code != 0
    assert logged(box, "egress_denied", "registry.test")
    assert denied.connections == 0

    box.stop()
    assert [each["State"] for each in containers()] == ["exited"] * 2
    box.start()
    assert run(f"docker run --rm {busybox} echo again") == "again\n"

    daemon.api.post(f"/containers/{box.info.provider_ref}/kill").raise_for_status()
    wait_until(lambda: [each["State"] for each in containers()] == ["exited"] * 2)
    volumes = {mount.get("Name") for each in containers() for mount in each["Mounts"]}
    box.delete()
    assert not target.leftovers(server, box.id)
    (guest,) = volumes & {each["Name"] for each in daemon.volumes()}
    assert guest.startswith("sandyard-guest-")
