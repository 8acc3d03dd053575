"""Fetches repositories on the server's side. Their files go straight to the sandbox, never onto the host."""

import asyncio
import base64
import os
import re
import shutil
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from sandyard.errors import DeadlineExceeded, FailedPrecondition, ResourceExhausted
from sandyard.v1.file_pb2 import FILE_TYPE_DIRECTORY
from sandyard.v1.workspace_pb2 import GitSource
from sandyard_server.network import Egress
from sandyard_server.providers.connection import TreeEntry
from sandyard_server.secrets import Secrets
from sandyard_server.workspace import names, programs, remotes, tar
from sandyard_server.workspace.host_tree import read_host_tree
from sandyard_server.workspace.settings import WorkspaceSettings

#: Says which commit a checkout was made from, so that a repeat can leave it alone.
MARKER = ".git/sandyard-commit"

_AT_ONCE = 8
_CONFIG = {
    "core.logAllRefUpdates": "false",
    "core.hooksPath": os.devnull,
    "core.fsync": "none",
    "gc.auto": "0",
    "maintenance.auto": "false",
    "fetch.unpackLimit": "1",
    "http.lowSpeedLimit": "1",
    "http.lowSpeedTime": "120",
    "tar.umask": "022",
}


class _Failed(Exception):
    """Git exited with an error."""


class Checkout:
    """A repository with no working tree, in a folder of its own."""

    commit = ""

    def __init__(self, field: str, source: GitSource, folder: Path, settings: WorkspaceSettings) -> None:
        self._field = field
        self._source = source
        self._folder = folder
        self._settings = settings
        self._program = programs.locate(settings.git, "a git entry")
        self._config = dict(_CONFIG)
        self._hidden: list[str] = []
        self._env = programs.bare_environment(folder.parent) | {
            "GIT_ALLOW_PROTOCOL": "http:https",
            "GIT_CEILING_DIRECTORIES": str(folder.parent),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_TERMINAL_PROMPT": "0",
        }

    def authorize(self, origin: str, password: str) -> None:
        pair = base64.b64encode(f"{self._source.username or 'x-access-token'}:{password}".encode()).decode()
        self._config[f"http.{origin}/.extraHeader"] = f"Authorization: Basic {pair}"
        # Git would send the header to wherever a redirect leads.
        self._config["http.followRedirects"] = "false"
        self._hidden = [password, pair]

    async def fetch(self, proxy_env: dict[str, str]) -> None:
        self._env |= proxy_env
        version = await self._git("--version")
        if [int(part) for part in re.findall(r"\d+", version)[:2]] < [2, 32]:
            raise _Failed(f"the server's host has {version}, and needs 2.32 or later")
        depth = self._source.depth if self._source.HasField("depth") else 1
        try:
            revision = await self._download([f"--depth={depth}"] if depth else [])
        except _Failed as failure:
            if "does not support shallow" not in str(failure):
                raise
            revision = await self._download([])
        self.commit = await self._git("rev-parse", "--verify", f"{revision}^{{commit}}")
        if revision != "HEAD":
            await self._git("update-ref", "--no-deref", "HEAD", self.commit)

    async def members(self) -> AsyncGenerator[TreeEntry | bytes, None]:
        """The files, then `.git`."""
        subpath = self._source.subpath
        tree = f"{self.commit}:{subpath}" if subpath else self.commit
        attributes = self._folder / ".git" / "info" / "attributes"
        attributes.parent.mkdir(exist_ok=True)
        attributes.write_text("* -export-ignore -export-subst\n")
        try:
            async with aclosing(self._output("archive", "--format=tar", tree)) as archive:
                async for member in tar.unpack(archive, self._settings.tree_limits, self._field):
                    yield member
            if subpath:
                return
            attributes.unlink()
            (self._folder / MARKER).write_text(self.commit)
            await self._git("read-tree", self.commit)
        except _Failed as failure:
            raise FailedPrecondition(f"{self._field}: cannot check out {tree[:300]}: {failure}") from None
        async with aclosing(read_host_tree(self._folder / ".git")) as members:
            async for member in members:
                if isinstance(member, TreeEntry):
                    member.info.mode = 0o755 if member.info.type == FILE_TYPE_DIRECTORY else 0o644
                    member = TreeEntry(names.join(b".git", member.path), member.info)
                yield member

    async def _download(self, depth: list[str]) -> str:
        """Returns a name for the commit that was asked for."""
        url, ref = self._source.url, self._source.ref
        is_hex = re.fullmatch(r"[0-9a-fA-F]{7,64}", ref) is not None
        if not is_hex and not ref.startswith("refs/"):
            branch = [] if ref in ("", "HEAD") else [f"--branch={ref}"]
            await self._git(
                "clone", "--quiet", "--no-checkout", "--template=", *depth, *branch, "--", url, "."
            )
            return "HEAD"
        await self._git("init", "--quiet", "--template=")
        await self._git("config", "remote.origin.url", url)
        await self._git("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
        try:
            await self._git("fetch", "--quiet", *depth, "origin", ref)
            return "FETCH_HEAD"
        except _Failed:
            if not is_hex:
                raise
        # Servers give out no short ids, and some no commit that is not the tip of a branch.
        await self._git("fetch", "--quiet", "--tags", "origin")
        try:
            return await self._git("rev-parse", "--verify", f"{ref}^{{commit}}")
        except _Failed:
            raise _Failed(f"it has no commit {ref}") from None

    async def _git(self, *arguments: str) -> str:
        return b"".join([piece async for piece in self._output(*arguments)]).decode().strip()

    async def _output(self, *arguments: str) -> AsyncGenerator[bytes, None]:
        env = self._env | {"GIT_CONFIG_COUNT": str(len(self._config))}
        for index, (key, value) in enumerate(self._config.items()):
            env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        async with programs.running([self._program, *arguments], env, self._folder) as git:
            while piece := await git.output.read(tar.PIECE):
                yield piece
            code, errors = await git.finish()
        if code:
            raise _Failed(programs.complaint(errors, self._hidden) or f"git ended with code {code}")


class Repositories:
    def __init__(self, folder: Path, settings: WorkspaceSettings, secrets: Secrets, egress: Egress) -> None:
        self._folder = folder
        self._settings = settings
        self._secrets = secrets
        self._egress = egress
        #: By tenant, so that one tenant's slow remotes keep no other waiting.
        self._slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    @asynccontextmanager
    async def fetched(self, tenant: str, field: str, source: GitSource) -> AsyncIterator[Checkout]:
        remote, _ = remotes.parse_url(f"{field}.url", source.url)
        folder = Path(tempfile.mkdtemp(prefix="git-", dir=self._folder))
        try:
            checkout = Checkout(field, source, folder, self._settings)
            if source.secret:
                password = await remotes.secret_for(
                    self._secrets, tenant, f"{field}.secret", source.secret, [remote]
                )
                checkout.authorize(remote.origin, password)
            slots = self._slots.setdefault(tenant, asyncio.Semaphore(_AT_ONCE))
            async with slots, self._egress.loopback_proxy() as proxy:
                try:
                    await self._bounded(field, folder, asyncio.create_task(checkout.fetch(dict(proxy.env))))
                except _Failed as failure:
                    raise await remotes.failure(
                        self._egress, field, remote, str(failure), proxy.denials
                    ) from None
            yield checkout
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _bounded(self, field: str, folder: Path, fetch: asyncio.Task[None]) -> None:
        seconds, mib = self._settings.git_seconds, self._settings.max_git_mib
        try:
            async with asyncio.timeout(seconds):
                while not fetch.done():
                    await asyncio.wait([fetch], timeout=0.5)
                    if await asyncio.to_thread(_size, folder) > mib << 20:
                        raise ResourceExhausted(f"{field}: the repository is past the limit of {mib:,} MiB")
            fetch.result()
        except TimeoutError:
            raise DeadlineExceeded(f"{field}: the fetch took over {seconds:g} seconds") from None
        finally:
            fetch.cancel()
            await asyncio.gather(fetch, return_exceptions=True)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_blocks * 512
    return total
