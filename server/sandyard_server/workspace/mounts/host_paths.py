"""Which folders of the server's host a tenant may have."""

import asyncio
import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from sandyard.errors import Aborted, FailedPrecondition, InvalidArgument, PermissionDenied
from sandyard_server import checks
from sandyard_server.providers.provider import Bind
from sandyard_server.workspace.settings import HostRoot

_Stamp = tuple[int, int, int] | None


class HostPaths:
    def __init__(self, roots: Sequence[HostRoot], state_dir: Path) -> None:
        self._roots = roots
        self._state_dir = state_dir.resolve()
        #: By sandbox: the host folders that it can change.
        self._writable: dict[str, list[Path]] = {}
        #: By sandbox that is starting: every part of its host paths, and whether another could swap it.
        self._stamps: dict[str, dict[Path, _Stamp]] = {}
        self._exposed: dict[str, set[Path]] = {}

    async def resolve(self, field: str, tenant: str, text: str, *, writable: bool, folder: bool) -> Path:
        """Returns a path with no link in it."""
        checks.text(field, text, checks.MAX_PATH)
        if not text.startswith("/"):
            raise InvalidArgument.at(field, "must be an absolute path")
        return await asyncio.to_thread(self._resolve, field, tenant, text, writable, folder)

    def hold(self, sandbox_id: str, writable: Iterable[Path]) -> None:
        if paths := list(writable):
            self._writable[sandbox_id] = paths
            for other, stamps in self._stamps.items():
                if other != sandbox_id:
                    self._exposed[other] |= _below(stamps, paths)

    async def before_bind(self, sandbox_id: str, binds: Sequence[Bind]) -> None:
        """A sandbox that can write above a path could swap it for a link between the check and the bind."""
        parts = {part for bind in binds for part in (bind.source, *bind.source.parents)}
        self._stamps[sandbox_id] = dict.fromkeys(parts)
        others = [path for other, paths in self._writable.items() if other != sandbox_id for path in paths]
        self._exposed[sandbox_id] = _below(parts, others)
        self.hold(sandbox_id, [bind.source for bind in binds if not bind.read_only])
        self._stamps[sandbox_id] = await asyncio.to_thread(_stamped, parts)

    async def after_bind(self, sandbox_id: str) -> None:
        before, exposed = self._stamps.pop(sandbox_id, {}), self._exposed.pop(sandbox_id, set())
        if exposed:
            for path, stamp in (await asyncio.to_thread(_stamped, exposed)).items():
                if stamp is None or stamp != before[path]:
                    raise Aborted(
                        f"{path} changed while it was being mounted, by another sandbox perhaps; try again"
                    )

    def release(self, sandbox_id: str) -> None:
        for held in (self._writable, self._stamps, self._exposed):
            held.pop(sandbox_id, None)

    def _resolve(self, field: str, tenant: str, text: str, writable: bool, folder: bool) -> Path:
        path = Path(os.path.realpath(text))
        roots = [root for root in self._roots if root.is_for(tenant) and path.is_relative_to(root.path)]
        if not roots:
            raise PermissionDenied(
                f"{field}: is not under any of the operator's [workspace] host_roots", field=field
            )
        if writable and max(roots, key=lambda root: len(root.path.parts)).read_only:
            raise PermissionDenied(f"{field}: the operator offers it only for reading", field=field)
        if writable and any(
            root.read_only and root.is_for(tenant) and path in root.path.parents for root in self._roots
        ):
            raise PermissionDenied(
                f"{field}: holds a folder that the operator offers only for reading", field=field
            )
        if path.is_relative_to(self._state_dir) or self._state_dir.is_relative_to(path):
            raise PermissionDenied(f"{field}: overlaps the server's state folder", field=field)
        try:
            mode = path.lstat().st_mode
        except OSError as error:
            raise FailedPrecondition(
                f"{field}: on the server's host: {error.strerror}", field=field
            ) from None
        if not (stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and not folder)):
            raise FailedPrecondition(
                f"{field}: is not a folder{'' if folder else ' or a regular file'}", field=field
            )
        if str(path).encode(errors="replace").decode() != str(path):
            raise FailedPrecondition(f"{field}: leads to a path that is not UTF-8", field=field)
        return path


def _below(parts: Iterable[Path], folders: Sequence[Path]) -> set[Path]:
    return {part for part in parts if any(folder in part.parents for folder in folders)}


def _stamped(paths: Iterable[Path]) -> dict[Path, _Stamp]:
    """A rename changes the ctime, so a swap shows even if it was swapped back."""
    stamps: dict[Path, _Stamp] = dict.fromkeys(paths)
    for path in stamps:
        try:
            status = path.lstat()
        except OSError:
            continue
        if not stat.S_ISLNK(status.st_mode):
            stamps[path] = (status.st_dev, status.st_ino, status.st_ctime_ns)
    return stamps
