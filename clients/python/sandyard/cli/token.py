"""`sandyard token`."""

from typing import Annotated

import typer
from typer import Argument, Option

from sandyard.cli import output, values
from sandyard.cli.connection import connect
from sandyard.cli.each import for_each
from sandyard.cli.options import Tenant
from sandyard.cli.output import AsJson, Quiet

app = typer.Typer(help="Manage the tokens that callers use over TCP. Needs the admin role.")


@app.command()
def create(
    tenant: Tenant = None,
    role: Annotated[str, Option("--role", metavar="ROLE", help="read-only, normal or admin.")] = "normal",
    description: Annotated[str | None, Option(metavar="TEXT", help="What it is for.")] = None,
    ttl: Annotated[
        str | None, Option(metavar="TIME", help="How long it works. By default, for ever.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make a token and print it. It cannot be read again."""
    with connect() as yard:
        made = yard.admin.create_token(
            tenant, role, description=description, ttl=values.duration(ttl, "--ttl")
        )
    if as_json:
        output.print_json(made)
    else:
        print(made.secret, flush=True)
        output.note(f"this token of tenant {made.token.tenant} has the id {made.token.id}")


@app.command()
def ls(tenant: Tenant = None, quiet: Quiet = False, as_json: AsJson = False) -> None:
    """List tokens, oldest first."""
    from sandyard._fields import enum_word
    from sandyard.v1.admin_service_pb2 import Role

    with connect() as yard:
        found = yard.admin.tokens(tenant)
    output.print_listing(
        found,
        {
            "id": lambda token: token.id,
            "tenant": lambda token: token.tenant,
            "role": lambda token: enum_word(Role, token.role),
            "created": lambda token: output.when(token.create_time),
            "expires": lambda token: output.when(token.expire_time),
            "revoked": lambda token: output.when(token.revoke_time),
            "description": lambda token: token.description,
        },
        as_json=as_json,
        quiet=quiet,
    )


@app.command()
def revoke(ids: Annotated[list[str], Argument(metavar="ID...", help="From `token ls`.")]) -> None:
    """End tokens at once, with their open streams."""
    with connect() as yard:
        for_each(ids, yard.admin.revoke_token)
