"""The commands of a sandbox's life."""

from typing import Annotated

import typer
from typer import Argument, Option

from sandyard.cli import output, values
from sandyard.cli.connection import connect
from sandyard.cli.creating import showing_progress
from sandyard.cli.each import for_each
from sandyard.cli.options import (
    Allow,
    Labels,
    Network,
    OnlyLabels,
    SandboxArgument,
    SandboxArguments,
    SandboxFlags,
    Scope,
    Ttl,
    with_sandbox_flags,
)
from sandyard.cli.output import AsJson, Quiet

app = typer.Typer()


@app.command()
@with_sandbox_flags
def create(
    flags: SandboxFlags,
    main: Annotated[
        list[str] | None,
        Argument(metavar="[-- COMMAND...]", help="A main command; the sandbox stops with it."),
    ] = None,
    entrypoint: Annotated[bool, Option("--entrypoint", help="Run the image's ENTRYPOINT as that.")] = False,
    request_id: Annotated[str | None, Option(metavar="ID", help="A repeat gives the same sandbox.")] = None,
) -> None:
    """Make a sandbox and print its id. Unless told otherwise it has no network and lasts an hour."""
    options = flags.options()
    options["main"], options["use_entrypoint"] = main or None, entrypoint
    with connect() as yard, showing_progress(yard, flags.image):
        box = yard.create(request_id=request_id, manifest=flags.manifest, **options)
    print(box.id)


@app.command()
def ls(
    label: OnlyLabels = None,
    state: Annotated[list[str] | None, Option("--state", metavar="STATE", help="Such as running.")] = None,
    everything: Annotated[bool, Option("--all", "-a", help="Deleted ones too.")] = False,
    quiet: Quiet = False,
    as_json: AsJson = False,
) -> None:
    """List sandboxes, newest first."""
    from sandyard._fields import enum_word, enum_words
    from sandyard.v1.sandbox_pb2 import EndReason, SandboxState

    asked_for = (EndReason.END_REASON_UNSPECIFIED, EndReason.END_REASON_STOPPED, EndReason.END_REASON_DELETED)
    states = values.words(state) or (list(enum_words(SandboxState)) if everything else None)
    with connect() as yard:
        boxes = yard.list(values.pairs(label, "--label"), states=states)
    output.print_listing(
        [box.info for box in boxes],
        {
            "id": lambda info: info.id,
            "name": lambda info: info.spec.name,
            "state": lambda info: (
                enum_word(SandboxState, info.state)
                + (
                    f" ({enum_word(EndReason, info.ending.reason)})"
                    if info.ending.reason not in asked_for
                    else ""
                )
            ),
            "provider": lambda info: info.provider,
            "image": lambda info: info.spec.image,
            "created": lambda info: output.when(info.create_time),
            "expires": lambda info: output.when(info.expire_time),
            "labels": lambda info: output.pairs_text(info.spec.labels.items()),
        },
        as_json=as_json,
        quiet=quiet,
    )


@app.command()
def inspect(sandbox: SandboxArgument) -> None:
    """Print a sandbox's record as JSON: its spec, what is in force, and why it ended."""
    with connect() as yard:
        output.print_json(yard.get(sandbox).info)


@app.command()
def update(
    sandbox: SandboxArgument,
    label: Labels = None,
    remove_label: Annotated[list[str] | None, Option(metavar="KEY", help="A label to remove.")] = None,
    ttl: Ttl = None,
    allow: Allow = None,
    network: Network = None,
) -> None:
    """Change labels, set the lifetime from now, or replace the network policy."""
    labels, lifetime = values.pairs(label, "--label"), values.duration(ttl, "--ttl")
    with connect() as yard:
        yard.get(sandbox).update(
            labels=labels,
            remove_labels=remove_label,
            ttl=lifetime,
            allow=values.words(allow),
            network=network,
        )


@app.command()
def stop(
    sandboxes: SandboxArguments,
    grace: Annotated[str | None, Option(metavar="TIME", help="Between SIGTERM and SIGKILL.")] = None,
) -> None:
    """End every process and keep the files."""
    seconds = values.duration(grace, "--grace")
    with connect() as yard:
        for_each(sandboxes, lambda name: yard.get(name).stop(seconds))


@app.command()
def start(sandboxes: SandboxArguments) -> None:
    """Start stopped or failed sandboxes."""

    def start_one(name: str) -> None:
        box = yard.get(name)
        was_running = box.state == "running"
        box.start()
        if box.info.restored_from and not was_running:
            output.note(f"the files of {name} were gone, and came from snapshot {box.info.restored_from}")

    with connect() as yard:
        for_each(sandboxes, start_one)


@app.command()
def rm(
    sandboxes: SandboxArguments,
    force: Annotated[bool, Option("--force", "-f", help="Even if writes cannot reach a bucket.")] = False,
) -> None:
    """End every process and remove the files."""
    with connect() as yard:
        for_each(sandboxes, lambda name: yard.get(name).delete(force=force))


@app.command()
def fork(
    sandbox: SandboxArgument,
    copies: Annotated[
        int | None, Argument(metavar="[COUNT]", min=1, help="How many; one by default.")
    ] = None,
    count: Annotated[int, Option("--count", "-n", min=1, metavar="COUNT", help="The same.")] = 1,
    scope: Scope = None,
    label: Labels = None,
    ttl: Ttl = None,
    share_mounts: Annotated[bool, Option("--share-mounts", help="Give them its writable mounts.")] = False,
) -> None:
    """Make independent copies of a sandbox's files, and print their ids."""
    labels, lifetime = values.pairs(label, "--label"), values.duration(ttl, "--ttl")
    with connect() as yard:
        box = yard.get(sandbox)
        for copy in box.fork(
            copies or count, scope=scope, labels=labels, ttl=lifetime, share_mounts=share_mounts
        ):
            print(copy.id)
