"""Reads and changes a sandbox's files, as a shell run by `user` would."""

import io
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from typing import Any

from sandyard._async.handle import AsyncHandle
from sandyard._async.primitives import Source
from sandyard._async.upload import AsyncUpload
from sandyard._command import user_text
from sandyard._fields import build
from sandyard._paths import FileChange, FileInfo, RemotePath, User, attributes, path_fields
from sandyard._sources import PIECE_BYTES, as_bytes
from sandyard.errors import Aborted, FailedPrecondition, FileNotFound
from sandyard.v1 import file_service_pb2 as service


class AsyncFiles(AsyncHandle):
    async def read_file(
        self, path: RemotePath, *, offset: int = 0, length: int | None = None, user: User = None
    ) -> bytes:
        # Joining the pieces at the end would hold the file twice.
        content = io.BytesIO()
        async for piece in self.stream_file(path, offset=offset, length=length, user=user):
            content.write(piece)
        return content.getvalue()

    async def stream_file(
        self, path: RemotePath, *, offset: int = 0, length: int | None = None, user: User = None
    ) -> AsyncGenerator[bytes, None]:
        """Yields a file in pieces. It resumes after a drop, or raises Aborted if the file changed."""
        request = build(service.ReadFileRequest, **self._at(path, user), offset=offset, length=length)
        async with aclosing(self._read(request)) as replies:
            async for reply in replies:
                if reply.data:
                    yield reply.data

    async def media_type(self, path: RemotePath, *, user: User = None) -> str:
        """Such as `image/png`, judged by the file's first bytes and then by its name."""
        request = build(service.ReadFileRequest, **self._at(path, user), length=0, detect_media_type=True)
        return "".join([reply.media_type async for reply in self._read(request)][:1])

    async def write_file(
        self,
        path: RemotePath,
        content: Source,
        *,
        mode: int | None = None,
        owner: User = None,
        append: bool = False,
        exclusive: bool = False,
        user: User = None,
    ) -> FileInfo:
        """Writes bytes, text, a binary file or pieces. It makes parents. A failure changes nothing."""
        request = build(
            service.WriteFileRequest,
            **self._at(path, user),
            attributes=attributes(mode, owner),
            append=append,
            exclusive=exclusive,
        )
        repeatable = False
        if isinstance(content, bytes | bytearray | memoryview | str):
            content, repeatable = as_bytes(content), not (append or exclusive)
            if len(content) <= 2 * PIECE_BYTES:
                request.data = content
                written = await self._rpc.call(self._files.WriteFile, request, repeatable=repeatable)
                return FileInfo.of(written.info)
        upload = AsyncUpload(self._rpc, self._files.UploadFile, service.UploadFileRequest(header=request))
        return FileInfo.of((await upload.send(lambda: content, repeatable=repeatable)).info)

    async def stat(self, path: RemotePath, *, follow_links: bool = False, user: User = None) -> FileInfo:
        request = build(service.StatFileRequest, **self._at(path, user), follow_links=follow_links)
        return FileInfo.of((await self._rpc.call(self._files.StatFile, request)).info)

    async def exists(self, path: RemotePath, *, user: User = None) -> bool:
        """Whether anything has this name, be it a dangling link."""
        try:
            await self.stat(path, user=user)
        except (FileNotFound, FailedPrecondition) as error:
            if isinstance(error, FileNotFound) or error.details.get("errno") == "ENOTDIR":
                return False
            raise
        return True

    async def list_dir(self, path: RemotePath = ".", *, user: User = None) -> list[FileInfo]:
        """A folder's entries, by name. Links are listed as links."""
        request = build(service.ListDirectoryRequest, **self._at(path, user), page_size=10_000)
        pages = self._rpc.pages(self._files.ListDirectory, request)
        return [FileInfo.of(entry) async for page in pages for entry in page.entries]

    async def mkdir(
        self,
        path: RemotePath,
        *,
        parents: bool = False,
        mode: int | None = None,
        owner: User = None,
        user: User = None,
    ) -> None:
        """With `parents` it is `mkdir -p`, for which a folder that exists is fine."""
        request = build(
            service.MakeDirectoryRequest,
            **self._at(path, user),
            parents=parents,
            attributes=attributes(mode, owner),
        )
        await self._rpc.call(self._files.MakeDirectory, request, repeatable=parents)

    async def move(
        self, source: RemotePath, target: RemotePath, *, exclusive: bool = False, user: User = None
    ) -> None:
        """Renames, as `mv -T` does. `exclusive` refuses to replace the target."""
        request = build(
            service.MoveFileRequest,
            **self._at(source, user, "source"),
            **path_fields(target, "target"),
            exclusive=exclusive,
        )
        await self._rpc.call(self._files.MoveFile, request, repeatable=False)

    async def remove(
        self, path: RemotePath, *, recursive: bool = False, missing_ok: bool = False, user: User = None
    ) -> None:
        request = build(
            service.RemoveFileRequest, **self._at(path, user), recursive=recursive, allow_missing=missing_ok
        )
        await self._rpc.call(self._files.RemoveFile, request, repeatable=missing_ok)

    async def set_attributes(
        self,
        path: RemotePath,
        *,
        mode: int | None = None,
        owner: User = None,
        modified: datetime | None = None,
        user: User = None,
    ) -> None:
        request = build(
            service.SetFileAttributesRequest,
            **self._at(path, user),
            attributes=attributes(mode, owner, modified),
        )
        await self._rpc.call(self._files.SetFileAttributes, request)

    async def watch_files(
        self, path: RemotePath = ".", *, recursive: bool = True, user: User = None
    ) -> AsyncGenerator[FileChange, None]:
        """Yields `ready`, then changes. After a drop it yields `overflow`, as some may be missed."""
        request = build(service.WatchFilesRequest, **self._at(path, user), recursive=recursive)
        watching = False
        async with aclosing(self._rpc.stream(self._files.WatchFiles, request)) as replies:
            async for reply in replies:
                if reply.HasField("change"):
                    change = FileChange.of(reply.change)
                    yield FileChange("overflow", "", False) if watching and change.kind == "ready" else change
                    watching = True

    async def _read(self, request: service.ReadFileRequest) -> AsyncGenerator[service.ReadFileResponse, None]:
        first = None
        async with aclosing(self._rpc.stream(self._files.ReadFile, request)) as replies:
            async for reply in replies:
                if reply.HasField("info"):
                    first = first or reply.info
                    if reply.info != first:
                        raise Aborted(f"{first.name} changed while the connection was down; read it again")
                size = len(reply.data)
                request.offset += size
                if request.HasField("length"):
                    request.length -= size
                yield reply

    def _at(self, path: RemotePath, user: User, field: str = "path") -> dict[str, Any]:
        return {"sandbox": self.id, "user": user_text(user), **path_fields(path, field)}
