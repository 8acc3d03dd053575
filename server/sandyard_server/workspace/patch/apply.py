"""Applies a patch: matches all of it in memory, then changes files in steps that can be undone."""

import asyncio
import posixpath
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from sandyard.errors import (
    AlreadyExists,
    DataLoss,
    FailedPrecondition,
    FileNotFound,
    InvalidArgument,
    SandyardError,
)
from sandyard.v1.file_pb2 import FILE_TYPE_DIRECTORY, FileInfo
from sandyard.v1.file_service_pb2 import (
    PATCH_ACTION_ADD,
    PATCH_ACTION_DELETE,
    ApplyPatchRequest,
    ApplyPatchResponse,
    PatchOperation,
)
from sandyard_server.checks import MIB
from sandyard_server.providers.connection import Attributes
from sandyard_server.workspace import names
from sandyard_server.workspace.files import Files
from sandyard_server.workspace.patch import diff, envelope

_MAX_FILE = 16 * MIB
_MAX_TOTAL = 64 * MIB
_SECONDS_TO_MATCH = 20

_Step = Callable[[], Awaitable[object]]


@dataclass(frozen=True, slots=True)
class _Version:
    content: bytes
    #: None for what an earlier operation of the patch wrote.
    info: FileInfo | None = None


async def apply_patch(files: Files, request: ApplyPatchRequest) -> ApplyPatchResponse:
    """Run it in a task that callers cannot cancel."""
    edit = _Edit(files)
    reply = ApplyPatchResponse()
    for field, operation in await asyncio.to_thread(envelope.operations, request):
        path = names.shown(operation.path.encode())
        try:
            patched = await edit.plan(operation)
        except diff.Malformed as problem:
            raise InvalidArgument.at(field, f"{path}: {problem}") from None
        except diff.Mismatch as problem:
            raise FailedPrecondition(
                f"the patch does not match {path}: {problem}", path=operation.path[:300]
            ) from None
        if request.HasField("max_fuzz") and patched.fuzz > request.max_fuzz:
            raise FailedPrecondition(
                f"{path} needs fuzz {patched.fuzz:,}, which is over max_fuzz: {patched.notes[0]}",
                path=operation.path[:300],
            )
        reply.files.add(
            action=operation.action,
            path=operation.path,
            moved_to=operation.move_to,
            fuzz=min(patched.fuzz, 2**32 - 1),
            notes=patched.notes,
        )
    reply.fuzz = min(sum(file.fuzz for file in reply.files), 2**32 - 1)
    if not request.dry_run:
        await edit.commit()
    return reply


class _Edit:
    def __init__(self, files: Files) -> None:
        self._files = files
        #: What the operations so far have made of each path; None once it is gone.
        self._planned: dict[bytes, _Version | None] = {}
        self._room = _MAX_TOTAL
        self._steps: list[_Step] = []
        self._undo: list[_Step] = []
        self._set_aside: list[bytes] = []
        self._seconds_left: float = _SECONDS_TO_MATCH

    async def plan(self, operation: PatchOperation) -> diff.Patched:
        path = self._whole(operation.path)
        patched = diff.Patched("")
        if operation.action == PATCH_ACTION_ADD:
            content = (await asyncio.to_thread(diff.created, operation.diff)).encode()
            await self._must_be_free(path)
            self._planned[path] = _Version(content)
            self._steps.append(partial(self._add, path, content))
            return patched
        if operation.action == PATCH_ACTION_DELETE:
            await self._must_be_file(path)
            self._planned[path] = None
            self._steps.append(partial(self._delete, path))
            return patched
        await self._must_be_file(path)
        old = self._planned[path] = self._planned.get(path) or await self._read(path)
        if operation.diff:
            began = time.monotonic()
            text = old.content.decode(errors="surrogateescape")
            patched = await asyncio.to_thread(diff.updated, text, operation.diff, began + self._seconds_left)
            self._seconds_left -= time.monotonic() - began
            content = patched.text.encode(errors="surrogateescape")
            self._spend(len(content) if old.info is None else 0)
            self._planned[path] = _Version(content)
            self._steps.append(partial(self._update, path, old, content))
        if operation.move_to and (target := self._whole(operation.move_to)) != path:
            await self._must_be_free(target)
            self._planned[target], self._planned[path] = self._planned[path], None
            self._steps.append(partial(self._move, path, target))
        return patched

    async def commit(self) -> None:
        try:
            for step in self._steps:
                await step()
        except BaseException as error:
            failures = []
            for undo in reversed(self._undo):
                try:
                    await undo()
                except SandyardError as failure:
                    failures.append(failure)
            if failures and isinstance(error, SandyardError):
                raise DataLoss(
                    f"the patch failed ({error}), and part of it remains: {failures[0]}"
                ) from error
            raise
        for path in self._set_aside:
            await self._files.remove(path, missing_ok=True)

    def _whole(self, path: str) -> bytes:
        parts = self._files.resolve(path.encode()).split(b"/")
        return b"/" + b"/".join(part for part in parts if part not in (b"", b"."))

    def _spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise FailedPrecondition(f"the files that the patch updates hold over {_MAX_TOTAL:,} bytes")

    async def _read(self, path: bytes) -> _Version:
        info, content = await self._files.read_all(path, _MAX_FILE)
        self._spend(len(content))
        return _Version(content, info)

    async def _must_be_free(self, path: bytes) -> None:
        found = self._planned[path] if path in self._planned else await self._files.find(path)
        if found is not None:
            raise AlreadyExists(f"{names.shown(path)} exists; update it, or delete it first", errno="EEXIST")

    async def _must_be_file(self, path: bytes) -> None:
        if path not in self._planned:
            if (await self._files.stat(path)).type == FILE_TYPE_DIRECTORY:
                raise FailedPrecondition(f"{names.shown(path)} is a folder", errno="EISDIR")
        elif self._planned[path] is None:
            raise FileNotFound(f"the patch has already moved or deleted {names.shown(path)}", errno="ENOENT")

    async def _make_parents(self, path: bytes) -> None:
        missing = []
        while (path := posixpath.dirname(path)) != b"/" and await self._files.find(path) is None:
            missing.append(path)
        for folder in reversed(missing):
            await self._files.make_dir(folder, parents=False)
            self._undo.append(partial(self._files.remove, folder))

    async def _add(self, path: bytes, content: bytes) -> None:
        await self._make_parents(path)
        await self._files.write(path, content, exclusive=True)
        self._undo.append(partial(self._files.remove, path))

    async def _update(self, path: bytes, old: _Version, content: bytes) -> None:
        # The same file can come twice under two names, or be changed by a command meanwhile.
        info, current = await self._files.read_all(path, _MAX_TOTAL)
        if current != old.content:
            raise FailedPrecondition(f"{names.shown(path)} changed while the patch was being applied")
        await self._files.write(path, content)
        self._undo.append(partial(self._restore, path, old.content, info))

    async def _restore(self, path: bytes, content: bytes, info: FileInfo) -> None:
        try:
            await self._files.write(path, content, Attributes(modified_ns=info.modify_time.ToNanoseconds()))
        except SandyardError:  # Only an owner may set a time, and some providers cannot.
            await self._files.write(path, content)

    async def _move(self, path: bytes, target: bytes) -> None:
        await self._make_parents(target)
        await self._files.move(path, target, overwrite=False)
        self._undo.append(partial(self._files.move, target, path, overwrite=False))

    async def _delete(self, path: bytes) -> None:
        aside = posixpath.join(posixpath.dirname(path), b".sandyard-" + secrets.token_hex(8).encode())
        await self._move(path, aside)
        self._set_aside.append(aside)
