"""Sends content of any size: a header, then data, then a commit with the size."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from google.protobuf.message import Message

from sandyard._async import primitives
from sandyard._async.primitives import Duplex, DuplexMethod, Source
from sandyard._async.transport import AsyncTransport
from sandyard._grpc import grpc
from sandyard._local_files import regular_size
from sandyard._paths import LocalPath
from sandyard._sources import Progress, file_pieces
from sandyard.errors import Unavailable

Request = TypeVar("Request", bound=Message)
Reply = TypeVar("Reply", bound=Message)


@dataclass
class AsyncUpload(Generic[Request, Reply]):
    rpc: AsyncTransport
    method: DuplexMethod[Request, Reply]
    header: Request
    progress: Progress | None = None
    total: int | None = None

    async def send(self, open_source: Callable[[], Source], *, repeatable: bool) -> Reply:
        """Returns the last reply. A `repeatable` upload starts over after a drop, with a new source."""
        allowance = self.rpc.allowance(repeatable=repeatable)
        while True:
            call = Duplex(self.method, self.rpc.endpoint)
            try:
                await call.send(self.header)
                await call.read()
                return await self._transfer(call, open_source())
            except grpc.RpcError as failure:
                await self.rpc.recover(allowance, failure)
            finally:
                call.cancel()

    async def send_archive(self, archive: LocalPath | Source) -> Reply:
        """`send` for the path of a local file, or for its content."""
        if not isinstance(archive, str | os.PathLike):
            return await self.send(lambda: archive, repeatable=isinstance(archive, bytes))
        self.total = await primitives.run_blocking(regular_size, archive)
        return await self.send(lambda: file_pieces(archive), repeatable=self.total is not None)

    async def _transfer(self, call: Duplex[Request, Reply], source: Source) -> Reply:
        replies: list[Reply] = []
        failures: list[Exception] = []

        async def listen() -> None:
            try:
                while (reply := await call.read()) is not None:
                    if _kind(reply) != "heartbeat":
                        replies[:] = [reply]
            except Exception as failure:
                failures.append(failure)

        message: Any = type(self.header)
        listener = primitives.Background(listen)
        try:
            size = 0
            async with aclosing(primitives.pieces(source)) as pieces:
                async for piece in pieces:
                    halted = failures or (replies and _kind(replies[0]) == "halt")
                    if halted or not await call.send(message(data=piece)):
                        break
                    size += len(piece)
                    if self.progress:
                        self.progress(size, self.total)
                else:
                    await call.send(message(commit={"size": size}))
            await call.end()
            await listener.join()
        finally:
            listener.cancel()
        if failures:
            raise failures[0]
        if not replies or _kind(replies[0]) in ("halt", "ready"):
            raise Unavailable("the upload ended with no result")
        return replies[0]


def _kind(reply: Message) -> str | None:
    kind: str | None = reply.WhichOneof("event")
    return kind
