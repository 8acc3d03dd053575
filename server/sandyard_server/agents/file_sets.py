"""The three forms of a FileSet, read as one: the members of a tree."""

import asyncio
import hashlib
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass, field

from sandyard.errors import InvalidArgument
from sandyard.v1.agent_pb2 import AgentObject, FileSet
from sandyard.v1.file_pb2 import FILE_TYPE_FILE, FileInfo
from sandyard_server import checks
from sandyard_server.agents.objects import Objects
from sandyard_server.providers.connection import Connection, FileAccess, TreeEntry
from sandyard_server.workspace import names
from sandyard_server.workspace.tar import Members, TreeLimits, pack, unpack

LIMITS = TreeLimits(max_bytes=4 << 30, max_entries=100_000)
_LANES = 4
#: One stream writes this many small files sooner than a second could be opened.
_FILES_PER_LANE = 16


def is_file(entry: TreeEntry) -> bool:
    """Whether bytes follow it."""
    return entry.info.type == FILE_TYPE_FILE and not entry.hard_link


async def once(data: bytes) -> AsyncGenerator[bytes, None]:
    yield data


class FileSets:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects

    async def members(
        self, tenant: str, field: str, files: FileSet, limits: TreeLimits = LIMITS
    ) -> AsyncGenerator[TreeEntry | bytes, None]:
        if sum(map(bool, (files.files, files.tar, files.object_id))) != 1:
            raise InvalidArgument.at(field, "needs exactly one of `files`, `tar` and `object_id`")
        if files.files:
            checks.count(f"{field}.files", files.files, limits.max_entries)
            for member in _listed_members(field, files):
                yield member
            return
        chunks = once(files.tar)
        if files.object_id:
            chunks = self.objects.read(
                tenant, await self.objects.use(tenant, f"{field}.object_id", files.object_id)
            )
        async with aclosing(chunks):
            async for member in unpack(chunks, limits, field):
                yield member

    async def keep(self, tenant: str, field: str, files: FileSet) -> AgentObject:
        """Stores a set that has been read before, as a tar archive."""
        if files.object_id:
            return await self.objects.use(tenant, f"{field}.object_id", files.object_id)
        return await self.objects.put(
            tenant, once(files.tar) if files.tar else pack(self.members(tenant, field, files))
        )


def _listed_members(field: str, files: FileSet) -> list[TreeEntry | bytes]:
    members: list[TreeEntry | bytes] = []
    seen = {b"."}
    for index, file in enumerate(files.files):
        path = names.relative(f"{field}.files[{index}].path", file.path)
        if path in seen:
            raise InvalidArgument.at(f"{field}.files[{index}].path", f"{names.shown(path)} is taken")
        seen.add(path)
        data = file.data or file.text.encode()
        info = FileInfo(type=FILE_TYPE_FILE, size=len(data), mode=0o755 if file.executable else 0o644)
        info.modify_time.seconds = int(time.time())
        members += [TreeEntry(path, info), data] if data else [TreeEntry(path, info)]
    return members


@dataclass
class Survey:
    """What a tree holds."""

    #: Depends on names, modes and content, and not on order, times or owners.
    digest: str = ""
    paths: set[str] = field(default_factory=set)
    files: int = 0
    size: int = 0
    #: The content of the file that was asked for.
    wanted: bytes | None = None


async def survey(members: Members, wanted: str = "", limit: int = 0) -> Survey:
    found, content, digests = Survey(), None, []
    async for member in members:
        if isinstance(member, TreeEntry):
            info, path = member.info, member.path.decode(errors="replace")
            about = (member.path, info.type, info.mode, info.size, names.target_of(info), member.hard_link)
            digests.append(hashlib.sha256(repr(about).encode()))
            found.paths.add(path)
            found.files += info.type == FILE_TYPE_FILE
            found.size += info.size
            content = None
            if path == wanted:
                if not is_file(member):
                    raise InvalidArgument.at(wanted, "must be a regular file, not a link or a folder")
                checks.between(f"{wanted} (its size in bytes)", info.size, 0, limit)
                found.wanted = content = b""
        else:
            digests[-1].update(member)
            if content is not None:
                found.wanted = content = content + member
    found.digest = hashlib.sha256(b"".join(sorted(digest.digest() for digest in digests))).hexdigest()
    return found


async def write_in_parallel(
    connection: Connection, access: FileAccess, root: bytes, members: Members
) -> None:
    """Deals the regular files among several streams. Folders and links follow, as they may refer to them."""
    lanes: list[asyncio.Queue[TreeEntry | bytes | None]] = []
    rest: list[TreeEntry] = []

    async def drain(lane: asyncio.Queue[TreeEntry | bytes | None]) -> AsyncGenerator[TreeEntry | bytes, None]:
        while (member := await lane.get()) is not None:
            yield member

    async def replay() -> AsyncGenerator[TreeEntry, None]:
        for entry in rest:
            yield entry

    # A path that comes twice must keep its order, so it keeps its lane.
    lane_of: dict[bytes, int] = {}
    try:
        async with asyncio.TaskGroup() as group:
            async for member in members:
                if isinstance(member, TreeEntry):
                    if not is_file(member):
                        rest.append(member)
                        continue
                    index = lane_of.setdefault(member.path, len(lane_of) // _FILES_PER_LANE % _LANES)
                    if index == len(lanes):
                        lanes.append(asyncio.Queue(2 * _FILES_PER_LANE))
                        group.create_task(
                            connection.write_tree(access, root, drain(lanes[-1]), keep_owners=False)
                        )
                await lanes[index].put(member)
            for lane in lanes:
                await lane.put(None)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    if rest or not lanes:
        await connection.write_tree(access, root, replay(), keep_owners=False)


async def gzipped(chunks: AsyncIterable[bytes]) -> AsyncGenerator[bytes, None]:
    packer = zlib.compressobj(1, wbits=31)
    async for chunk in chunks:
        yield await asyncio.to_thread(packer.compress, chunk)
    yield packer.flush()
