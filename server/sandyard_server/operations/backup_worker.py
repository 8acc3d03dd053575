"""The process that reads or writes a backup's files. Without root it needs the sandboxes' ids to do so."""

import asyncio
import json
import os
import re
import resource
import sys
import tarfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from sandyard.errors import FailedPrecondition
from sandyard_server.operations.backup_tar import Packer, Translate, unpack
from sandyard_server.providers.local.identity import Identity
from sandyard_server.providers.local.launcher import linux, trees

#: In these, id 0 is sandbox root. Elsewhere it is the server's own user.
_SANDBOX_FILES = re.compile(r"providers/[^/]+/(layers/|seeds/|images/layers/[^/]+/fs(/|$))")


class NoNamespace(FailedPrecondition):
    """The host forbids the user namespace that the worker needs."""


@asynccontextmanager
async def working(order: dict[str, Any], identities: list[Identity]) -> AsyncIterator[asyncio.StreamReader]:
    """Gives the worker's output, which the block reads to its end."""
    mapped = bool(identities) and identities[0].kind != "range"
    # The first uid, the first gid and the count, as the worker will see them.
    ranges = [
        (0, 0, each.count) if mapped else (each.first_uid, each.first_gid, each.count) for each in identities
    ]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-X", "utf8", "-m", __name__, "unshare" if mapped else "stay"),
        stdin=PIPE,
        stdout=PIPE,
        stderr=PIPE,
        limit=1 << 20,
    )
    assert process.stdin and process.stdout
    try:
        if not await process.stdout.read(1):
            await _check(process, NoNamespace if mapped else FailedPrecondition)
        if mapped:
            await identities[0].map_ids(process.pid)
        process.stdin.write(json.dumps({**order, "ranges": ranges}).encode())
        process.stdin.close()
        yield process.stdout
        await _check(process)
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


async def _check(process: Process, failure: type[FailedPrecondition] = FailedPrecondition) -> None:
    assert process.stderr
    message = (await process.stderr.read()).decode(errors="replace").strip()[-1000:]
    if await process.wait():
        raise failure(message or f"the worker ended with status {process.returncode}")


def _pack(order: dict[str, Any]) -> None:
    def translate(number: int, kind: int) -> int:
        for *first, count in order["ranges"]:
            if 0 <= number - first[kind] < count:
                return int(number - first[kind])
        return 0

    Packer(sys.stdout.buffer, translate).pack(os.open(order["folder"], os.O_DIRECTORY), order["selection"])
    sys.stdout.buffer.flush()


def _unpack(order: dict[str, Any]) -> None:
    own = (os.geteuid(), os.getegid())
    *first, count = order["ranges"][0] if order["ranges"] else (*own, 1)

    def translator(path: str) -> Translate:
        def translate(number: int, kind: int) -> int:
            number = number if 0 <= number < count else 0
            return int(first[kind] + number) if number or _SANDBOX_FILES.match(path) else own[kind]

        return translate

    # An earlier restore may have been killed.
    trees.remove(order["folder"])
    os.mkdir(order["folder"], 0o700)
    try:
        with open(order["archive"], "rb") as archive:
            unpack(archive, os.open(order["folder"], os.O_DIRECTORY), translator)
        if not os.path.isfile(os.path.join(order["folder"], order["required"])):
            raise ValueError("it holds no database")
    except BaseException:
        trees.remove(order["folder"])
        raise
    os.chdir(order["folder"])
    (linux.sync_file_system if sys.platform == "linux" else os.sync)()


def _main() -> None:
    sys.setrecursionlimit(4 * trees.MAX_DEPTH)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        if sys.argv[1] == "unshare":
            linux.unshare(linux.NEWUSER)
        os.write(1, b"\n")
        order = json.load(sys.stdin)
        (_unpack if "archive" in order else _pack)(order)
    except OSError as error:
        sys.exit(f"{str(error.filename2 or error.filename)[:500]}: {error.strerror}")
    except RecursionError:
        sys.exit("a named workspace holds folders that are nested about 4,000 deep")
    except (ValueError, tarfile.TarError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
