"""Commands' results, for frameworks that know only text and an exit code."""

import codecs

from sandyard._results import Chunk, Result
from sandyard.errors import GuestError

_TIMED_OUT = 124
COULD_NOT_START = 126


def as_a_shell(result: Result) -> tuple[int, bytes]:
    """The exit code, and stderr with a line for whatever the code cannot say. A lost command raises."""
    if result.outcome == "lost":
        raise GuestError(f"the command's outcome is unknown; it was {result.message}")
    code = _TIMED_OUT if result.timed_out else result.exit_code
    notes = []
    if result.timed_out or result.out_of_memory or result.outcome == "failed_to_start":
        notes.append(result.message)
    if result.truncated:
        notes.append(f"{result.stdout_dropped + result.stderr_dropped} bytes of output are left out")
    stderr = result.stderr
    if notes and stderr and not stderr.endswith(b"\n"):
        stderr += b"\n"
    stderr += "".join(f"sandyard: {note}\n" for note in notes).encode()
    return COULD_NOT_START if code is None else code, stderr


class Excerpt:
    """Both streams as one text, of which the start and the end are kept."""

    def __init__(self, max_characters: int) -> None:
        self._half = max_characters // 2
        self._decoders = {
            stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in ("stdout", "stderr")
        }
        self._start = self._end = ""
        self._left_out = 0

    def add(self, chunk: Chunk) -> None:
        if chunk.missing:
            self._append(f"\n[{chunk.missing} bytes of output expired]\n")
        self._append(self._decoders[chunk.stream].decode(chunk.data))

    def take(self, *, last: bool) -> str:
        """What came since the previous call. Part of a character waits for the next, unless this is last."""
        if last:
            self._append("".join(decoder.decode(b"", True) for decoder in self._decoders.values()))
        gap = f"\n[output cut: {self._left_out} characters are left out here]\n" if self._left_out else ""
        text = self._start + gap + self._end
        self._start, self._end, self._left_out = "", "", 0
        return text

    def _append(self, text: str) -> None:
        room = self._half - len(self._start)
        self._start += text[:room]
        rest = self._end + text[room:]
        self._left_out += max(len(rest) - self._half, 0)
        self._end = rest[-self._half :]
