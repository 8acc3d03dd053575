"""Changes a sandbox's files so that the change can be undone from any point, even by the next server.

New files are first written to a stage inside the workspace. The plan is then stored, and carried out by
renames; what a rename replaces waits in the stage. The stage's content tells how far it got.
"""

import posixpath
import secrets
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from sandyard.errors import FailedPrecondition, FileNotFound, ResourceExhausted
from sandyard.v1.file_pb2 import FILE_TYPE_DIRECTORY, FILE_TYPE_SYMLINK, FileInfo
from sandyard_server.checks import MIB
from sandyard_server.providers.connection import Attributes, Connection, FileAccess, Grant
from sandyard_server.providers.provider import WORKSPACE
from sandyard_server.workspace import names, tar
from sandyard_server.workspace.files import in_pieces
from sandyard_server.workspace.manifest.accounts import Accounts

STAGE_PREFIX = f"{WORKSPACE}/.sandyard-stage-"
_ROOT = FileAccess()
#: The workload can swap any part of the workspace for a link, and must not steer root out of it.
_CONFINED = FileAccess(grants=[Grant(WORKSPACE.encode(), writable=True)])
_MAX_SYSTEM_FILE = 4 * MIB
_MAX_FOLDER = 2_000_000


@dataclass
class Plan:
    """Stored as JSON, so bytes that are not UTF-8 are surrogates."""

    stage: str = field(default_factory=lambda: STAGE_PREFIX + secrets.token_hex(8))
    #: A path relative to the workspace, and whether it replaces something.
    moves: list[tuple[str, bool]] = field(default_factory=list)
    #: A folder that is merged into, with its old mode and owner.
    attributes: list[tuple[str, int, str]] = field(default_factory=list)
    #: The old text of system files; None for one that did not exist.
    system_files: dict[str, str | None] = field(default_factory=dict)
    #: Folders to make for accounts, outermost first.
    folders: list[str] = field(default_factory=list)


class Transaction:
    def __init__(self, connection: Connection, plan: Plan) -> None:
        self.plan = plan
        self._connection = connection
        self._stage = _raw(plan.stage)
        self._attributes: list[tuple[bytes, Attributes]] = []
        self._system_files: dict[str, str] = {}
        self._homes: dict[str, str] = {}

    async def read_text(self, path: str) -> str | None:
        content = bytearray()
        try:
            async with aclosing(self._connection.read_file(_ROOT, _raw(path))) as parts:
                async for part in parts:
                    content += part if isinstance(part, bytes) else b""
                    if len(content) > _MAX_SYSTEM_FILE:
                        raise ResourceExhausted(f"{path} holds over {_MAX_SYSTEM_FILE:,} bytes")
        except FileNotFound:
            return None
        return _text(bytes(content))

    async def exists(self, path: bytes, access: FileAccess = _CONFINED) -> bool:
        try:
            await self._connection.stat(access, path)
        except FileNotFound:
            return False
        return True

    async def plan_accounts(self, old: Mapping[str, str | None], accounts: Accounts) -> None:
        for path, text in accounts.texts().items():
            if text != (old[path] or ""):
                self.plan.system_files[path], self._system_files[path] = old[path], text
        self._homes = dict(accounts.homes)
        needed = ["/etc"] if None in self.plan.system_files.values() else []
        for folder in [*needed, *self._homes]:
            missing = []
            while folder not in self.plan.folders and not await self.exists(_raw(folder), _ROOT):
                missing.append(folder)
                folder = posixpath.dirname(folder)
            self.plan.folders += reversed(missing)

    async def stage(self, members: tar.Members, wanted: Mapping[bytes, Attributes]) -> None:
        """Changes nothing outside the stage. `wanted` holds attributes for folders, should they exist."""
        await self._connection.make_dir(_CONFINED, self._stage, Attributes(0o700), parents=False)
        await self._connection.write_tree(_CONFINED, self._new(b"."), members, keep_owners=True)
        root = await self._connection.stat(_CONFINED, _final(b".")) if b"." in wanted else FileInfo()
        merged = [(b".", root)]
        for folder, old in merged:
            if folder in wanted:
                self.plan.attributes.append((_text(folder), old.mode, f"{old.uid}:{old.gid}"))
                self._attributes.append((folder, wanted[folder]))
            staged = await self._listing(self._new(folder), None)
            present = await self._listing(_final(folder), staged)
            for name, info in sorted(staged.items()):
                path, found = names.join(folder, name), present.get(name)
                if found is None or FILE_TYPE_DIRECTORY not in (info.type, found.type):
                    self.plan.moves.append((_text(path), found is not None))
                elif info.type == found.type:
                    merged.append((path, found))
                else:
                    kinds = {FILE_TYPE_DIRECTORY: "folder", FILE_TYPE_SYMLINK: "link"}
                    raise FailedPrecondition(
                        f"{names.shown(_final(path))} is a {kinds.get(found.type, 'file')}, "
                        f"and the manifest needs a {kinds.get(info.type, 'file')} there"
                    )

    async def carry_out(self) -> None:
        connection = self._connection
        for index, (text, replaces) in enumerate(self.plan.moves):
            path = _raw(text)
            if replaces:
                await connection.move(_CONFINED, _final(path), self._old(index), overwrite=False)
            await connection.move(_CONFINED, self._new(path), _final(path), overwrite=False)
        for path, attributes in self._attributes:
            await connection.set_attributes(_CONFINED, _final(path), attributes)
        for folder in self.plan.folders:
            if not await self.exists(_raw(folder), _ROOT):
                attributes = Attributes(0o755, self._homes.get(folder))
                await connection.make_dir(_ROOT, _raw(folder), attributes, parents=False)
        for name, text in self._system_files.items():
            await self._write(name, text)

    async def undo(self) -> None:
        """May be repeated, whether or not the plan was begun."""
        connection = self._connection
        for name, old_text in self.plan.system_files.items():
            if await self.read_text(name) == old_text:
                continue
            if old_text is None:
                await connection.remove(_ROOT, _raw(name), recursive=False)
            else:
                await self._write(name, old_text)
        for folder in reversed(self.plan.folders):
            if await self.exists(_raw(folder), _ROOT):
                with suppress(FailedPrecondition):  # A command has put something in it.
                    await connection.remove(_ROOT, _raw(folder), recursive=False)
        for text, mode, owner in self.plan.attributes:
            with suppress(FileNotFound):
                now = await connection.stat(_CONFINED, _final(_raw(text)))
                if (now.mode, f"{now.uid}:{now.gid}") != (mode, owner):
                    await connection.set_attributes(_CONFINED, _final(_raw(text)), Attributes(mode, owner))
        if self.plan.moves and await self.exists(self._new(b".")):
            for index, (text, replaces) in reversed(list(enumerate(self.plan.moves))):
                path = _raw(text)
                if not await self.exists(self._new(path)):
                    with suppress(FileNotFound):
                        await connection.move(_CONFINED, _final(path), self._new(path), overwrite=False)
                if replaces and await self.exists(self._old(index)):
                    await connection.move(_CONFINED, self._old(index), _final(path), overwrite=True)

    async def discard_stage(self) -> None:
        if await self.exists(self._stage):
            await self._connection.remove(_CONFINED, self._stage, recursive=True)

    def _new(self, path: bytes) -> bytes:
        return names.join(self._stage + b"/new", path)

    def _old(self, index: int) -> bytes:
        return b"%s/old-%d" % (self._stage, index)

    async def _write(self, path: str, text: str) -> None:
        await self._connection.write_file(_ROOT, _raw(path), in_pieces(_raw(text)), Attributes())

    async def _listing(self, folder: bytes, only: Mapping[bytes, FileInfo] | None) -> dict[bytes, FileInfo]:
        found, seen = {}, 0
        async with aclosing(self._connection.list_dir(_CONFINED, folder)) as entries:
            async for info in entries:
                if (seen := seen + 1) > _MAX_FOLDER:
                    raise ResourceExhausted(f"{names.shown(folder)} holds over {_MAX_FOLDER:,} entries")
                if only is None or names.name_of(info) in only:
                    found[names.name_of(info)] = info
        return found


def _final(path: bytes) -> bytes:
    return names.join(WORKSPACE.encode(), path)


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogateescape")
