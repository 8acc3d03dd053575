"""An image for the engine sidecar, from Debian's packages. It also holds the `docker` client."""

import platform
import subprocess
from pathlib import Path

from harness import require, require_root
from sandyard_conformance.images import cached

NAME = "sandyard.test/engine:1"
_PACKAGES = "docker.io,rootlesskit,slirp4netns,uidmap,iproute2,iptables,libcap2-bin,ca-certificates"
_UNWANTED = [
    *(f"/usr/share/{name}/*" for name in ("doc", "man", "locale", "info")),
    *(
        f"/usr/bin/{name}"
        for name in ("ctr", "containerd-stress", "containerd-shim", "containerd-shim-runc-v1")
    ),
]
# A set-uid newuidmap would need CAP_SYS_ADMIN, which the sidecar lacks. File capabilities are enough.
_CUSTOMIZE = """
cd "$1"
echo 'rootless:*:1000:1000::/:/bin/sh' >>etc/passwd
echo rootless:x:1000: >>etc/group
echo rootless:100000:65536 | tee etc/subuid >etc/subgid
chmod u-s usr/bin/newuidmap usr/bin/newgidmap
chroot . setcap cap_setuid=ep /usr/bin/newuidmap cap_setgid=ep /usr/bin/newgidmap
rm -f etc/resolv.conf etc/hostname
"""


def root_archive():
    """A tar of the root file system, built once."""
    return cached("engine-1.tar", _bootstrap)


def _bootstrap(path):
    require("mmdebstrap")
    require_root()
    sources = [Path("/etc/apt/sources.list.d/debian.sources"), Path("/etc/apt/sources.list")]
    options = [
        "--quiet",
        "--format=tar",
        "--variant=essential",
        "--skip=output/dev",
        f"--include={_PACKAGES}",
    ]
    options += [f"--dpkgopt=path-exclude={pattern}" for pattern in _UNWANTED]
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    source = next(source for source in sources if source.exists())
    options.append(f"--customize-hook={_CUSTOMIZE}")
    subprocess.run(["mmdebstrap", *options, release, path, source], check=True)
