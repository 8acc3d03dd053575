"""`sandyard snapshot`."""

from typing import Annotated

import typer
from typer import Argument

from sandyard.cli import output, terminal, values
from sandyard.cli.connection import connect
from sandyard.cli.each import for_each
from sandyard.cli.options import Labels, OnlyLabels, SandboxArgument, Scope
from sandyard.cli.output import AsJson, Quiet

app = typer.Typer(help="Save a sandbox's files. `snapshot SANDBOX` is short for `snapshot create SANDBOX`.")
DEFAULT_SUBCOMMAND = "create"


@app.command()
def create(sandbox: SandboxArgument, scope: Scope = None, label: Labels = None) -> None:
    """Take a snapshot and print its id. `create --snapshot ID` restores it."""
    with connect() as yard:
        print(yard.get(sandbox).snapshot(scope=scope, labels=values.pairs(label, "--label")).id)


@app.command()
def ls(
    sandbox: Annotated[str | None, Argument(metavar="[SANDBOX]", help="Only those of this one.")] = None,
    label: OnlyLabels = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """List snapshots, newest first."""
    from sandyard._fields import enum_word
    from sandyard.v1.snapshot_service_pb2 import SnapshotScope

    with connect() as yard:
        found = yard.snapshots.list(values.pairs(label, "--label"), sandbox=sandbox)
    output.print_listing(
        found,
        {
            "id": lambda saved: saved.id,
            "scope": lambda saved: enum_word(SnapshotScope, saved.scope),
            "sandbox": lambda saved: saved.sandbox_id,
            "size": lambda saved: output.size(saved.size_bytes) if saved.HasField("size_bytes") else "",
            "created": lambda saved: output.when(saved.create_time),
            "labels": lambda saved: output.pairs_text(saved.labels.items()),
        },
        as_json=as_json,
        quiet=quiet,
    )


@app.command()
def rm(snapshots: Annotated[list[str], Argument(metavar="SNAPSHOT...")]) -> None:
    """Delete snapshots. What was made from them is unharmed."""
    with connect() as yard:
        for_each(snapshots, yard.snapshots.delete)


@app.command()
def export(
    snapshot: Annotated[str, Argument(metavar="SNAPSHOT", help="One of the workspace scope.")],
    file: Annotated[str, Argument(metavar="FILE", help="Where to write, or - for stdout.")] = "-",
) -> None:
    """Write a snapshot as a tar archive."""
    with connect() as yard, output.progress(snapshot) as progress:
        if file == "-":
            terminal.write_archive(yard.snapshots.stream(snapshot))
        else:
            yard.snapshots.export(snapshot, file, progress=progress)


@app.command("import")
def import_(
    file: Annotated[str, Argument(metavar="FILE", help="An export, or - for stdin.")] = "-",
    label: Labels = None,
) -> None:
    """Make a snapshot from an export, and print its id."""
    labels = values.pairs(label, "--label")
    with connect() as yard, output.progress(file) as progress:
        saved = yard.snapshots.load(terminal.file_or_stdin(file), labels=labels, progress=progress)
    print(saved.id)
