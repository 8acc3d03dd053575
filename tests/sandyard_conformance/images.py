"""Test images, built on this machine as `docker save` archives and cached outside the checkout.

Every archive is also an OCI layout, as those of Docker 25 and later are.
"""

import fcntl
import hashlib
import io
import json
import os
import platform
import shutil
import subprocess
import tarfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sandyard-tests" / "images-v1"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"

_STATIC_PROGRAM = r"""
#include <stdio.h>
int main(int count, char **arguments) {
    printf("hello");
    for (int i = 1; i < count; i++) printf(" %s", arguments[i]);
    puts("");
}
"""


@dataclass(frozen=True)
class Image:
    #: The name that loading the archive gives it.
    tag: str
    #: Uncompressed tar files, lowest first. Each is named by its SHA-256.
    layers: tuple[Path, ...]
    config: bytes

    @property
    def id(self):
        return digest_of(self.config)

    @property
    def archive(self):
        key = hashlib.sha256(self.tag.encode() + self.config).hexdigest()[:24]
        return cached(f"archive-{key}.tar", self._write_archive)

    def _write_archive(self, path):
        manifest = encode(
            {
                "schemaVersion": 2,
                "mediaType": MANIFEST_TYPE,
                "config": descriptor(CONFIG_TYPE, self.config),
                "layers": [
                    {"mediaType": LAYER_TYPE, "digest": f"sha256:{layer.name}", "size": layer.stat().st_size}
                    for layer in self.layers
                ],
            }
        )
        named = descriptor(MANIFEST_TYPE, manifest) | {"annotations": {"io.containerd.image.name": self.tag}}
        saved = {
            "Config": _blob_path(self.id),
            "RepoTags": [self.tag],
            "Layers": [_blob_path(layer.name) for layer in self.layers],
        }
        small_files = {
            _blob_path(self.id): self.config,
            _blob_path(digest_of(manifest)): manifest,
            "index.json": encode({"schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": [named]}),
            "manifest.json": encode([saved]),
            "oci-layout": encode({"imageLayoutVersion": "1.0.0"}),
        }
        with tarfile.open(path, "w") as archive:
            for layer in dict.fromkeys(self.layers):
                archive.add(layer, _blob_path(layer.name))
            for name, content in small_files.items():
                archive.addfile(file(name, content)[0], io.BytesIO(content))


@cache
def busybox():
    """BusyBox and its applets: no bash, Python or libc."""
    program = shutil.which("busybox") or pytest.skip("needs a static busybox")
    applets = subprocess.run([program, "--list"], check=True, capture_output=True, text=True).stdout.split()
    root = layer(
        *map(folder, ["bin", "etc", "root"]),
        folder("tmp", mode=0o1777),
        file("bin/busybox", Path(program).read_bytes(), mode=0o755),
        *(symlink(f"bin/{applet}", "busybox") for applet in applets if applet != "busybox"),
        file("etc/passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"),
        file("etc/group", "root:x:0:\nnogroup:x:65534:\n"),
    )
    return make("sandyard.test/busybox:1", [root], Env=[f"PATH={PATH}"], Cmd=["sh"])


@cache
def static():
    """Only `/hello`, which prints `hello` and its arguments."""

    def compile_to(path):
        command = ["cc", "-static", "-Os", "-s", "-x", "c", "-o", path, "-"]
        subprocess.run(command, input=_STATIC_PROGRAM, text=True, check=True)

    program = cached("hello", compile_to).read_bytes()
    return make("sandyard.test/static:1", [layer(file("hello", program, mode=0o755))], Cmd=["/hello"])


def derive(base, tag, *members, **config):
    """Adds a layer of `members`, if any, and sets fields such as Env, User, WorkingDir and Entrypoint."""
    layers = [*base.layers, layer(*members)] if members else base.layers
    return make(tag, layers, **json.loads(base.config)["config"] | config)


def make(tag, layers, architecture=ARCHITECTURE, **config):
    document = {
        "architecture": architecture,
        "os": "linux",
        "created": "2024-01-01T00:00:00Z",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{layer.name}" for layer in layers]},
        "history": [{"created_by": "test"} for _ in layers],
    }
    return Image(tag, tuple(layers), encode(document))


def layer(*members):
    """Stores a tar file of what `file`, `folder`, `symlink` and `member` return."""
    content = tar(*members)
    return cached(hashlib.sha256(content).hexdigest(), lambda path: path.write_bytes(content))


def tar(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for info, content in members:
            archive.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def member(name, kind, content=b"", **attributes):
    """`attributes` are those of a TarInfo: mode, uid, gid, linkname and so on."""
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = kind, len(content), 1_700_000_000
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, content


def file(name, content=b"", **attributes):
    return member(
        name, tarfile.REGTYPE, content.encode() if isinstance(content, str) else content, **attributes
    )


def folder(name, mode=0o755, **attributes):
    return member(name, tarfile.DIRTYPE, mode=mode, **attributes)


def symlink(name, target, **attributes):
    return member(name, tarfile.SYMTYPE, linkname=target, mode=0o777, **attributes)


def encode(document):
    return json.dumps(document, separators=(",", ":")).encode()


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def descriptor(media_type, content):
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}


def _blob_path(digest):
    return f"blobs/sha256/{digest.removeprefix('sha256:')}"


def cached(name, build):
    """Builds a file once, however many test processes want it."""
    path = CACHE / name
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / f"{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                partial = CACHE / f"{name}.partial"
                build(partial)
                partial.rename(path)
    return path
