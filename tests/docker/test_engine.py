"""A sandbox's own Docker engine."""

import pytest

from harness import engine_image, images, wait_until
from sandyard import Unsupported

pytestmark = pytest.mark.targets("docker")


def test_no_engine_is_offered_unless_the_operator_enables_it(create):
    with pytest.raises(Unsupported, match="engine_image"):
        create(docker_engine=True)


def test_an_engine_that_does_not_work_is_not_claimed(target, new_server, create):
    target.daemon.load(images.busybox().archive)
    server = new_server({"providers": {"docker": {"engine_image": images.busybox().tag}}})
    with pytest.raises(Unsupported, match=r"docker_engine.*did not start.*rootless"):
        create(on=server.client(), docker_engine=True)


@pytest.mark.timeout(600)
def test_an_engine_runs_containers_within_the_sandboxs_policy(target, new_server, create, tmp_path):
    daemon = target.daemon
    daemon.import_root(engine_image.root_archive(), engine_image.NAME)
    server = new_server({"providers": {"docker": {"engine_image": engine_image.NAME}}})
    box = create(on=server.client(), image=engine_image.NAME, docker_engine=True, user="1234")
    volumes = {
        mount["Name"]
        for each in daemon.containers(f"sandyard.sandbox={box.id}")
        for mount in each["Mounts"]
        if mount["Type"] == "volume" and "guest" not in mount["Name"]
    }

    def run(script, **options):
        result = box.exec(script, **options)
        assert result.exit_code == 0, result.stderr
        return result.stdout.decode()

    assert "rootless" in run("docker info --format '{{.SecurityOptions}}'")
    assert run("docker ps -aq") == ""
    run("docker load", stdin=images.busybox().archive.read_bytes())
    busybox = images.busybox().tag
    assert run(f"echo hi >note; docker run --rm -v /workspace:/w {busybox} cat /w/note") == "hi\n"

    run(f"docker run -d -p 127.0.0.1:8080:80 -v /workspace:/w {busybox} httpd -f -h /w")
    fetch = [
        "bash",
        "-c",
        r"exec 3<>/dev/tcp/127.0.0.1/8080; printf 'GET /note HTTP/1.0\r\n\r\n' >&3; cat <&3",
    ]
    wait_until(lambda: box.exec(fetch).stdout.endswith(b"hi\n"))

    # The sidecar has the sandbox's network and no other, so its only way out is the proxy.
    (sidecar,) = [
        each for each in daemon.containers(f"sandyard.sandbox={box.id}") if "engine" in each["Names"][0]
    ]
    assert sidecar["HostConfig"]["NetworkMode"] == f"container:{box.info.provider_ref}"
    assert b"proxyconnect" in box.exec("docker pull registry.test/tool:1").stderr

    box.stop()
    assert {each["State"] for each in daemon.containers(f"sandyard.sandbox={box.id}")} == {"exited"}
    box.start()
    assert run(f"docker run --rm {busybox} echo again") == "again\n"

    daemon.api.post(f"/containers/{box.info.provider_ref}/kill").raise_for_status()
    wait_until(
        lambda: {each["State"] for each in daemon.containers(f"sandyard.sandbox={box.id}")} == {"exited"}
    )
    box.delete()
    assert not target.leftovers(server, box.id)
    assert volumes and not volumes & {each["Name"] for each in daemon.volumes()}
