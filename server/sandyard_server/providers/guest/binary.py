"""What a provider needs in order to start a guest."""

import hashlib
import platform
from pathlib import Path

from sandyard.errors import Unsupported

#: The guest's exit code when its deadline has passed.
DEADLINE_EXIT_CODE = 124

_ARCHES = {"x86_64": "amd64", "aarch64": "arm64"}


def guest_binary(arch: str | None = None) -> Path:
    """The static guest for an architecture, named as Docker or `uname` does. The default is this host's."""
    name = (arch or platform.machine()).lower()
    name = _ARCHES.get(name, name)
    path = Path(__file__).parent / "bin" / f"sandyard-guest-{name}"
    if not name.isalnum() or not path.is_file():
        raise Unsupported(f"this installation has no guest for {name}; `make dist` builds amd64 and arm64")
    return path


def token_hash(token: bytes) -> str:
    """The value for `--token-hash`."""
    return hashlib.sha256(token).hexdigest()
