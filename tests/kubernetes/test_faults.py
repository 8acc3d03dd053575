"""Pods that cannot start or that end, and a cluster that breaks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import sandyard
from harness import images, wait_until
from sandyard.v1 import sandbox_pb2 as pb
from sandyard_conformance.probes import shell, state, unique_sleep


@pytest.fixture(scope="module")
def namespace(kube):
    return kube.new_namespace("faults")


@pytest.fixture(scope="module")
def server(serve, namespace):
    usual = {"trusted_network": True, "schedule_seconds": 1, "request_memory_mib": 1 << 23}
    hasty = {"trusted_network": True, "node_lost_seconds": 0}
    with serve(inside=True, usual=(namespace, usual), hasty=(namespace, hasty)) as running:
        yield running


@pytest.fixture
def yard(kube, server, namespace):
    """Every test must end with no pod leaked."""
    yield server.client()
    server.delete_everything()
    wait_until(lambda: not kube.pods(namespace), what="every pod to go")


def reason_of(box):
    wait_until(lambda: state(box) == "failed", 180)
    return box.info.ending.reason


@pytest.mark.parametrize(
    ("options", "error", "text", "reason"),
    [
        (
            {"memory_mib": 1 << 23},
            sandyard.ResourceExhausted,
            "Insufficient memory",
            pb.END_REASON_UNSCHEDULABLE,
        ),
        (
            {"image": "sandyard.test/absent:1", "pull_policy": "never"},
            sandyard.ImageError,
            "absent:1",
            pb.END_REASON_IMAGE_PULL_FAILED,
        ),
        ({"user": "stranger"}, sandyard.SandyardError, "stranger", pb.END_REASON_START_FAILED),
    ],
    ids=["unschedulable", "no image", "no user"],
)
def test_a_pod_that_cannot_start_says_why(yard, options, error, text, reason):
    with pytest.raises(error, match=text):
        yard.create(labels={"case": text}, **options)
    (record,) = yard.list({"case": text}, states=["deleted"])
    assert record.info.ending.reason == reason


def test_an_evicted_sandbox_says_so_and_starts_again_from_its_snapshot(kube, yard, namespace):
    box = yard.create()
    shell(box, "echo kept >file")
    box.snapshot()
    name = kube.pod_of(box)["metadata"]["name"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    kube.post(f"/api/v1/namespaces/{namespace}/pods/{name}/eviction", eviction)
    assert reason_of(box) == pb.END_REASON_EVICTED
    box.start()
    assert shell(box, "cat file") == "kept\n"


def test_a_stop_whose_snapshot_fails_leaves_it_running_with_its_secrets(yard):
    yard.secrets.put("KEY", "s3cret-value")
    box = yard.create(secrets=[{"name": "KEY", "file": "key"}])
    shell(box, "truncate -s 40G too-large")
    with pytest.raises(sandyard.SandyardError, match="workspace is past"):
        box.stop()
    assert shell(box, "wc -c </run/sandyard/secrets/key") == "12\n"


def test_a_pod_that_is_killed_for_memory_says_so(yard):
    box = yard.create(memory_mib=24)
    # Files in memory belong to no process, so the kernel works its way to process 1.
    prefer_guest = "echo 1000 >/proc/1/oom_score_adj; echo 0 >/proc/self/oom_score_adj"
    with pytest.raises(sandyard.SandyardError):
        for _ in range(20):
            box.exec(f"{prefer_guest}; cat /dev/zero >>/dev/shm/fill")
    assert reason_of(box) == pb.END_REASON_OUT_OF_MEMORY


def test_a_delete_has_ended_the_processes_when_it_returns(kube, yard):
    def running():
        return [node for node in kube.nodes if sleep in node.processes()]

    box, sleep = yard.create(), unique_sleep()
    box.spawn(sleep)
    wait_until(running)
    box.delete()
    assert not running()


def test_a_tag_that_moves_brings_its_new_settings(kube, yard):
    for user in ("1234", "nobody"):
        kube.load(
            image := images.derive(images.busybox(), "sandyard.test/moving:1", User=user, Env=[f"V={user}"])
        )
        box = yard.create(image=image.tag)
        assert shell(box, "echo $V; stat -c %u .; id -u").split() == [
            user,
            *[user.replace("nobody", "65534")] * 2,
        ]
    with pytest.raises(sandyard.ImageError, match="ENTRYPOINT"):
        yard.create(image=image.tag, use_entrypoint=True)


def test_a_full_quota_is_named(kube, yard, namespace):
    yard.create()
    path = f"/api/v1/namespaces/{namespace}/resourcequotas"
    kube.post(path, {"metadata": {"name": "one"}, "spec": {"hard": {"pods": "1"}}})
    try:
        wait_until(lambda: kube.get(f"{path}/one").get("status", {}).get("used"))
        with pytest.raises(sandyard.ResourceExhausted, match="exceeded quota: one"):
            yard.create()
    finally:
        kube.api.delete(f"{path}/one").raise_for_status()


def test_a_restarting_api_server_is_waited_for_and_the_watch_resumes(kube, server, yard, namespace):
    kept, doomed = yard.create(), yard.create()
    # Moves the cluster past the watch's version, which a new API server then no longer knows.
    kube.post(f"/api/v1/namespaces/{namespace}/configmaps", {"metadata": {"generateName": "later-"}})

    def create():
        try:
            return yard.create()
        except sandyard.ProviderError as error:
            assert "Kubernetes" in error.message

    with ThreadPoolExecutor(1) as pool:
        kube.nodes[0].kill("kube-apiserver")
        try:
            meanwhile = pool.submit(wait_until, create, 240)
            assert shell(kept, "echo alive") == "alive\n"
        finally:
            kube.start_api_server()
            kube.await_api_server()
        assert shell(meanwhile.result(), "echo new") == "new\n"
    assert "resource version has expired" in server.log
    kube.remove_pod(*doomed.info.provider_ref.split("/"))
    assert reason_of(doomed) == pb.END_REASON_LOST
    assert state(kept) == "running"
    kube.await_nodes()


def test_a_lost_nodes_sandboxes_are_reported_and_the_others_keep_working(kube, yard):
    boxes = {}
    while len(boxes) < 2:
        assert yard.count() < 20, "the pods do not spread over both nodes"
        box = yard.create(provider="hasty" if "node-2" not in boxes else "usual")
        boxes.setdefault(kube.pod_of(box)["spec"]["nodeName"], box)
    kube.nodes[1].halt()
    try:
        assert reason_of(boxes["node-2"]) == pb.END_REASON_NODE_LOST
        with pytest.raises(sandyard.SandboxNotRunning, match="node-2"):
            boxes["node-2"].exec("true")
        assert shell(boxes["node-1"], "echo alive") == "alive\n"
        assert shell(yard.create(), "echo new") == "new\n"
    finally:
        kube.revive_second_node()
