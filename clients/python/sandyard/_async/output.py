"""Reads a command's events across as many connections as it takes."""

from collections.abc import Callable
from contextlib import suppress

from sandyard._async.primitives import Replies
from sandyard._async.transport import AsyncTransport
from sandyard._grpc import grpc
from sandyard._results import Chunk
from sandyard.errors import DeadlineExceeded, Unavailable
from sandyard.v1 import process_pb2
from sandyard.v1.sandbox_service_pb2 import (
    AttachProcessRequest,
    AttachProcessResponse,
    ExecRequest,
    ExecResponse,
)


class AsyncOutputReader:
    """Repeats Exec only until the command is known to have started, and attaches from then on.

    A sandbox forgets old commands, so a late Exec could run one again, where an attach fails.
    """

    def __init__(
        self, rpc: AsyncTransport, position: AttachProcessRequest, start: ExecRequest | None
    ) -> None:
        self._rpc = rpc
        self._start = start
        self._replies: Replies[ExecResponse] | Replies[AttachProcessResponse] | None = None
        self.position = position
        self.allowance = rpc.allowance()
        self.started: process_pb2.Process | None = None
        self.result: process_pb2.ProcessResult | None = None

    def disconnect(self) -> None:
        replies, self._replies = self._replies, None
        if replies:
            replies.cancel()

    async def step(self, expired: Callable[[], bool] = lambda: False) -> Chunk | None:
        """Takes one event, or recovers from one failure. Returns the output, if that is what came."""
        replies = self._replies = self._replies or self._connect()
        try:
            # Asked once the call exists, so that an alarm is either seen here or cancels the call.
            if expired():
                raise DeadlineExceeded(f"process {self.position.process_id} has not ended yet")
            reply = await replies.read()
            if reply is None:
                raise Unavailable(f"the stream of process {self.position.process_id} ended with no result")
            chunk = self._take(reply.event)
            if self.result is not None:
                # Reading the status lets the call end well, and not as a cancelled one.
                with suppress(grpc.RpcError):
                    await replies.read()
                self.disconnect()
            return chunk
        except grpc.RpcError as failure:
            self.disconnect()
            try:
                if not expired():
                    await self._rpc.recover(self.allowance, failure)
            except Unavailable as error:
                error.details["process_id"] = self.position.process_id
                raise
            return None
        except BaseException:
            self.disconnect()
            raise

    def _connect(self) -> Replies[ExecResponse] | Replies[AttachProcessResponse]:
        if self._start is not None:
            return self._rpc.open(self._rpc.sandboxes.Exec, self._start)
        return self._rpc.open(self._rpc.sandboxes.AttachProcess, self.position)

    def _take(self, event: process_pb2.ProcessEvent) -> Chunk | None:
        kind = event.WhichOneof("event")
        if kind == "started":
            self.started, self._start = event.started, None
            self.position.generation = event.started.generation or self.position.generation
            self.allowance.answered()
            return None
        self.allowance.progress()
        if kind == "result":
            self.result = event.result
        if kind not in ("output", "gap"):
            return None
        chunk = Chunk.of(event.output if kind == "output" else event.gap)
        setattr(self.position, f"{chunk.stream}_offset", chunk.offset + len(chunk.data) + chunk.missing)
        return chunk
