"""The provider's table in the config file."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from sandyard.errors import InvalidArgument
from sandyard_server.images import reference
from sandyard_server.images.settings import HostPath, ImageSettings, RegistryName, RegistrySettings
from sandyard_server.settings import Section

YEAR = 365 * 86400


def _check_image(image: str) -> str:
    try:
        reference.parse(image)
    except InvalidArgument as error:
        raise ValueError(error.message.partition(": ")[2]) from None
    return image


Image = Annotated[str, AfterValidator(_check_image)]
Name = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")]
Seconds = Annotated[int, Field(ge=0, le=86400)]
Strings = Annotated[dict[str, str], Field(max_length=64)]
#: Written as Kubernetes writes them, and checked by the API server.
Objects = Annotated[list[dict[str, Any]], Field(max_length=64)]


class Options(Section):
    """docs/kubernetes.md explains each key."""

    kubeconfig: HostPath | None = None
    context: str | None = None
    namespace: Name | None = None
    reach: Literal["auto", "direct", "relay"] = "auto"
    guest_port: int = Field(7442, ge=1024, le=65535)
    server_peers: Objects = Field(default_factory=list)
    trusted_network: bool = False

    default_image: Image = "python:3.12-slim"
    guest_image: Image | None = None
    pull_secrets: list[Name] = Field([], max_length=64)
    registries: dict[RegistryName, RegistrySettings] = Field(default_factory=dict)
    allow_unlisted: bool = True
    credentials_file: Path | None = None

    runtime_class: Name | None = None
    isolation: Literal["container", "user_space_kernel", "lightweight_vm"] = "container"
    priority_class: Name | None = None
    node_selector: Strings = Field(default_factory=dict)
    tolerations: Objects = Field(default_factory=list)
    labels: Strings = Field(default_factory=dict)
    annotations: Strings = Field(default_factory=dict)
    request_cpus: float = Field(0.05, ge=0.001, le=1024)
    request_memory_mib: int = Field(64, ge=1, le=1 << 24)
    storage_mib: int | None = Field(None, ge=8, le=1 << 30)

    schedule_seconds: Seconds = 90
    start_seconds: int = Field(900, ge=1, le=86400)
    node_lost_seconds: Seconds = 60
    max_pod_seconds: int = Field(YEAR, ge=1, le=10 * YEAR)

    @property
    def image_settings(self) -> ImageSettings:
        shared = {"registries": self.registries, "allow_unlisted": self.allow_unlisted}
        return ImageSettings.model_validate(shared | {"docker_config": self.credentials_file})
