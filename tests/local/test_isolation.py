"""What a sandbox cannot see or reach. Every file, process and listener here is the test's own."""

import json
import os
import secrets
import socket
import subprocess
from pathlib import Path

import pytest

from local.hosts import CANARY
from sandyard import Unsupported
from sandyard_conformance.probes import exists, shell, unique_sleep

DOCKER_CAPABILITIES = 0xA80425FB


def python(box, code, *arguments):
    return json.loads(shell(box, ["python3", "-c", f"import json, sys\n{code}", *map(str, arguments)]))


def test_the_hosts_files_and_the_servers_state_are_out_of_sight(host, make):
    private = host.folder() / "notes"
    private.write_text("private")
    box = make()
    for path in (private, host.server.root, host.server.state_dir, Path(__file__), "/etc/shadow"):
        for way in ("", "/workspace/../..", "/proc/self/root", "/proc/1/root", "/proc/1/cwd"):
            assert not exists(box, f"{way}{path}")
    assert exists(box, "/workspace/../../proc/self/root/etc/passwd")
    assert shell(box, "ls -A /home /mnt /srv /tmp /workspace | grep -v -e : -e '^$' || true") == ""


def test_what_shows_of_the_host_is_read_only(make):
    box = make()
    mounts = [line.split() for line in shell(box, "cat /proc/self/mounts").splitlines()]
    writable = {
        row[1] for row in mounts if "rw" in row[3].split(",") and not row[1].startswith(("/dev", "/proc"))
    }
    assert writable == {"/", "/workspace", "/run/sandyard"}
    assert b"Read-only" in box.exec("touch /usr/made-by-a-test").stderr
    assert b"Read-only" in box.exec("echo other >/proc/sys/kernel/hostname").stderr
    assert shell(box, "cat /proc/keys /proc/timer_list 2>/dev/null; ls -A /sys/firmware; true") == ""
    assert set(shell(box, "find /dev -type b -o -type c -o -type f").split()) == {
        f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "pts/ptmx")
    }


def test_no_variable_or_descriptor_is_inherited(make):
    box = make()
    assert CANARY not in shell(box, "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null; true")
    assert shell(box, ["ls", "/proc/self/fd"]).split() == ["0", "1", "2", "3"]
    assert (
        box.exec("readlink /proc/1/exe || readlink /proc/1/fd/0 || head -c1 /proc/1/environ").exit_code == 1
    )


def test_the_hosts_processes_and_another_sandboxs_are_out_of_sight(make):
    box, other = make(), make()
    theirs, ours = unique_sleep(), unique_sleep()
    other.spawn(theirs.split())
    shell(other, "touch /tmp/mark /workspace/mark /dev/shm/mark /etc/mark")
    with subprocess.Popen(ours.split()) as process:
        try:
            seen = shell(box, "cat /proc/[0-9]*/cmdline | tr '\\0' ' '")
            assert box.exec(f"kill -0 {process.pid}").exit_code != 0
        finally:
            process.kill()
    assert "sandyard-guest" in seen
    assert theirs not in seen
    assert ours not in seen
    assert not any(exists(box, f"{folder}/mark") for folder in ("/tmp", "/workspace", "/dev/shm", "/etc"))


CONNECT = """
import socket
def reaches(family, address):
    with socket.socket(family) as client:
        return client.connect_ex(address) == 0
names = [name for _, name in socket.if_nameindex()]
print(json.dumps([reaches(socket.AF_INET, ("127.0.0.1", int(sys.argv[1]))),
                  reaches(socket.AF_UNIX, "\\0" + sys.argv[2]), "lo" in names]))
"""
LISTEN = """
import socket, sys, time
tcp, unix = socket.create_server(("127.0.0.1", int(sys.argv[1]))), socket.socket(socket.AF_UNIX)
unix.bind("\\0" + sys.argv[2]); unix.listen(); print("up", flush=True); time.sleep(600)
"""


def test_the_hosts_listeners_and_another_sandboxs_are_out_of_reach(make):
    box, other, name = make(), make(), secrets.token_hex(8)
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(f"\0{name}")
        unix.listen()
        port = tcp.getsockname()[1]
        next(other.spawn(["python3", "-c", LISTEN, str(port), name]))
        assert python(other, CONNECT, port, name) == [True, True, True]
        assert python(box, CONNECT, port, name) == [False, False, True]
    assert shell(box, "tail -n +2 /proc/net/route") == ""


def test_sandbox_root_is_not_the_hosts_and_has_no_more_than_dockers_rights(host, make):
    box = make()
    status = dict(line.split(":\t", 1) for line in shell(box, "cat /proc/self/status").splitlines())
    for kind in ("CapPrm", "CapEff", "CapBnd", "CapInh", "CapAmb"):
        assert int(status[kind], 16) & ~DOCKER_CAPABILITIES == 0
    assert (status["NoNewPrivs"], status["Seccomp"]) == ("1", "2")
    guest = Path("/proc", box.info.provider_ref)
    on_host = int((guest / "status").read_text().split("Uid:")[1].split()[0])
    assert on_host != 0
    assert host.uid in (0, on_host)
    for namespace in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup"):
        path = f"/proc/self/ns/{namespace}"
        assert shell(box, ["readlink", path]).strip() != os.readlink(path)


CALLS = """
import ctypes, errno, socket
libc = ctypes.CDLL(None, use_errno=True)
def outcome(result):
    return errno.errorcode[ctypes.get_errno()] if result < 0 else "ok"
print(json.dumps({
    "user namespace": outcome(libc.unshare(0x10000000)),
    "unshare files": outcome(libc.unshare(0x400)),
    "mount": outcome(libc.mount(b"none", b"/mnt", b"tmpfs", 0, None)),
    "clone3": outcome(libc.syscall(435, None, 0)),
    "io_uring": outcome(libc.syscall(425, 0, None)),
    "crypto socket": outcome(libc.socket(socket.AF_ALG, socket.SOCK_SEQPACKET, 0)),
    "device": outcome(libc.mknod(b"/tmp/zero", 0o20600, 0x105)),
}))
"""


def test_calls_that_widen_the_kernels_surface_are_refused(make):
    assert python(make(), CALLS) == {
        "user namespace": "EPERM",
        "unshare files": "ok",
        "mount": "EPERM",
        "clone3": "ENOSYS",
        "io_uring": "ENOSYS",
        "crypto socket": "ENOSYS",
        "device": "EPERM",
    }


def test_the_workload_cannot_end_its_guest(make):
    box = make()
    box.exec("kill -KILL 1; kill -STOP 1; kill -TERM 1")
    assert shell(box, "echo alive") == "alive\n"


def test_several_users_are_real_or_refused(host, make):
    assert host.kind == "own" or host.can("multiple_users") == (host.kind == "subordinate")
    if not host.can("multiple_users"):
        with pytest.raises(Unsupported, match="/etc/subuid"):
            make(user="1234")
        return
    box = make(user="1234")
    assert (
        shell(box, "touch a; stat -c %u . a; python -c 'import os; print(os.getuid())'").split()
        == ["1234"] * 3
    )
    assert box.exec("touch /etc/a").exit_code == 1
