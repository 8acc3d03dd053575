"""Unpacked layers on disk, shared by content and counted by who needs them."""

import asyncio
import errno
import json
import os
import secrets
import sys
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import structlog

from sandyard.errors import FailedPrecondition, ImageError, ResourceExhausted, SandyardError

log = structlog.get_logger()

#: Writes the id maps of a process that has just made a user namespace.
MapIds = Callable[[int], Awaitable[None]]

_PROGRAM = Path(__file__).with_name("unpack.py")
_DELETE_BATCH = 256


@dataclass(frozen=True, slots=True)
class Layer:
    #: The digest of its uncompressed tar file.
    diff_id: str
    folder: str
    size: int
    #: Its root is opaque, which overlayfs cannot express.
    hides_lower: bool


@dataclass(frozen=True, slots=True)
class LayerSource:
    diff_id: str
    #: The digest of the bytes that `read` yields, where it is known.
    digest: str | None
    size: int
    read: Callable[[], AsyncGenerator[bytes, None]]
    #: Fetches of one layer are merged only within an origin, so a slow registry holds up no other.
    origin: str


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise _disk_full() from error
        raise FailedPrecondition(f"the server cannot use its folder of images: {error.strerror}") from error


def _disk_full() -> ResourceExhausted:
    return ResourceExhausted("the server's disk is full; `sandyard image prune` removes unused images")


class Layers:
    """A layer lives while it is pinned. Any other folder here is rubbish, so a crash needs no journal."""

    def __init__(self, folder: Path, map_ids: MapIds) -> None:
        self.folder = folder
        self._map_ids = map_ids
        self._ready: dict[str, Layer] = {}
        self._pins: Counter[str] = Counter()
        self._rubbish: list[str] = []
        self._sweeping = asyncio.Lock()
        self._fetching: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    def adopt(self, layers: Iterable[Layer], found: Iterable[str]) -> None:
        """Takes over what an earlier server left: the layers that images name, and the folders that exist."""
        self._ready = {layer.diff_id: layer for layer in layers}
        self._rubbish = list(set(found) - {layer.folder for layer in self._ready.values()})

    def path(self, layer: Layer) -> Path:
        return self.folder / layer.folder / "fs"

    def get(self, diff_id: str) -> Layer | None:
        return self._ready.get(diff_id)

    def pin(self, diff_ids: Iterable[str]) -> None:
        self._pins.update(diff_ids)

    def unpin(self, diff_ids: Iterable[str]) -> int:
        """Returns how many bytes the next sweep frees by it."""
        freed = 0
        for diff_id in diff_ids:
            self._pins[diff_id] -= 1
            if not self._pins[diff_id]:
                del self._pins[diff_id]
                if layer := self._ready.pop(diff_id, None):
                    self._rubbish.append(layer.folder)
                    freed += layer.size
        return freed

    async def fetch(self, source: LayerSource, limit: int) -> Layer:
        """Unpacks a pinned layer, unless it is here or on its way."""
        async with self._fetching.setdefault((source.origin, source.diff_id), asyncio.Lock()):
            if source.diff_id not in self._ready:
                folder = secrets.token_hex(6)
                try:
                    self._ready.setdefault(source.diff_id, await self._unpack(source, folder, limit))
                finally:
                    if (kept := self._ready.get(source.diff_id)) is None or kept.folder != folder:
                        self._rubbish.append(folder)
            return self._ready[source.diff_id]

    async def sweep(self) -> None:
        """Deletes the rubbish. What cannot go now is tried again next time."""
        async with self._sweeping:
            while batch := self._rubbish[:_DELETE_BATCH]:
                try:
                    await self._delete(batch)
                except (SandyardError, OSError) as error:
                    log.warning("cannot delete unused layers", error=str(error))
                    return
                del self._rubbish[: len(batch)]

    async def _unpack(self, source: LayerSource, folder: str, limit: int) -> Layer:
        path = self.folder / folder
        with disk_errors():
            path.mkdir()
            # The mapped root is a stranger to the host. Nobody else can guess or list this name.
            path.chmod(0o777)
        try:
            async with self._run(path, "unpack", str(limit)) as process, aclosing(source.read()) as chunks:
                await _feed(process, chunks)
                report = await _read_report(process)
            if source.digest not in (None, report["digest"]) or source.diff_id != report["diff_id"]:
                raise ImageError("it is corrupt: its content does not match its digest")
        except ImageError as error:
            raise ImageError(f"layer {(source.digest or source.diff_id)[:19]}: {error}") from None
        path.chmod(0o711)
        return Layer(source.diff_id, folder, report["size"], report["hides_lower"])

    async def _delete(self, folders: list[str]) -> None:
        def each(action: Callable[[Path], None]) -> None:
            for folder in folders:
                with suppress(FileNotFoundError):
                    action(self.folder / folder)

        await asyncio.to_thread(each, lambda path: path.chmod(0o777))
        async with self._run(self.folder, "delete", *folders) as process:
            await _read_report(process)
        await asyncio.to_thread(each, os.rmdir)

    @asynccontextmanager
    async def _run(self, cwd: Path, *arguments: str) -> AsyncIterator[asyncio.subprocess.Process]:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-X", "utf8", _PROGRAM, *arguments, cwd=cwd, stdin=pipe, stdout=pipe
        )
        assert process.stdin
        try:
            await _read_report(process)
            await self._map_ids(process.pid)
            process.stdin.write(b"\n")
            yield process
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            process.stdin.close()
            await process.wait()


async def _feed(process: asyncio.subprocess.Process, chunks: AsyncIterator[bytes]) -> None:
    """Stops early if the process does, whose report then says why."""
    assert process.stdin
    async for chunk in chunks:
        if process.stdin.is_closing():
            return
        try:
            process.stdin.write(chunk)
            await process.stdin.drain()
        except ConnectionError:
            return
    process.stdin.close()


async def _read_report(process: asyncio.subprocess.Process) -> dict[str, Any]:
    assert process.stdout
    line = await process.stdout.readline()
    if not line:
        raise FailedPrecondition(f"the process that unpacks layers ended with status {await process.wait()}")
    report: dict[str, Any] = json.loads(line)
    match report.get("failure"):
        case "layer":
            raise ImageError(report["message"])
        case "full":
            raise _disk_full()
        case "host":
            raise FailedPrecondition(f"this host cannot keep image layers: {report['message']}")
    return report
