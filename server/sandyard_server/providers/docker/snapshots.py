"""File-system snapshots, kept as images in the daemon."""

import contextlib
import os
import posixpath
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import IO

from sandyard.errors import DataLoss, ResourceExhausted
from sandyard_server.durable import sync_file_system
from sandyard_server.providers.docker import names
from sandyard_server.providers.docker.blueprint import ENGINE_DIR, is_within
from sandyard_server.providers.docker.daemon import (
    COPY_TIMEOUT,
    Daemon,
    Json,
    chunks_of,
    ignoring,
    to_the_end,
)
from sandyard_server.providers.docker.flatten import Flattened
from sandyard_server.providers.docker.names import Names

#: Docker's limit is 125.
_MAX_LAYERS = 100


class Snapshots:
    """A commit adds one layer. Where that would keep too much or too little, the snapshot is a flat copy."""

    def __init__(self, daemon: Daemon, owner: Names, scratch: Path) -> None:
        self._daemon = daemon
        self._names = owner
        self._scratch = scratch
        self._kept = owner.repository("snapshot")
        self._pausing: set[str] = set()

    def name(self, snapshot_id: str) -> str:
        return f"{self._kept}:{snapshot_id}"

    async def image(self, snapshot_id: str) -> Json:
        found = await self._daemon.find(f"images/{self.name(snapshot_id)}/json")
        if found is None:
            raise DataLoss(f"the image of snapshot {snapshot_id} is no longer in Docker; was it pruned?")
        return found

    async def take(self, container: Json, snapshot_id: str, exclude: Sequence[str]) -> Sequence[str]:
        labels = self._names.labels() | {
            names.SNAPSHOT_LABEL: snapshot_id,
            names.CONFIG_LABEL: container["Config"]["Labels"][names.CONFIG_LABEL],
        }
        given = {mount["Target"] for mount in container["HostConfig"]["Mounts"] if mount.get("Source")}
        mounted = {mount["Destination"]: mount["Type"] for mount in container["Mounts"]}
        # Volumes with no name stand in for folders of the root.
        own = sorted(p for p, kind in mounted.items() if kind == "volume" and p not in {*given, ENGINE_DIR})
        foreign = [path for path in mounted if path not in own]
        image = await self._daemon.find(f"images/{container['Image']}/json")
        shallow = image is not None and len(image["RootFS"]["Layers"]) < _MAX_LAYERS
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            async with self._paused(container):
                omit = await self._existing(container["Id"], exclude, foreign)
                if shallow and not omit and not own:
                    params = {
                        "container": container["Id"],
                        "repo": self._kept,
                        "tag": snapshot_id,
                        "pause": False,
                    }
                    body = {"Labels": labels}
                    await to_the_end(
                        self._daemon.call("POST", "commit", body, timeout=COPY_TIMEOUT, **params)
                    )
                    return []
                skipped = await self._export(container["Id"], file, omit, own, list(mounted))
            await to_the_end(self._import(file, snapshot_id, labels))
            return skipped

    async def resume(self, container_id: str) -> None:
        """Undoes the pause of a snapshot that a killed server left."""
        if container_id not in self._pausing:
            with ignoring(404, 409, 500):
                await self._daemon.call("POST", f"containers/{container_id}/unpause")

    @contextlib.asynccontextmanager
    async def _paused(self, container: Json) -> AsyncIterator[None]:
        self._pausing.add(container["Id"])
        try:
            if container["State"]["Running"] and not container["State"]["Paused"]:
                await to_the_end(self._daemon.call("POST", f"containers/{container['Id']}/pause"))
            yield
        finally:
            self._pausing.discard(container["Id"])
            await to_the_end(self.resume(container["Id"]))

    async def _existing(self, container_id: str, paths: Sequence[str], mounts: list[str]) -> list[str]:
        found = []
        for path in paths:
            # Every container gets an /etc/hosts of its own.
            if path != "/etc/hosts" and not any(is_within(path, mount) for mount in mounts):
                parent, name = posixpath.split(path)
                real = posixpath.join(await self._daemon.resolve(container_id, parent), name)
                if await self._daemon.stat(container_id, real):
                    found.append(real)
        return found

    async def _export(
        self, container_id: str, file: IO[bytes], omit: list[str], own: list[str], mounts: list[str]
    ) -> list[str]:
        parts: list[tuple[str, Json, str, list[str]]] = [("export", {}, "/", [*omit, *own])]
        for volume in own:
            below = [mount for mount in mounts if mount != volume and is_within(mount, volume)]
            parts.append(("archive", {"path": volume}, posixpath.dirname(volume), [*omit, *below]))
        flattened = Flattened(file)
        try:
            for verb, params, parent, without in parts:
                path = f"containers/{container_id}/{verb}"
                async with self._daemon.request("GET", path, params, timeout=COPY_TIMEOUT) as response:
                    await flattened.add(response.content.read, parent, without)
            await flattened.finish()
        except OSError as error:
            raise ResourceExhausted(f"the server cannot write the snapshot: {error.strerror}") from error
        return flattened.skipped

    async def _import(self, file: IO[bytes], snapshot_id: str, labels: dict[str, str]) -> None:
        change = "LABEL " + " ".join(f'{key}="{value}"' for key, value in labels.items())
        params = {"fromSrc": "-", "repo": self._kept, "tag": snapshot_id, "changes": change}
        async for _ in self._daemon.messages(
            "images/create", params, data=chunks_of(file), silence=COPY_TIMEOUT
        ):
            pass


def sync_to_disk(data_root: str) -> None:
    """Docker does not sync a layer's files. This works for a daemon on the server's own host."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            sync_file_system(Path(data_root))
            return
    os.sync()
