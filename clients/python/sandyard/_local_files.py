"""Files on the caller's machine that a download fills."""

import os
import stat
from contextlib import suppress

from sandyard._fields import new_id
from sandyard._paths import LocalPath


class Replacement:
    """New content for a file, which keeps the old until `commit`. A device or pipe is written in place."""

    def __init__(self, path: LocalPath, mode: int = 0o666) -> None:
        self._path = os.path.realpath(path)
        self._draft: str | None = None
        try:
            old = os.stat(path).st_mode
        except FileNotFoundError:
            old = None
        if old is not None and not stat.S_ISREG(old):
            self._file = open(path, "wb")  # noqa: SIM115
            return
        self._draft = os.path.join(os.path.dirname(self._path), f".sandyard-{new_id()}")
        try:
            descriptor = os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777)
        except OSError as error:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        self._file = open(descriptor, "wb")  # noqa: SIM115
        if old is not None:
            os.fchmod(descriptor, old & 0o777)

    def write(self, data: bytes) -> None:
        self._file.write(data)

    def commit(self, *, durably: bool = False) -> None:
        if durably and self._draft:
            self._file.flush()
            os.fsync(self._file.fileno())
        self._file.close()
        if self._draft:
            os.replace(self._draft, self._path)
            self._draft = None

    def discard(self) -> None:
        """Does nothing after a commit."""
        with suppress(OSError):
            self._file.close()
        if self._draft:
            os.unlink(self._draft)


def regular_size(path: LocalPath) -> int | None:
    """None for a pipe or a device, which can be read only once."""
    found = os.stat(path)
    return found.st_size if stat.S_ISREG(found.st_mode) else None
