"""Mixed operations from many clients, while everything that can be killed, cut or filled is."""

import contextlib
import os
import random
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import FULL_SIZE, Server, dockerd, images, require, require_root, wait_until
from sandyard import Client
from sandyard_conformance.relay import Relay
from stress.workload import Workload
from targets.local import traces

CLIENTS, OPERATIONS = (32, 10_000) if FULL_SIZE else (6, 300)
FAULTS = {"kill_server": 50, "cut_clients": 50, "kill_launcher": 20, "restart_docker": 4, "fill_disk": 4}
if not FULL_SIZE:
    FAULTS = {name: count // 16 + 1 for name, count in FAULTS.items()}
SEED = os.environ.get("SANDYARD_STRESS_SEED", "1")


class Rig:
    def __init__(self, stack):
        self.daemon = stack.enter_context(dockerd.Dockerd())
        image = images.busybox()
        self.daemon.load(image.archive)
        docker = {"host": self.daemon.url, "default_image": image.tag}
        self.server = Server({"providers": {"docker": docker}, "sandboxes": {"reconcile_seconds": 2}})
        self.disk = stack.enter_context(small_disk())
        self.server.state_dir.symlink_to(self.disk / "state")
        (self.disk / "state").mkdir()
        stack.enter_context(self.server)
        self.relay = stack.enter_context(Relay(self.server))

    def kill_server(self):
        self.server.restart()

    def cut_clients(self):
        self.relay.cut()

    def kill_launcher(self):
        for pid in children(self.server.pid):
            with contextlib.suppress(OSError):
                if b"launcher" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    os.kill(pid, signal.SIGKILL)

    def restart_docker(self):
        self.daemon.restart()

    def fill_disk(self):
        with contextlib.suppress(OSError), open(self.disk / "filler", "wb", buffering=0) as filler:
            for size in (1 << 28, 1 << 24, 1 << 20, 1 << 12):
                with contextlib.suppress(OSError):
                    while True:
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, size)
        time.sleep(2)
        (self.disk / "filler").unlink(missing_ok=True)

    def files(self):
        state = self.disk / "state"
        return {str(path.relative_to(state)) for path in state.rglob("*") if not path.is_dir()}

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.server.pid}/fd"))


@contextlib.contextmanager
def small_disk():
    folder = Path(subprocess.check_output(["mktemp", "-d", "/var/tmp/yard-disk-XXXXXX"], text=True).strip())
    image = folder.with_suffix(".img")
    subprocess.run([require("mkfs.ext4"), "-q", "-m0", image, "1G"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run(["mount", "-o", "loop", image, folder], check=True)
    image.unlink()
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
        folder.rmdir()


def children(pid):
    return [
        int(child)
        for task in Path(f"/proc/{pid}/task").glob("*/children")
        for child in task.read_text().split()
    ]


def drive(workloads, operations, meanwhile=()):
    """Spreads the faults evenly over the operations. A call that never ends fails by the test's timeout."""
    each = -(-operations // len(workloads))
    done = Counter()

    def work(workload):
        for _ in range(each):
            workload.step()
            done[workload.name] += 1

    with ThreadPoolExecutor(len(workloads)) as pool:
        jobs = [pool.submit(work, workload) for workload in workloads]
        for number, fault in enumerate(meanwhile):
            due = (number + 1) * operations * 0.9 / len(meanwhile)
            wait_until(
                lambda due=due: sum(list(done.values())) >= due or all(job.done() for job in jobs), 600
            )
            fault()
        for job in jobs:
            job.result()


@pytest.mark.timeout(3000 if FULL_SIZE else 500)
def test_nothing_acknowledged_is_lost_and_nothing_is_left_over():
    require_root()
    require("dockerd")
    with contextlib.ExitStack() as stack:
        rig = Rig(stack)
        workloads = [
            Workload(
                f"s{SEED}c{n}",
                stack.enter_context(Client(rig.relay.address, connect_timeout=60)),
                "docker" if n % 3 == 2 else "local",
            )
            for n in range(CLIENTS)
        ]
        for provider in ("local", "docker"):
            rig.server.client().create(provider=provider).delete()
        files_before = rig.files()

        faults = [getattr(rig, name) for name, count in FAULTS.items() for _ in range(count)]
        random.Random(SEED).shuffle(faults)
        drive(workloads, OPERATIONS, faults)
        tally = sum((workload.tally for workload in workloads), Counter())
        wait_until(lambda: all(info.healthy for info in rig.server.client().providers()))
        for workload in workloads:
            workload.verify()
        assert tally["answered"] > OPERATIONS / 2

        # The same server then does two equal rounds without faults. A leak would make the second cost more.
        usage = []
        for _ in range(2):
            drive(workloads, OPERATIONS // 4)
            for workload in workloads:
                workload.verify()
                workload.models.clear()
            rig.server.delete_everything()
            usage.append((rig.server.memory_mib(), rig.descriptors()))
        print(f"\n{dict(tally)}; faults {FAULTS}; (MiB, descriptors) after each calm round: {usage}")
        assert usage[1][0] - usage[0][0] < 25
        wait_until(lambda: rig.descriptors() <= usage[0][1] + 8, what="descriptors to be closed")

        wait_until(lambda: not rig.daemon.containers("sandyard.sandbox"), what="containers to go")
        assert not [volume["Name"] for volume in rig.daemon.volumes() if "sb-" in volume["Name"]]
        wait_until(
            lambda: rig.files() <= files_before, 90, "the state folder to hold only what it held before"
        )
        ids = {box.id for box in rig.server.client().list(states=["deleted"])}
        assert not ids & {path.name.split(".")[0] for path in Path("/sys/fs/cgroup").rglob("sb-*")}
        assert not traces(rig.server, str(rig.disk / "state"))
        assert len(children(rig.server.pid)) <= 2
