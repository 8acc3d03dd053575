"""One file's part of a patch. The result is that of `apply_diff` in the OpenAI Agents SDK."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

_END_OF_FILE = "*** End of File"
_BOM = "\ufeff"
_MAX_NOTES = 20
#: How lines are compared, strictest first: the fuzz, what is ignored, and how.
_PASSES: list[tuple[int, str, Callable[[str], str]]] = [
    (0, "", str),
    (1, "trailing white space", str.rstrip),
    (100, "indentation", str.strip),
]
_EXACT, _TRIMMED = 0, 2


class Malformed(Exception):
    """The diff is not well formed."""


class Mismatch(Exception):
    """The diff does not fit the file."""


@dataclass
class Patched:
    text: str
    fuzz: int = 0
    notes: list[str] = field(default_factory=list)

    def note(self, fuzz: int, why: str) -> None:
        self.fuzz += fuzz
        if len(self.notes) < _MAX_NOTES:
            self.notes.append(why)


@dataclass
class _Hunk:
    #: What follows each `@@`, which may be blank.
    headers: list[str] = field(default_factory=list)
    #: Each starts with a space, `-` or `+`.
    lines: list[str] = field(default_factory=list)
    at_end: bool = False


def created(diff: str) -> str:
    lines = _lines(diff)
    for line in lines:
        if not line.startswith("+"):
            raise Malformed(f"each line of an added file must start with `+`, unlike {quoted(line)}")
    return _newline(diff).join(line[1:] for line in lines)


def updated(text: str, diff: str, deadline: float = float("inf")) -> Patched:
    """`deadline` is on the monotonic clock: repetitive text can make a search quadratic."""
    bom = _BOM if text.startswith(_BOM) and _BOM not in diff else ""
    file = _File(text.removeprefix(bom).replace("\r\n", "\n").split("\n"), deadline)
    result, output = Patched(""), []
    cursor = copied = 0
    for number, hunk in enumerate(_hunks(diff), 1):
        if cursor and not hunk.headers:
            raise Malformed(f"hunk {number} must start with `@@`")
        cursor = _after_anchors(file, hunk, cursor, f"hunk {number}", result)
        cursor = _place(file, hunk, cursor, f"hunk {number}", result)
        for line in hunk.lines:
            if line[0] != " ":
                if cursor < copied:
                    raise Mismatch(f"hunk {number} overlaps an earlier one")
                output += file.lines[copied:cursor]
                copied = cursor + (line[0] == "-")
            if line[0] == "+":
                output.append(line[1:])
            else:
                cursor += 1
    result.text = bom + _newline(text if "\n" in text else diff).join(output + file.lines[copied:])
    return result


def quoted(line: str) -> str:
    return repr(line if len(line) <= 120 else line[:120] + "...")


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _lines(diff: str) -> list[str]:
    lines = [line.rstrip("\r") for line in diff.split("\n")]
    for ending in ("", "*** End Patch"):
        if lines and lines[-1] == ending:
            lines.pop()
    return lines


def _hunks(diff: str) -> list[_Hunk]:
    hunks: list[_Hunk] = []
    for line in _lines(diff):
        is_header = line == "@@" or line.startswith("@@ ")
        if not hunks or hunks[-1].at_end or (is_header and hunks[-1].lines):
            hunks.append(_Hunk())
        if is_header:
            hunks[-1].headers.append(line[3:])
        elif line == _END_OF_FILE and (hunks[-1].headers or hunks[-1].lines):
            hunks[-1].at_end = True
        elif line[:1] in " +-":
            hunks[-1].lines.append(line or " ")
        else:
            raise Malformed(
                f"a line of a hunk must start with a space, `-`, `+` or `@@`, unlike {quoted(line)}"
            )
    if hunks and not (hunks[-1].lines or hunks[-1].at_end):
        raise Malformed(f"hunk {len(hunks)} is empty")
    return hunks


class _File:
    def __init__(self, lines: list[str], deadline: float) -> None:
        self.lines = lines
        self._deadline = deadline
        self._forms = {_EXACT: lines}

    def find(self, wanted: list[str], strictness: int, start: int, stop: int) -> int | None:
        """The first place where `wanted` lies wholly from `start` to `stop`."""
        if not wanted:
            return start
        tidy = _PASSES[strictness][2]
        if strictness not in self._forms:
            self._forms[strictness] = [tidy(line) for line in self.lines]
        lines, wanted = self._forms[strictness], [tidy(line) for line in wanted]
        while time.monotonic() < self._deadline:
            try:
                start = lines.index(wanted[0], start, max(0, stop - len(wanted) + 1))
            except ValueError:
                return None
            if lines[start : start + len(wanted)] == wanted:
                return start
            start += 1
        raise Mismatch("the search for its context takes too long; give context that repeats less")


def _after_anchors(file: _File, hunk: _Hunk, cursor: int, name: str, result: Patched) -> int:
    for index, anchor in enumerate(header for header in hunk.headers if header.strip()):
        for strictness in (_EXACT, _TRIMMED):
            # Several hunks in one function may each name it.
            if index == 0 and file.find([anchor], strictness, 0, cursor) is not None:
                break
            if (found := file.find([anchor], strictness, cursor, len(file.lines))) is not None:
                cursor = found + 1
                if strictness == _TRIMMED:
                    result.note(1, f"{name}: its anchor matched line {cursor} only when trimmed")
                break
        else:
            if len(hunk.headers) > 1:
                raise Mismatch(f"{name}: the anchor {quoted(anchor)} is not found from line {cursor + 1} on")
            result.note(1, f"{name}: the anchor {quoted(anchor)} was not found, and was ignored")
    return cursor


def _place(file: _File, hunk: _Hunk, cursor: int, name: str, result: Patched) -> int:
    wanted = [line[1:] for line in hunk.lines if line[0] != "+"]
    stop = len(file.lines)
    starts = [cursor]
    if hunk.at_end:
        stop -= file.lines[-1] == ""
        starts = [max(0, stop - len(wanted)), min(cursor, stop)]
    for attempt, start in enumerate(starts):
        for strictness, (fuzz, ignored, _) in enumerate(_PASSES):
            if (found := file.find(wanted, strictness, start, stop)) is None:
                continue
            if fuzz:
                result.note(fuzz, f"{name} matched at line {found + 1} only with {ignored} ignored")
            if attempt:
                result.note(10_000, f"{name} matched at line {found + 1}, which is not the end of the file")
            return found
    raise Mismatch(f"{name} is not found from line {cursor + 1} on; it starts with {quoted(wanted[0])}")
