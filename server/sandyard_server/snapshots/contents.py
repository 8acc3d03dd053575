"""What goes into a snapshot, and how a workspace comes out of one."""

import os
import posixpath
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing

from sandyard.errors import FailedPrecondition, NotFound, PermissionDenied, ResourceExhausted
from sandyard.v1.file_pb2 import FILE_TYPE_SYMLINK, FileInfo
from sandyard.v1.file_service_pb2 import TreeSummary
from sandyard.v1.provider_pb2 import CAPABILITY_MULTIPLE_USERS
from sandyard.v1.sandbox_pb2 import SandboxSpec
from sandyard.v1.snapshot_service_pb2 import Snapshot
from sandyard_server.providers.connection import FileAccess, TreeEntry
from sandyard_server.providers.provider import WORKSPACE
from sandyard_server.sandboxes.features import Live
from sandyard_server.snapshots.archives import Draft
from sandyard_server.workspace import names
from sandyard_server.workspace.tar import Members, TreeLimits, pack

MAX_REPORTED = 100
_AS_ROOT = FileAccess()
_MAX_LINKS = 40


def has_own_workspace(spec: SandboxSpec) -> bool:
    return spec.workspace.WhichOneof("source") in (None, "copy_of")


def mount_paths(spec: SandboxSpec) -> set[str]:
    return {posixpath.normpath(posixpath.join(WORKSPACE, mount.path)) for mount in spec.mounts}


async def left_out(live: Live) -> list[str]:
    """The paths to leave out, both as they were named and where symlinks have put them."""
    paths = live.unsaved_paths | mount_paths(live.sandbox.spec)
    if not has_own_workspace(live.sandbox.spec):
        paths.add(WORKSPACE)
    links: dict[str, str | None] = {}
    return sorted(paths | {await _real_path(live, path, links) for path in paths})


async def _real_path(live: Live, path: str, links: dict[str, str | None]) -> str:
    """Follows the links among a path's parents. `links` remembers each answer."""
    parent, name = posixpath.split(path)
    resolved, pending, followed = "/", parent.split("/"), 0
    while pending and followed < _MAX_LINKS:
        step = posixpath.normpath(posixpath.join(resolved, pending.pop(0)))
        if step not in links:
            try:
                info = await live.connection.stat(_AS_ROOT, os.fsencode(step))
            except (NotFound, FailedPrecondition, PermissionDenied):
                return path
            links[step] = os.fsdecode(names.target_of(info)) if info.type == FILE_TYPE_SYMLINK else None
        if (target := links[step]) is None:
            resolved = step
        else:
            followed += 1
            resolved = "/" if target.startswith("/") else resolved
            pending[:0] = target.split("/")
    return posixpath.join(resolved, name)


def _inside_workspace(paths: Collection[str]) -> list[bytes]:
    prefix = f"{WORKSPACE}/"
    return [os.fsencode(path.removeprefix(prefix)) for path in paths if path.startswith(prefix)]


async def save_workspace(live: Live, snapshot: Snapshot, draft: Draft, limits: TreeLimits) -> None:
    exclude = _inside_workspace(await left_out(live))
    summary = TreeSummary()
    members = live.connection.read_tree(_AS_ROOT, WORKSPACE.encode(), exclude=exclude, cross_mounts=False)
    async with aclosing(members), aclosing(pack(members, summary)) as pieces:
        async for piece in pieces:
            if summary.size > limits.max_bytes or summary.entries > limits.max_entries:
                raise ResourceExhausted(
                    f"the workspace is past the {limits.max_bytes:,} bytes or {limits.max_entries:,} entries "
                    "that a snapshot may hold; see snapshots.max_mib and snapshots.max_entries"
                )
            await draft.add(piece)
    snapshot.skipped.extend(f"{WORKSPACE}/{each.path[:1024]}: {each.reason}" for each in summary.skipped)
    snapshot.skipped_count = summary.skipped_count


async def restore_workspace(live: Live, members: Members) -> None:
    root = WORKSPACE.encode()
    keep_owners = CAPABILITY_MULTIPLE_USERS in live.sandbox.enforced.capabilities
    owner = await live.connection.stat(_AS_ROOT, root)
    mounts = _inside_workspace(mount_paths(live.sandbox.spec))
    async with aclosing(_adapted(members, owner, mounts)) as adapted:
        await live.connection.write_tree(_AS_ROOT, root, adapted, keep_owners=keep_owners)


async def _adapted(
    members: Members, owner: FileInfo, mounts: list[bytes]
) -> AsyncGenerator[TreeEntry | bytes, None]:
    """What belonged to the old workspace's owner goes to the new one's. Nothing is written into a mount."""
    prefixes = tuple(mount + b"/" for mount in mounts)
    former: tuple[int, int] | None = None
    wanted = True
    async for member in members:
        if isinstance(member, TreeEntry):
            info = member.info
            wanted = not (member.path + b"/").startswith(prefixes)
            if wanted and member.hard_link.startswith(prefixes):
                shown = names.shown(member.path)
                raise FailedPrecondition(
                    f"the snapshot's {shown} is a hard link to a file that a mount covers"
                )
            former = former or (info.uid, info.gid)
            if info.uid == former[0]:
                info.uid, info.gid = owner.uid, owner.gid if info.gid == former[1] else info.gid
        if wanted:
            yield member
