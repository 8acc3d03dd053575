"""Fills an empty state folder from a backup, with no server running."""

import asyncio
import hashlib
import os
import sys
from pathlib import Path

from sandyard.errors import FailedPrecondition, InvalidArgument
from sandyard.locations import default_state_dir
from sandyard_server.operations.backup_worker import NoNamespace, working
from sandyard_server.providers.local.identity import Identity, choose_identity, save_identity
from sandyard_server.snapshots.archives import SEAL_BYTES, check_seal
from sandyard_server.state_dir import DATABASE, locked

_DRAFT = ".restoring"
_HARMLESS = {_DRAFT, "server.lock", "lost+found"}


def restore(archive: Path, state_dir: Path | None) -> None:
    """The database comes last, so the folder is either a whole state or none."""
    _verify(archive)
    with locked(state_dir or default_state_dir()) as folder:
        if found := set(os.listdir(folder)) - _HARMLESS:
            raise FailedPrecondition(
                f"{folder} is not empty: it holds {min(found)}; restore into a new folder"
            )
        identity = choose_identity() if sys.platform == "linux" else None
        draft = folder / _DRAFT
        order = {"archive": str(archive.resolve()), "folder": str(draft), "required": DATABASE}
        try:
            asyncio.run(_unpack(order, identity))
        except FailedPrecondition as error:
            raise FailedPrecondition(f"cannot restore {archive}: {error}") from error
        for provider in draft.glob("providers/*"):
            if identity and not (provider.is_symlink() or provider.parent.is_symlink()):
                save_identity(provider / "identity", identity)
        for name in sorted(os.listdir(draft), key=lambda name: name == DATABASE):
            os.rename(draft / name, folder / name)
        draft.rmdir()


async def _unpack(order: dict[str, str], identity: Identity | None) -> None:
    try:
        async with working(order, [identity] if identity else []) as output:
            await output.read()
    except NoNamespace:
        # Such a host cannot run `local`, and the rest of a backup needs no other ids.
        await _unpack(order, None)


def _verify(archive: Path) -> None:
    digest = hashlib.sha256()
    try:
        with archive.open("rb") as file:
            body = max(0, file.seek(0, os.SEEK_END) - SEAL_BYTES)
            file.seek(0)
            while piece := file.read(min(1 << 20, body - file.tell())):
                digest.update(piece)
            check_seal(str(archive), file.read(), f"sha256:{digest.hexdigest()}", "backup")
    except OSError as error:
        raise InvalidArgument.at(str(archive), f"cannot be read: {error.strerror or error}") from None
