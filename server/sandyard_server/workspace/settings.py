"""The `[workspace]` table of the config file."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from sandyard_server.settings import Section
from sandyard_server.workspace.tar import DEFAULT_LIMITS, TreeLimits

#: `{name}` in an operator's template.
PLACEHOLDER = re.compile(r"\{([a-z][a-z0-9_]*)\}")

_Argv = Annotated[list[str], Field(min_length=1)]


class _Offer(Section):
    #: Unset means every tenant.
    tenants: list[str] | None = None

    def is_for(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants


class HostRoot(_Offer):
    path: Path
    read_only: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: object) -> object:
        return {"path": value} if isinstance(value, str | Path) else value

    @field_validator("path")
    @classmethod
    def _real(cls, path: Path) -> Path:
        if not path.is_absolute():
            raise ValueError("must be an absolute path")
        return path.resolve()


class VolumeDriver(_Offer):
    #: The options that callers may set, each with the pattern that its value must match.
    options: dict[str, re.Pattern[str]] = Field(default_factory=dict)
    #: Options that are always set. A caller's option that appears here as `{name}` is not passed on itself.
    fixed: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _placeholders_known(self) -> Self:
        _check_placeholders(list(self.fixed.values()), set(self.options))
        return self


class MountCommand(_Offer):
    #: Must exit with 0 once `{mountpoint}` is mounted.
    mount: _Argv
    #: Added to `mount` for a read-only mount.
    read_only_args: list[str] = Field(default_factory=list)
    #: Must exit with 0 only once every write is stored.
    unmount: _Argv = Field(default=["umount", "{mountpoint}"])
    options: dict[str, re.Pattern[str]] = Field(default_factory=dict)
    #: For each credential, the variable that carries it.
    credentials: dict[str, str] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)
    #: Where the command sends credentials. A bound secret must be bound to all of them.
    hosts: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _placeholders_known(self) -> Self:
        templates = [*self.mount, *self.read_only_args, *self.unmount, *self.env.values()]
        _check_placeholders(templates, {*self.options, "mountpoint", "cache"})
        if {"mountpoint", "cache"} & set(self.options):
            raise ValueError("`mountpoint` and `cache` are the server's, and cannot be options")
        return self


class WorkspaceSettings(Section):
    host_roots: list[HostRoot] = Field(default_factory=list)
    volume_drivers: dict[str, VolumeDriver] = Field(default_factory=dict)
    mount_commands: dict[str, MountCommand] = Field(default_factory=dict)
    #: What one archive, checkout or manifest may unpack to.
    max_tree_mib: PositiveInt = DEFAULT_LIMITS.max_bytes >> 20
    max_tree_entries: PositiveInt = DEFAULT_LIMITS.max_entries
    #: These two are for each tenant.
    max_staged_mib: PositiveInt = 8192
    max_named_workspaces: PositiveInt = 10_000
    git: str = "git"
    max_git_mib: PositiveInt = 4096
    git_seconds: PositiveFloat = 900
    rclone: str = "rclone"
    bucket_cache_mib: PositiveInt = 4096
    mount_seconds: PositiveFloat = 60
    flush_seconds: PositiveFloat = 300

    @property
    def tree_limits(self) -> TreeLimits:
        return TreeLimits(self.max_tree_mib << 20, self.max_tree_entries)


def _check_placeholders(templates: list[str], known: set[str]) -> None:
    for template in templates:
        if unknown := set(PLACEHOLDER.findall(template)) - known:
            raise ValueError(f"{{{min(unknown)}}} is not one of `options`")
