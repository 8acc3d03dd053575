"""Copies a command's output into its sandbox's log, exactly once even across server restarts."""

import asyncio
from contextlib import aclosing

from sqlite_utils import Database

from sandyard.errors import GuestError
from sandyard.v1.process_pb2 import OUTPUT_STREAM_STDOUT, ProcessEvent, ProcessResult
from sandyard.v1.sandbox_pb2 import LogEntry
from sandyard_server.checks import MIB
from sandyard_server.providers.connection import Reading
from sandyard_server.sandboxes.features import Live
from sandyard_server.sandboxes.logs import Logs
from sandyard_server.store import Store

# One noisy command must not take the database from everyone. What it prints faster becomes a gap.
_BYTES_PER_SECOND = 16 * MIB
_PAUSE_PER_WRITE = 0.002


async def capture(store: Store, logs: Logs, live: Live, process_id: str) -> ProcessResult:
    sandbox_id, generation = live.sandbox.id, live.sandbox.generation
    key = (sandbox_id, process_id, generation)
    query = """SELECT stdout_offset, stderr_offset FROM log_captures
        WHERE sandbox_id = ? AND process_id = ? AND generation = ?"""
    offsets = list(await store.read(lambda db: db.conn.execute(query, key).fetchone()) or (0, 0))

    async def record(entry: LogEntry) -> None:
        def write(db: Database) -> None:
            logs.append(db, sandbox_id, [entry])
            db.conn.execute("INSERT OR REPLACE INTO log_captures VALUES (?, ?, ?, ?, ?)", (*key, *offsets))

        await store.write(write)
        logs.wake(sandbox_id)
        await asyncio.sleep(_PAUSE_PER_WRITE + entry.ByteSize() / _BYTES_PER_SECOND)

    reading = Reading(offsets[0], offsets[1], back_pressure=False)
    async with aclosing(live.connection.attach(process_id, reading)) as events:
        async for event in events:
            if event.HasField("result"):
                return event.result
            if entry := _advance(offsets, event):
                entry.process_id = process_id
                await record(entry)
    raise GuestError("the command's stream ended without a result")


def _advance(offsets: list[int], event: ProcessEvent) -> LogEntry | None:
    if event.HasField("output"):
        output = event.output
        offsets[output.stream != OUTPUT_STREAM_STDOUT] = output.offset + len(output.data)
        return LogEntry(output=output)
    if event.HasField("gap"):
        offsets[event.gap.stream != OUTPUT_STREAM_STDOUT] = event.gap.offset + event.gap.size
        return LogEntry(gap=event.gap)
    return None
