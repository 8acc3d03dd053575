"""The form that uploads share: a header, data, then a commit."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from sandyard.errors import Aborted, InvalidArgument, SandyardError
from sandyard.v1.file_service_pb2 import UploadHalt, UploadReady

Reply = TypeVar("Reply")

_SILENCE = 600
_TIME_TO_HALT = 10


class Upload:
    """Reads requests whose oneof `step` holds `header`, `data` or `commit`."""

    def __init__(self, requests: AsyncIterator[Any]) -> None:
        self._requests = aiter(requests)
        self._ended = False

    async def header(self) -> Any:
        request = await self._next()
        if request.WhichOneof("step") != "header":
            raise InvalidArgument.at("header", "must be the first message")
        return request.header

    async def data(self, start: bytes = b"") -> AsyncGenerator[bytes, None]:
        """Ends only at the commit: a cancelled call can look like the end of its stream."""
        size = len(start)
        if start:
            yield start
        while (step := (request := await self._next()).WhichOneof("step")) == "data":
            piece = request.data
            size += len(piece)
            yield piece
        if step != "commit":
            raise InvalidArgument.at("step", "after the header, each message must hold `data` or `commit`")
        self._ended = True
        if request.commit.size != size:
            raise InvalidArgument.at("commit.size", f"is {request.commit.size:,}, but {size:,} bytes came")

    async def replies(
        self, reply: Callable[..., Reply], result: str, work: Callable[[], Awaitable[object]]
    ) -> AsyncGenerator[Reply, None]:
        """Yields `ready`, then what `work` returns in the field `result`."""
        yield reply(ready=UploadReady())
        try:
            outcome = await work()
        except SandyardError:
            # A client that is still writing when the status comes may report INTERNAL in its place.
            if not self._ended:
                yield reply(halt=UploadHalt())
                with suppress(TimeoutError):
                    async with asyncio.timeout(_TIME_TO_HALT):
                        async for _ in self._requests:
                            pass
            raise
        yield reply(**{result: outcome})

    async def _next(self) -> Any:
        try:
            async with asyncio.timeout(_SILENCE):
                return await anext(self._requests)
        except StopAsyncIteration:
            self._ended = True
            raise Aborted("the upload ended without a commit") from None
        except TimeoutError:
            self._ended = True
            raise Aborted(f"the upload was silent for {_SILENCE} seconds") from None
