"""Delivers the guest through the API, as a tiny image and a volume that sandboxes mount read-only."""

import asyncio
import hashlib
import io
import tarfile
from dataclasses import dataclass

from sandyard_server.providers.docker import names
from sandyard_server.providers.docker.daemon import CONTROL_TIMEOUT, Daemon, ignoring, to_the_end
from sandyard_server.providers.docker.names import Names
from sandyard_server.providers.guest import guest_binary

_GUEST_FOLDER = "guest"
_HOSTS_FOLDER = "hosts"
#: Where the image holds the guest.
GUEST_IN_IMAGE = f"/{_GUEST_FOLDER}/sandyard-guest"


@dataclass(frozen=True)
class Kit:
    daemon: Daemon
    names: Names
    #: Tells one build of the guest from another, so that an upgrade never touches a running one.
    version: str

    @classmethod
    async def deliver(cls, daemon: Daemon, owner: Names, architecture: str) -> "Kit":
        archive = await asyncio.to_thread(_archive, architecture)
        kit = cls(daemon, owner, hashlib.sha256(archive).hexdigest()[:16])
        if await daemon.find(f"images/{kit.image}/json") is None:
            params = {"fromSrc": "-", "repo": kit.image}
            async for _ in daemon.messages("images/create", params, data=archive, silence=CONTROL_TIMEOUT):
                pass
        if not await kit.intact():
            with ignoring(404, 409):
                await daemon.call("DELETE", f"volumes/{kit.volume}")
        await kit._fill(kit.volume, _GUEST_FOLDER, "")
        return kit

    @property
    def image(self) -> str:
        return f"{self.names.repository('guest')}:{self.version}"

    @property
    def volume(self) -> str:
        return f"{names.GUEST_VOLUME_PREFIX}{self.names.owner}-{self.version}"

    async def intact(self) -> bool:
        """An operator's prune removes both while no sandbox uses them."""
        paths = (f"volumes/{self.volume}", f"images/{self.image}/json")
        volume, image = await asyncio.gather(*map(self.daemon.find, paths))
        # A volume with no labels is an empty one, which Docker made for a create that raced the prune.
        return bool(image and volume and volume["Labels"])

    async def hosts_file(self, sandbox_id: str) -> str:
        """Makes a file that a container can bind, and returns its path on the daemon's host."""
        volume = self.names.hosts_volume(sandbox_id)
        await self._fill(volume, _HOSTS_FOLDER, sandbox_id)
        return f"{(await self.daemon.call('GET', f'volumes/{volume}'))['Mountpoint']}/hosts"

    async def withdraw(self) -> None:
        """Removes every version that no container uses."""
        filters = {"label": self.names.label_filter, "name": [names.GUEST_VOLUME_PREFIX + self.names.owner]}
        for volume in (await self.daemon.call("GET", "volumes", filters=filters))["Volumes"] or []:
            with ignoring(404, 409):
                await self.daemon.call("DELETE", f"volumes/{volume['Name']}")
        await self.daemon.remove_unused_images(self.names.repository("guest"))

    async def _fill(self, volume: str, folder: str, sandbox_id: str) -> None:
        """Docker copies the image's folder into an empty volume when it creates a container."""
        filler = self.names.filler(sandbox_id)
        labels = self.names.labels(sandbox_id)
        mount = {
            "Type": "volume",
            "Source": volume,
            "Target": f"/{folder}",
            "VolumeOptions": {"Labels": labels},
        }
        body = {
            "Image": self.image,
            "Cmd": [GUEST_IN_IMAGE],
            "Labels": labels,
            "HostConfig": {"Mounts": [mount], "NetworkMode": "none"},
        }
        await self.daemon.remove_container(filler)
        try:
            await to_the_end(self.daemon.call("POST", "containers/create", body, name=filler))
        finally:
            await to_the_end(self.daemon.remove_container(filler))


def _archive(architecture: str) -> bytes:
    files = {
        GUEST_IN_IMAGE[1:]: (guest_binary(architecture).read_bytes(), 0o755),
        f"{_HOSTS_FOLDER}/hosts": (b"", 0o644),
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, (content, mode) in files.items():
            folder = tarfile.TarInfo(name.partition("/")[0])
            folder.type, folder.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(folder)
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), mode
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
