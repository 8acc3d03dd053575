"""Sandboxes outlive the launcher and the server, and a delete leaves nothing."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import Server, require, require_root, wait_until
from local import as_user
from sandyard import SandyardError
from sandyard_conformance.probes import shell, state, unique_sleep
from targets.local import Local, traces


def launcher_of(server):
    children = [
        pid
        for task in Path(f"/proc/{server.pid}/task").iterdir()
        for pid in (task / "children").read_text().split()
    ]
    (pid,) = [pid for pid in children if b"launcher.main" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    return int(pid)


def test_a_delete_leaves_nothing_whatever_the_sandbox_made(host, make):
    box = make(**({"disk_mib": 64} if host.can("disk_limit") else {}))
    deep = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')"
    shell(box, ["python3", "-c", deep])
    outside = host.folder()
    (outside / "kept").touch()
    shell(
        box,
        f"mkdir -p /opt/a/b; ln -s {outside} link; chown -R 77 /opt/a 2>/dev/null; chmod 0 /opt/a/b /opt/a",
    )
    box.spawn(unique_sleep())
    assert traces(host.server, box.id)
    box.delete()
    wait_until(lambda: not Local().leftovers(host.server, box.id), what="the loop device to be freed")
    assert (outside / "kept").exists()


def test_a_killed_launcher_is_replaced_and_its_sandboxes_live_on(host, make):
    box = make()
    first = launcher_of(host.server)
    assert "grpc" not in Path(f"/proc/{first}/maps").read_text()
    os.kill(first, signal.SIGKILL)
    assert shell(make(), "echo new") == "new\n"
    assert shell(box, "echo old") == "old\n"
    assert launcher_of(host.server) != first


def test_the_launchers_helpers_can_be_killed(host, make):
    def helpers():
        launcher = launcher_of(host.server)
        children = Path(f"/proc/{launcher}/task/{launcher}/children").read_text().split()
        return [pid for pid in children if b"launcher.main" in Path(f"/proc/{pid}/cmdline").read_bytes()]

    box = make()
    # A launch that starts in a cgroup of version 2 has no spare.
    count = 1 if "/sandyard-" in cgroup_2_of(box) else 2
    for pid in wait_until(lambda: len(found := helpers()) == count and found):
        os.kill(int(pid), signal.SIGKILL)
    assert shell(make(), "echo new") == "new\n"
    box.delete()
    assert not traces(host.server, box.id)


def cgroup_2_of(box):
    return Path(f"/proc/{box.info.provider_ref}/cgroup").read_text().partition("0::")[2]


def test_a_sandbox_runs_in_cgroups_of_version_2():
    require_root()
    # On a host that has both versions, the server is shown only the second.
    hide_version_1 = 'umount --all --types cgroup; exec "$@"'
    with Server(prefix=[require("unshare"), "--mount", "sh", "-c", hide_version_1, "sh"]) as server:
        box = server.client().create()
        assert cgroup_2_of(box).strip().endswith(f"/{box.id}.guest")
        assert shell(box, "grep ^0:: /proc/self/cgroup") == f"0::/../{box.id}.workload\n"


def test_an_end_is_noticed_at_once_also_after_a_restart(host, make):
    box = make()
    shell(box, "echo kept >/etc/mark")
    host.server.restart()
    assert shell(box, "cat /etc/mark") == "kept\n"
    os.kill(int(box.info.provider_ref), signal.SIGKILL)
    # Well before the reconciler's next round.
    wait_until(lambda: state(box) == "failed", 20)
    box.start()
    assert shell(box, "cat /etc/mark") == "kept\n"


def test_many_at_once(host):
    def run(number):
        with host.yard.create() as box:
            return int(shell(box, f"echo {number}"))

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(run, range(48))) == list(range(48))


def test_a_process_that_has_a_dead_sandboxs_id_is_left_alone(new_server):
    server = new_server()
    box = server.client().create()
    server.kill()
    os.kill(int(box.info.provider_ref), signal.SIGKILL)
    with subprocess.Popen(unique_sleep().split()) as bystander:
        try:
            (record,) = server.state_dir.glob(f"providers/local/sandboxes/{box.id}/process")
            record.write_text(record.read_text().replace(f" {box.info.provider_ref} ", f" {bystander.pid} "))
            server.start()
            assert state(box) == "failed"
            box.delete()
            assert bystander.poll() is None
        finally:
            bystander.kill()


def test_a_long_state_path_with_odd_characters_works():
    server = Server()
    server.state_dir = server.root / ("long " * 30) / "a,b:c ü"
    server.env["SANDYARD_STATE_DIR"] = str(server.state_dir)
    with server, server.client().create() as box:
        shell(box, "echo saved >/etc/mark")
        with box.fork()[0] as copy:
            assert shell(copy, "cat /etc/mark") == "saved\n"


def test_a_host_without_user_namespaces_is_told_the_fix():
    forbid = 'echo 0 >/proc/sys/user/max_user_namespaces && exec "$@"'
    # The setting belongs to the namespace that this makes.
    prefix = [require("unshare"), "--user", "--map-root-user", "sh", "-c", forbid, "sh"]
    if os.geteuid() == 0:
        prefix = [require("unshare"), "--mount", sys.executable, as_user.__file__, "single", "--", *prefix]
    with Server(prefix=prefix) as server:
        (info,) = server.client().providers()
        assert not info.healthy
        assert "sysctl -w user.max_user_namespaces" in info.problem
        with pytest.raises(SandyardError, match="max_user_namespaces"):
            server.client().create()


def test_sandbox_root_is_never_the_hosts_root():
    require_root("to be the only id of a user namespace")
    with Server(prefix=[require("unshare"), "--user", "--map-root-user"]) as server:
        (info,) = server.client().providers()
        assert not info.healthy
        assert "would be the host's root" in info.problem


def test_a_read_only_bind_covers_the_mounts_below_it(tmp_path):
    require_root("to mount in a namespace of its own")
    (tmp_path / "below").mkdir()
    script = 'mount -t tmpfs tmpfs "$0/below" && echo inner >"$0/below/file" && exec "$@"'
    prefix = [require("unshare"), "--mount", "sh", "-c", script, str(tmp_path)]
    with Server({"workspace": {"host_roots": [tmp_path]}}, prefix=prefix) as server:
        box = server.client().create(mounts=[f"{tmp_path}:/data:ro"])
        assert shell(box, "cat /data/below/file") == "inner\n"
        assert b"Read-only" in box.exec("touch /data/below/new").stderr
