"""`local`, with no image and with one."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from harness import Target, images

_CGROUPS = Path("/sys/fs/cgroup")


class Local(Target):
    name = provider = "local"

    def add_image(self, server, archive, reference):
        server.client().images.load(archive, provider=self.provider)

    def reach_registry(self, port):
        return {
            "providers": {"local": {"images": {"registries": {f"127.0.0.1:{port}": {"plain_http": True}}}}}
        }

    def destroy(self, server, sandbox):
        os.kill(int(sandbox.provider_ref), signal.SIGKILL)

    def leftovers(self, server, sandbox_id):
        return super().leftovers(server, sandbox_id) + traces(server, sandbox_id)


class LocalImage(Local):
    name = "local-image"

    def set_up(self, stack):
        self.image = images.debian()
        self.create_options = {"image": self.image.tag}

    def prepare(self, server):
        self.add_image(server, self.image.archive, self.image.tag)


def traces(server, sandbox_id):
    """The processes, mounts, loop devices and cgroups that name a sandbox."""
    found = []
    for file in (
        *Path("/proc").glob("[0-9]*/mountinfo"),
        *Path("/sys/block").glob("loop*/loop/backing_file"),
    ):
        with suppress(OSError):
            if sandbox_id.encode() in file.read_bytes():
                found.append(str(file))
    for line in Path(f"/proc/{server.pid}/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own = _CGROUPS / controllers / path[1:].removesuffix("/server")
        found += map(str, own.glob(f"sandyard-*/{sandbox_id}.*"))
    return found


TARGETS = [Local, LocalImage]
