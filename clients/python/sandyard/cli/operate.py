"""`sandyard audit`, `reap`, `backup` and `restore`."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sandyard.cli import output, terminal, values
from sandyard.cli.connection import connect
from sandyard.cli.options import Tenant
from sandyard.cli.output import AsJson
from sandyard.errors import InvalidArgument
from sandyard.locations import default_state_dir

app = typer.Typer()


@app.command()
def audit(
    tenant: Tenant = None,
    limit: Annotated[int, Option("--limit", "-n", min=0, metavar="COUNT", help="0 means all.")] = 100,
    as_json: AsJson = False,
) -> None:
    """List who changed what, newest first."""
    with connect() as yard:
        found = list(islice(yard.admin.audit(tenant), limit + 1 if limit else None))
    output.print_listing(
        found[: limit or None],
        {
            "time": lambda entry: output.moment(entry.time),
            "tenant": lambda entry: entry.tenant,
            "identity": lambda entry: entry.identity,
            "method": lambda entry: entry.method.rpartition("/")[2],
            "code": lambda entry: entry.code,
            "targets": lambda entry: output.pairs_text(entry.targets.items()),
        },
        as_json=as_json,
    )
    if 0 < limit < len(found):
        output.note(f"these are the newest {limit}; --limit shows more")


@app.command()
def reap(
    dry_run: Annotated[bool, Option("--dry-run", help="Required: the server reaps by itself.")] = False,
    within: Annotated[str | None, Option(metavar="TIME", help="Look this far ahead.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what the reaper would end or remove."""
    if not dry_run:
        raise InvalidArgument("the server reaps by itself; add --dry-run to see what it would remove")
    with connect() as yard:
        preview = yard.admin.preview_reap(values.duration(within, "--within"))
    output.print_listing(
        preview.items,
        {
            "kind": lambda item: item.kind,
            "id": lambda item: item.id,
            "tenant": lambda item: item.tenant,
            "reason": lambda item: item.reason,
        },
        as_json=as_json,
    )
    if preview.truncated:
        output.note("there are more than these")


@app.command()
def backup(
    file: Annotated[str, Argument(metavar="FILE", help="Where to write, or - for stdout.")],
    include_secret_key: Annotated[
        bool, Option("--include-secret-key", help="Add the key that secrets are encrypted with.")
    ] = False,
) -> None:
    """Write a consistent copy of the server's state, while it keeps working."""
    with connect() as yard, output.progress("backup") as progress:
        if file == "-":
            terminal.write_archive(yard.admin.stream_backup(include_secret_key=include_secret_key))
        else:
            yard.admin.backup(file, include_secret_key=include_secret_key, progress=progress)


@app.command()
def restore(file: Annotated[Path, Argument(metavar="FILE", help="From `backup`.")]) -> None:
    """Fill a state folder from a backup, with its server stopped."""
    from sandyard_server.main import restore

    restore(file, default_state_dir())
    output.note(f"restored to {default_state_dir()}")
