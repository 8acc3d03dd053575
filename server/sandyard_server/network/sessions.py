"""Open connections, so that they can be counted and cut."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from sandyard_server.network.policy import Destination
from sandyard_server.network.streams import Stream


class Session:
    def __init__(self, scope: asyncio.Timeout) -> None:
        self.destination: Destination | None = None
        #: Closed when the session ends.
        self.streams: list[Stream] = []
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._scope = scope

    def cut(self) -> None:
        if not self._scope.expired():
            self._scope.reschedule(0)


class Sessions:
    def __init__(self) -> None:
        self._open: set[Session] = set()

    def __len__(self) -> int:
        return len(self._open)

    @asynccontextmanager
    async def open(self, *streams: Stream) -> AsyncIterator[Session]:
        """A cut interrupts the block. That, and a broken connection, end it without an error."""
        scope = asyncio.timeout(None)
        session = Session(scope)
        session.streams.extend(streams)
        self._open.add(session)
        try:
            async with scope:
                yield session
        except OSError:
            pass
        finally:
            self._open.discard(session)
            for stream in session.streams:
                stream.close()
            session.ended.set_result(None)

    async def cut(self, doomed: Callable[[Session], bool] = lambda session: True) -> None:
        """Returns when they have ended."""
        sessions = [session for session in self._open if doomed(session)]
        for session in sessions:
            session.cut()
        if sessions:
            await asyncio.wait([session.ended for session in sessions])
