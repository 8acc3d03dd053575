"""Each sandbox's log. It lives in the database, so that it outlasts the sandbox's container."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence

from sqlite_utils import Database

from sandyard.v1.sandbox_pb2 import LogEntry
from sandyard_server.checks import MIB
from sandyard_server.store import Store
from sandyard_server.tasks import Tasks

#: What an entry is taken to cost beyond its bytes.
_ROW_OVERHEAD = 128
_MAX_PENDING_NOTES = 4096
_MAX_MESSAGE = 2048


def event(kind: str, message: str) -> LogEntry:
    return LogEntry(event=LogEntry.Event(kind=kind, message=message[:_MAX_MESSAGE]))


class Logs:
    def __init__(self, store: Store, tasks: Tasks, max_bytes: int) -> None:
        self._store = store
        self._tasks = tasks
        self._max_bytes = max_bytes
        self._followers: dict[str, set[asyncio.Event]] = {}
        self._pending_notes = 0

    def note(self, sandbox_id: str, kind: str, message: str) -> None:
        """Adds an event without waiting. It is dropped if the database is far behind."""
        if self._pending_notes < _MAX_PENDING_NOTES:
            self._pending_notes += 1
            self._tasks.spawn(self._write_note(sandbox_id, event(kind, message)), "log note")

    def append(self, db: Database, sandbox_id: str, entries: Sequence[LogEntry]) -> None:
        """Runs inside the caller's transaction; `wake` follows its commit."""
        query = "SELECT sequence, total FROM log_entries WHERE sandbox_id = ? ORDER BY sequence DESC LIMIT 1"
        sequence, total = db.conn.execute(query, (sandbox_id,)).fetchone() or (0, 0)
        before = total
        now = time.time_ns()
        for entry in entries:
            entry.sequence = sequence = sequence + 1
            entry.time.FromNanoseconds(now)
            data = entry.SerializeToString()
            total += len(data) + _ROW_OVERHEAD
            db.conn.execute(
                "INSERT INTO log_entries SELECT id, ?, ?, ? FROM sandboxes WHERE id = ?",
                (sequence, total, data, sandbox_id),
            )
        if total > self._max_bytes and total // MIB > before // MIB:
            oldest = total - self._max_bytes
            db.conn.execute(
                "DELETE FROM log_entries WHERE sandbox_id = ? AND total < ?", (sandbox_id, oldest)
            )

    def wake(self, sandbox_id: str) -> None:
        for follower in self._followers.get(sandbox_id, ()):
            follower.set()

    async def read(
        self,
        sandbox_id: str,
        *,
        after: int = 0,
        tail: int | None = None,
        more_expected: Callable[[], bool] = bool,
    ) -> AsyncGenerator[LogEntry, None]:
        """Yields what is there, and goes on while `more_expected()`."""
        if tail is not None and not after:
            after, first = await self._store.read(lambda db: _find_tail(db, sandbox_id, tail))
            if first:
                yield first
        with self._following(sandbox_id) as changed:
            while True:
                changed.clear()
                go_on = more_expected()
                entries = await self._batch(sandbox_id, after)
                for entry in entries:
                    yield entry
                if entries:
                    after = entries[-1].sequence
                elif go_on:
                    await changed.wait()
                else:
                    return

    async def _batch(self, sandbox_id: str, after: int) -> list[LogEntry]:
        def fetch(db: Database) -> list[LogEntry]:
            entries, room = [], MIB
            query = "SELECT entry FROM log_entries WHERE sandbox_id = ? AND sequence > ? ORDER BY sequence"
            with contextlib.closing(db.conn.execute(query, (sandbox_id, min(after, 1 << 62)))) as rows:
                for (data,) in rows:
                    entries.append(LogEntry.FromString(data))
                    if (room := room - len(data) - _ROW_OVERHEAD) < 0:
                        break
            return entries

        return await self._store.read(fetch)

    @contextlib.contextmanager
    def _following(self, sandbox_id: str) -> Iterator[asyncio.Event]:
        followers = self._followers.setdefault(sandbox_id, set())
        followers.add(changed := asyncio.Event())
        try:
            yield changed
        finally:
            followers.discard(changed)
            if not followers:
                del self._followers[sandbox_id]

    async def _write_note(self, sandbox_id: str, entry: LogEntry) -> None:
        try:
            await self._store.write(lambda db: self.append(db, sandbox_id, [entry]))
            self.wake(sandbox_id)
        finally:
            self._pending_notes -= 1


def _find_tail(db: Database, sandbox_id: str, lines: int) -> tuple[int, LogEntry | None]:
    """Returns the entry after which the last `lines` lines start, and its part of them, if any."""
    query = "SELECT entry FROM log_entries WHERE sandbox_id = ? ORDER BY sequence DESC"
    # Whether the entry after this one begins a line of its own whatever this one ends with.
    at_break = True
    with contextlib.closing(db.conn.execute(query, (sandbox_id,))) as rows:
        for (record,) in rows:
            entry = LogEntry.FromString(record)
            data = entry.output.data
            ends_line = at_break or not data or data.endswith(b"\n")
            if ends_line and lines == 0:
                return entry.sequence, None
            lines -= ends_line
            inner_breaks = data.count(b"\n", 0, len(data) - 1)
            if inner_breaks > lines:
                start = len(data[:-1].rsplit(b"\n", lines + 1)[0]) + 1
                entry.output.offset += start
                entry.output.data = data[start:]
                return entry.sequence, entry
            lines -= inner_breaks
            at_break = not data
    return 0, None
