"""Prints an agent's answer as it comes: the answer on stdout, and remarks on its progress on stderr."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from sandyard.cli import output
from sandyard.errors import Unavailable

if TYPE_CHECKING:
    from sandyard import Answer
    from sandyard.v1.agent_message_pb2 import AgentPart


def show(updates: Iterable[Answer], as_json: bool) -> Answer:
    """Returns the last update."""
    printer, last = _Printer(), None
    try:
        for last in updates:
            if as_json:
                print(json.dumps(output.as_dict(last.info)), flush=True)
            else:
                printer.show(last)
    finally:
        printer.end_line()
    if last is None:
        raise Unavailable("the agent sent nothing")
    return last


class _Printer:
    """A whole task repeats what its updates have said, so only what is new is printed."""

    def __init__(self) -> None:
        self._artifacts: dict[str, str] = {}
        self._current: str | None = None
        self._said = ""
        self._in_line = False

    def show(self, update: Answer) -> None:
        event = update.info
        for artifact in [event.artifact.artifact] if update.kind == "artifact" else event.task.artifacts:
            before, text = self._artifacts.get(artifact.id, ""), _render(artifact.parts)
            whole = self._artifacts[artifact.id] = before + text if event.artifact.append else text
            if whole != before:
                if artifact.id != self._current or not whole.startswith(before):
                    self.end_line()
                self._current = artifact.id
                self._write(whole.removeprefix(before))
        said = _render([*event.message.parts, *event.status.message.parts, *event.task.status_message.parts])
        if said and (said != self._said or update.state not in ("submitted", "working")):
            self._said = said
            self.end_line()
            if update.state in ("submitted", "working") or (update.state == "completed" and self._artifacts):
                output.note(said.rstrip())
            else:
                self._write(said)

    def end_line(self) -> None:
        if self._in_line:
            self._write("\n")

    def _write(self, text: str) -> None:
        shown = output.printable(text, keep="\n\t") if os.isatty(1) else text
        output.write_all(1, shown.encode())
        self._in_line = not text.endswith("\n")


def _render(parts: Iterable[AgentPart]) -> str:
    text = ""
    for part in parts:
        if part.HasField("text"):
            text += part.text
            continue
        if part.HasField("data"):
            line = json.dumps(output.as_dict(part.data), ensure_ascii=False)
        else:
            line = f"[file {part.filename or part.media_type}: {part.url or output.size(len(part.file))}]"
        text += ("\n" if text and not text.endswith("\n") else "") + line + "\n"
    return text
