"""The state folder, which one server at a time may use."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from sandyard.errors import FailedPrecondition

DATABASE = "sandyard.db"
#: While a server takes calls, this holds its addresses, one to a line.
ADDRESSES = "addresses"
_LOCK = "server.lock"


class StateDirInUse(FailedPrecondition):
    """Another server holds the folder."""


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """The lock is a POSIX one, which no child inherits, so it ends with this process however that ends."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = folder.resolve()
        if folder.stat().st_mode & 0o077 and folder.stat().st_uid == os.geteuid():
            folder.chmod(0o700)
        lock = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise FailedPrecondition(f"cannot use {folder} as the state folder: {error.strerror}") from None
    try:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            holder = os.read(lock, 32).decode(errors="replace").strip() or "unknown"
            raise StateDirInUse(
                f"another server (process {holder}) uses {folder}; stop it, or choose another --state-dir"
            ) from None
        with contextlib.suppress(OSError):
            os.write(lock, f"{os.getpid():<10}\n".encode())
        (folder / ADDRESSES).unlink(missing_ok=True)
        yield folder
    finally:
        os.close(lock)
