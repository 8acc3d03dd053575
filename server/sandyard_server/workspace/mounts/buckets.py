"""Buckets, mounted on the server's host by rclone.

rclone gets its credentials in a file in memory, and reaches the network only through a proxy of the
server's, which applies the address rules. It holds a lock on its record for as long as it lives.
"""

import asyncio
import fcntl
import json
import os
import shutil
import signal
import subprocess
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import structlog

from sandyard.errors import (
    ProviderError,
    SandyardError,
    Unsupported,
)
from sandyard.v1.workspace_pb2 import Mount
from sandyard_server.network import Egress
from sandyard_server.secrets import Secrets
from sandyard_server.workspace import programs, remotes
from sandyard_server.workspace.mounts import daemon, stores
from sandyard_server.workspace.mounts.place import Place
from sandyard_server.workspace.settings import WorkspaceSettings

log = structlog.get_logger()

_ONE_TRY = ("--retries=1", "--low-level-retries=1", "--contimeout=15s", "--log-format=")
_MOUNT = (
    "mount",
    "--allow-other",
    "--devname=sandyard",
    "--umask=0",
    "--file-perms=0777",
    "--dir-cache-time=10s",
    "--poll-interval=0",
    "--buffer-size=4M",
    "--use-server-modtime",
)
_WRITABLE = ("--vfs-cache-mode=writes", "--vfs-write-back=200ms")


class Buckets:
    def __init__(self, settings: WorkspaceSettings, secrets: Secrets, egress: Egress) -> None:
        self._settings = settings
        self._secrets = secrets
        self._egress = egress
        self._proxies: dict[Place, AsyncExitStack] = {}
        self._children: dict[Place, subprocess.Popen[bytes]] = {}

    async def close(self) -> None:
        """Leaves the mounts as they are."""
        while self._proxies:
            await self._proxies.popitem()[1].aclose()

    async def attach(self, field: str, tenant: str, mount: Mount, place: Place) -> None:
        """Writes that an earlier rclone left in the cache are uploaded by the new one."""
        await place.make()
        if await place.is_mounted() and await self.adopt(place):
            return
        await self._end(place)
        bucket, hosts = mount.bucket, stores.remotes(field, mount.bucket)
        rclone = programs.locate(self._settings.rclone, "a bucket")
        credentials = {
            key: await remotes.secret_for(self._secrets, tenant, f"{field}.credentials[{key}]", name, hosts)
            for key, name in bucket.credentials.items()
        }
        config = stores.rclone_config(field, bucket, credentials)
        stack = self._proxies[place] = AsyncExitStack()
        proxy = await stack.enter_async_context(self._egress.loopback_proxy())
        env = programs.bare_environment(place.folder) | dict(proxy.env)
        if bundle := env.get("SSL_CERT_FILE"):  # The proxy's copy goes with this server.
            env["SSL_CERT_FILE"] = str(await asyncio.to_thread(shutil.copy, bundle, place.folder / "ca.pem"))
        try:
            with daemon.memory_file(config.encode()) as descriptor:
                # Go's own proxy variables never apply to loopback, so a redirect could get around them.
                argv = [
                    rclone,
                    f"--config=/proc/self/fd/{descriptor}",
                    f"--http-proxy={proxy.url}",
                    f"--cache-dir={place.cache}",
                ]
                async with asyncio.timeout(self._settings.mount_seconds):
                    errors = await _probe(argv, env, mount, place, descriptor)
                    if errors is None:
                        errors = await self._mount(argv, env, mount, place, descriptor, proxy.port)
        except TimeoutError:
            errors = b"it did not answer in time"
        if errors is None:
            return
        if b"unknown flag" in errors:
            raise Unsupported(f"{rclone} is too old for buckets, which are tested with rclone 1.73")
        problem = f"cannot mount {bucket.name}: {programs.complaint(errors, _spellings(credentials))}"
        raise await remotes.failure(self._egress, field, hosts[0], problem, proxy.denials)

    async def adopt(self, place: Place) -> bool:
        """Gives a running rclone its proxy again. Returns whether it can work."""
        record = _record_if_alive(place)
        if record is not None and place not in self._proxies:
            stack = AsyncExitStack()
            try:
                await stack.enter_async_context(self._egress.loopback_proxy(port=record["port"]))
            except (OSError, SandyardError) as error:
                log.warning("a bucket's proxy port is taken", folder=str(place.folder), error=str(error))
                return False
            self._proxies[place] = stack
        return record is not None

    async def release(self, field: str, tenant: str, mount: Mount, place: Place, *, force: bool) -> None:
        """Returns once every write is in the bucket. With `force` it keeps them for the next start."""
        try:
            await self._flush(
                field,
                tenant,
                mount,
                place,
                min(self._settings.flush_seconds, 5) if force else self._settings.flush_seconds,
            )
        except SandyardError as error:
            if not force:
                raise
            log.warning("a bucket is unmounted with writes pending", path=mount.path, error=str(error))
            await self._end(place)
        else:
            await self.discard(place)

    async def discard(self, place: Place) -> None:
        await self._end(place)
        await place.remove()

    async def _flush(self, field: str, tenant: str, mount: Mount, place: Place, seconds: float) -> None:
        pending = await asyncio.to_thread(_pending, place.cache)
        if not pending:
            return
        try:
            async with asyncio.timeout(seconds):
                await self.attach(field, tenant, mount, place)
                while pending := await asyncio.to_thread(_pending, place.cache):  # noqa: ASYNC110
                    await asyncio.sleep(min(0.05 + len(pending) / 1000, 2))
        except (TimeoutError, SandyardError) as error:
            cause = str(error) or f"{seconds:g} seconds have passed"
            raise ProviderError(
                f"{len(pending):,} files written under {mount.path}, such as {pending[0][:200]!r}, "
                f"are not in the bucket yet ({cause}). They are kept; try again, or force it"
            ) from None

    async def _mount(
        self, argv: list[str], env: dict[str, str], mount: Mount, place: Place, config: int, port: int
    ) -> bytes | None:
        cache = f"--vfs-cache-max-size={self._settings.bucket_cache_mib}M"
        argv = [*argv, *_MOUNT, *(["--read-only"] if mount.read_only else [*_WRITABLE, cache])]
        argv += [stores.location(mount.bucket), str(place.mountpoint)]
        record = os.open(_record_path(place), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with daemon.launched(argv, env, place.folder, [config, record]) as rclone:
                self._children[place] = rclone.process
                os.write(record, json.dumps({"version": 1, "pid": rclone.process.pid, "port": port}).encode())
                while not await place.is_mounted():
                    if rclone.process.poll() is not None:
                        return rclone.output()
                    await asyncio.sleep(0.02)
        finally:
            os.close(record)
        return None

    async def _end(self, place: Place) -> None:
        await place.detach()
        if (record := _record_if_alive(place)) is not None:
            with suppress(ProcessLookupError):
                os.kill(record["pid"], signal.SIGKILL)
        with suppress(TimeoutError):
            async with asyncio.timeout(10):
                if (child := self._children.pop(place, None)) is not None:
                    await daemon.ended(child)
                while _record_if_alive(place) is not None:  # noqa: ASYNC110
                    await asyncio.sleep(0.02)
        _record_path(place).unlink(missing_ok=True)
        if (stack := self._proxies.pop(place, None)) is not None:
            await stack.aclose()


async def _probe(
    argv: list[str], env: dict[str, str], mount: Mount, place: Place, config: int
) -> bytes | None:
    """A mount succeeds whatever the credentials are, so list the bucket first. Returns what went wrong."""

    async def run(verb: str) -> bytes | None:
        command = [*argv, *_ONE_TRY, verb, stores.location(mount.bucket)]
        async with programs.running(command, env, place.folder, [config]) as rclone:
            if await rclone.output.read(1):
                return None
            code, errors = await rclone.finish()
        return errors if code else None

    errors = await run("lsf")
    if errors and b"directory not found" in errors and mount.bucket.prefix and not mount.read_only:
        return await run("mkdir") or await run("lsf")
    return errors


def _record_path(place: Place) -> Path:
    return place.folder / "rclone.json"


def _record_if_alive(place: Place) -> dict[str, Any] | None:
    with suppress(FileNotFoundError, ValueError), _record_path(place).open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return dict(json.load(file))
    return None


def _pending(cache: Path) -> list[str]:
    """rclone marks a file dirty on disk from its first write until it is uploaded, even across a crash."""
    found = []
    for parent, _, files in os.walk(cache / "vfsMeta"):
        for name in files:
            try:
                dirty = json.loads(Path(parent, name).read_bytes())["Dirty"]
            except FileNotFoundError:
                return [name]  # It may have been renamed to where the walk has been.
            except (ValueError, KeyError):
                dirty = True
            if dirty:
                found.append(name)
    return found


def _spellings(credentials: dict[str, str]) -> list[str]:
    values = list(credentials.values())
    values += [
        part[4:]
        for part in credentials.get("sas_token", "").lstrip("?").split("&")
        if part.startswith("sig=")
    ]
    return [spelling for value in values if value for spelling in (value, quote(value, safe="%"))]
