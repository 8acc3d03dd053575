"""`sandyard cp`."""

import os
import posixpath
import re
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sandyard.cli import output, terminal
from sandyard.cli.connection import connect
from sandyard.errors import FileNotFound, InvalidArgument

if TYPE_CHECKING:
    from sandyard import Sandbox
    from sandyard.v1.file_service_pb2 import TreeSummary

app = typer.Typer()

_REMOTE = re.compile(r"([A-Za-z0-9][\w.-]*):(.*)", re.S)


@app.command()
def cp(
    source: Annotated[str, Argument(metavar="SOURCE", help="A local path, SANDBOX:PATH, or - for stdin.")],
    target: Annotated[str, Argument(metavar="TARGET", help="A local path, SANDBOX:PATH, or - for stdout.")],
    user: Annotated[str | None, Option("--user", "-u", metavar="USER", help="Who reads or writes.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="PATH", help="Leave this out of a folder.")] = None,
    outside_links: Annotated[
        bool, Option("--outside-links", help="Copy out links that may lead outside the folder.")
    ] = False,
    recursive: Annotated[bool, Option("--recursive", "-r", hidden=True)] = True,
) -> None:
    """Copy a file or folder into or out of a sandbox, as `cp -r` does.

    A TARGET that is a folder, or ends in /, receives SOURCE under its own name. FOLDER/. copies only the
    content. A folder sent to stdout is a tar archive. Write ./a:b for a local name that holds a colon.
    """
    inside_source, inside_target = _REMOTE.fullmatch(source), _REMOTE.fullmatch(target)
    remote = inside_source or inside_target
    if not remote or (inside_source and inside_target):
        raise InvalidArgument("exactly one of SOURCE and TARGET must be SANDBOX:PATH")
    with connect() as yard:
        box, path = yard.get(remote[1]), remote[2] or "."
        if inside_target:
            summary = _copy_in(box, source, path, user, exclude)
        else:
            summary = _copy_out(box, path, target, user, exclude, outside_links)
    if summary:
        output.note_skipped(summary)


def _within(source: str, target: str, target_is_folder: bool) -> str:
    name = posixpath.basename(source.rstrip("/"))
    if (target_is_folder or target.endswith("/")) and name not in ("", ".", ".."):
        return posixpath.join(target, name)
    return target


def _copy_in(
    box: "Sandbox", source: str, target: str, user: str | None, exclude: list[str] | None
) -> "TreeSummary | None":
    if source == "-":
        box.write_file(target, terminal.read_stdin(), user=user)
        return None
    try:
        is_folder = box.stat(target, follow_links=True, user=user).is_dir
    except FileNotFound:
        is_folder = False
    target = _within(source, target, is_folder)
    with output.progress(source) as progress:
        if os.path.isdir(source):
            return box.upload_tree(source, target, exclude=exclude, user=user, progress=progress)
        box.upload_file(source, target, user=user, progress=progress)
    return None


def _copy_out(
    box: "Sandbox", source: str, target: str, user: str | None, exclude: list[str] | None, outside_links: bool
) -> "TreeSummary | None":
    is_folder = box.stat(source, follow_links=True, user=user).is_dir
    if target == "-":
        pieces = (
            box.stream_tar(source, exclude=exclude, user=user)
            if is_folder
            else box.stream_file(source, user=user)
        )
        for piece in pieces:
            output.write_all(1, piece)
        return None
    if target.endswith("/"):
        os.makedirs(target, exist_ok=True)
    target = _within(source, target, os.path.isdir(target))
    with output.progress(source) as progress:
        if is_folder:
            return box.download_tree(
                source, target, exclude=exclude, outside_links=outside_links, user=user, progress=progress
            )
        box.download_file(source, target, user=user, progress=progress)
    return None
