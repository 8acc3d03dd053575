"""A sandbox's options, in a form that frameworks can hash, log and read back."""

from typing import Any, Self, cast

from pydantic import BaseModel, ConfigDict, ValidationError

from sandyard._spec import SandboxOptions
from sandyard.errors import InvalidArgument


class SandboxSettings(BaseModel):
    """Keywords of `Client.create`. Times are seconds. A server's profile can set all the others."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    profile: str | None = None
    provider: str | None = None
    isolation: tuple[str, ...] | None = None
    require: tuple[str, ...] | None = None
    image: str | None = None
    pull_policy: str | None = None
    snapshot: str | None = None
    labels: dict[str, str] | None = None
    env: dict[str, str] | None = None
    user: str | None = None
    cwd: str | None = None
    main: str | tuple[str, ...] | None = None
    use_entrypoint: bool | None = None
    cpus: float | None = None
    memory_mib: int | None = None
    processes: int | None = None
    disk_mib: int | None = None
    read_only_root: bool | None = None
    ttl: float | None = None
    network: str | None = None
    allow: tuple[str, ...] | None = None
    secrets: tuple[str, ...] | None = None
    mounts: tuple[str, ...] | None = None
    docker_engine: bool | None = None

    @classmethod
    def parse(cls, document: object, where: str) -> Self:
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            first = error.errors()[0]
            problem = first["msg"]
            if first["type"] == "extra_forbidden":
                problem = f"is not a known key; the keys are {', '.join(cls.model_fields)}"
            raise InvalidArgument.at(".".join(map(str, (where, *first["loc"][:1]))), problem) from None

    def options(self, **over: Any) -> SandboxOptions:
        """The keywords, under `over`. Maps are merged."""
        own = self.model_dump(include=set(SandboxSettings.model_fields), exclude_none=True)
        merged = {name: {**own.get(name, {}), **over[name]} for name in ("labels", "env") if name in over}
        return cast(SandboxOptions, own | over | merged)

    def __hash__(self) -> int:
        return hash((self.profile, self.provider, self.image, self.snapshot))
