"""The one-call form of a command."""

from typing import Any

from sandyard._command import CommandLine, CommandOptions, check_keywords, make_command
from sandyard._fields import build, new_id
from sandyard._results import Result
from sandyard._sources import as_bytes
from sandyard.errors import InvalidArgument
from sandyard.v1.sandbox_service_pb2 import RunRequest, RunResponse

_MAX_ARGUMENT_BYTES = 131_071
_MAX_STDIN_BYTES = 3 << 20


class RunOptions(CommandOptions, total=False):
    #: At most 3 MiB.
    stdin: bytes | str | None
    #: At most 2,000,000.
    max_output_bytes: int | None
    process_id: str | None


def make_run(command: CommandLine, options: RunOptions) -> RunRequest:
    check_keywords(options, RunOptions.__annotations__)
    rest: Any = dict(options)
    stdin = as_bytes(rest.pop("stdin", None) or b"")
    if len(stdin) > _MAX_STDIN_BYTES:
        raise InvalidArgument.at("stdin", "is over 3 MiB; `exec` takes any amount")
    return build(
        RunRequest,
        stdin=stdin,
        max_output_bytes=rest.pop("max_output_bytes", None),
        process_id=rest.pop("process_id", None) or new_id(),
        command=make_command(command, rest),
    )


def python_command(code: str, stdin: bytes | str | None) -> tuple[list[str], bytes]:
    """The arguments and input that run a program, which may be too long for an argument."""
    source, given = as_bytes(code), as_bytes(stdin or b"")
    if len(source) <= _MAX_ARGUMENT_BYTES:
        return ["python3", "-c", code], given
    loader = f"exec(compile(__import__('sys').stdin.buffer.read({len(source)}), '<string>', 'exec'))"
    return ["python3", "-c", loader], source + given


def result_of_run(reply: RunResponse) -> Result:
    return Result(
        reply.result, reply.stdout, reply.stderr, reply.stdout_dropped, reply.stderr_dropped, reply.process_id
    )
