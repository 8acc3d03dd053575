"""The image, run by Compose and by the Helm chart."""

import base64
import contextlib
import json
import os
import subprocess

import pytest
import yaml

import sandyard
from harness import REPOSITORY, dockerd, images, require, require_root, server_image, wait_until
from harness.bridges import Bridge
from harness.cluster import API_PORT
from sandyard.v1 import network_pb2
from sandyard_conformance.probes import shell

CHART = REPOSITORY / "deploy/helm/sandyard"
TOKEN = "a-token-for-this-test"

pytestmark = pytest.mark.timeout(900)


def run(program, *arguments, env=None, fails=False):
    command = [require(program), *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stderr if fails else done.stdout


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    require_root()
    require("dockerd")
    with dockerd.Dockerd() as own:
        server_image.build(own, tmp_path_factory.mktemp("context"))
        yield own


def test_compose_runs_the_image_and_its_sandboxes_outlive_the_container(daemon):
    daemon.load(images.busybox().archive)
    env = {
        "DOCKER_HOST": daemon.url,
        "DOCKER_SOCKET": str(daemon.socket),
        "DOCKER_GROUP": str(daemon.socket.stat().st_gid),
        "SANDYARD_IMAGE": server_image.TAG,
        "SANDYARD_TOKEN": TOKEN,
        "SANDBOX_IMAGE": images.busybox().tag,
    }

    def compose(*arguments):
        return run(
            "docker-compose", "--file", REPOSITORY / "deploy/compose/compose.yaml", *arguments, env=env
        )

    compose("up", "--no-build", "--wait")
    assert compose("exec", "-T", "server", "id", "-un") == "sandyard\n"
    network = int(daemon.enter[1].removeprefix("--target="))
    with contextlib.closing(Bridge(None, network, ("127.0.0.1", 7443))) as port:
        with sandyard.Client(f"127.0.0.1:{port.port}") as stranger, pytest.raises(sandyard.Unauthenticated):
            stranger.list()
        with sandyard.Client(f"127.0.0.1:{port.port}", TOKEN) as yard:
            shell(yard.create(name="kept"), "echo kept >file")
        compose("up", "--no-build", "--detach", "--force-recreate")
        wait_until(lambda: "listening" in compose("logs"), 120)
        with sandyard.Client(f"127.0.0.1:{port.port}", TOKEN) as yard:
            assert shell(yard.get("kept"), "cat file") == "kept\n"


def test_the_health_check_fails_without_a_server(daemon):
    command = ["run", "--rm", "--network=none", "--entrypoint=sandyard-health", server_image.TAG]
    assert "sandyard.sock" in run("docker", "--host", daemon.url, *command, fails=True)


def test_the_chart_installs_and_its_server_runs_a_command_and_an_agent(kube, daemon, tmp_path):
    node, home = kube.nodes[0], kube.new_namespace("server")
    server_image.docker(daemon, "save", "--output", tmp_path / "image.tar", server_image.TAG)
    node.load(tmp_path / "image.tar")
    (tmp_path / "image.tar").unlink()
    (state := kube.root / "volume").mkdir()
    os.chown(state, 10001, 10001)
    volume = {
        "capacity": {"storage": "20Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": str(state)},
    }
    kube.post("/api/v1/persistentvolumes", {"metadata": {"name": "state"}, "spec": volume})
    on_node = {"kubernetes.io/hostname": node.name}
    provider = {"default_image": images.debian().tag, "node_selector": on_node, "allow_unlisted": False}
    kube.load(images.debian())
    values = {
        "image": server_image.TAG,
        "insecure": True,
        "nodeSelector": on_node,
        "sandboxes": {"namespace": f"enforced-{home}"},
        "config": {"providers": {"kubernetes": provider | {"start_seconds": 200}}},
        # This cluster has no kube-proxy, so the API server's Service leads nowhere.
        "env": [
            {"name": "KUBERNETES_SERVICE_HOST", "value": node.address},
            {"name": "KUBERNETES_SERVICE_PORT", "value": str(API_PORT)},
        ],
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    release = ["yard", CHART, "--namespace", home, "--values", tmp_path / "values.json"]
    env = {"KUBECONFIG": str(kube.kubeconfig), "HOME": str(tmp_path)}

    def token():
        return base64.b64decode(kube.get(f"/api/v1/namespaces/{home}/secrets/yard")["data"]["token"]).decode()

    def ready():
        for pod in kube.pods(home):
            for status in pod["status"].get("containerStatuses", []):
                log = f"/api/v1/namespaces/{home}/pods/{pod['metadata']['name']}/log"
                assert not status["restartCount"], kube.api.get(log).text
                return status["ready"]
        return False

    run("helm", "install", *release, env=env)
    try:
        wait_until(ready, 240, "the server's pod")
        entrance = kube.new_entrance((kube.pods(home)[0]["status"]["podIP"], 7443))
        with sandyard.Client(f"127.0.0.1:{entrance.port}", first := token()) as yard:
            with yard.create() as box:
                assert shell(box, "echo hello") == "hello\n"
                assert box.info.enforced.network == network_pb2.NETWORK_MODE_NONE
                assert kube.pod_of(box)["spec"]["initContainers"][0]["image"] == server_image.TAG
            with yard.agents.deploy(REPOSITORY / "examples/agents/hello") as agent:
                assert "Hello" in agent.send("one two three").text
        run("helm", "upgrade", *release, env=env)
        assert token() == first
    finally:
        run("helm", "uninstall", "yard", "--namespace", home, env=env)
    assert (state / "state").is_dir()
    assert kube.get(f"/api/v1/namespaces/{home}/persistentvolumeclaims/yard")["status"]["phase"] == "Bound"


def test_with_tls_the_chart_probes_over_the_servers_own_socket():
    rendered = run("helm", "template", "yard", CHART, "--set", "image=server:1,tlsSecret=certificate")
    objects = {each["kind"]: each for each in yaml.safe_load_all(rendered)}
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["livenessProbe"]["exec"] == {"command": ["sandyard-health"]}
    assert "insecure" not in objects["ConfigMap"]["data"]["config.toml"]
    assert [rule["resources"] for rule in objects["Role"]["rules"]] == [["pods"], ["networkpolicies"]]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("insecure=true", "set `image`"),
        ("image=server:1", "set `tlsSecret`"),
        ("image=server:1,insecure=true,replicas=2", "replicas"),
        ("image=server:1,insecure=true,sandboxes.namespace=home", "must differ"),
    ],
)
def test_the_chart_names_a_wrong_value(values, named):
    assert named in run("helm", "template", "yard", CHART, "--namespace=home", "--set", values, fails=True)
