"""Virtual environments for frameworks whose pins conflict with each other's."""

import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sandyard-tests"


def environment(name, *, with_sandyard=False):
    """Returns the folder of an environment that holds `requirements/NAME.txt`. It is built once.

    With `with_sandyard` it also sees this checkout and its entry points; the pins must then cover
    Sandyard's own dependencies.
    """
    pins = REPOSITORY / "requirements" / f"{name}.txt"
    identity = pins.read_bytes() + sys.base_prefix.encode()
    if with_sandyard:
        identity += bytes(REPOSITORY) + (REPOSITORY / "pyproject.toml").read_bytes()
    folder = CACHE / "environments" / f"{name}-{hashlib.sha256(identity).hexdigest()[:12]}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            _uv("venv", "--clear", "--python", sys.executable, folder)
            _uv("pip", "install", "--python", folder, "--compile-bytecode", "--requirement", pins)
            if with_sandyard:
                _uv("pip", "install", "--python", folder, "--no-deps", "--editable", REPOSITORY)
            (folder / "complete").touch()
    return folder


def _uv(*args):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *map(str, args)], check=True, timeout=900)
