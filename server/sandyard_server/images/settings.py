"""The operator's settings for images."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from sandyard_server.images.reference import DOCKER_HUB, registry_name

RegistryName = Annotated[str, AfterValidator(registry_name)]
HostPath = Annotated[Path, AfterValidator(Path.expanduser)]


class RegistrySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    plain_http: bool = False
    #: Certificates to trust on top of the system's.
    ca_file: HostPath | None = None
    #: A registry to ask in this one's place.
    mirror: RegistryName | None = None


class ImageSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    #: Where a reference that names no registry points.
    default_registry: RegistryName = DOCKER_HUB
    #: Only these may be at loopback or private addresses.
    registries: dict[RegistryName, RegistrySettings] = {}
    allow_unlisted: bool = True
    #: Docker's `config.json`. Unset means where Docker looks for it.
    docker_config: HostPath | None = None
    #: Applies to an archive, and to an image's layers together, both packed and unpacked.
    max_size_mib: int = Field(64 << 10, ge=1, le=1 << 30)
    pull_timeout_seconds: float = Field(3600, gt=0, le=7 * 86400)
    #: Images that nothing has used for this long are removed. Zero keeps them for good.
    keep_unused_days: float = Field(0, ge=0, le=3650)

    @property
    def max_size(self) -> int:
        return self.max_size_mib << 20
