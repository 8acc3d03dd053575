"""Listing, updating, watching and logs, which are the same on every provider."""

import secrets
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlite_utils import Database

import sandyard
from harness import wait_until
from sandyard.v1.process_pb2 import Command, Output
from sandyard.v1.sandbox_pb2 import END_REASON_IDLE, LogEntry, Sandbox
from sandyard.v1.sandbox_service_pb2 import ListProcessesRequest, ListSandboxesRequest, RunRequest
from sandyard_conformance.probes import log_text, shell, state
from sandyard_server.sandboxes import logs, records, tables


@pytest.fixture
def mine():
    return {"test": secrets.token_hex(4)}


def test_pages_hold_each_match_once_newest_first(yard, create, mine):
    boxes = [create(labels={**mine, "odd": str(n % 2)}) for n in range(5)]
    boxes[0].stop()
    pages = list(
        yard.rpc.pages(yard.rpc.sandboxes.ListSandboxes, ListSandboxesRequest(labels=mine, page_size=2))
    )
    assert [len(page.sandboxes) for page in pages] == [2, 2, 1]
    assert [info.id for page in pages for info in page.sandboxes] == [box.id for box in reversed(boxes)]
    assert yard.count({**mine, "odd": "0"}) == 3
    assert yard.count({**mine, "odd": "0"}, states=["running"]) == 2


def test_deleted_records_are_paged_by_label_beside_live_ones(yard, create, mine):
    boxes = [create(labels={**mine, "odd": str(number % 2)}) for number in range(6)]
    for box in boxes[:4]:
        box.delete()
    request = ListSandboxesRequest(
        labels={**mine, "odd": "1"}, states=["SANDBOX_STATE_DELETED", "SANDBOX_STATE_RUNNING"], page_size=2
    )
    pages = yard.rpc.pages(yard.rpc.sandboxes.ListSandboxes, request)
    assert [[each.id for each in page.sandboxes] for page in pages] == [
        [boxes[5].id, boxes[3].id],
        [boxes[1].id],
    ]
    assert yard.count({**mine, "odd": "0"}, states=["deleted"]) == 2


def test_a_page_of_large_records_fits_a_default_client(yard, create, mine):
    for _ in range(10):
        create(labels=mine, env={f"V{n}": "x" * 120_000 for n in range(4)})
    pages = list(yard.rpc.pages(yard.rpc.sandboxes.ListSandboxes, ListSandboxesRequest(labels=mine)))
    assert max(page.ByteSize() for page in pages) < 4 << 20
    assert sum(len(page.sandboxes) for page in pages) == 10


def test_commands_are_paged_too(yard, box):
    for n in range(5):
        box.exec("true", process_id=f"p{n}")
    pages = yard.rpc.pages(
        yard.rpc.sandboxes.ListProcesses, ListProcessesRequest(sandbox=box.id, page_size=2)
    )
    assert [[process.id for process in page.processes] for page in pages] == [
        ["p0", "p1"],
        ["p2", "p3"],
        ["p4"],
    ]


def test_labels_can_change(yard, create, mine):
    box = create(labels={"a": "1", "b": "2"})
    box.update(labels={**mine, "a": "3"}, remove_labels=["b"])
    assert [dict(found.info.spec.labels) for found in yard.list(mine)] == [{**mine, "a": "3"}]


def test_a_watch_sees_every_state(yard, create, mine):
    first = create(labels=mine)
    changes = yard.watch(mine)
    assert next(changes).id == first.id
    create()
    box = create(labels=mine)
    box.stop()
    box.start()
    box.delete()
    seen = [(change.id, change.state) for change in islice(changes, 8)]
    states = ["creating", "running", "stopping", "stopped", "starting", "running", "deleting", "deleted"]
    assert seen == [(box.id, name) for name in states]


def test_a_retry_cannot_run_a_command_again_in_a_later_generation(yard, box):
    request = RunRequest(sandbox=box.id, process_id="p", generation=1, command=Command(shell="echo x >>once"))
    yard.rpc.call(yard.rpc.sandboxes.Run, request)
    box.stop()
    box.start()
    with pytest.raises(sandyard.Aborted):
        yard.rpc.call(yard.rpc.sandboxes.Run, request)
    assert shell(box, "cat once") == "x\n"


def test_a_throw_away_run_is_not_repeated(yard):
    request = RunRequest(process_id=secrets.token_hex(8), command=Command(argv=["true"]))
    assert yard.rpc.call(yard.rpc.sandboxes.Run, request).result.HasField("exited")
    with pytest.raises(sandyard.FailedPrecondition, match="has run before"):
        yard.rpc.call(yard.rpc.sandboxes.Run, request)


def test_a_background_command_keeps_a_sandbox_from_being_idle(create):
    box = create(idle_timeout=2, idle_action="stop", main="sleep 300")
    box.spawn("sleep 4; touch finished").detach()
    wait_until(lambda: state(box) == "stopped")
    assert box.info.ending.reason == END_REASON_IDLE
    box.start()
    shell(box, "test -e finished")


def test_a_flooded_log_stays_bounded_and_keeps_its_end(new_server):
    server = new_server({"sandboxes": {"log_mib": 1}})
    box = server.client().create(main="head -c 40000000 /dev/zero; echo the end")
    box.wait()
    entries = list(box.logs())
    assert entries[0].sequence > 1
    assert log_text(box).endswith(b"the end\n") and len(log_text(box)) <= 3 << 20


def test_old_records_go(new_server):
    server = new_server({"sandboxes": {"retention_count": 1, "reconcile_seconds": 0.2}})
    yard = server.client()
    older, newer = yard.create(), yard.create()
    older.delete()
    newer.delete()
    wait_until(lambda: [box.id for box in yard.list(states=["deleted"])] == [newer.id])
    with pytest.raises(sandyard.NotFound):
        list(older.logs())


@given(st.lists(st.text("a\n", min_size=1, max_size=6), max_size=6), st.integers(0, 8))
def test_a_tail_is_the_last_lines_however_the_output_was_split(pieces, lines):
    db = Database(memory=True)
    tables.migrations.apply(db)
    records.save(db, records.Row(Sandbox(id="s", tenant="t")), labels_changed=False)
    entries = [LogEntry(output=Output(data=piece.encode())) for piece in pieces]
    logs.Logs(None, None, 1 << 20).append(db, "s", entries)
    after, first = logs._find_tail(db, "s", lines)
    tail = (first.output.data.decode() if first else "") + "".join(pieces[after:])
    assert tail == "".join("".join(pieces).splitlines(keepends=True)[-lines:] if lines else [])
