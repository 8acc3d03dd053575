"""Commands on the wire."""

import struct

from sandyard.errors import InvalidArgument
from sandyard.v1.process_pb2 import (
    OUTPUT_STREAM_STDERR,
    OUTPUT_STREAM_STDOUT,
    Process,
    ProcessEvent,
    ProcessResult,
)
from sandyard_server.providers.connection import Reading, Start
from sandyard_server.providers.guest.channel import Channel
from sandyard_server.providers.guest.wire import CHUNK, U8, Fields, Frame, blob, nonsense, text, texts

_READING = struct.Struct("<QQ?")
_OPTIONS = struct.Struct("<Q?II?")
_PROCESS = struct.Struct("<IQQ")
_RESULT = struct.Struct("<BB??QQQQ")
_GAP = struct.Struct("<BQ")
_STREAMS = (OUTPUT_STREAM_STDOUT, OUTPUT_STREAM_STDERR)
_EXITED, _SIGNALLED, _FAILED, _LOST = range(1, 5)
_CAUSES = {cause: cause for cause in ProcessResult.FailedToStart.Cause.values()}
_LARGEST_OFFSET = 1 << 63
#: Frames that have already arrived are joined up to this size, since each message has a cost of its own.
_MESSAGE_BYTES = 4 * CHUNK


def encode_attach(process_id: str, reading: Reading) -> bytes:
    return text(process_id) + _READING.pack(
        reading.stdout_offset, reading.stderr_offset, reading.back_pressure
    )


def encode_exec(start: Start, reading: Reading) -> tuple[bytes, ...]:
    command = start.command
    if not command.argv:
        raise InvalidArgument.at("command.argv", "is empty")
    timeout_ms = 0
    if command.HasField("timeout"):
        timeout_ms = max(1, command.timeout.seconds * 1000 - (-command.timeout.nanos // 1_000_000))
    size = command.terminal
    return (
        encode_attach(start.process_id, reading),
        _OPTIONS.pack(
            timeout_ms, command.HasField("terminal"), size.rows, size.columns, start.keep_stdin_open
        ),
        blob(start.fingerprint),
        text(command.user),
        text(command.cwd or "/"),
        texts([argument.encode() for argument in command.argv]),
        texts([f"{name}={value}".encode() for name, value in command.env.items()]),
        blob(start.stdin),
    )


def decode_process(payload: bytes, process: Process) -> Process:
    fields = Fields(payload)
    process.id = fields.text(128)
    process.pid, started_ns, process.stdin_offset = fields.numbers(_PROCESS)
    process.start_time.seconds, process.start_time.nanos = divmod(started_ns, 1_000_000_000)
    process.command_line = fields.text()
    if fields.number(U8):
        _decode_result(fields, process.result)
    return process


def _decode_result(fields: Fields, result: ProcessResult) -> None:
    outcome, value, timed_out, out_of_memory, stdout, stderr, duration_ns, end_ns = fields.numbers(_RESULT)
    if outcome == _EXITED:
        result.exited.code = value
    elif outcome == _SIGNALLED and 0 < value <= 64:
        result.signalled.signal = value
    elif outcome == _FAILED and value in _CAUSES:
        result.failed_to_start.cause = _CAUSES[value]
        result.failed_to_start.message = fields.text()
    elif outcome == _LOST:
        result.lost.message = fields.text()
    else:
        raise nonsense("an outcome that does not exist")
    result.timed_out, result.out_of_memory = timed_out, out_of_memory
    result.stdout_size, result.stderr_size = stdout, stderr
    result.duration.seconds, result.duration.nanos = divmod(duration_ns, 1_000_000_000)
    result.end_time.seconds, result.end_time.nanos = divmod(end_ns, 1_000_000_000)


class Events:
    """Reads a command's stream. Offsets are counted here, so they add up whatever the guest sends."""

    def __init__(self, channel: Channel, process_id: str, reading: Reading) -> None:
        self._channel = channel
        self._process_id = process_id
        self._offsets = [reading.stdout_offset, reading.stderr_offset]
        self.ended = False

    async def started(self) -> ProcessEvent:
        event = ProcessEvent()
        if decode_process(await self._channel.expect(Frame.PROCESS), event.started).id != self._process_id:
            raise nonsense("another command than was asked for")
        return event

    async def next(self) -> ProcessEvent:
        kind, payload = await self._channel.receive()
        event = ProcessEvent()
        if kind in (Frame.STDOUT, Frame.STDERR):
            if not 0 < len(payload) <= CHUNK:
                raise nonsense(f"{len(payload)} bytes of output in one frame")
            pieces = [payload]
            size = len(payload)
            while size < _MESSAGE_BYTES and (more := self._channel.arrived(kind)):
                pieces.append(more)
                size += len(more)
            data = b"".join(pieces)
            output = event.output
            output.stream = _STREAMS[kind - Frame.STDOUT]
            output.offset = self._advance(kind - Frame.STDOUT, len(data))
            output.data = data
        elif kind == Frame.GAP:
            index, size = Fields(payload).numbers(_GAP)
            if index > 1 or not size:
                raise nonsense("a gap that cannot be")
            event.gap.stream, event.gap.offset, event.gap.size = (
                _STREAMS[index],
                self._advance(index, size),
                size,
            )
        elif kind == Frame.RESULT:
            _decode_result(Fields(payload), event.result)
            if [event.result.stdout_size, event.result.stderr_size] != self._offsets:
                raise nonsense("a result that does not match the output")
            self.ended = True
        else:
            raise nonsense(f"frame {kind} among a command's output")
        return event

    def _advance(self, index: int, size: int) -> int:
        offset = self._offsets[index]
        if offset + size >= _LARGEST_OFFSET:
            raise nonsense("more output than can exist")
        self._offsets[index] += size
        return offset
