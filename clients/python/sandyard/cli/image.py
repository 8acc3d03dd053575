"""`sandyard image`."""

from typing import Annotated

import typer
from typer import Argument, Option

from sandyard.cli import output, terminal, values
from sandyard.cli.connection import connect
from sandyard.cli.each import for_each
from sandyard.cli.output import AsJson, Quiet

app = typer.Typer(help="Manage the OCI images that the server keeps.")

Provider = Annotated[str | None, Option(metavar="NAME", help="Whose images.")]


@app.command()
def pull(reference: Annotated[str, Argument(metavar="IMAGE")], provider: Provider = None) -> None:
    """Fetch an image from its registry, and print its id."""
    with connect() as yard, output.progress(reference) as progress:
        image = yard.images.pull(reference, provider=provider, progress=progress)
    print(image.id)


@app.command()
def load(
    file: Annotated[str, Argument(metavar="FILE", help="An archive, or - for stdin.")] = "-",
    name: Annotated[str | None, Option("--name", metavar="NAME", help="One more name for it.")] = None,
    provider: Provider = None,
) -> None:
    """Add the images in a `docker save` or OCI archive, and print their ids."""
    with connect() as yard, output.progress(file) as progress:
        images = yard.images.load(
            terminal.file_or_stdin(file), name=name, provider=provider, progress=progress
        )
    for image in images:
        print(image.id)


@app.command()
def ls(provider: Provider = None, quiet: Quiet = False, as_json: AsJson = False) -> None:
    """List images."""
    with connect() as yard:
        found = yard.images.list(provider=provider)
    output.print_listing(
        found,
        {
            "id": lambda image: image.id.removeprefix("sha256:")[:12],
            "size": lambda image: output.size(image.size_bytes),
            "used": lambda image: "in use" if image.in_use else output.when(image.use_time),
            "names": lambda image: ",".join([name for name in image.names if "@" not in name] or image.names),
        },
        as_json=as_json,
        quiet=quiet,
    )


@app.command()
def rm(references: Annotated[list[str], Argument(metavar="IMAGE...")], provider: Provider = None) -> None:
    """Remove names, and each image with its last one. An image in use stays."""
    with connect() as yard:
        for_each(references, lambda reference: yard.images.remove(reference, provider=provider))


@app.command()
def prune(
    unused_for: Annotated[str | None, Option(metavar="TIME", help="Only those idle this long.")] = None,
    provider: Provider = None,
) -> None:
    """Remove the images that no sandbox or snapshot uses, and print their ids."""
    seconds = values.duration(unused_for, "--unused-for")
    with connect() as yard:
        reply = yard.images.prune(unused_for=seconds, provider=provider)
    for removed in reply.removed_ids:
        print(removed)
    output.note(f"freed {output.size(reply.freed_bytes)}")
