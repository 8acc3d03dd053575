"""`sandyard workspace`."""

from typing import Annotated

import typer

from sandyard.cli import output
from sandyard.cli.connection import connect
from sandyard.cli.each import for_each
from sandyard.cli.output import AsJson, Quiet

app = typer.Typer(help="Folders that outlive sandboxes. `create --workspace NAME` makes one.")


@app.command()
def ls(quiet: Quiet = False, as_json: AsJson = False) -> None:
    """List named workspaces."""
    with connect() as yard:
        found = yard.workspaces.list()
    output.print_listing(
        found,
        {
            "name": lambda workspace: workspace.name,
            "created": lambda workspace: output.when(workspace.create_time),
            "sandboxes": lambda workspace: ",".join(workspace.sandbox_ids),
        },
        as_json=as_json,
        quiet=quiet,
    )


@app.command()
def rm(names: Annotated[list[str], typer.Argument(metavar="NAME...")]) -> None:
    """Delete named workspaces and their files."""
    with connect() as yard:
        for_each(names, yard.workspaces.delete)
