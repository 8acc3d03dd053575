"""What is claimed about the network, and the pods themselves, with the server dialling their addresses."""

import pytest

import sandyard
from harness import wait_until
from sandyard.v1 import network_pb2, provider_pb2
from sandyard_conformance.probes import shell

TOLERATION = {"key": "dedicated", "operator": "Equal", "value": "sandboxes", "effect": "NoSchedule"}


@pytest.fixture(scope="module")
def spaces(kube):
    return {name: kube.new_namespace(name) for name in ("enforced", "lax")}


@pytest.fixture(scope="module")
def yard(kube, serve, spaces):
    kube.post("/apis/node.k8s.io/v1/runtimeclasses", {"metadata": {"name": "plain"}, "handler": "runc"})
    placed = {
        "runtime_class": "plain",
        "node_selector": {"kubernetes.io/hostname": "node-2"},
        "tolerations": [TOLERATION],
        "pull_secrets": ["team"],
        "labels": {"team": "evals"},
        "max_pod_seconds": 7200,
    }
    providers = {
        "strict": (spaces["enforced"], placed),
        "lax": (spaces["lax"], {}),
        "trusted": (spaces["lax"], {"trusted_network": True}),
    }
    with serve(inside=True, **providers) as server:
        (client := server.client()).providers()
        yield client


@pytest.fixture(scope="module")
def confined(yard):
    return yard.create(provider="strict", cpus=0.5, memory_mib=32)


@pytest.fixture(scope="module")
def unconfined(yard):
    return yard.create(provider="trusted")


def reaches(kube, box, other):
    address = kube.pod_of(other)["status"]["podIP"]
    return box.exec(["/dev/sandyard/sandyard-guest", "reach", address, "7442"]).exit_code == 0


def test_a_cluster_that_ignores_policies_is_refused_unless_the_request_is_open(yard):
    for options in ({}, {"allow": ["files.test"]}):
        with pytest.raises(sandyard.Unsupported, match="does not enforce NetworkPolicy"):
            yard.create(provider="lax", **options)
    with yard.create(provider="lax", network="open") as box:
        assert box.info.enforced.network == network_pb2.NETWORK_MODE_OPEN


def test_a_trusted_network_runs_sandboxes_and_says_that_they_are_open(kube, yard, unconfined, confined):
    assert unconfined.info.enforced.network == network_pb2.NETWORK_MODE_OPEN
    assert provider_pb2.CAPABILITY_NO_NETWORK not in unconfined.info.enforced.capabilities
    assert reaches(kube, unconfined, confined)
    with pytest.raises(sandyard.Unsupported, match="no_network"):
        yard.create(provider="trusted", require=["no_network"])


def test_an_enforcing_cluster_cuts_a_sandbox_off(kube, spaces, confined, unconfined):
    assert confined.info.enforced.network == network_pb2.NETWORK_MODE_NONE
    assert not reaches(kube, confined, unconfined)
    assert [pod["metadata"]["labels"]["sandyard.sandbox"] for pod in kube.pods(spaces["enforced"])] == [
        confined.id
    ]


def test_a_policy_that_is_changed_or_deleted_comes_back(kube, spaces, confined):
    path = f"/apis/networking.k8s.io/v1/namespaces/{spaces['enforced']}/networkpolicies"
    (policy,) = kube.get(path)["items"]
    assert "egress" not in policy["spec"]
    assert policy["spec"]["ingress"] == [{"ports": [{"protocol": "TCP", "port": 7442}]}]
    own = f"{path}/{policy['metadata']['name']}"
    opened = policy | {"spec": policy["spec"] | {"egress": [{}]}}
    for change in (lambda: kube.api.put(own, json=opened), lambda: kube.api.delete(own)):
        change().raise_for_status()
        wait_until(lambda: [each["spec"] for each in kube.get(path)["items"]] == [policy["spec"]])


def test_a_pod_has_the_operators_settings_and_nothing_of_the_cluster(kube, yard, confined):
    pod = kube.pod_of(confined)
    spec = pod["spec"]
    assert (spec["nodeName"], spec["runtimeClassName"], spec["restartPolicy"]) == ("node-2", "plain", "Never")
    assert (spec["activeDeadlineSeconds"], spec["imagePullSecrets"]) == (7200, [{"name": "team"}])
    assert TOLERATION in spec["tolerations"] and pod["metadata"]["labels"]["team"] == "evals"
    assert spec["containers"][0]["resources"] == {
        "limits": {"cpu": "500m", "memory": "32Mi"},
        "requests": {"cpu": "10m", "memory": "32Mi"},
    }
    assert "KUBERNETES" not in shell(confined, "env")
    assert "serviceaccount" not in shell(confined, "cat /proc/mounts")
    assert "Seccomp:\t2" in shell(confined, "cat /proc/self/status")
    assert shell(confined, "stat -c %a /run/sandyard") == "755\n"
    with pytest.raises(sandyard.Unsupported, match="max_pod_seconds"):
        yard.create(provider="strict", ttl=7201)


def test_large_files_cross_the_pod_network(confined):
    content = bytes(range(256)) * (16 << 10)
    confined.write_file("large", content)
    assert confined.read_file("large") == content
