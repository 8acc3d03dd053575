"""Commands, on top of an exec that has no id, folder, environment or input, and a limited wait.

Each runs detached, with a folder in the instance for its output and exit code. Making that folder claims
the id, so a command never runs twice; and since the server only looks into it, it has no time limit.
"""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandyard.errors import AlreadyExists, OutOfRange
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
from sandyard_server.providers.agent37.api import MalformedReply, OutcomeUnknown
from sandyard_server.providers.agent37.shell import STATE, NoExitCode, Shell, decode, print_bytes, quote
from sandyard_server.providers.connection import Reading, Start

PROCESSES = f"{STATE}/processes"
#: How much of each stream is delivered. The rest is a gap.
MAX_OUTPUT = 4 << 20

_REMEMBERED = 1024
_WITH_OUTPUT = 64
#: This much of each stream comes with the result, which saves calls.
_INLINE = 128 << 10
_WAIT_SECONDS = 20
_Cause = ProcessResult.FailedToStart
_NO_EXIT_CODE = "no exit code"
_LOST = {
    "absent\n": "the call that should start it broke off, and the instance has no record of it",
    "dead\n": "its supervisor has died",
    _NO_EXIT_CODE: "Agent37's reply has no exit code",
}

# Its arguments are the folder, the cwd, PATH and the program, then what `env` gets.
_RUNNER = r"""
d=$1 cwd=$2 rest=$3: program=$4; shift 4
finish() {
  echo "$1 $2 $(stat -c %s "$d/1") $(stat -c %s "$d/2") $(date +%s%N)" >"$d/ending" && mv "$d/ending" "$d/end"
  rm -f "$d/0"; exit
}
cd "$cwd" || finish cwd 0
cause=missing
try() { if [ -f "$1" ] && [ -x "$1" ]; then cause=; elif [ -e "$1" ]; then cause=denied; fi; }
case $program in
  */*) try "$program";;
  *) while [ "$rest" ] && [ "$cause" ]; do
       folder=${rest%%:*} rest=${rest#*:}; try "${folder:-.}/$program"
     done;;
esac
[ "$cause" ] && finish $cause 0
(exec env -- "$@" <"$d/0" >>"$d/1" 2>>"$d/2")
finish exit $?
"""

_FOLLOW = f"""
[ -d "$d" ] || {{ echo absent; exit; }}
alive() {{ [ -s "$d/pid" ] && grep -qs '^State:.[^Z]' "/proc/$(cat "$d/pid")/status"; }}
n=0
while [ ! -e "$d/end" ]; do
  n=$((n + 1))
  if [ $n -gt 20 ] && ! alive && [ ! -e "$d/end" ]; then echo dead; exit; fi
  [ $n -gt {_WAIT_SECONDS * 10} ] && {{ echo running; exit; }}
  if [ $n -le 10 ]; then sleep 0.0$((n / 3))5; else sleep 0.1; fi
done
cat "$d/end" "$d/start"
for s in 1 2; do [ -e "$d/$s" ] && head -c {_INLINE} "$d/$s" | base64 -w0; echo; done
"""

_FORGET = f"""
ls -t | tail -n +{_WITH_OUTPUT + 1} | {{ n={_WITH_OUTPUT}; while read -r old; do
  n=$((n + 1)); [ -e "$old/end" ] || continue
  if [ $n -gt {_REMEMBERED + 1} ]; then rm -rf "$old"
  elif [ -e "$old/1" ]; then rm -f "$old/1" "$old/2"; touch -r "$old/end" "$old"; fi
done; }}
"""

_LIST = f"""
cd {PROCESSES} || exit
for d in *; do
  [ -s "$d/pid" ] || continue
  end=; [ -e "$d/end" ] && read -r end <"$d/end"
  read -r start <"$d/start"; read -r line <"$d/line"
  echo "$d,$start,$line,$end"
done
"""


async def execute(shell: Shell, start: Start, reading: Reading) -> AsyncGenerator[ProcessEvent, None]:
    folder = f"{PROCESSES}/{start.process_id}"
    follow = f"d={quote(folder)}{_FOLLOW}"
    try:
        report = await shell.output(_launch(folder, start) + follow)
    except NoExitCode:
        report = _NO_EXIT_CODE
    except MalformedReply:
        raise
    except OutcomeUnknown:
        # The start is never sent again. Looking is safe.
        report = "running\n"
    if report == "taken\n":
        raise AlreadyExists(f"process_id: `{start.process_id}` was used for another command")
    yield ProcessEvent(started=Process(id=start.process_id))
    while report == "running\n":
        try:
            report = await shell.output(follow, repeatable=True)
        except NoExitCode:
            report = _NO_EXIT_CODE
    if report in _LOST:
        yield _lost(_LOST[report])
        return
    try:
        ending, began, stdout, stderr, _ = report.split("\n")
        result = _result(ending, int(began), start.command.argv[0], start.command.cwd)
    except ValueError:
        raise MalformedReply("the instance's report on the command is malformed") from None
    for stream, head, offset, size in (
        (OUTPUT_STREAM_STDOUT, stdout, reading.stdout_offset, result.stdout_size),
        (OUTPUT_STREAM_STDERR, stderr, reading.stderr_offset, result.stderr_size),
    ):
        async with aclosing(_output(shell, folder, stream, decode(head)[:size], offset, size)) as events:
            async for event in events:
                yield event
    yield ProcessEvent(result=result)


async def list_processes(shell: Shell) -> list[Process]:
    processes = []
    try:
        for row in (await shell.output(_LIST, repeatable=True)).splitlines():
            process_id, began, line, ending = row.split(",")
            process = Process(id=process_id, command_line=decode(line).decode(errors="replace"))
            process.start_time.FromNanoseconds(int(began))
            if ending:
                process.result.CopyFrom(_result(ending, int(began), "the program", "the folder"))
            processes.append(process)
    except ValueError:
        raise MalformedReply("the instance's list of commands is malformed") from None
    return sorted(processes, key=lambda process: process.start_time.ToNanoseconds())


def _launch(folder: str, start: Start) -> str:
    command = start.command
    line = " ".join(command.argv[:64]).encode()[:128]
    variables = [f"{name}={value}" for name, value in command.env.items()]
    # `env` would take a program with '=' in its name for a variable.
    indirect = ["/bin/sh", "-c", 'exec "$@"', "sh"] if "=" in command.argv[0] else []
    arguments = [
        folder,
        command.cwd,
        command.env["PATH"],
        command.argv[0],
        *variables,
        *indirect,
        *command.argv,
    ]
    return f"""
d={quote(folder)}
mkdir -p {PROCESSES} && cd {PROCESSES} || exit
if mkdir "$d" 2>/dev/null; then
  {{ echo {start.fingerprint.hex()} >"$d/fingerprint" && date +%s%N >"$d/start" &&
    true >"$d/1" && true >"$d/2" &&
    {print_bytes(line)} | base64 -w0 >"$d/line" && {print_bytes(start.stdin)} >"$d/0"
  }} || {{ rm -rf "$d"; exit 1; }}
  setsid /bin/sh -c {quote(_RUNNER)} sandyard {" ".join(map(quote, arguments))} </dev/null >/dev/null 2>&1 &
  echo $! >"$d/pid"
  {_FORGET}
else
  [ -d "$d" ] || mkdir "$d" || exit
  [ -s "$d/fingerprint" ] || sleep 1
  [ "$(cat "$d/fingerprint")" = {start.fingerprint.hex()} ] || {{ echo taken; exit; }}
fi
"""


def _result(ending: str, began: int, program: str, cwd: str) -> ProcessResult:
    """Raises ValueError for nonsense, which the workload can write."""
    kind, *numbers = ending.split()
    code, stdout_size, stderr_size, ended = map(int, numbers)
    if not (0 <= code <= 255 and 0 <= began < 1 << 62 and 0 <= ended < 1 << 62):
        raise ValueError
    result = ProcessResult(stdout_size=stdout_size, stderr_size=stderr_size)
    result.duration.FromNanoseconds(max(ended - began, 0))
    result.end_time.FromNanoseconds(ended)
    failures = {
        "cwd": _Cause(cause=_Cause.CAUSE_BAD_CWD, message=f"cannot enter {cwd[:512]}"),
        "missing": _Cause(cause=_Cause.CAUSE_NOT_FOUND, message=f"{program[:512]}: no such program"),
        "denied": _Cause(cause=_Cause.CAUSE_NOT_EXECUTABLE, message=f"{program[:512]}: not executable"),
    }
    if kind in failures:
        result.failed_to_start.CopyFrom(failures[kind])
    elif kind == "exit":
        result.exited.code = code
    else:
        raise ValueError
    return result


async def _output(
    shell: Shell, folder: str, stream: OutputStream.ValueType, head: bytes, offset: int, size: int
) -> AsyncGenerator[ProcessEvent, None]:
    if offset > size:
        raise OutOfRange(f"the command wrote {size:,} bytes to that stream, fewer than the offset")
    if offset < len(head):
        yield ProcessEvent(output=Output(stream=stream, offset=offset, data=head[offset:]))
        offset = len(head)
    # A short head means that the output has expired.
    if len(head) == _INLINE and offset < (end := min(size, MAX_OUTPUT)):
        path = f"{folder}/{1 if stream == OUTPUT_STREAM_STDOUT else 2}".encode()
        async with aclosing(shell.download(path, offset, end - offset)) as pieces:
            async for piece in pieces:
                yield ProcessEvent(output=Output(stream=stream, offset=offset, data=piece))
                offset += len(piece)
    if offset < size:
        yield ProcessEvent(gap=OutputGap(stream=stream, offset=offset, size=size - offset))


def _lost(message: str) -> ProcessEvent:
    result = ProcessResult(lost=ProcessResult.Lost(message=message))
    result.end_time.FromNanoseconds(time.time_ns())
    return ProcessEvent(result=result)
