"""Handlers of the calls on a sandbox's files."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

from sandyard.v1 import file_service_pb2 as pb
from sandyard.v1.process_pb2 import Heartbeat
from sandyard_server import checks
from sandyard_server.caller import Caller, Role
from sandyard_server.rpc.handler import rpc
from sandyard_server.rpc.uploads import Upload
from sandyard_server.sandboxes import Sandboxes
from sandyard_server.tasks import Tasks
from sandyard_server.workspace.files import Files, checked_attributes
from sandyard_server.workspace.names import chosen
from sandyard_server.workspace.patch import apply_patch
from sandyard_server.workspace.tar import TreeLimits

_MAX_CONTENT = 3 * checks.MIB
_ROOT = "0"


class FileHandlers:
    """Even reading needs the normal role, since files can hold secrets."""

    def __init__(self, sandboxes: Sandboxes, tasks: Tasks, limits: TreeLimits) -> None:
        self._sandboxes = sandboxes
        self._tasks = tasks
        self._limits = limits
        self._patching: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @rpc(Role.NORMAL)
    async def ReadFile(
        self, request: pb.ReadFileRequest, caller: Caller
    ) -> AsyncGenerator[pb.ReadFileResponse, None]:
        path = chosen("path", request.path, request.raw_path)
        length = request.length if request.HasField("length") else None
        async with (
            self._files(caller, request.sandbox, request.user) as files,
            aclosing(
                files.read(path, request.offset, length, detect_media_type=request.detect_media_type)
            ) as replies,
        ):
            async for reply in replies:
                yield reply

    @rpc(Role.NORMAL)
    async def WriteFile(self, request: pb.WriteFileRequest, caller: Caller) -> pb.WriteFileResponse:
        path, attributes = (
            chosen("path", request.path, request.raw_path),
            checked_attributes(request.attributes),
        )
        content = _content(request)
        async with self._files(caller, request.sandbox, _actor(request)) as files:
            info = await files.write(
                path, content, attributes, append=request.append, exclusive=request.exclusive
            )
        return pb.WriteFileResponse(info=info)

    @rpc(Role.NORMAL)
    async def UploadFile(
        self, requests: AsyncIterator[pb.UploadFileRequest], caller: Caller
    ) -> AsyncGenerator[pb.UploadFileResponse, None]:
        upload = Upload(requests)
        header: pb.WriteFileRequest = await upload.header()
        path, attributes = chosen("path", header.path, header.raw_path), checked_attributes(header.attributes)
        content = upload.data(_content(header))
        async with self._files(caller, header.sandbox, _actor(header)) as files:
            write = partial(
                files.write, path, content, attributes, append=header.append, exclusive=header.exclusive
            )
            async for reply in upload.replies(pb.UploadFileResponse, "info", write):
                yield reply

    @rpc(Role.NORMAL)
    async def StatFile(self, request: pb.StatFileRequest, caller: Caller) -> pb.StatFileResponse:
        path = chosen("path", request.path, request.raw_path)
        async with self._files(caller, request.sandbox, request.user) as files:
            return pb.StatFileResponse(info=await files.stat(path, follow=request.follow_links))

    @rpc(Role.NORMAL)
    async def ListDirectory(
        self, request: pb.ListDirectoryRequest, caller: Caller
    ) -> pb.ListDirectoryResponse:
        path = chosen("path", request.path, request.raw_path, default=b".")
        async with self._files(caller, request.sandbox, request.user) as files:
            return await files.list_page(path, request.page_size, request.page_token)

    @rpc(Role.NORMAL)
    async def MakeDirectory(
        self, request: pb.MakeDirectoryRequest, caller: Caller
    ) -> pb.MakeDirectoryResponse:
        path, attributes = (
            chosen("path", request.path, request.raw_path),
            checked_attributes(request.attributes),
        )
        async with self._files(caller, request.sandbox, _actor(request)) as files:
            await files.make_dir(path, attributes, parents=request.parents)
        return pb.MakeDirectoryResponse()

    @rpc(Role.NORMAL)
    async def MoveFile(self, request: pb.MoveFileRequest, caller: Caller) -> pb.MoveFileResponse:
        source = chosen("source", request.source, request.raw_source)
        target = chosen("target", request.target, request.raw_target)
        async with self._files(caller, request.sandbox, request.user) as files:
            await files.move(source, target, overwrite=not request.exclusive)
        return pb.MoveFileResponse()

    @rpc(Role.NORMAL)
    async def RemoveFile(self, request: pb.RemoveFileRequest, caller: Caller) -> pb.RemoveFileResponse:
        path = chosen("path", request.path, request.raw_path)
        async with self._files(caller, request.sandbox, request.user) as files:
            await files.remove(path, recursive=request.recursive, missing_ok=request.allow_missing)
        return pb.RemoveFileResponse()

    @rpc(Role.NORMAL)
    async def SetFileAttributes(
        self, request: pb.SetFileAttributesRequest, caller: Caller
    ) -> pb.SetFileAttributesResponse:
        path, attributes = (
            chosen("path", request.path, request.raw_path),
            checked_attributes(request.attributes),
        )
        async with self._files(caller, request.sandbox, _actor(request)) as files:
            await files.set_attributes(path, attributes)
        return pb.SetFileAttributesResponse()

    @rpc(Role.NORMAL)
    async def DownloadTree(
        self, request: pb.DownloadTreeRequest, caller: Caller
    ) -> AsyncGenerator[pb.DownloadTreeResponse, None]:
        path = chosen("path", request.path, request.raw_path, default=b".")
        async with (
            self._files(caller, request.sandbox, request.user) as files,
            aclosing(files.download_tree(path, request.exclude)) as replies,
        ):
            async for reply in replies:
                yield reply

    @rpc(Role.NORMAL)
    async def UploadTree(
        self, requests: AsyncIterator[pb.UploadTreeRequest], caller: Caller
    ) -> AsyncGenerator[pb.UploadTreeResponse, None]:
        upload = Upload(requests)
        header: pb.UploadTreeRequest.Header = await upload.header()
        path = chosen("path", header.path, header.raw_path, default=b".")
        async with self._files(
            caller, header.sandbox, header.user or (_ROOT if header.keep_owners else "")
        ) as files:
            unpack = partial(
                files.upload_tree, path, upload.data(), self._limits, keep_owners=header.keep_owners
            )
            async for reply in upload.replies(pb.UploadTreeResponse, "summary", unpack):
                yield reply

    @rpc(Role.NORMAL, heartbeat=pb.WatchFilesResponse(heartbeat=Heartbeat()))
    async def WatchFiles(
        self, request: pb.WatchFilesRequest, caller: Caller
    ) -> AsyncGenerator[pb.WatchFilesResponse, None]:
        path = chosen("path", request.path, request.raw_path, default=b".")
        async with (
            self._files(caller, request.sandbox, request.user) as files,
            aclosing(files.watch(path, recursive=request.recursive)) as changes,
        ):
            async for change in changes:
                yield pb.WatchFilesResponse(change=change)

    @rpc(Role.NORMAL)
    async def ApplyPatch(self, request: pb.ApplyPatchRequest, caller: Caller) -> pb.ApplyPatchResponse:
        async def apply() -> pb.ApplyPatchResponse:
            async with (
                self._sandboxes.use(caller, request.sandbox) as live,
                self._patching.setdefault(live.sandbox.id, asyncio.Lock()),
            ):
                return await apply_patch(Files(live, request.user), request)

        return await self._tasks.run(apply(), "apply a patch")

    @asynccontextmanager
    async def _files(self, caller: Caller, sandbox: str, user: str) -> AsyncIterator[Files]:
        async with self._sandboxes.use(caller, sandbox) as live:
            yield Files(live, user)


def _actor(request: pb.WriteFileRequest | pb.MakeDirectoryRequest | pb.SetFileAttributesRequest) -> str:
    """Only root can give a file away."""
    return request.user or (_ROOT if request.attributes.owner else "")


def _content(request: pb.WriteFileRequest) -> bytes:
    content = request.data or request.text.encode()
    checks.count(
        request.WhichOneof("content") or "data", content, _MAX_CONTENT, "bytes (UploadFile takes more)"
    )
    return content
