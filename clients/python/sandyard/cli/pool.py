"""`sandyard pool`."""

from typing import Annotated

import typer
from typer import Argument

from sandyard.cli import output
from sandyard.cli.connection import connect
from sandyard.cli.options import Tenant
from sandyard.cli.output import AsJson

app = typer.Typer(help="Keep sandboxes of a profile ready. Needs the admin role.")

Profile = Annotated[str, Argument(metavar="PROFILE", help="From the server's config file.")]


@app.command("set")
def set_(
    profile: Profile, size: Annotated[int, Argument(metavar="SIZE", min=0)], tenant: Tenant = None
) -> None:
    """Keep this many ready. `create --profile PROFILE` takes one."""
    with connect() as yard:
        yard.admin.set_pool(profile, size, tenant=tenant)


@app.command()
def ls(as_json: AsJson = False) -> None:
    """List pools."""
    with connect() as yard:
        found = yard.admin.pools()
    output.print_listing(
        found,
        {
            "profile": lambda pool: pool.profile,
            "tenant": lambda pool: pool.tenant,
            "ready": lambda pool: f"{pool.ready}/{pool.size}",
            "problem": lambda pool: pool.problem,
        },
        as_json=as_json,
    )


@app.command()
def rm(profile: Profile, tenant: Tenant = None) -> None:
    """Remove a pool and its unused sandboxes."""
    with connect() as yard:
        yard.admin.set_pool(profile, 0, tenant=tenant)
