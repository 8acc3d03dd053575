"""The repository's Dockerfile, built with no network on a base that is made here."""

import hashlib
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from harness import REPOSITORY, images, require

TAG = "sandyard.test/server:1"
_PINS = REPOSITORY / "requirements/dev.txt"


def build(daemon, folder):
    """Leaves TAG in the daemon. `folder` becomes the context."""
    wheels = _wheels()
    with zipfile.ZipFile(next(wheels.glob("pip-*.whl"))) as pip:
        place = "usr/lib/python3/dist-packages"
        members = [images.file(f"{place}/{name}", pip.read(name), mode=0o644) for name in pip.namelist()]
    # gRPC needs this, and a Debian with apt would have it.
    library = Path(_run("cc", "-print-file-name=libstdc++.so.6").strip())
    members.append(images.file(f"usr/lib/{library.name}", library.read_bytes(), mode=0o644))
    base = images.derive(images.debian(), "sandyard.test/base:1", *members)
    daemon.load(base.archive)
    for name in ("Dockerfile", ".dockerignore", "deploy/health.py", "requirements/dev.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(REPOSITORY / name, folder / name)
    shutil.copytree(wheels, folder / "wheels")
    _run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder / "wheels", cwd=REPOSITORY)
    docker(daemon, "build", "--network=none", f"--build-arg=BASE={base.tag}", f"--tag={TAG}", folder)


def docker(daemon, *arguments):
    return _run(require("docker"), "--host", daemon.url, *arguments)


def _wheels():
    """The server's dependencies, for the Python of the Debian image."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = ["pip", *project["dependencies"], *extras["kubernetes"], *extras["otel"]]
    version = _run("dpkg-query", "-W", "-f", "${Version}", "python3").rpartition(".")[0]

    def download(path):
        options = ["--quiet", "--only-binary=:all:", f"--python-version={version}", f"--constraint={_PINS}"]
        _run(sys.executable, "-m", "pip", "download", *options, f"--dest={path}", *wanted)

    key = hashlib.sha256(_PINS.read_bytes() + repr([version, wanted]).encode()).hexdigest()[:16]
    return images.cached(f"server-wheels-{key}", download)


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
