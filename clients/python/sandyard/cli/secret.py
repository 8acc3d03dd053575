"""`sandyard secret`. A value never comes from an argument, which other users and the history would see."""

import getpass
import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sandyard.cli import output, values
from sandyard.cli.connection import connect
from sandyard.cli.each import for_each
from sandyard.cli.output import AsJson, Quiet
from sandyard.errors import InvalidArgument

app = typer.Typer(help="Keep secrets for sandboxes to use. A value can never be read back.")

_MAX_VALUE_BYTES = 64 << 10


@app.command(context_settings={"allow_extra_args": True})
def put(
    context: typer.Context,
    name: Annotated[str, Argument(metavar="NAME")],
    host: Annotated[
        list[str] | None,
        Option("--host", metavar="HOST", help="Keep it out of sandboxes, and send it only here."),
    ] = None,
    from_file: Annotated[Path | None, Option(metavar="FILE", help="Take the value from a file.")] = None,
    from_env: Annotated[str | None, Option(metavar="VARIABLE", help="Take it from a variable.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Keep a single line's line ending and byte order mark.")
    ] = False,
) -> None:
    """Store or rotate a secret, and print its name. The value comes from stdin or a prompt."""
    if context.args or "=" in name:
        raise InvalidArgument("a value must not be an argument; pipe it in, or use --from-file or --from-env")
    value = _read_value(name, from_file, from_env)
    if len(value) > _MAX_VALUE_BYTES:
        raise InvalidArgument.at("value", "is over 64 KiB")
    value = value if raw else _as_typed(value)
    if not raw and value != value.strip() and len(value.strip().splitlines()) <= 1:
        output.note("the value starts or ends with white space, which is kept")
    with connect() as yard:
        print(yard.secrets.put(name, value, hosts=values.words(host)).name)


@app.command()
def ls(quiet: Quiet = False, as_json: AsJson = False) -> None:
    """List secrets by name."""
    with connect() as yard:
        found = yard.secrets.list()
    output.print_listing(
        found,
        {
            "name": lambda secret: secret.name,
            "version": lambda secret: secret.version,
            "updated": lambda secret: output.when(secret.update_time),
            "hosts": lambda secret: ",".join(secret.hosts),
        },
        as_json=as_json,
        quiet=quiet,
    )


@app.command()
def rm(names: Annotated[list[str], Argument(metavar="NAME...")]) -> None:
    """Delete secrets. Running sandboxes lose them at once."""
    with connect() as yard:
        for_each(names, yard.secrets.delete)


def _read_value(name: str, file: Path | None, variable: str | None) -> bytes:
    if file and variable:
        raise InvalidArgument("give --from-file or --from-env, not both")
    if variable:
        if variable not in os.environ:
            raise InvalidArgument.at("--from-env", "names a variable that is not set")
        return os.fsencode(os.environ[variable])
    if file is None and os.isatty(0):
        try:
            return os.fsencode(getpass.getpass(f"Value of {name}: "))
        except EOFError:
            raise typer.Abort from None
    with file.open("rb") if file else sys.stdin.buffer as source:
        return source.read(_MAX_VALUE_BYTES + 1)


def _as_typed(value: bytes) -> bytes:
    """One line of text without what `echo` and editors put around it. Any other value stays exact."""
    try:
        text = value.decode("utf-16" if value[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError:
        return value
    line = text.strip("\r\n")
    return line.encode() if line.isprintable() else value
