"""`sandyard expose`, `ports` and `unexpose`."""

from contextlib import suppress
from typing import Annotated

import typer
from typer import Argument, Option

from sandyard.cli import output, values
from sandyard.cli.connection import connect
from sandyard.cli.each import for_each
from sandyard.cli.options import SandboxArgument
from sandyard.cli.output import AsJson, Quiet
from sandyard.errors import InvalidArgument, SandboxNotRunning

app = typer.Typer()


@app.command()
def expose(
    sandbox: SandboxArgument,
    port: Annotated[int, Argument(metavar="PORT", min=1, max=65535, help="The port inside.")],
    listen: Annotated[
        str | None,
        Option(metavar="[HOST:]PORT", help="Where to listen here. By default a free loopback port."),
    ] = None,
    url: Annotated[
        bool, Option("--url", help="Print a URL of the server's, with a token, and exit.")
    ] = False,
    tcp: Annotated[
        bool, Option("--tcp", help="Print an address on the server's loopback, and exit.")
    ] = False,
    ttl: Annotated[str | None, Option(metavar="TIME", help="How long that URL or address lasts.")] = None,
) -> None:
    """Forward a sandbox's port to this machine until Ctrl-C, and print the address."""
    if url + tcp + (listen is not None) > 1:
        raise InvalidArgument("give only one of --listen, --url and --tcp")
    if ttl is not None and not (url or tcp):
        raise InvalidArgument.at("--ttl", "goes with --url or --tcp")
    host, _, local_port = (listen or "0").rpartition(":")
    if not local_port.isdecimal():
        raise InvalidArgument.at("--listen", f"{listen!r} is not PORT or HOST:PORT")
    with connect() as yard:
        box = yard.get(sandbox)
        if url or tcp:
            exposure = box.expose(port, "http" if url else "tcp", ttl=values.duration(ttl, "--ttl"))
            print(exposure.url or exposure.address)
            return
        if box.state == "running":
            with (
                box.forward(
                    port,
                    local_port=int(local_port),
                    local_host=host.strip("[]") or "127.0.0.1",
                    on_error=lambda error: output.note(str(error)),
                ) as forward,
                suppress(KeyboardInterrupt),
            ):
                print(forward.address, flush=True)
                output.note(f"forwarding to port {port} of {sandbox}; Ctrl-C ends it")
                box.wait()
        if box.state != "running":
            raise SandboxNotRunning(f"sandbox {sandbox} is {box.state}: {box.info.ending.message}")


@app.command()
def ports(sandbox: SandboxArgument, quiet: Quiet = False, as_json: AsJson = False) -> None:
    """List the URLs and addresses that lead into a sandbox."""
    from sandyard._fields import enum_word
    from sandyard.v1.port_pb2 import ExposureKind

    with connect() as yard:
        found = yard.get(sandbox).exposures()
    output.print_listing(
        found,
        {
            "id": lambda exposure: exposure.id,
            "port": lambda exposure: exposure.port,
            "kind": lambda exposure: enum_word(ExposureKind, exposure.kind),
            "address": lambda exposure: exposure.address,
            "expires": lambda exposure: output.when(exposure.expire_time),
        },
        as_json=as_json,
        quiet=quiet,
    )


@app.command()
def unexpose(
    sandbox: SandboxArgument, exposures: Annotated[list[str], Argument(metavar="ID...", help="From `ports`.")]
) -> None:
    """Revoke URLs or addresses, and cut their connections."""
    with connect() as yard:
        for_each(exposures, yard.get(sandbox).revoke)
