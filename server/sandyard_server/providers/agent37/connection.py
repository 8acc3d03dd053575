"""The part of a Connection that Agent37's API allows: buffered commands and plain file calls, all as root."""

import posixpath
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing

from sandyard import errors
from sandyard.v1 import file_pb2
from sandyard.v1.file_pb2 import FileInfo
from sandyard.v1.process_pb2 import Process, ProcessEvent
from sandyard_server.providers.agent37 import commands
from sandyard_server.providers.agent37.api import MalformedReply
from sandyard_server.providers.agent37.shell import (
    READ_PIECE,
    Shell,
    decode,
    quote,
    read_range,
    transfer_path,
)
from sandyard_server.providers.connection import Attributes, Connection, FileAccess, Reading, Start, is_root

_DESCRIBE = r"-printf '%y %s %m %U %G %T@\0%f\0%l\0'"
_PRELUDE = 'export LC_ALL=C; umask 022; fail() { echo ": $1" >&2; exit 1; }\n'
_REFUSE_TAKEN = '[ -e "${0}" ] || [ -L "${0}" ] && fail "File exists"'
_MAX_LISTING = 64 << 20
_TYPES = {
    b"f": file_pb2.FILE_TYPE_FILE,
    b"d": file_pb2.FILE_TYPE_DIRECTORY,
    b"l": file_pb2.FILE_TYPE_SYMLINK,
    b"p": file_pb2.FILE_TYPE_FIFO,
}
_ERRORS: dict[str, tuple[str, type[errors.SandyardError]]] = {
    "No such file or directory": ("ENOENT", errors.FileNotFound),
    "File exists": ("EEXIST", errors.AlreadyExists),
    "Not a directory": ("ENOTDIR", errors.FailedPrecondition),
    "Is a directory": ("EISDIR", errors.FailedPrecondition),
    "Directory not empty": ("ENOTEMPTY", errors.FailedPrecondition),
    "Invalid argument": ("EINVAL", errors.FailedPrecondition),
    "Too many levels of symbolic links": ("ELOOP", errors.FailedPrecondition),
    "File name too long": ("ENAMETOOLONG", errors.InvalidArgument),
    "Permission denied": ("EACCES", errors.PermissionDenied),
    "Operation not permitted": ("EPERM", errors.PermissionDenied),
    "Read-only file system": ("EROFS", errors.PermissionDenied),
    "No space left on device": ("ENOSPC", errors.ResourceExhausted),
    "Disk quota exceeded": ("EDQUOT", errors.ResourceExhausted),
}


class Agent37Connection(Connection):
    def __init__(self, shell: Shell) -> None:
        self._shell = shell

    def exec(self, start: Start, reading: Reading) -> AsyncGenerator[ProcessEvent, None]:
        return commands.execute(self._shell, start, reading)

    async def list_processes(self) -> list[Process]:
        return await commands.list_processes(self._shell)

    async def read_file(
        self, access: FileAccess, path: bytes, offset: int = 0, length: int | None = None
    ) -> AsyncGenerator[FileInfo | bytes, None]:
        first = READ_PIECE if length is None else min(length, READ_PIECE)
        script = f"""
            stat -L "$p" >/dev/null || exit
            [ -d "$p" ] && fail 'Is a directory'
            [ -f "$p" ] || fail 'Invalid argument'
            find -H "$p" -maxdepth 0 {_DESCRIBE} | base64 -w0; echo
            {read_range('"$p"', offset, first)}"""
        described, _, encoded = (await self._run(access, path, script, repeatable=True)).partition("\n")
        info, head = _one(described), decode(encoded)
        yield info
        if head:
            yield head
        end = info.size if length is None else min(info.size, offset + length)
        if len(head) == READ_PIECE and (rest := end - offset - len(head)) > 0:
            async with aclosing(self._shell.download(path, offset + len(head), rest)) as pieces:
                async for piece in pieces:
                    yield piece

    async def write_file(
        self,
        access: FileAccess,
        path: bytes,
        content: AsyncIterable[bytes],
        attributes: Attributes,
        *,
        append: bool = False,
        exclusive: bool = False,
    ) -> FileInfo:
        _check(access, attributes)
        upload = await self._shell.upload(content)
        draft = f'"${{t%/*}}/.sandyard-{posixpath.basename(upload)}"'
        script = f"""
            t=$(realpath -m "$p" && echo .) || exit; t=${{t%??}}
            trap 'rm -f {upload} {draft}' EXIT
            {_REFUSE_TAKEN.format("p") if exclusive else ""}
            [ -d "$t" ] && fail 'Is a directory'
            [ -e "$t" ] && [ ! -f "$t" ] && fail 'Invalid argument'
            [ -e "${{t%/*}}/" ] || [ ! -e "${{t%/*}}" ] || fail 'Not a directory'
            mkdir -p "${{t%/*}}/" || exit
            if [ -e "$t" ]; then cp -p {"" if append else "--attributes-only"} "$t" {draft}
            else touch {draft}; fi &&
            dd if={upload} of={draft} bs=1M oflag=append conv=notrunc status=none && touch {draft} &&
            {_apply(attributes, draft)} && mv -fT {draft} "$t" &&
            find -H "$p" -maxdepth 0 {_DESCRIBE} | base64 -w0"""
        return _one(await self._run(access, path, script))

    async def stat(self, access: FileAccess, path: bytes, *, follow: bool = False) -> FileInfo:
        script = f"""
            stat {"-L" if follow else ""} "$p" >/dev/null || exit
            find {"-H" if follow else ""} "$p" -maxdepth 0 {_DESCRIBE} | base64 -w0"""
        return _one(await self._run(access, path, script, repeatable=True))

    async def list_dir(self, access: FileAccess, path: bytes) -> AsyncGenerator[FileInfo, None]:
        kept = transfer_path()
        script = f"""
            find "$p/" -mindepth 1 -maxdepth 1 {_DESCRIBE} >{kept} || {{ rm -f {kept}; exit 1; }}
            size=$(stat -c %s {kept}); echo $size
            if [ $size -le {READ_PIECE} ]; then base64 -w0 {kept}; rm {kept}; fi"""
        size, _, encoded = (await self._run(access, path, script, repeatable=True)).partition("\n")
        if not size.isdecimal() or len(size) > 18:
            raise MalformedReply("the instance's listing is malformed")
        listing = decode(encoded)
        if int(size) > READ_PIECE:
            try:
                if int(size) > _MAX_LISTING:
                    raise errors.ResourceExhausted(f"the listing is longer than {_MAX_LISTING:,} bytes")
                listing = b"".join([part async for part in self._shell.download(kept.encode(), 0, int(size))])
            finally:
                await self._shell.discard(kept)
        if len(listing) != int(size):
            raise MalformedReply("the instance's listing is cut short")
        for info in _parse(listing):
            yield info

    async def make_dir(
        self, access: FileAccess, path: bytes, attributes: Attributes, *, parents: bool
    ) -> None:
        _check(access, attributes)
        make = '[ -d "$p" ] && exit; mkdir -p "$p"' if parents else 'mkdir "$p"'
        await self._run(access, path, f"{make} && " + _apply(attributes, '"$p"'))

    async def move(self, access: FileAccess, source: bytes, target: bytes, *, overwrite: bool) -> None:
        script = f"""
            t={quote(target)}; stat "$p" >/dev/null || exit
            {"" if overwrite else _REFUSE_TAKEN.format("t")}
            [ "$p" = "$t" ] || mv -fT "$p" "$t" """
        await self._run(access, source, script)

    async def remove(self, access: FileAccess, path: bytes, *, recursive: bool) -> None:
        folder = 'rm -r "$p"' if recursive else 'rmdir "$p"'
        script = f'if [ -d "$p" ] && [ ! -L "$p" ]; then {folder}; else rm "$p"; fi </dev/null'
        await self._run(access, path.rstrip(b"/") or b"/", script)

    async def _run(self, access: FileAccess, path: bytes, script: str, *, repeatable: bool = False) -> str:
        """The script finds the path in `$p`. It fails with the C library's words at the end of stderr."""
        _check(access, Attributes())
        reply = await self._shell.run(f"{_PRELUDE}p={quote(path)}\n{script}", repeatable=repeatable)
        if not reply.exit_code:
            return reply.stdout
        reason = reply.stderr.strip().rpartition(": ")[2]
        if reason not in _ERRORS:
            raise self._shell.failure(reply)
        name, kind = _ERRORS[reason]
        shown = path[-512:].decode(errors="replace")
        raise kind(f"{shown}: {reason}", errno=name, path=shown)


def _check(access: FileAccess, attributes: Attributes) -> None:
    if access.grants is not None:
        raise errors.Unsupported("this sandbox's provider lacks path_policy")
    if not (is_root(access.user) and is_root(attributes.owner or "")):
        raise errors.Unsupported("this sandbox's provider lacks multiple_users")


def _apply(attributes: Attributes, word: str) -> str:
    steps = ["true"]
    if attributes.owner is not None:
        steps.append(f"chown 0:0 {word}")
    if attributes.mode is not None:
        steps.append(f"chmod {attributes.mode:05o} {word}")
    if attributes.modified_ns is not None:
        seconds, nanoseconds = divmod(attributes.modified_ns, 10**9)
        steps.append(f"touch -m -d @{seconds}.{nanoseconds:09} {word}")
    return " && ".join(steps)


def _one(encoded: str) -> FileInfo:
    found = _parse(decode(encoded))
    if len(found) != 1:
        raise errors.Aborted("the file changed during the call")
    return found[0]


def _parse(listing: bytes) -> list[FileInfo]:
    fields = listing.split(b"\0")[:-1]
    try:
        return [_info(*row) for row in zip(fields[::3], fields[1::3], fields[2::3], strict=True)]
    except (ValueError, OverflowError):
        raise MalformedReply("the instance's listing is malformed") from None


def _info(numbers: bytes, name: bytes, target: bytes) -> FileInfo:
    kind, size, mode, uid, gid, modified = numbers.split()
    name = name.rstrip(b"/") or b"/"
    info = FileInfo(
        name=name.decode(errors="replace"),
        type=_TYPES.get(kind, file_pb2.FILE_TYPE_OTHER),
        size=int(size),
        mode=int(mode, 8),
        uid=int(uid),
        gid=int(gid),
        link_target=target.decode(errors="replace"),
    )
    info.raw_name = b"" if info.name.encode() == name else name
    info.raw_link_target = b"" if info.link_target.encode() == target else target
    seconds, _, fraction = modified.partition(b".")
    info.modify_time.FromNanoseconds(int(seconds) * 10**9 + int(fraction[:9].ljust(9, b"0")))
    return info
