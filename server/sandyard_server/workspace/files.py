"""File calls in one sandbox, as one user, under the sandbox's path policy."""

import base64
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import aclosing

from sandyard.errors import FileNotFound, GuestError, InvalidArgument, ResourceExhausted
from sandyard.v1.file_pb2 import FileChange, FileInfo
from sandyard.v1.file_service_pb2 import (
    DownloadTreeResponse,
    FileAttributes,
    ListDirectoryResponse,
    ReadFileResponse,
    TreeSummary,
)
from sandyard_server import checks
from sandyard_server.providers.connection import Attributes, FileAccess
from sandyard_server.sandboxes.features import Live
from sandyard_server.workspace import media, names, policy, tar

_MAX_OFFSET = 2**63 - 1
_MAX_FOLDER = 5_000_000
_MAX_PAGE_BYTES = 2 * checks.MIB
_UNCHANGED = Attributes()


class Files:
    """Paths are bytes. A relative one starts at the sandbox's working folder."""

    def __init__(self, live: Live, user: str = "") -> None:
        checks.user("user", user)
        self.connection = live.connection
        self.access = FileAccess(user or live.user, policy.grants(live.sandbox.spec))
        self._cwd = live.cwd.encode()

    def resolve(self, path: bytes) -> bytes:
        """Leaves `..` and links to the sandbox's kernel."""
        whole = path if path.startswith(b"/") else names.join(self._cwd, path)
        checks.count("path", whole, checks.MAX_PATH, "bytes with the working folder")
        return whole

    async def read(
        self, path: bytes, offset: int = 0, length: int | None = None, *, detect_media_type: bool = False
    ) -> AsyncGenerator[ReadFileResponse, None]:
        checks.between("offset", offset, 0, _MAX_OFFSET)
        checks.between("length", length or 0, 0, _MAX_OFFSET)
        first = ReadFileResponse()
        if detect_media_type:
            head = b"".join([reply.data async for reply in self.read(path, 0, media.HEAD)])
            first.media_type = media.media_type(path, head)
        async with aclosing(
            self.connection.read_file(self.access, self.resolve(path), offset, length)
        ) as parts:
            info = await anext(parts, None)
            if not isinstance(info, FileInfo):
                raise GuestError("the sandbox did not describe the file that it read")
            first.info.CopyFrom(info)
            reply: ReadFileResponse | None = first
            async for part in parts:
                if not isinstance(part, bytes):
                    raise GuestError("the sandbox described a file twice")
                for start in range(0, len(part), checks.MIB):
                    reply = reply or ReadFileResponse()
                    reply.data = part[start : start + checks.MIB]
                    yield reply
                    reply = None
            if reply is not None:
                yield reply

    async def read_all(self, path: bytes, limit: int) -> tuple[FileInfo, bytes]:
        """Raises ResourceExhausted for a file of more than `limit` bytes."""
        info, content = FileInfo(), bytearray()
        async with aclosing(self.read(path, 0, limit + 1)) as replies:
            async for reply in replies:
                info.MergeFrom(reply.info)
                content += reply.data
                if max(len(content), info.size) > limit:
                    raise ResourceExhausted(f"{names.shown(path)} holds more than {limit:,} bytes")
        return info, bytes(content)

    async def write(
        self,
        path: bytes,
        content: bytes | AsyncIterable[bytes],
        attributes: Attributes = _UNCHANGED,
        *,
        append: bool = False,
        exclusive: bool = False,
    ) -> FileInfo:
        pieces = in_pieces(content) if isinstance(content, bytes) else content
        return await self.connection.write_file(
            self.access, self.resolve(path), pieces, attributes, append=append, exclusive=exclusive
        )

    async def stat(self, path: bytes, *, follow: bool = False) -> FileInfo:
        return await self.connection.stat(self.access, self.resolve(path), follow=follow)

    async def find(self, path: bytes, *, follow: bool = False) -> FileInfo | None:
        try:
            return await self.stat(path, follow=follow)
        except FileNotFound:
            return None

    async def list_page(self, path: bytes, page_size: int, page_token: str) -> ListDirectoryResponse:
        """Reads the whole folder for each page, and keeps only the names that could be on it."""
        checks.between("page_size", page_size, 0, 10_000)
        size, after = page_size or 1000, _name_in(page_token)
        found: list[FileInfo] = []
        seen = 0
        async with aclosing(self.connection.list_dir(self.access, self.resolve(path))) as entries:
            async for info in entries:
                if (seen := seen + 1) > _MAX_FOLDER:
                    raise ResourceExhausted(f"{names.shown(path)} holds over {_MAX_FOLDER:,} entries")
                if names.name_of(info) > after:
                    found.append(info)
                if len(found) > 2 * size + 1:
                    found = sorted(found, key=names.name_of)[: size + 1]
        page, room = ListDirectoryResponse(), _MAX_PAGE_BYTES
        for info in sorted(found, key=names.name_of):
            if len(page.entries) == size or room < 0:
                page.next_page_token = base64.urlsafe_b64encode(names.name_of(page.entries[-1])).decode()
                break
            room -= info.ByteSize() + 4
            page.entries.append(info)
        return page

    async def make_dir(self, path: bytes, attributes: Attributes = _UNCHANGED, *, parents: bool) -> None:
        await self.connection.make_dir(self.access, self.resolve(path), attributes, parents=parents)

    async def move(self, source: bytes, target: bytes, *, overwrite: bool) -> None:
        await self.connection.move(
            self.access, self.resolve(source), self.resolve(target), overwrite=overwrite
        )

    async def remove(self, path: bytes, *, recursive: bool = False, missing_ok: bool = False) -> None:
        if path.rstrip(b"/").rpartition(b"/")[2] in (b"", b".", b".."):
            raise InvalidArgument.at("path", "`/`, `.` and `..` cannot be removed; name the folder itself")
        try:
            await self.connection.remove(self.access, self.resolve(path), recursive=recursive)
        except FileNotFound:
            if not missing_ok:
                raise

    async def set_attributes(self, path: bytes, attributes: Attributes) -> None:
        await self.connection.set_attributes(self.access, self.resolve(path), attributes)

    async def download_tree(
        self, path: bytes, exclude: Sequence[str] = ()
    ) -> AsyncGenerator[DownloadTreeResponse, None]:
        checks.count("exclude", exclude, 1024)
        left_out = [names.relative(f"exclude[{index}]", text) for index, text in enumerate(exclude)]
        summary = TreeSummary()
        async with aclosing(
            self.connection.read_tree(self.access, self.resolve(path), exclude=left_out)
        ) as tree:
            async for piece in tar.pack(tree, summary):
                yield DownloadTreeResponse(data=piece)
        yield DownloadTreeResponse(summary=summary)

    async def upload_tree(
        self,
        path: bytes,
        archive: AsyncIterable[bytes],
        limits: tar.TreeLimits = tar.DEFAULT_LIMITS,
        *,
        keep_owners: bool = False,
    ) -> TreeSummary:
        summary = TreeSummary()
        await self.write_tree(path, tar.unpack(archive, limits, "data", summary), keep_owners=keep_owners)
        return summary

    async def write_tree(self, path: bytes, members: tar.Members, *, keep_owners: bool = False) -> None:
        await self.connection.write_tree(self.access, self.resolve(path), members, keep_owners=keep_owners)

    def watch(self, path: bytes, *, recursive: bool) -> AsyncGenerator[FileChange, None]:
        return self.connection.watch(self.access, self.resolve(path), recursive=recursive)


def checked_attributes(message: FileAttributes) -> Attributes:
    mode = modified_ns = None
    if message.HasField("mode"):
        mode = checked_mode("attributes.mode", message.mode)
    if message.HasField("modify_time"):
        time = message.modify_time
        if not (abs(time.seconds) < 9 * 10**9 and 0 <= time.nanos < 10**9):
            raise InvalidArgument.at(
                "attributes.modify_time", "must be a time between the years 1685 and 2254"
            )
        modified_ns = time.seconds * 10**9 + time.nanos
    checks.user("attributes.owner", message.owner)
    return Attributes(mode, message.owner or None, modified_ns)


def checked_mode(field: str, mode: int) -> int:
    if mode > 0o7777:
        raise InvalidArgument.at(field, f"is 0{mode:o} in octal; the limit is 07777")
    return mode


async def in_pieces(content: bytes) -> AsyncGenerator[bytes, None]:
    for start in range(0, len(content), tar.PIECE):
        yield content[start : start + tar.PIECE]


def _name_in(page_token: str) -> bytes:
    try:
        return base64.b64decode(page_token[:2048], altchars=b"-_", validate=True)
    except ValueError:
        raise InvalidArgument.at("page_token", "is not one that this server gave out") from None
