"""Joins the daemon's archives of a container into one, without the paths that must stay out."""

import asyncio
import posixpath
import tarfile
from collections.abc import Awaitable, Callable, Sequence
from typing import IO, cast

from sandyard.errors import ProviderError
from sandyard_server.checks import MIB
from sandyard_server.providers.docker.blueprint import is_within
from sandyard_server.providers.docker.daemon import CONTROL_TIMEOUT

Read = Callable[[int], Awaitable[bytes]]


class Flattened:
    """What is left out never reaches a disk."""

    def __init__(self, file: IO[bytes]) -> None:
        self._archive = tarfile.open(fileobj=file, mode="w", format=tarfile.PAX_FORMAT)  # noqa: SIM115
        self.skipped: list[str] = []

    async def add(self, read: Read, parent: str, omit: Sequence[str]) -> None:
        """Adds an archive whose members are named relative to `parent`."""
        await asyncio.to_thread(self._add, _Blocking(read, asyncio.get_running_loop()), parent, omit)

    async def finish(self) -> None:
        await asyncio.to_thread(self._archive.close)

    def _add(self, source: "_Blocking", parent: str, omit: Sequence[str]) -> None:
        def place(name: str) -> str | None:
            path = posixpath.normpath(posixpath.join(parent, name))
            return None if any(is_within(path, each) for each in omit) else path[1:] or "."

        try:
            with tarfile.open(fileobj=cast(IO[bytes], source), mode="r|", bufsize=MIB // 16) as archive:
                while member := archive.next():
                    if name := place(member.name):
                        link = place(member.linkname) if member.islnk() else member.linkname
                        self._copy(archive, member, name, link)
                    # Both archives would otherwise remember every member.
                    archive.members.clear()  # type: ignore[attr-defined]
                    self._archive.members.clear()  # type: ignore[attr-defined]
        except tarfile.TarError as error:
            raise ProviderError(f"Docker's archive of the container is damaged: {error}") from error
        # A cut between two members looks like the end to tarfile, but not to HTTP.
        while source.read(MIB):
            pass

    def _copy(self, archive: tarfile.TarFile, member: tarfile.TarInfo, name: str, link: str | None) -> None:
        if link is None:
            printable = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
            self.skipped.append(f"/{printable}: a hard link to a file that is left out")
            return
        member.name, member.linkname = name, link
        member.pax_headers = {k: v for k, v in member.pax_headers.items() if k not in ("path", "linkpath")}
        self._archive.addfile(member, archive.extractfile(member) if member.isreg() else None)


class _Blocking:
    """Lets a thread read from the event loop."""

    def __init__(self, read: Read, loop: asyncio.AbstractEventLoop) -> None:
        self._read = read
        self._loop = loop

    def read(self, size: int) -> bytes:
        async def read() -> bytes:
            return await self._read(size)

        return asyncio.run_coroutine_threadsafe(read(), self._loop).result(CONTROL_TIMEOUT)
