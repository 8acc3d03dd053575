"""A Connection that talks to a guest. Each call dials anew, so an idle sandbox costs nothing."""

import asyncio
import struct
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Sequence

from sandyard.errors import InvalidArgument
from sandyard.v1.file_pb2 import FileChange, FileInfo
from sandyard.v1.process_pb2 import Input, Process, ProcessEvent, TerminalSize
from sandyard_server.providers.connection import (
    Attributes,
    Connection,
    FileAccess,
    Listener,
    Reading,
    Start,
    Streams,
    TreeEntry,
)
from sandyard_server.providers.guest import commands, files
from sandyard_server.providers.guest.channel import Channels
from sandyard_server.providers.guest.dialers import Dialer
from sandyard_server.providers.guest.files import encode_attributes, encode_target
from sandyard_server.providers.guest.ports import GuestListener, encode_port, open_streams
from sandyard_server.providers.guest.wire import U32, U64, Ask, Fields, Frame, blob, nonsense, text, texts

_PIECE = struct.Struct("<?Q?")
#: More than a guest can hold: running, ended, and ended but still being read.
_MAX_PROCESSES = 8192
_TO_THE_END = (1 << 64) - 1
_LONGEST_DEADLINE_MS = (1 << 48) - 1


class GuestConnection(Connection):
    """`patience` is how many seconds the guest may be silent. It sends heartbeats four times as often."""

    def __init__(self, dial: Dialer, token: bytes, *, patience: float = 60.0) -> None:
        self._channels = Channels(dial, token, patience)
        self._listeners: set[GuestListener] = set()
        self._dialled: weakref.WeakSet[asyncio.StreamWriter] = weakref.WeakSet()

    async def ping(self) -> None:
        """Returns once the guest has answered."""
        await self._channels.call(Ask.PING)

    def exec(self, start: Start, reading: Reading) -> AsyncGenerator[ProcessEvent, None]:
        return self._follow(Ask.EXEC, commands.encode_exec(start, reading), start.process_id, reading)

    def attach(self, process_id: str, reading: Reading) -> AsyncGenerator[ProcessEvent, None]:
        return self._follow(Ask.ATTACH, [commands.encode_attach(process_id, reading)], process_id, reading)

    async def _follow(
        self, ask: Ask, request: Sequence[bytes], process_id: str, reading: Reading
    ) -> AsyncGenerator[ProcessEvent, None]:
        with await self._channels.open(ask, *request) as channel:
            del request
            events = commands.Events(channel, process_id, reading)
            yield await events.started()
            while not events.ended:
                yield await events.next()

    async def write_stdin(self, process_id: str, piece: Input) -> int:
        data = piece.data
        head = text(process_id) + _PIECE.pack(piece.HasField("offset"), piece.offset, piece.close)
        reply = await self._channels.call(Ask.STDIN, head, U32.pack(len(data)), data, patient=True)
        return Fields(reply).number(U64)

    async def signal(self, process_id: str, signal: int) -> None:
        if not 0 <= signal <= 64:
            raise InvalidArgument.at("signal", "must be from 0 to 64")
        await self._channels.call(Ask.SIGNAL, text(process_id), bytes([signal]))

    async def resize(self, process_id: str, size: TerminalSize) -> None:
        await self._channels.call(Ask.RESIZE, text(process_id), U32.pack(size.rows), U32.pack(size.columns))

    async def list_processes(self) -> list[Process]:
        processes: list[Process] = []
        with await self._channels.open(Ask.PROCESSES) as channel:
            while (payload := await channel.next_of(Frame.PROCESS, patient=False)) is not None:
                if len(processes) == _MAX_PROCESSES:
                    raise nonsense("more commands than it can hold")
                processes.append(commands.decode_process(payload, Process()))
        return processes

    async def set_deadline(self, seconds: float) -> None:
        await self._channels.call(
            Ask.DEADLINE, U64.pack(int(min(max(seconds, 0) * 1000, _LONGEST_DEADLINE_MS)))
        )

    async def remember(self, key: str, value: bytes) -> None:
        await self._channels.call(Ask.REMEMBER, text(key), blob(value))

    async def recall(self, key: str) -> bytes | None:
        with await self._channels.open(Ask.RECALL, text(key)) as channel:
            return await channel.next_of(Frame.DATA, patient=False)

    async def read_file(
        self, access: FileAccess, path: bytes, offset: int = 0, length: int | None = None
    ) -> AsyncGenerator[FileInfo | bytes, None]:
        left = _TO_THE_END if length is None else length
        request = encode_target(access, path), U64.pack(offset), U64.pack(left)
        with await self._channels.open(Ask.READ, *request) as channel:
            yield files.decode_info_of(path, await channel.expect(Frame.INFO))
            while (data := await channel.next_of(Frame.DATA)) is not None:
                left -= len(data)
                if left < 0 or not data:
                    raise nonsense("other bytes than were asked for")
                yield data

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
        request = encode_target(access, path), encode_attributes(attributes), bytes([append, exclusive])
        with await self._channels.open(Ask.WRITE, *request) as channel:
            upload = files.Upload(channel)
            async for data in content:
                await upload.data(data)
            return files.decode_info_of(path, await upload.commit())

    async def stat(self, access: FileAccess, path: bytes, *, follow: bool = False) -> FileInfo:
        reply = await self._channels.call(Ask.STAT, encode_target(access, path), bytes([follow]))
        return files.decode_info_of(path, reply)

    async def list_dir(self, access: FileAccess, path: bytes) -> AsyncGenerator[FileInfo, None]:
        with await self._channels.open(Ask.LIST, encode_target(access, path)) as channel:
            while (payload := await channel.next_of(Frame.ENTRY)) is not None:
                entry = files.decode_entry(payload)
                if b"/" in entry.path or entry.path == b".":
                    raise nonsense("a name that cannot be")
                yield entry.info

    async def make_dir(
        self, access: FileAccess, path: bytes, attributes: Attributes, *, parents: bool
    ) -> None:
        request = encode_target(access, path), encode_attributes(attributes), bytes([parents])
        await self._channels.call(Ask.MAKE_DIR, *request)

    async def move(self, access: FileAccess, source: bytes, target: bytes, *, overwrite: bool) -> None:
        request = encode_target(access, source), text(target), bytes([overwrite])
        await self._channels.call(Ask.MOVE, *request, patient=True)

    async def remove(self, access: FileAccess, path: bytes, *, recursive: bool) -> None:
        await self._channels.call(Ask.REMOVE, encode_target(access, path), bytes([recursive]), patient=True)

    async def set_attributes(self, access: FileAccess, path: bytes, attributes: Attributes) -> None:
        await self._channels.call(
            Ask.SET_ATTRIBUTES, encode_target(access, path), encode_attributes(attributes)
        )

    async def read_tree(
        self, access: FileAccess, root: bytes, *, exclude: Sequence[bytes] = (), cross_mounts: bool = True
    ) -> AsyncGenerator[TreeEntry | bytes, None]:
        request = (
            encode_target(access, root),
            texts(path.strip(b"/") for path in exclude),
            bytes([cross_mounts]),
        )
        with await self._channels.open(Ask.READ_TREE, *request) as channel:
            while (payload := await channel.next_of(Frame.ENTRY)) is not None:
                entry = files.decode_entry(payload)
                owed = files.content_size(entry)
                yield entry
                while owed:
                    data = await channel.expect(Frame.DATA)
                    if not 0 < len(data) <= owed:
                        raise nonsense("more of a file than it has")
                    owed -= len(data)
                    yield data

    async def write_tree(
        self, access: FileAccess, root: bytes, members: AsyncIterable[TreeEntry | bytes], *, keep_owners: bool
    ) -> None:
        request = encode_target(access, root), bytes([keep_owners])
        with await self._channels.open(Ask.WRITE_TREE, *request) as channel:
            upload = files.Upload(channel)
            await upload.members(members)
            await upload.commit()

    async def watch(
        self, access: FileAccess, path: bytes, *, recursive: bool
    ) -> AsyncGenerator[FileChange, None]:
        with await self._channels.open(Ask.WATCH, encode_target(access, path), bytes([recursive])) as channel:
            while (payload := await channel.next_of(Frame.CHANGE)) is not None:
                yield files.decode_change(payload)

    async def dial(self, port: int) -> Streams:
        reader, writer = await open_streams(self._channels, Ask.DIAL, encode_port(port))
        self._dialled.add(writer)
        return reader, writer

    async def listen(self, address: str, port: int, serve: Callable[[Streams], Awaitable[None]]) -> Listener:
        listener = GuestListener(self._channels, address, port, serve, self._listeners)
        await listener.start()
        return listener

    async def close(self) -> None:
        self._channels.close()
        for writer in list(self._dialled):
            if not writer.is_closing():
                writer.transport.abort()
        for listener in list(self._listeners):
            await listener.abandon()
