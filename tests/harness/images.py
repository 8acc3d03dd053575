"""The conformance suite's test images, and a Debian one made from this machine's apt sources."""

import hashlib
import platform
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from harness import require, require_root
from sandyard_conformance.images import (
    ARCHITECTURE,
    CACHE,
    CONFIG_TYPE,
    INDEX_TYPE,
    LAYER_TYPE,
    MANIFEST_TYPE,
    PATH,
    Image,
    busybox,
    cached,
    derive,
    descriptor,
    digest_of,
    encode,
    file,
    folder,
    layer,
    make,
    member,
    static,
    symlink,
    tar,
)

__all__ = [
    "ARCHITECTURE",
    "CACHE",
    "CONFIG_TYPE",
    "INDEX_TYPE",
    "LAYER_TYPE",
    "MANIFEST_TYPE",
    "PATH",
    "Image",
    "busybox",
    "cached",
    "debian",
    "derive",
    "descriptor",
    "digest_of",
    "encode",
    "file",
    "folder",
    "layer",
    "make",
    "member",
    "static",
    "symlink",
    "tar",
]

_DEBIAN_PACKAGES = "python3,python-is-python3,curl,git,ca-certificates,procps"


@cache
def debian():
    """Debian with bash, coreutils, python3 (also as `python`), curl, git, ca-certificates and procps."""
    built = cached("debian.layer", lambda path: path.write_text(_bootstrap_debian().name))
    return make("sandyard.test/debian:1", [CACHE / built.read_text()], Env=[f"PATH={PATH}"], Cmd=["bash"])


def _bootstrap_debian():
    require("mmdebstrap")
    require_root()
    sources = [Path("/etc/apt/sources.list.d/debian.sources"), Path("/etc/apt/sources.list")]
    unwanted = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "man", "locale", "info")]
    with tempfile.TemporaryDirectory(dir=CACHE) as work:
        built = Path(work, "root.tar")
        options = ["--quiet", "--variant=essential", f"--include={_DEBIAN_PACKAGES}", "--skip=output/dev"]
        # The image must not carry this machine's resolver or name.
        hook = '--customize-hook=rm -f "$1/etc/resolv.conf" "$1/etc/hostname"'
        release = platform.freedesktop_os_release()["VERSION_CODENAME"]
        source = next(path for path in sources if path.exists())
        subprocess.run(["mmdebstrap", *options, *unwanted, hook, release, built, source], check=True)
        with built.open("rb") as content:
            return built.rename(CACHE / hashlib.file_digest(content, "sha256").hexdigest())


if __name__ == "__main__":
    for image in (debian(), busybox(), static()):
        print(image.archive)
