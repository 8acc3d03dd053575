"""What a command gives back."""

from dataclasses import dataclass
from typing import Literal, Self

from sandyard.v1.process_pb2 import OUTPUT_STREAM_STDERR, Output, OutputGap, ProcessResult

Stream = Literal["stdout", "stderr"]

_CODE_OF_CAUSE = {
    ProcessResult.FailedToStart.CAUSE_NOT_FOUND: 127,
    ProcessResult.FailedToStart.CAUSE_NOT_EXECUTABLE: 126,
}


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a command's output, or a gap in it."""

    stream: Stream
    data: bytes
    #: How many bytes of that stream came before.
    offset: int
    #: For a gap, how many bytes had expired before they were read. `data` is then empty.
    missing: int = 0

    @classmethod
    def of(cls, piece: Output | OutputGap) -> Self:
        stream: Stream = "stderr" if piece.stream == OUTPUT_STREAM_STDERR else "stdout"
        if isinstance(piece, Output):
            return cls(stream, piece.data, piece.offset)
        return cls(stream, b"", piece.offset, piece.size)

    @property
    def text(self) -> str:
        """`data` for display. A character that is split between two chunks shows as U+FFFD."""
        return self.data.decode(errors="replace")


@dataclass(frozen=True, slots=True, repr=False)
class Result:
    """How a command ended, and what it wrote."""

    info: ProcessResult
    stdout: bytes = b""
    stderr: bytes = b""
    #: How many bytes are left out, because of a cap or because they had expired.
    stdout_dropped: int = 0
    stderr_dropped: int = 0
    process_id: str = ""

    @property
    def outcome(self) -> Literal["exited", "signalled", "failed_to_start", "lost"]:
        return self.info.WhichOneof("outcome") or "lost"

    @property
    def exit_code(self) -> int | None:
        """As a shell would report it: 128 plus a signal, 127 for not found, 126 for not executable.

        None if the command was lost, or could not start for another reason.
        """
        match self.outcome:
            case "exited":
                return self.info.exited.code
            case "signalled":
                return 128 + self.info.signalled.signal
            case "failed_to_start":
                return _CODE_OF_CAUSE.get(self.info.failed_to_start.cause)
        return None

    @property
    def signal(self) -> int | None:
        return self.info.signalled.signal or None

    @property
    def timed_out(self) -> bool:
        return self.info.timed_out

    @property
    def out_of_memory(self) -> bool:
        return self.info.out_of_memory

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not self.timed_out

    @property
    def truncated(self) -> bool:
        return bool(self.stdout_dropped or self.stderr_dropped)

    @property
    def duration(self) -> float:
        """In seconds."""
        return self.info.duration.ToNanoseconds() / 1e9

    @property
    def stdout_text(self) -> str:
        return self.stdout.decode(errors="replace")

    @property
    def stderr_text(self) -> str:
        return self.stderr.decode(errors="replace")

    @property
    def message(self) -> str:
        """How it ended, for a person."""
        if self.timed_out:
            return "timed out"
        if self.out_of_memory:
            return "killed at the sandbox's memory limit"
        match self.outcome:
            case "exited":
                return f"exited with code {self.exit_code}"
            case "signalled":
                return f"killed by signal {self.signal}"
            case "failed_to_start":
                return self.info.failed_to_start.message
        return f"lost: {self.info.lost.message}"

    def __repr__(self) -> str:
        parts = [self.message]
        for name, data, dropped in (
            ("stdout", self.stdout, self.stdout_dropped),
            ("stderr", self.stderr, self.stderr_dropped),
        ):
            parts.append(f"{name}={data[:500]!r}{'...' * (len(data) > 500)}")
            parts += [f"{name}_dropped={dropped}"] if dropped else []
        return f"<Result: {', '.join(parts)}>"


class Collector:
    """Keeps the start of one stream, and counts what it leaves out."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.size = 0
        self.dropped = 0

    def add(self, data: bytes, cap: int | None) -> None:
        kept = data if cap is None else data[: max(cap - self.size, 0)]
        if kept:
            self.pieces.append(kept)
        self.size += len(kept)
        self.dropped += len(data) - len(kept)

    def whole(self) -> bytes:
        self.pieces = [b"".join(self.pieces)]
        return self.pieces[0]
