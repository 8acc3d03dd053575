"""Masks secrets' values in everything that a sandbox's commands say."""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, cast

from sandyard.v1.process_pb2 import (
    OUTPUT_STREAM_STDERR,
    OUTPUT_STREAM_STDOUT,
    Output,
    OutputGap,
    OutputStream,
    Process,
    ProcessEvent,
    ProcessResult,
)
from sandyard_server.checks import MIB
from sandyard_server.providers.connection import Connection, Reading, Start
from sandyard_server.secrets.masking import Masker, Needle, mask

Events = AsyncGenerator[ProcessEvent, None]


def redacting(connection: Connection, needles: Sequence[Needle]) -> Connection:
    """`needles` may grow later, and streams that are open then mask the new ones too."""
    return cast(Connection, _Redacting(connection, needles))


class _Redacting:
    def __init__(self, inner: Connection, needles: Sequence[Needle]) -> None:
        self._inner = inner
        self._needles = needles

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec(self, start: Start, reading: Reading) -> Events:
        if reading.stdout_offset or reading.stderr_offset:
            return self._repeat(start, reading)
        return self._read(lambda earlier: self._inner.exec(start, earlier), reading)

    def attach(self, process_id: str, reading: Reading) -> Events:
        return self._read(lambda earlier: self._inner.attach(process_id, earlier), reading)

    async def list_processes(self) -> list[Process]:
        processes = await self._inner.list_processes()
        for process in processes:
            process.command_line = self._mask_text(process.command_line, cut=True)
            self._mask_result(process.result)
        return processes

    async def _repeat(self, start: Start, reading: Reading) -> Events:
        """Offsets that were moved back to zero would have a forgotten command run again."""
        async with aclosing(self._inner.exec(start, replace(reading, back_pressure=False))) as events:
            await anext(events)
        async with aclosing(self.attach(start.process_id, reading)) as events:
            async for event in events:
                yield event

    async def _read(self, open_events: Callable[[Reading], Events], reading: Reading) -> Events:
        # A reader may start inside a value, so reading begins early enough to see all of it.
        reach = max((len(needle.value) - 1 for needle in self._needles), default=0)
        stdout = _Stream(OUTPUT_STREAM_STDOUT, reading.stdout_offset, reach, self._needles)
        stderr = _Stream(OUTPUT_STREAM_STDERR, reading.stderr_offset, reach, self._needles)
        streams = {stdout.kind: stdout, stderr.kind: stderr}
        earlier = replace(reading, stdout_offset=stdout.offset, stderr_offset=stderr.offset)
        async with aclosing(open_events(earlier)) as events:
            async for event in events:
                match event.WhichOneof("event"):
                    case "output":
                        ready = list(streams[event.output.stream].output(event.output))
                    case "gap":
                        ready = list(streams[event.gap.stream].gap(event.gap))
                    case "result":
                        self._mask_result(event.result)
                        ready = [*stdout.end(), *stderr.end(), event]
                    case _:
                        ready = [event]
                for masked in ready:
                    yield masked

    def _mask_result(self, result: ProcessResult) -> None:
        if result.HasField("failed_to_start"):
            result.failed_to_start.message = self._mask_text(result.failed_to_start.message)

    def _mask_text(self, text: str, *, cut: bool = False) -> str:
        return mask(text.encode(), self._needles, cut=cut).decode(errors="replace")


class _Stream:
    """One output of one command, as one reader sees it."""

    def __init__(
        self, kind: OutputStream.ValueType, wanted: int, reach: int, needles: Sequence[Needle]
    ) -> None:
        self.kind = kind
        #: Of the next byte to leave the masker.
        self.offset = max(0, wanted - reach)
        self._wanted = wanted
        self._masker = Masker(needles)

    def output(self, output: Output) -> Iterator[ProcessEvent]:
        return self._send(self._masker.feed(output.data))

    def gap(self, gap: OutputGap) -> Iterator[ProcessEvent]:
        yield from self._send(self._masker.gap())
        self.offset = gap.offset + gap.size
        start = max(gap.offset, self._wanted)
        if start < self.offset:
            yield ProcessEvent(gap=OutputGap(stream=self.kind, offset=start, size=self.offset - start))

    def end(self) -> Iterator[ProcessEvent]:
        return self._send(self._masker.flush())

    def _send(self, data: bytes) -> Iterator[ProcessEvent]:
        for start in range(max(0, self._wanted - self.offset), len(data), MIB):
            piece = Output(stream=self.kind, offset=self.offset + start, data=data[start : start + MIB])
            yield ProcessEvent(output=piece)
        self.offset += len(data)
