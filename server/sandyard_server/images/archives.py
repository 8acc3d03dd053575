"""Reads `docker save` archives and OCI layouts. Members are read in place and never extracted."""

import asyncio
import io
import os
import posixpath
import tarfile
import tempfile
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from pydantic import Field, RootModel

from sandyard.errors import ImageError, InvalidArgument
from sandyard_server.images import documents, reference
from sandyard_server.images.documents import Blueprint, Descriptor, Document, WrongPlatform
from sandyard_server.images.layers import LayerSource, disk_errors

MAX_IMAGES = 256
_MAX_MEMBERS = 100_000
_MAX_LINKS = 8
_CHUNK = 1 << 20


class _Saved(Document):
    config: str = Field(alias="Config")
    tags: list[str] = Field([], alias="RepoTags", max_length=256)
    layers: list[str] = Field([], alias="Layers")


class _SavedList(RootModel[list[_Saved]]):
    pass


class Archive:
    def __init__(self, file: IO[bytes], members: dict[str, tarfile.TarInfo]) -> None:
        self._file = file
        self._members = members

    async def blueprints(self, default_registry: str) -> list[Blueprint]:
        """The images that suit this machine. There is at least one."""
        if "manifest.json" in self._members:
            saved = documents.decode(_SavedList, await self._read("manifest.json"), "manifest.json").root
            readers = [partial(self._from_saved, entry, default_registry) for entry in saved]
        elif "index.json" in self._members:
            index = documents.decode(documents.Manifest, await self._read("index.json"), "index.json")
            readers = [partial(self._from_layout, entry, default_registry) for entry in index.manifests or []]
        else:
            raise ImageError("it has neither manifest.json nor index.json; make it with `docker save`")
        if len(readers) > MAX_IMAGES:
            raise ImageError(f"it holds {len(readers):,} images; the limit is {MAX_IMAGES}")
        found, refusal = [], ImageError("it holds no image")
        for read in readers:
            try:
                found.append(await read())
            except WrongPlatform as error:
                refusal = error
        if not found:
            raise refusal
        return found

    async def _from_saved(self, entry: _Saved, default_registry: str) -> Blueprint:
        content = await self._read(entry.config)
        named_digest = (
            f"sha256:{posixpath.basename(entry.config).removeprefix('sha256:').removesuffix('.json')}"
        )
        if reference.DIGEST.fullmatch(named_digest):
            documents.verified(content, named_digest, "configuration")
        config, diff_ids = documents.read_configuration(content, len(entry.layers))
        layers = [
            self._layer(path, diff_id, None) for path, diff_id in zip(entry.layers, diff_ids, strict=True)
        ]
        return Blueprint(config, layers, [_full_name(tag, default_registry) for tag in entry.tags])

    async def _from_layout(self, entry: Descriptor, default_registry: str) -> Blueprint:
        if not entry.platform.fits:
            raise WrongPlatform([entry.platform.label])
        described, blobs = await documents.choose_manifest(await self._blob(entry.digest), self._blob)
        config, diff_ids = documents.read_configuration(await self._blob(described.digest), len(blobs))
        layers = [
            self._layer(_blob_path(blob.digest), diff_id, blob.digest)
            for blob, diff_id in zip(blobs, diff_ids, strict=True)
        ]
        notes = entry.annotations
        name = notes.get("io.containerd.image.name") or notes.get("org.opencontainers.image.ref.name", "")
        # A layout may give a bare tag, which names nothing.
        return Blueprint(
            config, layers, [_full_name(name, default_registry)] if {"/", ":"} & set(name) else []
        )

    def _layer(self, path: str, diff_id: str, digest: str | None) -> LayerSource:
        member = self._find(path)
        return LayerSource(diff_id, digest, member.size, partial(self._stream, member), "archive")

    def _find(self, path: str) -> tarfile.TarInfo:
        name = path
        for _ in range(_MAX_LINKS):
            member = self._members.get(posixpath.normpath(name))
            if member is None:
                break
            if member.isreg():
                return member
            name = posixpath.join(posixpath.dirname(name) if member.issym() else "", member.linkname)
        raise ImageError(f"it lacks {path[:200]!r}")

    async def _blob(self, digest: str) -> bytes:
        return documents.verified(await self._read(_blob_path(digest)), digest, "metadata")

    async def _read(self, path: str) -> bytes:
        member = self._find(path)
        if member.size > documents.MAX_DOCUMENT:
            raise ImageError(f"{path[:200]!r} is larger than {documents.MAX_DOCUMENT:,} bytes")
        return b"".join([chunk async for chunk in self._stream(member)])

    async def _stream(self, member: tarfile.TarInfo) -> AsyncGenerator[bytes, None]:
        end = member.offset_data + member.size
        for offset in range(member.offset_data, end, _CHUNK):
            yield await asyncio.to_thread(os.pread, self._file.fileno(), min(_CHUNK, end - offset), offset)


@asynccontextmanager
async def receive(chunks: AsyncIterable[bytes], folder: Path, limit: int) -> AsyncIterator[Archive]:
    """Spools an upload to a file with no name, since its manifest may come last."""
    from sandyard_server.images import unpack

    with ExitStack() as files:

        async def spool(source: AsyncIterable[bytes]) -> io.BufferedReader:
            file = files.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
            size = 0
            async for chunk in source:
                size += len(chunk)
                if size > limit:
                    raise ImageError(f"it holds more than the limit of {limit:,} bytes")
                await asyncio.to_thread(_write_all, file, chunk)
            file.seek(0)
            return files.enter_context(io.BufferedReader(file))

        with disk_errors():
            try:
                file = await spool(chunks)
                if (plain := unpack.decompressed(file)) is not file:
                    packed, file = file, await spool(_read_all(plain))
                    await asyncio.to_thread(packed.close)
                members = await asyncio.to_thread(_list_members, file, unpack.StrictMember)
            except (*unpack.CORRUPTION, ValueError) as error:
                raise ImageError(f"it is corrupt, cut short or not a tar file ({error})") from None
        try:
            yield Archive(file, members)
        finally:
            # Freeing gigabytes takes a while.
            with suppress(OSError):
                await asyncio.to_thread(file.close)


def _write_all(file: io.FileIO, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]


async def _read_all(stream: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(stream.read, _CHUNK):
        yield chunk


def _list_members(file: IO[bytes], strict: type[tarfile.TarInfo]) -> dict[str, tarfile.TarInfo]:
    members = {}
    with tarfile.TarFile(fileobj=file, tarinfo=strict) as archive:
        for count, member in enumerate(archive):
            if count == _MAX_MEMBERS:
                raise ImageError(f"it holds more than {_MAX_MEMBERS:,} files; make it with `docker save`")
            members[posixpath.normpath(member.name)] = member
    return members


def _blob_path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _full_name(name: str, default_registry: str) -> str:
    try:
        return str(reference.parse(name, default_registry, f"its name {name[:200]!r}"))
    except InvalidArgument as error:
        raise ImageError(error.message) from None
