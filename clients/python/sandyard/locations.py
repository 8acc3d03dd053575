"""Where the server keeps its state and its socket when nobody says otherwise."""

import hashlib
import os
import stat
from pathlib import Path

from sandyard.errors import FailedPrecondition

# `sun_path` holds 104 bytes on macOS and 108 on Linux, with the final NUL.
MAX_SOCKET_PATH_BYTES = 103


def default_state_dir() -> Path:
    """`$SANDYARD_STATE_DIR`, or else `sandyard` in the user's XDG state folder."""
    if chosen := os.environ.get("SANDYARD_STATE_DIR"):
        return Path(chosen).expanduser().absolute()
    base = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".local" / "state") / "sandyard"


def default_address(state_dir: str | os.PathLike[str] | None = None) -> str:
    """The `unix://` address of the server that owns `state_dir`.

    The socket lies in that folder, unless its path would be too long for a socket or hold characters
    that mean something in an address. It then lies in a private folder under /tmp, which this makes.
    """
    folder = Path(state_dir or default_state_dir()).expanduser().resolve()
    path = os.fsencode(folder / "sandyard.sock")
    if len(path) <= MAX_SOCKET_PATH_BYTES and all(32 < byte < 127 and byte not in b"%?#," for byte in path):
        return f"unix://{path.decode()}"
    return f"unix://{_private_folder()}/{hashlib.sha256(path).hexdigest()[:32]}.sock"


def _private_folder() -> Path:
    # Not $TMPDIR or $XDG_RUNTIME_DIR: a server and its clients often disagree about those.
    folder = Path(f"/tmp/sandyard-{os.geteuid()}")
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
    except OSError as error:
        raise FailedPrecondition(f"cannot make {folder} for the server's socket: {error.strerror}") from error
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise FailedPrecondition(
            f"{folder} is not a folder that only you can open; remove it, or use a shorter state folder"
        )
    return folder
