"""The guest's Unix socket, where the daemon shares a file system with the server.

The guest binds it in a folder that is mounted into the container. Before any command runs, the server moves
the socket out and removes the folder. The container is left with a dead mount in which nothing can be made.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from sandyard.errors import GuestError, ResourceExhausted
from sandyard_server.providers.docker.names import SOCKET_NAME


@contextlib.contextmanager
def state_writes() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ResourceExhausted(f"the server cannot write to its state folder: {error.strerror}") from error


class Sockets:
    """Each call is a few operations on names in a local folder."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()

    def path(self, sandbox_id: str) -> Path:
        return self._root / sandbox_id / SOCKET_NAME

    def folder(self, sandbox_id: str) -> Path:
        """What the container mounts."""
        return self._root / sandbox_id / "shared"

    def prepare(self, sandbox_id: str) -> None:
        self.remove(sandbox_id)
        with state_writes():
            self._root.mkdir(mode=0o700, exist_ok=True)
            self.folder(sandbox_id).mkdir(parents=True)
        # The container's root may be any user of the host. The folders above keep others out.
        self.folder(sandbox_id).chmod(0o777)

    def take(self, sandbox_id: str) -> bool:
        """Returns False while the guest has not bound its socket and opened it to everyone."""
        folder = self.folder(sandbox_id)
        try:
            mode = os.lstat(folder / SOCKET_NAME).st_mode
        except FileNotFoundError:
            return self.path(sandbox_id).exists()
        if stat.S_ISSOCK(mode) and not mode & stat.S_IWOTH:
            return False
        os.rename(folder / SOCKET_NAME, self.path(sandbox_id))
        if not stat.S_ISSOCK(os.lstat(self.path(sandbox_id)).st_mode):
            self.remove(sandbox_id)
            raise GuestError("something other than a socket is where the guest's socket belongs")
        folder.rmdir()
        # The daemon's archive calls want every mount's source to exist. The container never sees this one.
        with state_writes():
            folder.mkdir()
        return True

    def forget(self, sandbox_id: str) -> None:
        self.path(sandbox_id).unlink(missing_ok=True)

    def remove(self, sandbox_id: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root / sandbox_id)
