"""`sandyard apply`, `patch` and `watch`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sandyard.cli import output
from sandyard.cli.connection import connect
from sandyard.cli.options import SandboxArgument
from sandyard.cli.output import AsJson
from sandyard.errors import InvalidArgument

app = typer.Typer()

FileUser = Annotated[str | None, Option("--user", "-u", metavar="USER", help="Who does it.")]
_MAX_PATCH_BYTES = 3 << 20


@app.command()
def apply(
    sandbox: SandboxArgument, manifest: Annotated[Path, Argument(metavar="FILE", help="TOML, YAML or JSON.")]
) -> None:
    """Apply a manifest of files, accounts and variables, all or nothing."""
    with connect() as yard:
        for path, commit in sorted(yard.get(sandbox).apply_manifest(manifest).items()):
            output.note(f"{path} is at commit {commit}")


@app.command()
def patch(
    sandbox: SandboxArgument,
    file: Annotated[str, Argument(metavar="FILE", help="A V4A patch, or - for stdin.")] = "-",
    max_fuzz: Annotated[int | None, Option(min=0, metavar="FUZZ", help="0 takes only exact matches.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Match, but change nothing.")] = False,
    user: FileUser = None,
    as_json: AsJson = False,
) -> None:
    """Apply a patch in the `*** Begin Patch` format, all or nothing."""
    from sandyard._fields import enum_word
    from sandyard.v1.file_service_pb2 import PatchAction

    text = _read_patch(file)
    with connect() as yard:
        reply = yard.get(sandbox).apply_patch(text, max_fuzz=max_fuzz, dry_run=dry_run, user=user)
    if as_json:
        output.print_json(reply)
        return
    for changed in reply.files:
        moved = f" -> {changed.moved_to}" if changed.moved_to else ""
        print(output.printable(f"{enum_word(PatchAction, changed.action)} {changed.path}{moved}"))
        for remark in changed.notes:
            output.note(f"{changed.path}: {remark}")


@app.command()
def watch(
    sandbox: SandboxArgument,
    path: Annotated[str, Argument(metavar="DIR", help="The folder to watch, with those below it.")] = ".",
    user: FileUser = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON change a line.")] = False,
) -> None:
    """Print changes to files as they happen."""
    with connect() as yard:
        for change in yard.get(sandbox).watch_files(path, user=user):
            plain = output.printable(f"{change.kind} {change.path}{'/' * change.is_dir}".rstrip())
            record = {"kind": change.kind, "path": change.path, "is_directory": change.is_dir}
            print(json.dumps(record) if as_json else plain, flush=True)


def _read_patch(file: str) -> str:
    with sys.stdin.buffer if file == "-" else open(file, "rb") as source:
        data = source.read(_MAX_PATCH_BYTES + 1)
    if not data:
        raise InvalidArgument.at("patch", "is empty")
    if len(data) > _MAX_PATCH_BYTES:
        raise InvalidArgument.at("patch", "is over 3 MiB")
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgument.at("patch", f"line {line} is not UTF-8; save the file as UTF-8") from None
