"""The files of sandboxes and snapshots, and the layers that they share."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from sandyard.errors import DataLoss, NotFound
from sandyard.v1.sandbox_pb2 import ImageConfig
from sandyard_server.durable import sync_folder
from sandyard_server.images import ImageStore
from sandyard_server.providers.local.disks import make_disk, mount_disk, unmount_disk
from sandyard_server.providers.local.host import LAYERS, SANDBOXES, SEEDS, SNAPSHOTS, Host
from sandyard_server.providers.local.launcher_client import LauncherClient
from sandyard_server.providers.local.origins import Holds, Origin
from sandyard_server.providers.local.roots import FRAME
from sandyard_server.providers.provider import BackingGone, Launch

#: A snapshot that would have more saved layers than this merges them into one.
MAX_SAVED_LAYERS = 12


def data_path(sandbox_id: str, origin: Origin) -> str:
    return f"{SANDBOXES}/{sandbox_id}" + ("/disk" if origin.disk else "")


def seed_path(snapshot_id: str) -> str:
    return f"{SEEDS}/{snapshot_id}"


class Storage:
    def __init__(self, state: Path, host: Host, launcher: LauncherClient, images: ImageStore) -> None:
        self._state = state
        self._host = host
        self._launcher = launcher
        self._images = images
        self._holds = Holds()

    async def open(self) -> list[str]:
        """Takes hold of what is in use, and returns the folders that a killed server left behind."""
        sandboxes, snapshots, shared = await asyncio.to_thread(self._read_all)
        for holder, origin in (sandboxes | snapshots).items():
            if origin is not None:
                self._holds.take(holder, origin.layers + ([seed_path(holder)] if holder in snapshots else []))
                if origin.image:
                    try:
                        self._images.hold(origin.image, holder)
                    except NotFound:
                        continue  # Reported when somebody starts from it.
        return [path for path in shared if path not in self._holds]

    def _read_all(self) -> tuple[dict[str, Origin | None], dict[str, Origin | None], list[str]]:
        return (
            {each.name: Origin.read(each / "origin") for each in (self._state / SANDBOXES).iterdir()},
            {each.name: Origin.read(each) for each in (self._state / SNAPSHOTS).iterdir()},
            [f"{kind}/{name}" for kind in (LAYERS, SEEDS) for name in os.listdir(self._state / kind)],
        )

    async def provide(self, launch: Launch) -> Origin:
        """Gets what a new sandbox is made from. A snapshot's seed is held until `release_seed`."""
        sandbox = launch.sandbox
        origin = Origin()
        if launch.snapshot_id:
            saved = Origin.read(self._state / SNAPSHOTS / launch.snapshot_id)
            if saved is None or seed_path(launch.snapshot_id) not in self._holds:
                raise DataLoss(f"the files of snapshot {launch.snapshot_id} are gone")
            origin = saved
            self._holds.take(sandbox.id, origin.layers)
            self._holds.take(seed_path(sandbox.id), [seed_path(launch.snapshot_id)])
        elif sandbox.spec.image:
            spec = sandbox.spec
            image = await self._images.acquire(spec.image, sandbox.id, spec.pull_policy, launch.report)
            origin = Origin(image.id)
        if sandbox.enforced.limits.HasField("disk_mib"):
            await make_disk(self._state / SANDBOXES / sandbox.id, sandbox.enforced.limits.disk_mib)
            return replace(origin, disk=True)
        return origin

    async def release_seed(self, sandbox_id: str) -> None:
        if unused := self._holds.release(seed_path(sandbox_id)):
            await self._launcher.remove(*unused)

    async def reopen(self, sandbox_id: str) -> Origin:
        """Makes the files of an existing sandbox reachable."""
        folder = self._state / SANDBOXES / sandbox_id
        origin = Origin.read(folder / "origin")
        if origin is not None and origin.disk and (folder / "disk.img").exists():
            await mount_disk(folder)
        if origin is not None:
            data = self._state / data_path(sandbox_id, origin)
            if all((data / name).is_dir() for name in ("upper", "work", "workspace")):
                return origin
        raise BackingGone(f"the files of sandbox {sandbox_id} are gone")

    def root_of(self, sandbox_id: str, origin: Origin) -> tuple[list[str], ImageConfig]:
        """The layers, topmost first, and the defaults that come with them."""
        if not origin.image:
            config = ImageConfig(env={"PATH": self._host.root.path_variable})
            return [*origin.layers, FRAME, self._host.root.layer], config
        try:
            image = self._images.hold(origin.image, sandbox_id)
        except NotFound:
            raise BackingGone(f"image {origin.image}, which the files lie on, is gone") from None
        below = [str(layer).removeprefix(f"{self._state}/") for layer in image.layers]
        # An overlay refuses a layer that it has already, and the upper of two equal ones hides the other.
        return [*origin.layers, FRAME, *dict.fromkeys(below)], image.config

    async def discard(self, sandbox_id: str, cgroups: list[str]) -> None:
        folder = f"{SANDBOXES}/{sandbox_id}"
        if os.access(f"{self._state}/{folder}/disk.img", os.F_OK):
            await unmount_disk(self._state / folder)
        await self._launcher.remove(folder, cgroups=cgroups)
        await self.release_seed(sandbox_id)
        await self._release(sandbox_id)

    async def save(
        self, sandbox_id: str, snapshot_id: str, exclude: Sequence[str], *, durable: bool
    ) -> list[str]:
        """A snapshot exists once its origin file does, which is after everything else is on disk."""
        origin = await self.reopen(sandbox_id)
        layer, seed = f"{LAYERS}/{snapshot_id}", seed_path(snapshot_id)
        merged = origin.layers if len(origin.layers) >= MAX_SAVED_LAYERS else []
        saved = Origin(origin.image, [layer, *([] if merged else origin.layers)])
        self._holds.take(snapshot_id, [*saved.layers, seed])
        if origin.image:
            self._images.hold(origin.image, snapshot_id)
        async with self._host.cgroups.frozen(sandbox_id):
            skipped = await self._launcher.save(
                data_path(sandbox_id, origin), layer, seed, merged, [*exclude]
            )
        if durable:
            await self._launcher.sync()
        write = _write_durably if durable else Path.write_text
        await asyncio.to_thread(write, self._state / SNAPSHOTS / snapshot_id, saved.text())
        return skipped

    @asynccontextmanager
    async def kept(self, snapshot_ids: Sequence[str]) -> AsyncIterator[list[str]]:
        """Gives the paths of every image and of these snapshots, which the caller keeps from deletion."""
        holder = f"backup-{secrets.token_hex(4)}"
        images = [self._images.hold(each.id, f"{holder}-{n}") for n, each in enumerate(self._images.all())]
        try:
            paths = [f"images/records/{image.id.removeprefix('sha256:')}.json" for image in images]
            paths += [f"images/layers/{layer.folder}" for image in images for layer in image.parts]
            for snapshot_id in snapshot_ids:
                paths += [f"{SNAPSHOTS}/{snapshot_id}", *self._holds.of(snapshot_id)]
            yield paths
        finally:
            for number in range(len(images)):
                self._images.release(f"{holder}-{number}")

    async def forget(self, snapshot_id: str) -> None:
        await asyncio.to_thread((self._state / SNAPSHOTS / snapshot_id).unlink, missing_ok=True)
        await self._release(snapshot_id)

    async def _release(self, holder: str) -> None:
        self._images.release(holder)
        if unused := self._holds.release(holder):
            await self._launcher.remove(*unused)


def _write_durably(file: Path, text: str) -> None:
    with file.open("w") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    sync_folder(file.parent)
