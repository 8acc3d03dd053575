"""The JSON documents of an image: index, manifest and configuration. All of them are untrusted."""

import hashlib
import platform
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError, model_validator

from sandyard.errors import ImageError, InvalidArgument
from sandyard.v1.sandbox_pb2 import ImageConfig
from sandyard_server import checks
from sandyard_server.images.layers import LayerSource
from sandyard_server.images.reference import DIGEST

MAX_DOCUMENT = 8 << 20
MAX_LAYERS = 128
MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())

_CONFIG_TYPES = (
    "",
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
)
_MAX_NESTING = 4
_MAX_CONFIG = 1 << 20

Digest = Annotated[str, Field(pattern=f"^{DIGEST.pattern}$")]


class WrongPlatform(ImageError):
    def __init__(self, offered: list[str]) -> None:
        names = ", ".join(sorted(set(offered) - {"unknown/unknown"}))[:300] or "no platform"
        super().__init__(f"it is built for {names}, and this machine is linux/{ARCHITECTURE}")


class Document(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        """Go writes null for whatever is empty."""
        return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


class Platform(Document):
    os: str = "linux"
    architecture: str = ARCHITECTURE
    variant: str = ""

    @property
    def fits(self) -> bool:
        return (self.os, self.architecture) == ("linux", ARCHITECTURE)

    @property
    def label(self) -> str:
        return f"{self.os}/{self.architecture}"


class Descriptor(Document):
    digest: Digest
    size: int = Field(ge=0)
    media_type: str = Field(default="", alias="mediaType")
    platform: Platform = Platform()
    annotations: dict[str, str] = {}


class Manifest(Document):
    """An index has `manifests`; a manifest has `config` and `layers`."""

    schema_version: int = Field(alias="schemaVersion")
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] = []


class _Runtime(Document):
    env: list[str] = Field(default=[], alias="Env")
    user: str = Field(default="", alias="User")
    cwd: str = Field(default="", alias="WorkingDir")
    entrypoint: list[str] = Field(default=[], alias="Entrypoint")
    cmd: list[str] = Field(default=[], alias="Cmd")


class _RootFs(Document):
    diff_ids: list[Digest] = []


class _Configuration(Platform):
    config: _Runtime = _Runtime()
    rootfs: _RootFs


@dataclass(frozen=True)
class Blueprint:
    """An image whose layers have yet to be fetched."""

    config: ImageConfig
    #: Lowest first.
    layers: list[LayerSource]
    names: list[str]


D = TypeVar("D", bound=BaseModel)


def decode(model: type[D], content: bytes, what: str) -> D:
    try:
        return model.model_validate_json(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:100]
        raise ImageError(f"its {what} is malformed: {place}{': ' if place else ''}{first['msg']}") from None


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def verified(content: bytes, digest: str, what: str) -> bytes:
    if digest_of(content) != digest:
        raise ImageError(f"its {what} is corrupt: the content does not match {digest[:19]}")
    return content


async def choose_manifest(
    content: bytes, read: Callable[[str], Awaitable[bytes]]
) -> tuple[Descriptor, list[Descriptor]]:
    """Follows indexes to this machine's image, and returns its configuration and layers."""
    for _ in range(_MAX_NESTING):
        manifest = decode(Manifest, content, "manifest")
        if manifest.schema_version != 2:
            raise ImageError(
                "its manifest has an obsolete or unknown format; push it again with a current tool"
            )
        if manifest.manifests is None:
            if manifest.config is None or manifest.config.media_type not in _CONFIG_TYPES:
                raise ImageError("it is some other artifact, not a container image")
            return manifest.config, manifest.layers
        fitting = [entry for entry in manifest.manifests if entry.platform.fits]
        if not fitting:
            raise WrongPlatform([entry.platform.label for entry in manifest.manifests])
        # The lowest variant runs on every processor.
        chosen = min(fitting, key=lambda entry: entry.platform.variant)
        content = verified(await read(chosen.digest), chosen.digest, "manifest")
    raise ImageError("its indexes are nested too deeply")


def read_configuration(content: bytes, layer_count: int) -> tuple[ImageConfig, list[str]]:
    """Returns how to run the image, and the digests of its uncompressed layers."""
    document = decode(_Configuration, content, "configuration")
    if not document.fits:
        raise WrongPlatform([document.label])
    diff_ids = document.rootfs.diff_ids
    if len(diff_ids) != layer_count:
        raise ImageError(f"its configuration names {len(diff_ids)} layers, and its manifest {layer_count}")
    if len(set(diff_ids)) > MAX_LAYERS:
        raise ImageError(f"it has {len(set(diff_ids))} layers; the limit is {MAX_LAYERS}")
    runtime = document.config
    config = ImageConfig(
        env=dict(item.split("=", 1) for item in runtime.env if "=" in item),
        user=runtime.user,
        cwd=runtime.cwd if runtime.cwd[:1] in ("", "/") else f"/{runtime.cwd}",
        entrypoint=runtime.entrypoint,
        cmd=runtime.cmd,
        digest=digest_of(content),
    )
    try:
        checks.environment("ENV", config.env)
        checks.user("USER", config.user)
        checks.text("WORKDIR", config.cwd, checks.MAX_PATH)
        checks.text("ENTRYPOINT and CMD", " ".join([*config.entrypoint, *config.cmd]), _MAX_CONFIG)
    except InvalidArgument as error:
        raise ImageError(f"its configuration is unusable: {error}") from None
    return config, diff_ids
