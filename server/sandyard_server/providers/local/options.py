"""The provider's table in the config file."""

from pydantic import Field

from sandyard_server.images import ImageSettings
from sandyard_server.settings import Section


class LocalOptions(Section):
    #: The cgroup to put sandboxes below, as /proc/self/cgroup would name it. The default is the server's own.
    cgroup: str | None = Field(default=None, pattern=r"^(/[^/.\x00\n][^/\x00\n]*)*/?$", min_length=1)
    #: Makes fsync work outside /workspace too. Each stop and delete then syncs the host's whole file system.
    durable_root: bool = False
    images: ImageSettings = ImageSettings.model_validate({})
