# Generated from ../_async/commands.py by `make generate`. Do not edit.
"""Runs commands in a sandbox."""

import warnings
from typing import Unpack

from sandyard._command import CommandLine, CommandOptions, make_command
from sandyard._fields import build, new_id
from sandyard._results import Result
from sandyard._retry import Allowance
from sandyard._run import RunOptions, make_run, python_command, result_of_run
from sandyard._sources import PIECE_BYTES, as_bytes
from sandyard._sync.handle import Handle
from sandyard._sync.output import OutputReader
from sandyard._sync.primitives import Source
from sandyard._sync.process import Process
from sandyard.errors import Aborted, InvalidArgument, SandyardError
from sandyard.v1 import process_pb2
from sandyard.v1 import sandbox_service_pb2 as service
from sandyard.v1.provider_pb2 import CAPABILITY_STDIN

# Input that fits any pipe goes with the request, and saves a call.
_INLINE_BYTES = 4096


class Commands(Handle):
    def exec(
        self,
        command: CommandLine,
        *,
        stdin: Source | None = None,
        max_output_bytes: int | None = None,
        process_id: str | None = None,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs a command to its end and returns all its output. A non-zero exit is not an error.

        `max_output_bytes` keeps only the start of each stream, and the result counts the rest.
        Cancelling or interrupting the call kills the command.
        """
        if max_output_bytes is not None and max_output_bytes < 0:
            raise InvalidArgument.at("max_output_bytes", "must not be negative")
        with self.spawn(command, stdin=stdin, process_id=process_id, **options) as process:
            result = process.wait(max_output_bytes=max_output_bytes)
        if result.truncated and max_output_bytes is None:
            missing = result.stdout_dropped + result.stderr_dropped
            warnings.warn(
                f"{missing} bytes of the command's output are missing", RuntimeWarning, stacklevel=2
            )
        return result

    def spawn(
        self,
        command: CommandLine,
        *,
        stdin: Source | None = None,
        keep_stdin_open: bool = False,
        process_id: str | None = None,
        **options: Unpack[CommandOptions],
    ) -> Process:
        """Starts a command and returns at once. It outlives this client.

        A command with much unread output waits a while for the handle; `detach` or dropping it ends that.
        """
        inline = b""
        if isinstance(stdin, bytes | bytearray | memoryview | str):
            stdin = as_bytes(stdin)
            if len(stdin) <= (_INLINE_BYTES if self._takes_later_input() else 3 * PIECE_BYTES):
                inline, stdin = stdin, None
        start = build(
            service.ExecRequest,
            sandbox=self.id,
            process_id=process_id or new_id(),
            command=make_command(command, options),
            stdin=inline,
            keep_stdin_open=keep_stdin_open or stdin is not None,
        )
        while True:
            start.generation = self.info.generation
            position = service.AttachProcessRequest(
                sandbox=self.id, process_id=start.process_id, generation=start.generation
            )
            reader = OutputReader(self._rpc, position, start)
            process = Process(self._rpc, reader, owned=True)
            try:
                process._open()
            except Aborted:
                if self._has_new_generation(start.generation, reader.allowance):
                    continue
                raise
            except SandyardError:
                raise
            except BaseException:
                process._abandon()
                raise
            process._begin_input(inline, stdin, keep_open=keep_stdin_open)
            return process

    def attach(self, process_id: str, *, stdout_offset: int = 0, stderr_offset: int = 0) -> Process:
        """Reads a running or ended command from the given offsets. The main command's id is `main`."""
        position = build(
            service.AttachProcessRequest,
            sandbox=self.id,
            process_id=process_id,
            stdout_offset=stdout_offset,
            stderr_offset=stderr_offset,
        )
        process = Process(self._rpc, OutputReader(self._rpc, position, None), owned=False)
        process._open()
        return process

    def processes(self, *, running_only: bool = False) -> list[process_pb2.Process]:
        """The commands that the sandbox remembers, oldest first."""
        request = service.ListProcessesRequest(sandbox=self.id, running_only=running_only, page_size=1000)
        pages = self._rpc.pages(self._rpc.sandboxes.ListProcesses, request)
        return [process for page in pages for process in page.processes]

    def run(self, command: CommandLine, **options: Unpack[RunOptions]) -> Result:
        """Runs a command in one call. Each stream is cut at `max_output_bytes`, 1 MiB by default."""
        request = make_run(command, options)
        request.sandbox = self.id
        while True:
            request.generation = self.info.generation
            allowance = self._rpc.allowance()
            try:
                return result_of_run(self._rpc.call(self._rpc.sandboxes.Run, request, allowance=allowance))
            except Aborted:
                if not self._has_new_generation(request.generation, allowance):
                    raise
            except SandyardError:
                raise
            except BaseException:
                kill = service.SignalProcessRequest(sandbox=self.id, process_id=request.process_id, signal=9)
                self._rpc.clean_up(self._rpc.urgent.SignalProcess, kill)
                raise

    def run_shell(self, script: str, **options: Unpack[RunOptions]) -> Result:
        """`run` for a script under `sh -c`."""
        return self.run(script, **options)

    def run_python(self, code: str, **options: Unpack[RunOptions]) -> Result:
        """`run` for a program under the sandbox's `python3`."""
        command, options["stdin"] = python_command(code, options.get("stdin"))
        return self.run(command, **options)

    def _has_new_generation(self, tried: int, allowance: Allowance) -> bool:
        """Whether a refusal only means that the sandbox was restarted before the command was first sent."""
        return not allowance.maybe_delivered and (self.refresh()).generation != tried

    def _takes_later_input(self) -> bool:
        return CAPABILITY_STDIN in self.info.enforced.capabilities
