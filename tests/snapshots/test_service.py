"""Listing, repeats, tenants, limits and bad input."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import images, wait_until
from sandyard import (
    AlreadyExists,
    DataLoss,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    SandboxNotRunning,
)
from sandyard.v1.snapshot_service_pb2 import ListSnapshotsRequest
from sandyard.v1.snapshot_service_pb2_grpc import SnapshotServiceStub
from sandyard_conformance.probes import shell
from sandyard_server.snapshots.archives import seal


def test_lists_are_filtered_and_paged(yard, create):
    box = create(name="listed")
    ids = [box.snapshot(scope="workspace", labels={"odd": str(n % 2)}).id for n in range(5)][::-1]
    assert [each.id for each in yard.snapshots.list({"odd": "1"}, sandbox="listed")] == ids[1::2]
    box.delete()
    request = ListSnapshotsRequest(sandbox=box.id, page_size=2)
    pages = yard.rpc.pages(yard.rpc.stub(SnapshotServiceStub).ListSnapshots, request)
    assert [[each.id for each in page.snapshots] for page in pages] == [ids[:2], ids[2:4], ids[4:]]


def test_repeats_make_nothing_new(yard, box):
    with ThreadPoolExecutor(4) as pool:
        ids = set(pool.map(lambda _: box.snapshot(request_id="once").id, range(4)))
        forks = list(pool.map(lambda _: [each.id for each in box.fork(2, request_id="once")], range(4)))
    assert (
        ids
        == {box.snapshot(request_id="once").id}
        == {each.id for each in yard.snapshots.list(sandbox=box.id)}
    )
    assert forks == [[each.id for each in box.fork(2, request_id="once")]] * 4
    with pytest.raises(AlreadyExists):
        box.snapshot(request_id="once", scope="workspace")
    with pytest.raises(AlreadyExists):
        box.fork(3, request_id="once")
    yard.snapshots.delete(*ids)
    yard.snapshots.delete(*ids, missing_ok=True)
    with pytest.raises(NotFound):
        yard.snapshots.delete(*ids)


def test_another_tenant_finds_nothing(server, box):
    saved, other = box.snapshot(scope="workspace"), server.client(server.token("other"))
    assert other.snapshots.list() == []
    for attempt in (
        other.snapshots.get,
        other.snapshots.delete,
        lambda snapshot: list(other.snapshots.stream(snapshot)),
        lambda snapshot: other.create(snapshot=snapshot),
    ):
        with pytest.raises(NotFound):
            attempt(saved.id)


def test_bad_requests_are_named(create):
    box = create(mounts=[{"path": "/data", "workspace": "shared"}])
    with pytest.raises(InvalidArgument, match="count"):
        box.fork(1001)
    with pytest.raises(FailedPrecondition, match=r"/data.*share_mounts"):
        box.fork()
    with box.fork(share_mounts=True)[0] as copy:
        shell(copy, "echo shared >/data/file")
    assert shell(box, "cat /data/file") == "shared\n"
    box.stop()
    with pytest.raises(SandboxNotRunning):
        box.snapshot()


def sealed(*members):
    body = images.tar(*members)
    return body + seal(f"sha256:{hashlib.sha256(body).hexdigest()}")


GOOD = sealed(images.file("a", b"x" * 2000))


@pytest.mark.parametrize(
    ("export", "problem"),
    [
        (b"", "cut short"),
        (GOOD[:1500], "cut short"),
        (GOOD[:-512], "cut short"),
        (GOOD.replace(b"xxx", b"xyx", 1), "checksum"),
        (GOOD.replace(b"snapshot 1", b"snapshot 2"), "newer Sandyard"),
        (sealed(images.file("../outside")), "outside"),
    ],
    ids=["empty", "cut", "unsealed", "changed", "newer", "escaping"],
)
def test_a_bad_import_keeps_nothing(server, yard, export, problem):
    before = set(server.state_dir.glob("snapshots/*"))
    with pytest.raises(InvalidArgument, match=f"data: .*{problem}"):
        yard.snapshots.load(export, labels={"bad": "yes"})
    assert yard.snapshots.list({"bad": "yes"}) == []
    assert set(server.state_dir.glob("snapshots/*")) == before


@pytest.mark.parametrize(
    "damage", [lambda data: data.replace(b"xxx", b"xyx", 1), lambda data: b"?" + data[1:]]
)
def test_a_damaged_snapshot_is_never_restored_or_exported(server, yard, damage):
    saved = yard.snapshots.load(GOOD)
    file = server.state_dir / "snapshots" / f"{saved.id}.tar"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(DataLoss, match=saved.id):
        yard.create(snapshot=saved.id, labels={"damaged": "yes"})
    with pytest.raises(DataLoss, match=saved.id):
        list(yard.snapshots.stream(saved.id))
    assert yard.list({"damaged": "yes"}) == []


def test_limits_refuse_and_leave_nothing(new_server):
    limits = {"max_count": 2, "max_mib": 2, "max_total_mib": 3}
    server = new_server({"snapshots": limits, "sandboxes": {"max_count": 4}})
    yard = server.client()
    box = yard.create()
    with pytest.raises(ResourceExhausted):
        box.fork(6)
    assert [each.id for each in yard.list()] == [box.id]
    assert list(server.state_dir.glob("providers/local/layers/*")) == []

    with pytest.raises(InvalidArgument, match="past the limit"):
        yard.snapshots.load(sealed(images.file("big", bytes(2_500_000))))
    shell(box, "head -c 2500000 /dev/zero >big")
    with pytest.raises(ResourceExhausted, match="max_mib"):
        box.snapshot(scope="workspace")
    shell(box, "truncate -s 2000000 big")
    box.snapshot(scope="workspace")
    with pytest.raises(ResourceExhausted, match="max_total_mib"):
        box.snapshot(scope="workspace")
    box.snapshot()
    with pytest.raises(ResourceExhausted, match="limit of 2 snapshots"):
        box.snapshot()
    assert len(list(server.state_dir.glob("snapshots/*"))) == 1


def test_snapshots_made_at_the_same_time_share_the_allowance(new_server):
    server = new_server({"snapshots": {"max_total_mib": 1}})
    yard, export = server.client(), sealed(images.file("big", bytes(700_000)))

    def overtaken():
        yield export[:1024]
        wait_until(lambda: list(server.state_dir.glob("snapshots/*")))
        yard.snapshots.load(export, labels={"first": "yes"})
        yield export[1024:]

    with pytest.raises(ResourceExhausted, match="max_total_mib"):
        yard.snapshots.load(overtaken())
    assert [each.labels for each in yard.snapshots.list()] == [{"first": "yes"}]
    assert len(list(server.state_dir.glob("snapshots/*"))) == 1
