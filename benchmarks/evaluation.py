"""One Inspect evaluation on Sandyard's `local` and on Inspect's own Docker provider."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.arena import arena
from benchmarks.report import Report
from harness import CACHE, dockerd, environment, require, require_root

SAMPLES = 50
MEASURE = f"Inspect evaluation of {SAMPLES} samples, s"
SUBJECTS = {"sandyard": "Sandyard local", "docker": "Inspect's Docker provider"}

_TURNS = ("sandyard", "docker", "sandyard", "docker", "sandyard")
_RELEASE = "trixie"
_PROGRAMS = ("usr/sbin/dockerd", "usr/bin/docker", "usr/libexec/docker/cli-plugins/docker-compose")


def run(report: Report) -> None:
    programs = _recent_docker()
    python = environment("frameworks", with_sandyard=True) / "bin/python"
    search = f"{programs}:{dockerd.PATH}"
    with (
        mock.patch.object(dockerd, "PATH", search),
        arena() as place,
        tempfile.TemporaryDirectory() as folder,
    ):
        home = Path(folder)
        (plugins := home / ".docker/cli-plugins").mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(programs / "docker-compose")
        # Both read this file. It is the one that Inspect writes by default, with a local image.
        service = {
            "image": place.image,
            "x-local": True,
            "command": "tail -f /dev/null",
            "init": True,
            "network_mode": "none",
            "stop_grace_period": "1s",
        }
        (home / "compose.yaml").write_text(json.dumps({"services": {"default": service}}))
        variables = {
            "PATH": search,
            "HOME": folder,
            "DOCKER_HOST": place.daemon.url,
            "SANDYARD_ADDRESS": place.server.address,
        }
        task = Path(__file__).with_name("inspect_task.py")
        for kind in _TURNS:
            command = [str(python), "-P", str(task), kind, str(SAMPLES)]
            printed = subprocess.check_output(command, cwd=home, env=variables, timeout=1800)
            report.add(MEASURE, SUBJECTS[kind], float(printed.split()[-1]))
        assert {box.provider for box in place.yard.list(states=["deleted"])} == {"local"}
    ratio = report.ratio(MEASURE, SUBJECTS["docker"], SUBJECTS["sandyard"])
    report.at_least("an Inspect evaluation, against its Docker provider", ratio, 5)


def _recent_docker() -> Path:
    """Inspect refuses Debian 12's engine as too old, and conda-forge's Compose, which has no version."""
    require_root()
    programs = CACHE / f"docker-{_RELEASE}"
    if programs.exists():
        return programs
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        work = Path(folder)
        first_source = Path("/etc/apt/sources.list.d/debian.sources").read_text().split("\n\n")[0]
        (sources := work / "debian.sources").write_text(
            re.sub("Suites:.*", f"Suites: {_RELEASE}", first_source)
        )
        options = ["--quiet", "--variant=extract", "--include=docker.io,docker-cli,docker-compose"]
        subprocess.run([require("mmdebstrap"), *options, _RELEASE, work / "root", sources], check=True)
        (kept := work / "kept").mkdir()
        for name in _PROGRAMS:
            (work / "root" / name).rename(kept / Path(name).name)
        return kept.rename(programs)
