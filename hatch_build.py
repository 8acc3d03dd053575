"""Compiles the guest into the wheel. Run as a script, it builds the guest of this checkout.

`cc -static` is used where it works. Otherwise the build asks for the large `ziglang` package.
SANDYARD_GUEST_ARCHES, such as `amd64,arm64`, names the guests to build with zig in any case.
"""

import functools
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
SOURCES = ROOT / "server" / "guest"
IN_PACKAGE = "sandyard_server/providers/guest/bin"
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
ZIG = "ziglang>=0.13,<0.16"
FLAGS = [
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-Werror", "-fstack-protector-strong"),
    *("-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections", "-static", "-s"),
]


def native_arch() -> str:
    machine = platform.machine().lower()
    return next((arch for arch, name in MACHINES.items() if name == machine), machine)


def requested_arches() -> list[str]:
    arches = os.environ.get("SANDYARD_GUEST_ARCHES", "").replace(",", " ").split()
    if unknown := set(arches) - set(MACHINES):
        raise ValueError(f"SANDYARD_GUEST_ARCHES: {sorted(unknown)} is not among {list(MACHINES)}")
    return arches


@functools.cache
def system_compiler() -> list[str] | None:
    """The machine's own compiler, if it is wanted and can link a static Linux program."""
    if sys.platform != "linux" or requested_arches():
        return None
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        probe = [*compiler, "-static", "-x", "c", "-", "-o", f"{folder}/probe"]
        source = b"#include <sys/epoll.h>\nint main(void) { return epoll_create1(0); }\n"
        try:
            subprocess.run(probe, input=source, capture_output=True, check=True)
        except (OSError, subprocess.CalledProcessError):
            return None
    return compiler


def build(folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    arches = requested_arches() or ([native_arch()] if sys.platform == "linux" else list(MACHINES))
    built = []
    for arch in arches:
        zig = [sys.executable, "-m", "ziglang", "cc", "-target", f"{MACHINES.get(arch, arch)}-linux-musl"]
        binary = folder / f"sandyard-guest-{arch}"
        # Running sandboxes keep the old file, so it is replaced and never rewritten.
        partial = folder / f".{binary.name}.{os.getpid()}"
        sources = sorted(SOURCES.glob("*.c"))
        subprocess.run([*(system_compiler() or zig), *FLAGS, *sources, "-o", partial], check=True)
        partial.chmod(0o755)
        built.append(partial.replace(binary))
    return built


class GuestBuildHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if system_compiler() else [ZIG]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._staging = tempfile.TemporaryDirectory()
        if version == "editable":
            build(ROOT / "server" / IN_PACKAGE)
            return
        binaries = build(Path(self._staging.name))
        build_data["force_include"].update({str(path): f"{IN_PACKAGE}/{path.name}" for path in binaries})
        if len(binaries) < len(MACHINES):
            arch = binaries[0].name.rpartition("-")[2]
            build_data["tag"] = f"py3-none-linux_{MACHINES.get(arch, arch)}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()


if __name__ == "__main__":
    if not system_compiler():
        subprocess.run(["uv", "pip", "install", "--quiet", "--python", sys.executable, ZIG], check=True)
    build(ROOT / "server" / IN_PACKAGE)
