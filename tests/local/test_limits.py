"""Each limit holds and leaves the sandbox usable, or the request is refused with the fix."""

import pytest

from sandyard import Unsupported
from sandyard_conformance.probes import shell


@pytest.fixture
def limited(host, make):
    """Returns None where the provider refuses the limit, which it must then explain."""

    def create(capability, **limit):
        if host.can(capability):
            return make(**limit)
        assert host.uid != 0, host.info
        assert capability == "disk_limit" or host.kind != "subordinate", host.info
        with pytest.raises(Unsupported, match=rf"{capability} \(.*(root|systemd-run)"):
            make(**limit)
        return None

    return create


def test_memory(limited):
    if box := limited("memory_limit", memory_mib=64):
        shell(box, "echo kept >/tmp/mark")
        (file,) = shell(
            box, "cd /sys/fs/cgroup; ls $PWD/memory.max $PWD/*/memory.limit_in_bytes; true"
        ).split()
        assert int(shell(box, ["cat", file])) == 64 << 20
        assert b"Read-only" in box.exec(f"echo 1G >{file}").stderr
        assert box.exec(["python3", "-c", "b = b'x' * (200 << 20)"]).out_of_memory
        assert b"No space" in box.exec("head -c 100000000 /dev/zero >/dev/shm/big").stderr
        assert shell(box, "cat /tmp/mark") == "kept\n"
        assert 30 << 20 < box.stats().memory_bytes <= 64 << 20


FORK_UNTIL_REFUSED = """
import os, time
count = 0
try:
    while count < 100:
        if os.fork() == 0:
            time.sleep(600)
        count += 1
except BlockingIOError:
    pass
print(count, flush=True)
time.sleep(600)
"""


def test_processes(limited):
    if box := limited("process_limit", processes=16):
        process = box.spawn(["python3", "-c", FORK_UNTIL_REFUSED])
        assert 8 < int(next(process).data) < 16
        assert box.stats().processes == 16
        process.kill()
        process.wait()
        assert shell(box, "echo ok | cat") == "ok\n"


SPIN = """
import time
began, used = time.monotonic(), time.process_time()
while time.process_time() - used < 0.3:
    pass
print(time.monotonic() - began)
"""


def test_cpu(limited):
    if box := limited("cpu_limit", cpus=0.2):
        assert float(shell(box, ["python3", "-S", "-c", SPIN])) > 1.2
        assert box.stats().cpu_time.ToMilliseconds() >= 300


def test_disk(limited):
    if box := limited("disk_limit", disk_mib=16):
        shell(box, "head -c 9000000 /dev/zero >/workspace/first")
        for path in ("/workspace/second", "/tmp/second", "/etc/second"):
            assert b"No space" in box.exec(f"head -c 9000000 /dev/zero >{path}").stderr
            shell(box, f"rm {path}")
        box.stop()
        box.start()
        assert shell(box, "echo more >/tmp/more; wc -c </workspace/first") == "9000000\n"
        with box.fork()[0] as copy:
            assert shell(copy, "cat /tmp/more") == "more\n"
            assert b"No space" in copy.exec("head -c 9000000 /dev/zero >/tmp/second").stderr


def test_a_sandbox_with_a_full_disk_starts_again(limited):
    if box := limited("disk_limit", disk_mib=8):
        box.exec("cat /dev/zero >/workspace/big; i=0; while mkdir /tmp/$i; do i=$((i+1)); done")
        box.stop()
        box.start()
        assert shell(box, "rm big; echo ok >small; cat small") == "ok\n"
