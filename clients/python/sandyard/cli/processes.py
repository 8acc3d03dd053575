"""`sandyard ps` and `kill`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sandyard.cli import output
from sandyard.cli.connection import connect
from sandyard.cli.each import for_each
from sandyard.cli.options import SandboxArgument
from sandyard.cli.output import AsJson, Quiet

if TYPE_CHECKING:
    from sandyard.v1.process_pb2 import Process

app = typer.Typer()


@app.command()
def ps(
    sandbox: SandboxArgument,
    everything: Annotated[bool, Option("--all", "-a", help="Ended ones too.")] = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """List a sandbox's commands, oldest first."""
    from sandyard import Result

    def state(process: "Process") -> str:
        return Result(process.result).message if process.HasField("result") else "running"

    with connect() as yard:
        found = yard.get(sandbox).processes(running_only=not everything)
    output.print_listing(
        found,
        {
            "id": lambda process: process.id,
            "pid": lambda process: process.pid or "",
            "started": lambda process: output.when(process.start_time),
            "state": state,
            "command": lambda process: process.command_line,
        },
        as_json=as_json,
        quiet=quiet,
    )


@app.command()
def kill(
    sandbox: SandboxArgument,
    processes: Annotated[list[str], Argument(metavar="PROCESS...", help="Ids from `exec -d` or `ps`.")],
    signal: Annotated[str, Option("--signal", "-s", metavar="SIGNAL", help="A name or number.")] = "KILL",
) -> None:
    """Signal commands. KILL reaches every descendant, and other signals the process group."""

    def signal_one(name: str) -> None:
        with box.attach(name) as process:
            process.signal(signal)

    with connect() as yard:
        box = yard.get(sandbox)
        for_each(processes, signal_one)
