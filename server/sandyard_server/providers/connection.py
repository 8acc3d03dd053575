"""The way into one running sandbox: processes, files and ports.

Arguments arrive validated and complete: a command has `argv` (never `shell`), its whole environment,
an absolute `cwd` and a user; paths are absolute. A user is `user[:group]`, and empty means root.
What a connection leaves unimplemented raises Unsupported, and its provider must not claim.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from sandyard.errors import Unsupported
from sandyard.v1.file_pb2 import FileChange, FileInfo
from sandyard.v1.process_pb2 import Command, Input, Process, ProcessEvent, TerminalSize

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True, slots=True)
class Start:
    """A command to start, unless the sandbox already knows its id."""

    process_id: str
    command: Command
    #: 16 bytes that identify the request. The same id with another fingerprint is AlreadyExists.
    fingerprint: bytes
    stdin: bytes = b""
    keep_stdin_open: bool = False


@dataclass(frozen=True, slots=True)
class Reading:
    """Where a reader starts, and whether the command waits for it."""

    stdout_offset: int = 0
    stderr_offset: int = 0
    #: A command waits for such a reader, for a bounded time, before its oldest output is dropped.
    back_pressure: bool = True


@dataclass(frozen=True, slots=True)
class Grant:
    path: bytes
    writable: bool


@dataclass(frozen=True, slots=True)
class FileAccess:
    """Who a file call acts as, and where it may go."""

    user: str = ""
    #: With grants, a path that resolves outside all of them is PermissionDenied. The deepest one decides.
    grants: Sequence[Grant] | None = None


@dataclass(frozen=True, slots=True)
class Attributes:
    """What to set on a file. None leaves a thing as it is, or as a shell would make it."""

    mode: int | None = None
    #: `user[:group]`.
    owner: str | None = None
    modified_ns: int | None = None


@dataclass(frozen=True, slots=True)
class TreeEntry:
    """A member of a tree. A regular file's `info.size` bytes follow it in the stream."""

    #: Relative to the tree's root; `.` is the root.
    path: bytes
    info: FileInfo
    #: An earlier member that this one is a hard link to. No bytes follow.
    hard_link: bytes = b""
    #: Why it could not be read, if it could not. No bytes follow.
    skipped: str = ""


class Listener(ABC):
    @abstractmethod
    async def close(self) -> None:
        """Frees the port, and ends the connections that are open."""


class Connection(ABC):
    """Holds no resource while no call or listener is open. Broken transport raises GuestError."""

    @abstractmethod
    def exec(self, start: Start, reading: Reading) -> AsyncGenerator[ProcessEvent, None]:
        """Yields `started`, output and gaps, then `result`. Closing it leaves the command running."""

    def attach(self, process_id: str, reading: Reading) -> AsyncGenerator[ProcessEvent, None]:
        """The same for a known command."""
        _lacking("attaching to a command")

    async def write_stdin(self, process_id: str, piece: Input) -> int:
        """Returns the offset of the next write."""
        _lacking("input to a running command")

    async def signal(self, process_id: str, signal: int) -> None:
        _lacking("signals")

    async def resize(self, process_id: str, size: TerminalSize) -> None:
        _lacking("terminals")

    @abstractmethod
    async def list_processes(self) -> list[Process]:
        """Oldest first."""

    async def set_deadline(self, seconds: float) -> None:  # noqa: B027
        """Has the sandbox end itself after this long, where it can, in case the server never returns."""

    async def remember(self, key: str, value: bytes) -> None:
        """Keeps a value in the guest's memory, out of the workload's reach, until it stops. 1 MiB in all."""
        _lacking("ephemeral variables")

    async def recall(self, key: str) -> bytes | None:
        return None

    @abstractmethod
    def read_file(
        self, access: FileAccess, path: bytes, offset: int = 0, length: int | None = None
    ) -> AsyncGenerator[FileInfo | bytes, None]:
        """Yields the file's FileInfo, then its bytes."""

    @abstractmethod
    async def write_file(
        self,
        access: FileAccess,
        path: bytes,
        content: AsyncIterable[bytes],
        attributes: Attributes,
        *,
        append: bool = False,
        exclusive: bool = False,
    ) -> FileInfo:
        """Makes missing parents, and commits when `content` ends. If that raises, nothing has changed.

        As in a shell, it follows symlinks, needs write permission on the file, and keeps its mode and owner.
        """

    @abstractmethod
    async def stat(self, access: FileAccess, path: bytes, *, follow: bool = False) -> FileInfo: ...

    @abstractmethod
    def list_dir(self, access: FileAccess, path: bytes) -> AsyncGenerator[FileInfo, None]:
        """In no particular order."""

    @abstractmethod
    async def make_dir(
        self, access: FileAccess, path: bytes, attributes: Attributes, *, parents: bool
    ) -> None:
        """With `parents`, a folder that exists is no error."""

    @abstractmethod
    async def move(self, access: FileAccess, source: bytes, target: bytes, *, overwrite: bool) -> None:
        """As `mv -T`, across file systems too."""

    @abstractmethod
    async def remove(self, access: FileAccess, path: bytes, *, recursive: bool) -> None:
        """Never follows a symlink at the end of the path or below it."""

    async def set_attributes(self, access: FileAccess, path: bytes, attributes: Attributes) -> None:
        _lacking("modes and owners")

    def read_tree(
        self, access: FileAccess, root: bytes, *, exclude: Sequence[bytes] = (), cross_mounts: bool = True
    ) -> AsyncGenerator[TreeEntry | bytes, None]:
        """Yields parents before children, and follows no symlink. `exclude` is relative to `root`."""
        _lacking("trees")

    async def write_tree(
        self, access: FileAccess, root: bytes, members: AsyncIterable[TreeEntry | bytes], *, keep_owners: bool
    ) -> None:
        """Merges members into `root`, which is made if missing. No link lets one land outside it."""
        _lacking("trees")

    def watch(self, access: FileAccess, path: bytes, *, recursive: bool) -> AsyncGenerator[FileChange, None]:
        """Yields READY once the watch is in place, then changes."""
        _lacking("watching files")

    async def dial(self, port: int) -> Streams:
        """Connects to a TCP port on the sandbox's loopback. Nothing listening is FailedPrecondition."""
        _lacking("ports")

    async def listen(self, address: str, port: int, serve: Callable[[Streams], Awaitable[None]]) -> Listener:
        """Listens on a loopback address inside, and calls `serve` for each connection to it.

        The port stays bound while the server is down, and a later `listen` takes it over.
        """
        _lacking("egress")

    async def close(self) -> None:  # noqa: B027
        """Ends every open call, with GuestError, and every listener. Their ports stay bound."""


def is_root(user: str) -> bool:
    return user in ("", "root", "0", "root:root", "0:0")


def _lacking(what: str) -> NoReturn:
    raise Unsupported(f"this sandbox's provider does not support {what}")
