"""Turns a manifest's entries into one stream of tree members."""

import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from sandyard.errors import InvalidArgument
from sandyard.v1.file_pb2 import FILE_TYPE_DIRECTORY, FILE_TYPE_FILE, FILE_TYPE_SYMLINK, FileInfo, FileType
from sandyard.v1.workspace_pb2 import ManifestEntry
from sandyard_server.providers.connection import TreeEntry
from sandyard_server.workspace import names, tar
from sandyard_server.workspace.files import in_pieces
from sandyard_server.workspace.manifest.accounts import Accounts
from sandyard_server.workspace.manifest.git import Checkout
from sandyard_server.workspace.staging import StagedArchives

_Stream = AsyncGenerator[TreeEntry | bytes, None]


class Sources:
    """For one application of one manifest."""

    def __init__(self, tenant: str, staged: StagedArchives, limits: tar.TreeLimits) -> None:
        self._tenant = tenant
        self._staged = staged
        self._limits = limits
        self._folders = {b"."}
        self._links: set[bytes] = set()
        self._size = self._count = 0
        self._now = time.time_ns()

    async def members(
        self,
        entries: Mapping[str, ManifestEntry],
        checkouts: Mapping[str, Checkout],
        accounts: Accounts,
        user: str,
    ) -> _Stream:
        """Paths are relative to the workspace. Both mappings are by the entry's field."""
        for field, entry in entries.items():
            uid, gid = accounts.ids(f"{field}.owner", entry.owner or user)
            root = entry.path.encode()
            async with aclosing(self._content(field, entry, checkouts.get(field))) as content:
                async for member in content:
                    if not isinstance(member, TreeEntry):
                        yield member
                        continue
                    path = names.join(root, member.path)
                    if path == b".":
                        continue
                    if path == root and entry.HasField("mode"):
                        member.info.mode = entry.mode
                    for folder in self._admit(field, path, member.info):
                        yield TreeEntry(folder, self._info(FILE_TYPE_DIRECTORY, 0o755, uid=uid, gid=gid))
                    member.info.uid, member.info.gid = uid, gid
                    yield TreeEntry(
                        path, member.info, member.hard_link and names.join(root, member.hard_link)
                    )

    def _admit(self, field: str, path: bytes, info: FileInfo) -> list[bytes]:
        """Returns the parents that have not come yet, outermost first."""
        missing, parent = [], path
        while (parent := parent.rpartition(b"/")[0] or b".") not in self._folders:
            if parent in self._links:
                raise InvalidArgument.at(
                    field, f"{names.shown(path)} leads through the link {names.shown(parent)}"
                )
            missing.append(parent)
        if info.type == FILE_TYPE_DIRECTORY:
            self._folders.add(path)
        elif path in self._folders:
            raise InvalidArgument.at(field, f"{names.shown(path)} is a folder in an earlier entry")
        elif info.type == FILE_TYPE_SYMLINK:
            self._links.add(path)
        self._folders.update(missing)
        self._size += info.size
        self._count += 1 + len(missing)
        if self._size > self._limits.max_bytes or self._count > self._limits.max_entries:
            raise InvalidArgument.at(
                field,
                f"takes the manifest past {self._limits.max_bytes:,} bytes "
                f"or {self._limits.max_entries:,} files",
            )
        return missing[::-1]

    async def _content(self, field: str, entry: ManifestEntry, checkout: Checkout | None) -> _Stream:
        """Paths are relative to the entry."""
        source = entry.WhichOneof("source")
        if source in ("text", "data"):
            content = entry.data or entry.text.encode()
            yield TreeEntry(b".", self._info(FILE_TYPE_FILE, 0o644, size=len(content)))
            async for piece in in_pieces(content):
                yield piece
        elif source == "symlink":
            info = self._info(FILE_TYPE_SYMLINK, 0o777)
            info.link_target = entry.symlink
            yield TreeEntry(b".", info)
        else:
            is_news = entry.path.encode() not in self._folders or entry.HasField("mode") or entry.owner
            if is_news and not entry.archive.single_file:
                yield TreeEntry(b".", self._info(FILE_TYPE_DIRECTORY, 0o755))
            if source != "directory":
                async with aclosing(
                    checkout.members() if checkout else self._archive(field, entry)
                ) as members:
                    async for member in members:
                        yield member

    async def _archive(self, field: str, entry: ManifestEntry) -> _Stream:
        archive, field = entry.archive, f"{field}.archive"
        staged_id = archive.staged_id
        chunks = self._staged.read(self._tenant, staged_id, field) if staged_id else in_pieces(archive.tar)
        files = 0
        async with aclosing(chunks):
            async for member in tar.unpack(chunks, self._limits, field):
                if archive.single_file and isinstance(member, TreeEntry):
                    files += 1
                    if files > 1 or member.info.type != FILE_TYPE_FILE or member.hard_link:
                        raise InvalidArgument.at(field, "must hold one regular file and nothing else")
                    member = TreeEntry(b".", member.info)
                yield member
        if archive.single_file and not files:
            raise InvalidArgument.at(field, "holds no file")

    def _info(
        self, kind: FileType.ValueType, mode: int, *, size: int = 0, uid: int = 0, gid: int = 0
    ) -> FileInfo:
        info = FileInfo(type=kind, mode=mode, size=size, uid=uid, gid=gid)
        info.modify_time.seconds, info.modify_time.nanos = divmod(self._now, 10**9)
        return info
