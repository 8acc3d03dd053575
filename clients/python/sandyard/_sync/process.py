# Generated from ../_async/process.py by `make generate`. Do not edit.
"""A command in a sandbox."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Self

from sandyard._command import signal_number, terminal_size
from sandyard._fields import Seconds, seconds
from sandyard._results import Chunk, Collector, Result
from sandyard._sync import primitives
from sandyard._sync.output import OutputReader
from sandyard._sync.primitives import Source
from sandyard._sync.transport import Transport
from sandyard.errors import DeadlineExceeded, FailedPrecondition, SandyardError
from sandyard.v1 import sandbox_service_pb2 as service
from sandyard.v1.process_pb2 import Input


class Process:
    """A command that has started. Iterate over it for its output, or `wait` for all of it.

    It has one reader; `Sandbox.attach` gives another. Leaving a `with` block kills the command if this
    handle started it and it still runs.
    """

    def __init__(self, rpc: Transport, reader: OutputReader, *, owned: bool) -> None:
        self._rpc = rpc
        self._reader = reader
        self._owned = owned
        self._target = {"sandbox": reader.position.sandbox, "process_id": reader.position.process_id}
        self._kept = {"stdout": Collector(), "stderr": Collector()}
        self._reading = primitives.Lock()
        self._writing = primitives.Lock()
        self._stdin_offset: int | None = 0 if owned else None
        self._stdin_open = True
        self._inline_stdin = b""
        self._feeder: primitives.Background | None = None
        self._feed_error: Exception | None = None

    @property
    def id(self) -> str:
        return self._reader.position.process_id

    @property
    def pid(self) -> int | None:
        """Its process id inside the sandbox, where that is known."""
        return (self._reader.started.pid or None) if self._reader.started else None

    @property
    def offsets(self) -> tuple[int, int]:
        """How much of stdout and of stderr has been read, for a later `attach`."""
        return self._reader.position.stdout_offset, self._reader.position.stderr_offset

    def __iter__(self) -> Iterator[Chunk]:
        return self

    def __next__(self) -> Chunk:
        if chunk := self._next():
            return chunk
        raise StopIteration

    def wait(self, timeout: Seconds | None = None, *, max_output_bytes: int | None = None) -> Result:
        """Waits for the end. The result holds the output that iteration has not taken.

        After `timeout` it raises DeadlineExceeded; the command goes on, and a later wait misses nothing.
        """
        if timeout is not None:
            try:
                self._collect_within(seconds(timeout, "timeout"), max_output_bytes)
            except DeadlineExceeded:
                # A short wait can pass before the end of a command that is long over has been read.
                if self.is_running():
                    raise
        while chunk := self._next():
            self._kept[chunk.stream].add(chunk.data, max_output_bytes)
        assert self._reader.result is not None
        out, err = self._kept.values()
        return Result(self._reader.result, out.whole(), err.whole(), out.dropped, err.dropped, self.id)

    def is_running(self) -> bool:
        if self._reader.result is not None:
            return False
        request = service.ListProcessesRequest(
            sandbox=self._target["sandbox"], running_only=True, page_size=1000
        )
        pages = self._rpc.pages(self._rpc.sandboxes.ListProcesses, request)
        return self.id in [process.id for page in pages for process in page.processes]

    def write(self, data: Source) -> None:
        """Gives input to a command that has `keep_stdin_open`. It waits while the command does not read."""
        if not self._stdin_open:
            raise FailedPrecondition("the command's input is closed; spawn it with keep_stdin_open=True")
        with self._writing, closing(primitives.pieces(data)) as pieces:
            for piece in pieces:
                if self._reader.result is not None:
                    return
                self._send(piece)

    def close_stdin(self) -> None:
        with self._writing:
            if self._stdin_open and self._reader.result is None:
                self._send(b"", close=True)
            self._stdin_open = False

    def signal(self, signal: int | str) -> None:
        """Signals the command's process group. Signalling one that has ended does nothing."""
        request = service.SignalProcessRequest(**self._target, signal=signal_number(signal))
        self._rpc.call(self._rpc.urgent.SignalProcess, request, repeatable=request.signal == 9)

    def kill(self) -> None:
        """Ends the command and every descendant."""
        self.signal("KILL")

    def resize(self, rows: int, columns: int) -> None:
        request = service.ResizeTerminalRequest(**self._target, size=terminal_size(rows, columns))
        self._rpc.call(self._rpc.sandboxes.ResizeTerminal, request)

    def detach(self) -> None:
        """Stops reading, so that the command never waits for this handle. Reading again resumes."""
        self._reader.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.detach()
        if self._feeder:
            self._feeder.cancel()
        if self._owned and self._reader.result is None:
            self._abandon()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} in {self._reader.position.sandbox}>"

    def _open(self) -> None:
        while self._reader.started is None and self._reader.result is None:
            self._reader.step()

    def _begin_input(self, inline: bytes, rest: Source | None, *, keep_open: bool) -> None:
        """Takes over after a request that carried `inline`, and sends `rest` beside the reader."""
        self._stdin_offset = len(inline)
        self._inline_stdin = inline
        self._stdin_open = keep_open or rest is not None

        def feed() -> None:
            assert rest is not None
            try:
                self.write(rest)
                if not keep_open:
                    self.close_stdin()
            except Exception as error:
                # The command must not take part of its input for the whole, nor wait for the rest.
                if self._reader.result is None:
                    self._feed_error = error
                    with suppress(SandyardError):
                        self._abandon()

        if rest is not None:
            self._feeder = primitives.Background(feed)

    def _collect_within(self, timeout: float, cap: int | None) -> None:
        expired = False

        def expire() -> None:
            nonlocal expired
            expired = True
            self._reader.disconnect()

        alarm = primitives.call_later(timeout, expire)
        try:
            while chunk := self._next(lambda: expired):
                self._kept[chunk.stream].add(chunk.data, cap)
        finally:
            alarm.cancel()

    def _next(self, expired: Callable[[], bool] = lambda: False) -> Chunk | None:
        with self._reading:
            while self._reader.result is None:
                if self._inline_stdin and self._reader.allowance.retried:
                    self._repeat_inline_stdin()
                if chunk := self._reader.step(expired):
                    self._kept[chunk.stream].dropped += chunk.missing
                    return chunk
            if self._feeder:
                self._feeder.cancel()
            if self._feed_error:
                raise self._feed_error
            return None

    def _repeat_inline_stdin(self) -> None:
        # The server may have died between starting the command and handing over its input.
        piece = Input(offset=0, data=self._inline_stdin, close=not self._stdin_open)
        request = service.WriteStdinRequest(**self._target, input=piece)
        with suppress(FailedPrecondition):
            self._rpc.call(self._rpc.sandboxes.WriteStdin, request, allowance=self._reader.allowance)
        self._inline_stdin = b""

    def _send(self, data: bytes, *, close: bool = False) -> None:
        if self._stdin_offset is None:
            # Another handle may have written since this one attached.
            self._stdin_offset = self._write_stdin(Input())
        offset, self._stdin_offset = self._stdin_offset, None
        self._stdin_offset = self._write_stdin(Input(offset=offset, data=data, close=close))

    def _write_stdin(self, piece: Input) -> int:
        request = service.WriteStdinRequest(**self._target, input=piece)
        allowance = self._rpc.allowance()
        # Input belongs to a stream that is under way, and is as patient as that.
        allowance.answered()
        reply = self._rpc.call(self._rpc.sandboxes.WriteStdin, request, allowance=allowance)
        return reply.stdin_offset

    def _abandon(self) -> None:
        request = service.SignalProcessRequest(**self._target, signal=9)
        self._rpc.clean_up(self._rpc.urgent.SignalProcess, request)
