"""One Docker daemon, one image and one server, for the sections that compare with Docker."""

import compileall
import contextlib
import ctypes
import functools
import os
import py_compile
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import REPOSITORY, Server, dockerd, images, require, require_root
from sandyard import Client


@dataclass
class Arena:
    daemon: dockerd.Dockerd
    server: Server
    yard: Client
    image: str


@functools.cache
def _image() -> images.Image:
    """Debian with Python, and the server that swe-rex needs inside."""
    with tempfile.TemporaryDirectory() as folder:
        install = ["uv", "--quiet", "pip", "install", "--python", sys.executable, "--target", folder]
        pins = REPOSITORY / "requirements/benchmarks.txt"
        subprocess.run([*install, "--constraint", pins, "swe-rex"], check=True)
        # The layer does not keep modification times, so the bytecode must not depend on them.
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        compileall.compile_dir(folder, ddir="/opt/rex", quiet=2, invalidation_mode=unchecked)
        files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        members = [
            images.file(f"opt/rex/{path.relative_to(folder)}", path.read_bytes(), mode=0o644)
            for path in files
        ]
    launcher = '#!/bin/sh\nPYTHONPATH=/opt/rex exec python3 -m swerex "$@"\n'
    members.append(images.file("usr/local/bin/swerex-remote", launcher, mode=0o755))
    return images.derive(
        images.debian(),
        "sandyard.test/bench:1",
        *members,
        images.member("workspace", tarfile.DIRTYPE, mode=0o755),
    )


@contextlib.contextmanager
def arena() -> Iterator[Arena]:
    require_root()
    require("dockerd")
    image = _image()
    with dockerd.Dockerd(settings={"bridge": ""}) as daemon:
        daemon.load(image.archive)
        os.environ["DOCKER_HOST"] = daemon.url
        config = {
            "providers": {"docker": {"host": daemon.url}},
            "profiles": {"warm": {"image": image.tag, "provider": "local", "cwd": "/tmp"}},
        }
        with Server(config) as server:
            yard = server.client()
            yard.images.load(image.archive, provider="local")
            yield Arena(daemon, server, yard, image.tag)


def enter_network(daemon: dockerd.Dockerd) -> None:
    """Moves the calling thread to where the daemon publishes ports."""
    with open(f"/proc/{daemon.enter[1].removeprefix('--target=')}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), dockerd.CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")
