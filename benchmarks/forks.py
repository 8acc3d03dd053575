"""50 copies of a sandbox with 500 MB installed and a 5 MB workspace."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

from benchmarks.arena import arena
from benchmarks.contenders import PlainDocker, wait
from benchmarks.report import Report, milliseconds

FORKS = "50 forks, ms"
FILL = (
    "mkdir -p /opt/kit; head -c 500000000 /dev/urandom | split -b 250000 -a 4 - /opt/kit/f;"
    "head -c 5000000 /dev/urandom | split -b 25000 -a 4 - /workspace/f"
)


def run(report: Report) -> None:
    with arena() as place:
        docker = PlainDocker("Docker", place.daemon.url, place.image, "none")
        for _ in range(2):
            box = place.yard.create(provider="local", image=place.image)
            assert box.exec(FILL).exit_code == 0
            before = _disk_used_mb(place.server.root)
            copies = []
            report.add(FORKS, "Sandyard local", milliseconds(lambda b=box, c=copies: c.extend(b.fork(50))))
            report.add(
                "disk that the 50 forks add, MB", "Sandyard local", _disk_used_mb(place.server.root) - before
            )
            assert copies[-1].exec("cat /opt/kit/* /workspace/* | wc -c").stdout == b"505000000\n"
            for each in (box, *copies):
                each.delete()

            container = docker.start()
            docker.run(container, ["sh", "-c", FILL])
            os.sync()
            containers = [container]

            def commit_and_run(containers: list = containers) -> None:
                image = wait(containers[0].commit())["Id"]
                with ThreadPoolExecutor(8) as pool:
                    containers += pool.map(docker.start, [image] * 50)

            report.add(FORKS, "Docker commit and 50 runs, 8 at a time", milliseconds(commit_and_run))
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(docker.remove, containers))
        wait(docker.api.close())
    ours, theirs = report.samples[FORKS]
    report.at_least("50 forks, against `docker commit` and 50 runs", report.ratio(FORKS, theirs, ours), 10)
    added = report.median("disk that the 50 forks add, MB", ours)
    report.at_most("disk for 50 forks, against one copy and 50 workspaces", added / (505 + 50 * 5), 1.1)


def _disk_used_mb(path: os.PathLike[str]) -> float:
    os.sync()
    return shutil.disk_usage(path).used / 1e6
