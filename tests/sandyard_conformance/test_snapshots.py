"""Snapshots and forks."""

import contextlib

import pytest

from sandyard import NotFound
from sandyard_conformance.probes import exists, shell

PROJECT = """
mkdir -p src/empty .git/objects closed; echo code >src/main.py; printf '#!/bin/sh\\n' >run; chmod 750 run
ln -s src/main.py near; ln -s /usr/bin/env far; ln -s nowhere dangling; ln src/main.py hard; mkfifo pipe
echo odd >"$(printf 'odd \\351\\n.')"; echo object >.git/objects/a; chmod 444 .git/objects/a
touch closed/file; chmod 555 closed; touch -d '2001-02-03 04:05:06.789' src/main.py hard src
"""
DESCRIBE = """
find . -mindepth 1 -printf '%p %y %m %U:%G %n %l %T@\\n' | sort | od -c
find . -type f | sort | xargs cat 2>&1 | od -c
"""


@pytest.fixture
def take(yard):
    with contextlib.ExitStack() as stack:

        def snapshot(box, **options):
            saved = box.snapshot(**options)
            stack.callback(yard.snapshots.delete, saved.id, missing_ok=True)
            return saved

        yield snapshot


@pytest.mark.needs("workspace_snapshots")
def test_a_project_folder_comes_back_as_it_was(create, box, take):
    shell(box, PROJECT + "touch /tmp/elsewhere")
    saved = take(box, scope="workspace")
    expected = shell(box, DESCRIBE)
    box.delete()
    restored = create(snapshot=saved.id)
    assert shell(restored, DESCRIBE) == expected
    assert not exists(restored, "/tmp/elsewhere")


@pytest.mark.needs("filesystem_snapshots")
def test_three_generations_keep_every_write_and_deletion(yard, create, box, take):
    folder = shell(box, "test -w /usr/local && echo /usr/local || echo /opt").strip()
    doomed = ["/etc/nsswitch.conf", "/etc/ld.so.conf", "/etc/os-release"]
    snapshots = []
    for number, path in enumerate(doomed):
        shell(box, f"echo {number} | tee {folder}/g{number} >/workspace/w{number} && rm {path}")
        snapshots.append(take(box, scope="filesystem"))
        earlier, box = box, create(snapshot=snapshots[-1].id)
        earlier.delete()
    yard.snapshots.delete(snapshots[0].id)
    with pytest.raises(NotFound):
        create(snapshot=snapshots[0].id)
    for last in (box, create(snapshot=snapshots[-1].id)):
        assert shell(last, f"cat {folder}/g? /workspace/w?").split() == ["0", "1", "2"] * 2
        assert not any(exists(last, path) for path in doomed)


@pytest.mark.needs("workspace_snapshots")
def test_forks_start_alike_and_then_differ(create):
    box = create(env={"A": "kept"}, labels={"team": "a"})
    shell(box, "echo before >file")
    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(copy) for copy in box.fork(2, labels={"copy": "yes"})]
        for number, each in enumerate([box, *copies]):
            shell(each, f"echo {number} $A >>file")
        assert [shell(each, "cat file") for each in (box, *copies)] == [
            f"before\n{n} kept\n" for n in range(3)
        ]
        assert copies[0].labels == {"team": "a", "copy": "yes"}


@pytest.mark.needs("workspace_snapshots", "multiple_users")
def test_a_restored_workspace_belongs_to_the_new_sandboxs_user(create, take):
    box = create(user="1234")
    shell(box, "mkdir mine; touch mine/file")
    shell(box, "touch theirs; chown 77:78 theirs", user="root")
    saved = take(box, scope="workspace")
    listing = "id -u; find . mine/file theirs -maxdepth 0 -printf '%U\\n'"
    assert shell(create(snapshot=saved.id), listing).split() == ["1234", "1234", "1234", "77"]
    assert shell(create(snapshot=saved.id, user="4321"), listing).split() == ["4321", "4321", "4321", "77"]
