# Generated from ../_async/transfers.py by `make generate`. Do not edit.
"""Moves files and folders between the caller's machine and a sandbox, with flat memory."""

import os
import warnings
from collections.abc import Generator, Iterable
from contextlib import closing

from sandyard._fields import build, several
from sandyard._local_files import Replacement, regular_size
from sandyard._paths import FileInfo, LocalPath, RemotePath, User, attributes
from sandyard._sources import Progress, file_pieces
from sandyard._sync import primitives
from sandyard._sync.files import Files
from sandyard._sync.primitives import Source
from sandyard._sync.upload import Upload
from sandyard.errors import ResourceExhausted, Unavailable
from sandyard.v1 import file_service_pb2 as service


class Transfers(Files):
    def upload_file(
        self,
        local: LocalPath,
        path: RemotePath,
        *,
        mode: int | None = None,
        owner: User = None,
        user: User = None,
        progress: Progress | None = None,
    ) -> FileInfo:
        """Copies a local file in, with its permission bits unless `mode` gives others."""
        size = primitives.run_blocking(regular_size, local)
        if mode is None and size is not None:
            mode = (primitives.run_blocking(os.stat, local)).st_mode & 0o777
        header = build(service.WriteFileRequest, **self._at(path, user), attributes=attributes(mode, owner))
        upload = Upload(
            self._rpc,
            self._files.UploadFile,
            service.UploadFileRequest(header=header),
            progress=progress,
            total=size,
        )
        return FileInfo.of((upload.send(lambda: file_pieces(local), repeatable=size is not None)).info)

    def download_file(
        self, path: RemotePath, local: LocalPath, *, user: User = None, progress: Progress | None = None
    ) -> FileInfo:
        """Copies a file out. The local one keeps its old content until all has arrived."""
        request = build(service.ReadFileRequest, **self._at(path, user))
        with closing(self._read(request)) as replies:
            reply: service.ReadFileResponse | None = next(replies)
            assert reply is not None
            info = FileInfo.of(reply.info)
            file = primitives.run_blocking(Replacement, local, info.mode | 0o600)
            try:
                while reply is not None:
                    primitives.run_blocking(file.write, reply.data)
                    if progress:
                        progress(request.offset, info.size)
                    reply = next(replies, None)
                primitives.run_blocking(file.commit)
            finally:
                file.discard()
        return info

    def upload_tree(
        self,
        local: LocalPath,
        path: RemotePath = ".",
        *,
        exclude: Iterable[str] | None = None,
        user: User = None,
        progress: Progress | None = None,
    ) -> service.TreeSummary:
        """Lays a local folder's content over `path`. `exclude` holds paths relative to the folder."""
        from sandyard._pack import pack

        # A missing folder should fail before the sandbox gets an empty one.
        primitives.run_blocking(lambda: os.scandir(local).close())
        excluded, left_out = several(exclude), service.TreeSummary()
        upload = self._tree_upload(path, user, False, progress)
        summary = (upload.send(lambda: pack(local, excluded, left_out), repeatable=True)).summary
        summary.skipped.extend(left_out.skipped)
        summary.skipped_count += left_out.skipped_count
        return summary

    def download_tree(
        self,
        path: RemotePath,
        local: LocalPath,
        *,
        exclude: Iterable[str] | None = None,
        outside_links: bool = False,
        max_bytes: int | None = None,
        user: User = None,
        progress: Progress | None = None,
    ) -> service.TreeSummary:
        """Lays a folder's content over a local one, and writes nothing outside that.

        The summary's `skipped` names what was left out: sockets, devices, pipes, unreadable files and,
        without `outside_links`, links that may lead out of the folder.
        """
        import tempfile

        from sandyard._unpack import unpack

        with closing(self._download(path, exclude, user)) as replies:
            reply = next(replies)
            primitives.run_blocking(os.makedirs, local, exist_ok=True)
            # Beside the files, since the usual temporary folder is often memory.
            with primitives.run_blocking(lambda: tempfile.TemporaryFile(dir=local)) as archive:
                size = 0
                while True:
                    size += primitives.run_blocking(archive.write, reply.data)
                    if max_bytes is not None and size > max_bytes:
                        raise ResourceExhausted(f"the folder's archive is over max_bytes ({max_bytes})")
                    if progress:
                        progress(size, None)
                    if reply.HasField("summary"):
                        break
                    reply = next(replies)
                next(replies, None)
                primitives.run_blocking(archive.seek, 0)
                primitives.run_blocking(unpack, archive, local, reply.summary, outside_links=outside_links)
        return reply.summary

    def write_tar(
        self, path: RemotePath, archive: Source, *, keep_owners: bool = False, user: User = None
    ) -> service.TreeSummary:
        """Unpacks a tar archive, plain or gzipped, over a folder."""
        upload = self._tree_upload(path, user, keep_owners, None)
        return (upload.send(lambda: archive, repeatable=isinstance(archive, bytes))).summary

    def stream_tar(
        self, path: RemotePath = ".", *, exclude: Iterable[str] | None = None, user: User = None
    ) -> Generator[bytes, None, None]:
        """Yields a folder as a tar archive, and warns if anything had to be left out."""
        with closing(self._download(path, exclude, user)) as replies:
            for reply in replies:
                if reply.data:
                    yield reply.data
                if count := reply.summary.skipped_count:
                    first = reply.summary.skipped[0]
                    message = f"{count} left out of the archive, such as {first.path!r}: {first.reason}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _download(
        self, path: RemotePath, exclude: Iterable[str] | None, user: User
    ) -> Generator[service.DownloadTreeResponse, None, None]:
        request = build(service.DownloadTreeRequest, **self._at(path, user), exclude=several(exclude))
        whole = False
        with closing(self._rpc.stream(self._files.DownloadTree, request, resumable=False)) as replies:
            for reply in replies:
                whole = reply.HasField("summary")
                yield reply
        if not whole:
            raise Unavailable("the archive ended early")

    def _tree_upload(
        self, path: RemotePath, user: User, keep_owners: bool, progress: Progress | None
    ) -> Upload[service.UploadTreeRequest, service.UploadTreeResponse]:
        header = build(service.UploadTreeRequest.Header, **self._at(path, user), keep_owners=keep_owners)
        return Upload(
            self._rpc, self._files.UploadTree, service.UploadTreeRequest(header=header), progress=progress
        )
